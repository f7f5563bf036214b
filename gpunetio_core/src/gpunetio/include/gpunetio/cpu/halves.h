// What NVIDIA's headers define for a 16-bit float only in device code. They give the types and the rest.
#pragma once

#include <gpunetio/cpu/rounding.h>

namespace gpunetio::cpu {

// a * b + c, with its last bit set if it is inexact, so that rounding it again to fewer bits is as good as rounding once.
inline double fused_to_odd(double a, double b, double c) {
    const double down = __fma_rd(a, b, c), up = __fma_ru(a, b, c);
    return down == up ? up : __double_as_longlong(down) & 1 ? down : up;
}

inline float relu(float x) { return x <= 0 ? 0 : x; }

}  // namespace gpunetio::cpu

#define GPUNETIO_HALF_FUNCTION(name, Half, Pair, from_float, result)            \
    inline Half h##name(Half half_value) {                                      \
        const float x = __high2float(Pair(half_value, half_value));             \
        return from_float(result);                                              \
    }                                                                           \
    inline Pair h2##name(Pair pair) { return Pair(h##name(pair.x), h##name(pair.y)); }

#define GPUNETIO_HALF_FMA(suffix, Half, Pair, result)                                    \
    inline Half __hfma##suffix(Half first, Half second, Half third) { return result; }   \
    inline Pair __hfma2##suffix(Pair first, Pair second, Pair third) {                   \
        return Pair(__hfma##suffix(first.x, second.x, third.x), __hfma##suffix(first.y, second.y, third.y)); \
    }

// Where NVIDIA has one of these for the host, its plain function wins over the template.
#define GPUNETIO_HALF_CONVERSION(suffix, mode, Half, half, name, Integer)                   \
    GPUNETIO_BUILT_IN Integer __##half##2##name##_##suffix(Half from) {                     \
        return gpunetio::cpu::to_integer<Integer>(__##half##2float(from), mode);            \
    }                                                                                       \
    GPUNETIO_BUILT_IN Half __##name##2##half##_##suffix(Integer from) {                     \
        return __float2##half##_##suffix(gpunetio::cpu::narrow<float>(from, mode));         \
    }

#define GPUNETIO_HALVES(Half, Pair, half)                                                                      \
    GPUNETIO_EACH_ROUNDING(GPUNETIO_HALF_CONVERSION, Half, half, short, short)                                 \
    GPUNETIO_EACH_ROUNDING(GPUNETIO_HALF_CONVERSION, Half, half, ushort, unsigned short)                       \
    GPUNETIO_EACH_ROUNDING(GPUNETIO_HALF_CONVERSION, Half, half, int, int)                                     \
    GPUNETIO_EACH_ROUNDING(GPUNETIO_HALF_CONVERSION, Half, half, uint, unsigned)                               \
    GPUNETIO_EACH_ROUNDING(GPUNETIO_HALF_CONVERSION, Half, half, ll, long long)                                \
    GPUNETIO_EACH_ROUNDING(GPUNETIO_HALF_CONVERSION, Half, half, ull, unsigned long long)                      \
    GPUNETIO_HALF_FUNCTION(ceil, Half, Pair, __float2##half, ceilf(x))                                         \
    GPUNETIO_HALF_FUNCTION(floor, Half, Pair, __float2##half, floorf(x))                                       \
    GPUNETIO_HALF_FUNCTION(trunc, Half, Pair, __float2##half, truncf(x))                                       \
    GPUNETIO_HALF_FUNCTION(rint, Half, Pair, __float2##half, rintf(x))                                         \
    GPUNETIO_HALF_FUNCTION(sqrt, Half, Pair, __float2##half, sqrtf(x))                                         \
    GPUNETIO_HALF_FUNCTION(rsqrt, Half, Pair, __float2##half, rsqrtf(x))                                       \
    GPUNETIO_HALF_FUNCTION(rcp, Half, Pair, __float2##half, 1 / x)                                             \
    GPUNETIO_HALF_FUNCTION(exp, Half, Pair, __float2##half, expf(x))                                           \
    GPUNETIO_HALF_FUNCTION(exp2, Half, Pair, __float2##half, exp2f(x))                                         \
    GPUNETIO_HALF_FUNCTION(exp10, Half, Pair, __float2##half, exp10f(x))                                       \
    GPUNETIO_HALF_FUNCTION(log, Half, Pair, __float2##half, logf(x))                                           \
    GPUNETIO_HALF_FUNCTION(log2, Half, Pair, __float2##half, log2f(x))                                         \
    GPUNETIO_HALF_FUNCTION(log10, Half, Pair, __float2##half, log10f(x))                                       \
    GPUNETIO_HALF_FUNCTION(sin, Half, Pair, __float2##half, sinf(x))                                           \
    GPUNETIO_HALF_FUNCTION(cos, Half, Pair, __float2##half, cosf(x))                                           \
    GPUNETIO_HALF_FUNCTION(tanh, Half, Pair, __float2##half, tanhf(x))                                         \
    GPUNETIO_HALF_FUNCTION(tanh_approx, Half, Pair, __float2##half, tanhf(x))                                  \
    GPUNETIO_HALF_FMA(, Half, Pair,                                                                            \
        __double2##half(gpunetio::cpu::fused_to_odd(__##half##2float(first), __##half##2float(second), __##half##2float(third)))) \
    GPUNETIO_HALF_FMA(_sat, Half, Pair, __float2##half(__saturatef(__##half##2float(__hfma(first, second, third))))) \
    GPUNETIO_HALF_FMA(_relu, Half, Pair, __float2##half(gpunetio::cpu::relu(__##half##2float(__hfma(first, second, third))))) \
    inline Pair __hcmadd(Pair first, Pair second, Pair third) {                                                \
        return Pair(__hfma(__hneg(first.y), second.y, __hfma(first.x, second.x, third.x)),                     \
                    __hfma(first.y, second.x, __hfma(first.x, second.y, third.y)));                            \
    }                                                                                                          \
    inline Half atomicAdd(Half* at, Half added) {                                                              \
        return gpunetio::cpu::update(at, [=](Half old) { return __hadd(old, added); });                        \
    }                                                                                                          \
    inline Pair atomicAdd(Pair* at, Pair added) { return Pair(atomicAdd(&at->x, added.x), atomicAdd(&at->y, added.y)); }
