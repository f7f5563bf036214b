// Shares a transfer of pages among a grid's threads, for any family's queue.
#pragma once

#include <gpunetio/copy.cuh>
#include <gpunetio/pages/checking.cuh>

namespace gpunetio::pages {

// Bytes of one array at each end.
struct Piece {
    uint64_t dst, src, bytes, array;
};

// Each lane looks one piece up, so that a trip to lists in host memory serves many. Then the whole warp calls
// `move(lanes, mine)`, and stops if that gives false.
template <class Queue, class Move>
GPUNETIO_DEVICE void in_batches(const Plan& plan, const Queue& queue, Move move) {
    const gpunetio_page_shape& shape = plan.shape;
    const Lanes lanes = Lanes::warp();
    const uint64_t in_span = plan.count * shape.pieces, total = in_span * shape.span_count;
    const uint64_t in_block = (blockDim.x + 31) / 32, warp = threadIdx.x / 32 * gridDim.x + blockIdx.x;
    for (uint64_t first = warp * plan.batch; first < total; first += in_block * gridDim.x * plan.batch) {
        Piece mine = {};
        if (const uint64_t number = first + lanes.rank(); lanes.rank() < plan.batch && number < total) {
            const gpunetio_page_span span = plan.span(number / in_span);
            const uint64_t i = number % in_span / shape.pieces, at = number % shape.pieces * shape.piece_bytes;
            const uint64_t left = detail::remaining(at, span.bytes);
            mine = {span.dst_offset + plan.dst(i) * span.dst_stride + at, span.src_offset + plan.src(i) * span.src_stride + at,
                    left < shape.piece_bytes ? left : shape.piece_bytes, span.array};
        }
        if (!lanes.all(queue.status() == Status::ok) || !move(lanes, mine)) return;
    }
}

// Where kernels copy. `post(piece)` is called by a whole warp.
template <class Queue, class PostPiece>
GPUNETIO_DEVICE void post_by_warps(const Plan& plan, const Queue& queue, PostPiece post) {
    in_batches(plan, queue, [&](Lanes lanes, Piece mine) {
        for (unsigned lane = 0; lane < plan.batch; ++lane)
            if (const Piece piece = lanes.from_lane(lane, mine); piece.bytes && post(piece).was_refused()) return false;
        return true;
    });
}

// A piece is short enough to need no look at its queue.
struct Unwatched {
    static GPUNETIO_DEVICE bool has_failed() { return false; }
    static GPUNETIO_DEVICE void note_progress() {}
};

// Copies the first `batch` lanes' transfers, of up to `longest` bytes, with no check and no fence. The bus is full only
// while every lane has many loads under way, so parts of the warp take a short transfer each.
inline GPUNETIO_OUTLINED void copy_batch(Lanes lanes, Transfer mine, unsigned batch, uint64_t longest) {
    using namespace platform;
    constexpr unsigned kLoads = 8, kFewestMembers = 8;  // those cover 128 B, which is one request on the bus
    if (!lanes.all((mine.dst | mine.src | mine.bytes) % sizeof(Words4) == 0)) {
        for (unsigned lane = 0; lane < batch; ++lane)
            detail::copy_any(Unwatched{}, lanes.from_lane(lane, mine), {lanes.rank(), lanes.count()});
        return;
    }
    unsigned members = lanes.count();
    while (members > kFewestMembers && longest <= members / 2 * kLoads * sizeof(Words4)) members /= 2;
    for (unsigned first = 0; first < batch; first += lanes.count() / members) {
        const auto [dst, src, bytes] = lanes.from_lane(first + lanes.rank() / members, mine);
        detail::copy_words<kLoads>(Unwatched{}, pointer<Words4>(dst), pointer<const Words4>(src), bytes / sizeof(Words4),
                                   {lanes.rank() % members, members}, [](auto* at) { return load_words(at); });
    }
}

// Where a NIC or a host thread copies. `post(piece)` is called by one thread, for a run of neighbouring pages.
template <class Queue, class PostPiece>
GPUNETIO_DEVICE void post_runs(const Plan& plan, const Queue& queue, PostPiece post) {
    const uint64_t total = plan.count * plan.shape.span_count;
    if (queue.status() != Status::ok) return;
    for (uint64_t number = blockIdx.x * blockDim.x + threadIdx.x; number < total; number += gridDim.x * blockDim.x) {
        const gpunetio_page_span span = plan.span(number / plan.count);
        const bool has_no_gaps = span.dst_stride == span.bytes && span.src_stride == span.bytes;
        auto continues = [&](uint64_t i) {
            return has_no_gaps && i % plan.shape.longest_run && plan.dst(i) == plan.dst(i - 1) + 1 &&
                   plan.src(i) == plan.src(i - 1) + 1;
        };
        const uint64_t first = number % plan.count;
        if (continues(first)) continue;
        uint64_t end = first + 1;
        while (end < plan.count && continues(end)) ++end;
        const Piece piece{span.dst_offset + plan.dst(first) * span.dst_stride, span.src_offset + plan.src(first) * span.src_stride,
                          (end - first) * span.bytes, span.array};
        if (post(piece).was_refused()) return;
    }
}

// Every thread of the grid calls it after its posts. True in the last block, once every page has arrived.
template <class Queue>
GPUNETIO_DEVICE bool finish(const Plan& plan, const Queue& queue) {
    using namespace platform;
    const Group block(Scope::block);
    gpunetio_page_scratch* const state = plan.state();
    block.sync();
    return block.led([&] {
        fence<platform::system>();  // what this block has copied comes before the last block's signal
        if (fetch_add_acq_rel(&state->finished, 1) + 1 < gridDim.x) return false;
        const bool was_sound = !load<gpu>(&state->fault);
        prepare_next_launch(plan);
        return was_sound && queue.flush() == Status::ok;
    });
}

}  // namespace gpunetio::pages
