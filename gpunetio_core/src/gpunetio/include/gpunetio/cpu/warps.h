// Barriers, shuffles, votes, matches and reductions.
#pragma once

#include <gpunetio/cpu/runtime.h>
#include <string.h>

namespace gpunetio::cpu {

template <class T>
uint64_t to_bits(T value) {
    static_assert(sizeof(T) <= sizeof(uint64_t), "lanes exchange at most 8 bytes");
    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof value);
    return bits;
}

template <class T>
T shuffle(unsigned mask, T value, unsigned source) {
    uint64_t bits = gpunetio_cpu_warp(GPUNETIO_CPU_SHUFFLE, mask, to_bits(value), source);
    memcpy(static_cast<void*>(&value), &bits, sizeof value);
    return value;
}

inline unsigned lane() { return gpunetio_cpu_thread()->lane; }

}  // namespace gpunetio::cpu

inline void __syncthreads() { gpunetio_cpu_barrier(0); }
inline int __syncthreads_count(int vote) { return gpunetio_cpu_barrier(vote).yes; }
inline int __syncthreads_or(int vote) { return gpunetio_cpu_barrier(vote).yes != 0; }
inline int __syncthreads_and(int vote) {
    gpunetio_cpu_votes votes = gpunetio_cpu_barrier(vote);
    return votes.yes == votes.all;
}
inline void __syncwarp(unsigned mask = ~0u) { gpunetio_cpu_warp(GPUNETIO_CPU_SYNC, mask, 0, 0); }
inline void __nanosleep(unsigned ns) { gpunetio_cpu_sleep(ns); }
inline long long clock64() { return gpunetio_cpu_now_ns(); }

// A macro, because the runtime groups lanes by the address that they call from.
#define __activemask() gpunetio_cpu_active_mask()

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
    return gpunetio::cpu::shuffle(mask, value, (gpunetio::cpu::lane() & -width) | (source & (width - 1)));
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = 32) {
    unsigned lane = gpunetio::cpu::lane();
    return gpunetio::cpu::shuffle(mask, value, lane % width >= delta ? lane - delta : lane);
}
template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = 32) {
    unsigned lane = gpunetio::cpu::lane();
    return gpunetio::cpu::shuffle(mask, value, lane % width + delta < unsigned(width) ? lane + delta : lane);
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flip, int width = 32) {
    unsigned lane = gpunetio::cpu::lane(), source = (lane ^ flip) % 32;
    // Lanes may read from earlier groups of `width`, but not from later ones.
    return gpunetio::cpu::shuffle(mask, value, source <= (lane | (width - 1)) ? source : lane);
}

inline unsigned __ballot_sync(unsigned mask, int vote) { return gpunetio_cpu_warp(GPUNETIO_CPU_BALLOT, mask, !!vote, 0); }
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }

template <class T>
unsigned __match_any_sync(unsigned mask, T value) {
    return gpunetio_cpu_warp(GPUNETIO_CPU_MATCH, mask, gpunetio::cpu::to_bits(value), 0);
}
template <class T>
unsigned __match_all_sync(unsigned mask, T value, int* all_equal) {
    unsigned same = __match_any_sync(mask, value);
    *all_equal = same == __ballot_sync(mask, 1);
    return *all_equal ? mask : 0;
}

#define GPUNETIO_REDUCE(name, Integer, result)                                                  \
    GPUNETIO_BUILT_IN Integer __reduce_##name##_sync(unsigned mask, Integer value) {            \
        unsigned rest = __ballot_sync(mask, 1);                                                 \
        Integer all = __shfl_sync(mask, value, __builtin_ctz(rest));                            \
        while (rest &= rest - 1) {                                                              \
            const Integer one = __shfl_sync(mask, value, __builtin_ctz(rest));                  \
            all = result;                                                                       \
        }                                                                                       \
        return all;                                                                             \
    }
GPUNETIO_REDUCE(add, int, int(unsigned(all) + one))
GPUNETIO_REDUCE(min, int, one < all ? one : all)
GPUNETIO_REDUCE(max, int, one > all ? one : all)
GPUNETIO_REDUCE(add, unsigned, all + one)
GPUNETIO_REDUCE(min, unsigned, one < all ? one : all)
GPUNETIO_REDUCE(max, unsigned, one > all ? one : all)
GPUNETIO_REDUCE(and, unsigned, all & one)
GPUNETIO_REDUCE(or, unsigned, all | one)
GPUNETIO_REDUCE(xor, unsigned, all ^ one)
#undef GPUNETIO_REDUCE
