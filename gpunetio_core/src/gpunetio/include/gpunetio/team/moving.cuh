// How a block copies and reduces many ranges at once. Each thread has a load from eight of them in flight, since a
// block that waited for one range at a time would spend its time on memory's latency.
#pragma once

#include <gpunetio/copy.cuh>
#include <gpunetio/team/links.cuh>
#include <gpunetio/team/vectors.cuh>

namespace gpunetio::teams {

using platform::Words4;

constexpr unsigned kAtOnce = 8, kWide = sizeof(Words4);
constexpr unsigned kGrain = 256;  // slots, and ranges' starts within a tensor, are multiples of it

struct Ranges {
    Transfer copies[kAtOnce];
    uint64_t operands[GPUNETIO_TEAM_CACHED_ROUTES];
};

GPUNETIO_DEVICE Ranges& ranges() {
    __shared__ Ranges shared;
    return shared;
}

// Stands for a queue in a copy that is too short to need aborting.
struct Unwatched {
    GPUNETIO_DEVICE bool has_failed() const { return false; }
    GPUNETIO_DEVICE void note_progress() const {}
};

inline GPUNETIO_OUTLINED void copy_listed() {
    const Share share = block_share();
    const Transfer* const copies = ranges().copies;
#ifdef GPUNETIO_CPU
    if (share.members == 1) {
        for (unsigned i = 0; i < kAtOnce; ++i)
            if (copies[i].bytes) memcpy(platform::pointer<char>(copies[i].dst), platform::pointer<char>(copies[i].src), copies[i].bytes);
        return;
    }
#endif
    unsigned wide[kAtOnce], longest = 0, uneven = 0;
#pragma unroll
    for (unsigned i = 0; i < kAtOnce; ++i) {
        wide[i] = (copies[i].dst | copies[i].src) % kWide ? 0 : unsigned(copies[i].bytes) / kWide;
        longest = wide[i] > longest ? wide[i] : longest;
        uneven |= unsigned(wide[i] * kWide != copies[i].bytes) << i;
    }
#pragma unroll 1
    for (unsigned at = share.rank; at < longest; at += share.members) {
        Words4 words[kAtOnce] = {};
#pragma unroll
        for (unsigned i = 0; i < kAtOnce; ++i)
            if (at < wide[i]) words[i] = platform::load_words(platform::pointer<const Words4>(copies[i].src) + at);
#pragma unroll
        for (unsigned i = 0; i < kAtOnce; ++i)
            if (at < wide[i]) platform::store_words(platform::pointer<Words4>(copies[i].dst) + at, words[i]);
    }
#pragma unroll 1
    for (; uneven; uneven &= uneven - 1) {
        const auto [dst, src, bytes] = copies[__ffs(uneven) - 1];
        const uint64_t done = (dst | src) % kWide ? 0 : bytes - bytes % kWide;
        detail::copy_any(Unwatched{}, {dst + done, src + done, bytes - done}, share);
    }
}

// By the whole block: `count` copies, each of a slot's size at most. Few are cut up, so that there are still eight.
template <class Describe>
GPUNETIO_DEVICE void copy_ranges(unsigned count, Describe describe) {
    const unsigned cuts = count == 1 ? 3 : count == 2 ? 2 : count <= 4;
#pragma unroll 1
    for (unsigned first = 0; first < count; first += kAtOnce) {
        each_index(kAtOnce, [&](unsigned entry) {
            const unsigned index = first + (entry >> cuts);
            const Transfer whole = index < count ? describe(index) : Transfer{};
            const unsigned bytes = unsigned(whole.bytes), each = ((bytes >> cuts) + kGrain) / kGrain * kGrain;
            const unsigned begin = least((entry & ((1u << cuts) - 1)) * each, bytes);
            ranges().copies[entry] = {whole.dst + begin, whole.src + begin, least(each, bytes - begin)};
        });
        __syncthreads();
        copy_listed();
        __syncthreads();  // any thread may now read or put the copies, and list others
    }
}

// Everything is aligned to 16 bytes, and may be read and written up to the next multiple of that.
inline GPUNETIO_OUTLINED void reduce_listed(uint64_t target, const uint64_t* operands, unsigned count, unsigned bytes,
                                            unsigned type, Reduce op, unsigned divisor) {
    const Share share = block_share();
#ifdef GPUNETIO_CPU
    if (share.members == 1 && vectors::reduce(target, operands, count, bytes, type, op, divisor)) return;
#endif
    with_reduction(type, op, [&](auto reduction) {
        constexpr unsigned kBatch = decltype(reduction)::kIsInline ? kAtOnce : 2;
#pragma unroll 1
        for (unsigned at = share.rank * kWide; at < bytes; at += share.members * kWide) {
            WideTotal total = {};
#pragma unroll 1
            for (unsigned first = 0; first < count; first += kBatch) {
                Words4 loaded[kBatch] = {};
#pragma unroll
                for (unsigned i = 0; i < kBatch; ++i)
                    if (first + i < count) loaded[i] = platform::load_words(platform::pointer<const Words4>(operands[first + i] + at));
#pragma unroll
                for (unsigned i = 0; i < kBatch; ++i)
                    if (first + i < count) total.fold(reduction, loaded[i], !i && !first);
            }
            platform::store_words(platform::pointer<Words4>(target + at), total.finish(reduction, divisor));
        }
    });
}

}  // namespace gpunetio::teams
