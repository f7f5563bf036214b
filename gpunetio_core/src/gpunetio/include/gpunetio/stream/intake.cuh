// Reads a receiver in rounds, for its only user: look at what waits, copy some of it out, and then give that back.
#pragma once

#include <gpunetio/copy.cuh>
#include <gpunetio/eth.cuh>
#include <gpunetio/stream/abi.h>

namespace gpunetio::stream {

using eth::detail::Backlog;

// Each launch ends this soon, so a CUDA call that waits for every kernel is never held up for long, and the host
// waits for it without sleeping.
constexpr uint64_t kSliceNs = 900000;
constexpr unsigned kThreads = 512;
#ifdef GPUNETIO_CPU
constexpr unsigned kRound = 256, kIdleNs = 20000;  // a short round stays in the cache; spinning would take a core
constexpr uint64_t kMostBytesForABlock = ~uint64_t(0);
#else
constexpr unsigned kRound = GPUNETIO_STREAM_ROUND, kIdleNs = 0;
constexpr uint64_t kMostBytesForABlock = 2 << 20;  // in the time that a second launch would save
#endif

struct NeverFails {
    static GPUNETIO_DEVICE bool has_failed() { return false; }
    static GPUNETIO_DEVICE void note_progress() {}
};

// A warp's share of the block or the grid.
GPUNETIO_DEVICE Share warp_in_block() { return {threadIdx.x / 32, (blockDim.x + 31) / 32}; }
GPUNETIO_DEVICE Share warp_in_grid() {
    const Share warp = warp_in_block();
    return {blockIdx.x * warp.members + warp.rank, gridDim.x * warp.members};
}

#ifdef GPUNETIO_CPU
constexpr uint32_t kPieceBytes = 1 << 20;
GPUNETIO_DEVICE void copy_piece(Transfer piece) { memcpy(platform::pointer<char>(piece.dst), platform::pointer<char>(piece.src), piece.bytes); }
GPUNETIO_DEVICE void clear(uint64_t address, uint32_t bytes) { memset(platform::pointer<char>(address), 0, bytes); }
#else
constexpr uint32_t kLoads = 8, kPieceBytes = 32 * kLoads * sizeof(platform::Words4);

// By a warp, in one trip over the bus. A payload is seldom aligned, and the aligned words around it are in its pages.
inline GPUNETIO_OUTLINED void copy_piece(Transfer piece) {
    using namespace platform;
    const Share lanes{lane(), 32};
    if (piece.dst % sizeof(Words4)) return void(detail::copy_any(NeverFails{}, piece, lanes));
    const unsigned skew = piece.src % sizeof(Words4), words = piece.bytes / sizeof(Words4);
    const unsigned tail = words * sizeof(Words4) + lanes.rank;
    const uint8_t last = tail < piece.bytes ? pointer<const uint8_t>(piece.src)[tail] : 0;
    detail::copy_round<kLoads>(pointer<Words4>(piece.dst), pointer<const Words4>(piece.src - skew), words, lanes, [skew](auto* at) {
        return detail::straddle(load_words(at), load_words(at + (skew != 0)), skew);
    });
    if (tail < piece.bytes) pointer<uint8_t>(piece.dst)[tail] = last;
}

// By a warp.
GPUNETIO_DEVICE void clear(uint64_t address, uint32_t bytes) {
    using namespace platform;
    const uint32_t wide = address % sizeof(Words4) ? 0 : bytes / sizeof(Words4);
    for (uint32_t at = lane(); at < wide; at += 32) store_words(pointer<Words4>(address) + at, {});
    for (uint32_t at = wide * sizeof(Words4) + lane(); at < bytes; at += 32) pointer<uint8_t>(address)[at] = 0;
}
#endif

GPUNETIO_DEVICE void copy_pieces(Transfer whole, uint32_t first, uint32_t end) {
    for (uint32_t at = first * kPieceBytes; at < whole.bytes && at < end * kPieceBytes; at += kPieceBytes)
        copy_piece({whole.dst + at, whole.src + at, whole.bytes - at < kPieceBytes ? whole.bytes - at : kPieceBytes});
}

class Intake {
public:
    GPUNETIO_DEVICE Intake(eth::Receiver rx, uint64_t copies)
        : queue_(rx.raw), copies_(*platform::pointer<gpunetio_stream_copies>(copies)) {}

    // By one thread.
    GPUNETIO_DEVICE Backlog look(uint32_t flags) const {
        Backlog backlog{};
        eth::detail::visit_inbox(queue_, [&](auto* inbox, Control) { backlog = inbox->look(flags & GPUNETIO_STREAM_STOPS); });
        return backlog;
    }

    GPUNETIO_DEVICE eth::Packet packet(uint64_t index) const {
        eth::Packet packet;
        eth::detail::visit_inbox(queue_, [&](auto* inbox, Control) { packet = {inbox->frame(index), index}; });
        return packet;
    }

    // Of the round's packet `i`. One of no bytes copies nothing.
    GPUNETIO_DEVICE Transfer& transfer(uint32_t i) const { return reinterpret_cast<Transfer*>(copies_.transfers)[i]; }

    // By the whole block, after a barrier. It copies and releases the round's first packets, or else leaves that to
    // `copy_by_grid` and gives false.
    GPUNETIO_DEVICE bool copy_by_block(uint64_t first, uint32_t count, uint32_t longest, uint64_t bytes) const {
        if (bytes > kMostBytesForABlock) {
            if (threadIdx.x == 0) copies_.first = first, copies_.count = count, copies_.longest = longest;
            return false;
        }
        copy(count, longest, warp_in_block());
        __syncthreads();
        if (threadIdx.x == 0 && count) release(first, count);
        return true;
    }

    GPUNETIO_DEVICE void copy_by_grid() const {
        copy(copies_.count, copies_.longest, warp_in_grid());
        __syncthreads();
        // Releases this block's reads of the packets to the last, which acquires them all.
        if (threadIdx.x || platform::fetch_add_acq_rel(&copies_.finished, 1) + 1 < gridDim.x) return;
        copies_.finished = 0;
        release(copies_.first, copies_.count);
    }

    // By one thread, once every packet is released: a source that ended badly fails its receiver.
    GPUNETIO_DEVICE void note_end() const {
        eth::detail::visit_inbox(queue_, [&](auto* inbox, Control control) { inbox->status(control); });
    }

private:
    GPUNETIO_DEVICE void copy(uint32_t count, uint32_t longest, Share warp) const {
        const uint32_t pieces = (longest + kPieceBytes - 1) / kPieceBytes;
        for (uint32_t item = warp.rank; item < count * pieces; item += warp.members)
            copy_pieces(transfer(item / pieces), item % pieces, item % pieces + 1);
    }

    GPUNETIO_DEVICE void release(uint64_t first, uint32_t count) const {
        eth::detail::visit_inbox(queue_, [&](auto* inbox, Control) { inbox->consume(first, count); });
    }

    gpunetio_queue queue_;
    gpunetio_stream_copies& copies_;
};

}  // namespace gpunetio::stream
