// Intrinsics on integers and their bits.
#pragma once

#include <gpunetio/cpu/runtime.h>
#include <stdint.h>

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }

inline unsigned long long __brevll(unsigned long long x) {
    unsigned long long reversed = 0;
    for (int bit = 0; bit < 64; ++bit) reversed = reversed << 1 | (x >> bit & 1);
    return reversed;
}
inline unsigned __brev(unsigned x) { return __brevll(x) >> 32; }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    uint64_t bytes = uint64_t(high) << 32 | low;
    unsigned result = 0;
    for (int i = 0; i < 4; ++i) result |= unsigned(bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
    return result;
}
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned by) {
    return (uint64_t(high) << 32 | low) << (by & 31) >> 32;
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) {
    return (uint64_t(high) << 32 | low) >> (by & 31);
}

inline int __mulhi(int a, int b) { return int64_t(a) * b >> 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }
inline long long __mul64hi(long long a, long long b) { return __int128(a) * b >> 64; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return __uint128_t(a) * b >> 64; }

#define GPUNETIO_REINTERPRET(name, From, To) \
    inline To name(From from) {              \
        To to;                               \
        __builtin_memcpy(&to, &from, sizeof to); \
        return to;                           \
    }
GPUNETIO_REINTERPRET(__float_as_int, float, int)
GPUNETIO_REINTERPRET(__float_as_uint, float, unsigned)
GPUNETIO_REINTERPRET(__int_as_float, int, float)
GPUNETIO_REINTERPRET(__uint_as_float, unsigned, float)
GPUNETIO_REINTERPRET(__double_as_longlong, double, long long)
GPUNETIO_REINTERPRET(__longlong_as_double, long long, double)
#undef GPUNETIO_REINTERPRET

GPUNETIO_BUILT_IN int __double2hiint(double x) { return int(__double_as_longlong(x) >> 32); }
GPUNETIO_BUILT_IN int __double2loint(double x) { return int(__double_as_longlong(x)); }
GPUNETIO_BUILT_IN double __hiloint2double(int high, int low) { return __longlong_as_double(uint64_t(high) << 32 | unsigned(low)); }

GPUNETIO_BUILT_IN unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned by) { return by < 32 ? __funnelshift_l(low, high, by) : low; }
GPUNETIO_BUILT_IN unsigned __funnelshift_rc(unsigned low, unsigned high, unsigned by) { return by < 32 ? __funnelshift_r(low, high, by) : high; }

// The place of the `offset`th set bit from `base` on, downwards if it is negative.
GPUNETIO_BUILT_IN unsigned __fns(unsigned mask, unsigned base, int offset) {
    if (!offset) return base < 32 && mask >> base & 1 ? base : ~0u;
    for (const int step = offset > 0 ? 1 : -1; base < 32; base += step)
        if (mask >> base & 1 && !(offset -= step)) return base;
    return ~0u;
}

GPUNETIO_BUILT_IN int __mul24(int a, int b) { return int(int64_t(int(unsigned(a) << 8) >> 8) * (int(unsigned(b) << 8) >> 8)); }
GPUNETIO_BUILT_IN unsigned __umul24(unsigned a, unsigned b) { return (a & 0xffffff) * (b & 0xffffff); }
GPUNETIO_BUILT_IN int __hadd(int a, int b) { return int((int64_t(a) + b) >> 1); }
GPUNETIO_BUILT_IN int __rhadd(int a, int b) { return int((int64_t(a) + b + 1) >> 1); }
GPUNETIO_BUILT_IN unsigned __uhadd(unsigned a, unsigned b) { return unsigned((uint64_t(a) + b) >> 1); }
GPUNETIO_BUILT_IN unsigned __urhadd(unsigned a, unsigned b) { return unsigned((uint64_t(a) + b + 1) >> 1); }
GPUNETIO_BUILT_IN unsigned __sad(int a, int b, unsigned sum) { return sum + (a > b ? unsigned(a) - b : unsigned(b) - a); }
GPUNETIO_BUILT_IN unsigned __usad(unsigned a, unsigned b, unsigned sum) { return sum + (a > b ? a - b : b - a); }

#define GPUNETIO_EXTREMES(prefix, Integer)                                                \
    GPUNETIO_BUILT_IN Integer prefix##min(Integer a, Integer b) { return a < b ? a : b; } \
    GPUNETIO_BUILT_IN Integer prefix##max(Integer a, Integer b) { return a > b ? a : b; }
GPUNETIO_EXTREMES(u, unsigned)
GPUNETIO_EXTREMES(ll, long long)
GPUNETIO_EXTREMES(ull, unsigned long long)
#undef GPUNETIO_EXTREMES
