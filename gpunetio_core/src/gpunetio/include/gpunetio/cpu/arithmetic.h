// Bit intrinsics, and the maths that CUDA adds to <math.h>.
#pragma once

#include <math.h>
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

// As fmin and fmax do, these pass over a NaN.
template <class A, class B>
constexpr auto min(A a, B b) -> decltype(a + b) {
    using Common = decltype(a + b);
    return Common(b) < Common(a) || a != a ? b : a;
}
template <class A, class B>
constexpr auto max(A a, B b) -> decltype(a + b) {
    using Common = decltype(a + b);
    return Common(b) > Common(a) || a != a ? b : a;
}

// Macros, because the C library declares several of these names for its own use.
#define rsqrtf(x) (1.0f / sqrtf(x))
#define rsqrt(x) (1.0 / sqrt(x))
#define sinpif(x) float(sin(M_PI * (x)))
#define cospif(x) float(cos(M_PI * (x)))
#define __saturatef(x) fminf(fmaxf(x, 0.0f), 1.0f)
#define __fdividef(x, y) (float(x) / float(y))
#define __float2int_rn(x) int(lrintf(x))
#define __fmaf_rn fmaf
#define __expf expf
#define __logf logf
#define __log2f log2f
#define __powf powf
#define __sinf sinf
#define __cosf cosf
#define __sincosf sincosf
