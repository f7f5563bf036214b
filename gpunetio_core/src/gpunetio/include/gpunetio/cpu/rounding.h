// Arithmetic and conversions that name their rounding, as __fadd_rz and __float2int_rn do.
#pragma once

#include <gpunetio/cpu/runtime.h>
#include <math.h>

namespace gpunetio::cpu {

// A long double holds every argument exactly.
template <class To>
To narrow(long double exact, gpunetio_cpu_rounding mode) {
    const To nearest = To(exact);
    const bool is_down = mode == GPUNETIO_CPU_DOWN || (mode == GPUNETIO_CPU_TO_ZERO && exact > 0);
    if (mode == GPUNETIO_CPU_NEAREST || !(is_down ? nearest > exact : nearest < exact)) return nearest;
    return nextafter(nearest, To(is_down ? -INFINITY : INFINITY));
}

// Saturates, as a GPU does.
template <class To, class From>
To to_integer(From x, gpunetio_cpu_rounding mode) {
    constexpr bool is_signed = To(-1) < 0;
    constexpr To top_bit = To(1ull << (8 * sizeof(To) - 1)), lowest = is_signed ? top_bit : 0, highest = To(~lowest);
    if (x != x) return sizeof(To) == 8 || sizeof(From) == 8 ? top_bit : 0;
    x = mode == GPUNETIO_CPU_NEAREST ? rint(x) : mode == GPUNETIO_CPU_DOWN ? floor(x) : mode == GPUNETIO_CPU_UP ? ceil(x) : trunc(x);
    return x <= From(lowest) ? lowest : x >= From(highest) ? highest : To(x);
}

}  // namespace gpunetio::cpu

#define GPUNETIO_EACH_ROUNDING(define, ...)        \
    define(rn, GPUNETIO_CPU_NEAREST, __VA_ARGS__)  \
    define(rz, GPUNETIO_CPU_TO_ZERO, __VA_ARGS__)  \
    define(rd, GPUNETIO_CPU_DOWN, __VA_ARGS__)     \
    define(ru, GPUNETIO_CPU_UP, __VA_ARGS__)

#define GPUNETIO_OPERATIONS(suffix, mode, Real, letter, fused, rounded)                                                   \
    GPUNETIO_BUILT_IN Real __##letter##add_##suffix(Real a, Real b) { return rounded(GPUNETIO_CPU_FMA, mode, a, 1, b); }  \
    GPUNETIO_BUILT_IN Real __##letter##sub_##suffix(Real a, Real b) { return rounded(GPUNETIO_CPU_FMA, mode, b, -1, a); } \
    GPUNETIO_BUILT_IN Real __##letter##mul_##suffix(Real a, Real b) { return rounded(GPUNETIO_CPU_MUL, mode, a, b, 0); }  \
    GPUNETIO_BUILT_IN Real __##letter##div_##suffix(Real a, Real b) { return rounded(GPUNETIO_CPU_DIV, mode, a, b, 0); }  \
    GPUNETIO_BUILT_IN Real __##letter##rcp_##suffix(Real a) { return rounded(GPUNETIO_CPU_DIV, mode, 1, a, 0); }          \
    GPUNETIO_BUILT_IN Real __##letter##sqrt_##suffix(Real a) { return rounded(GPUNETIO_CPU_SQRT, mode, a, 0, 0); }        \
    GPUNETIO_BUILT_IN Real __##fused##_##suffix(Real a, Real b, Real c) { return rounded(GPUNETIO_CPU_FMA, mode, a, b, c); }
GPUNETIO_EACH_ROUNDING(GPUNETIO_OPERATIONS, float, f, fmaf, gpunetio_cpu_round_float)
GPUNETIO_EACH_ROUNDING(GPUNETIO_OPERATIONS, double, d, fma, gpunetio_cpu_round_double)
#undef GPUNETIO_OPERATIONS

#define GPUNETIO_CONVERSION(suffix, mode, name, how, From, To) \
    GPUNETIO_BUILT_IN To __##name##_##suffix(From x) { return gpunetio::cpu::how<To>(x, mode); }
#define GPUNETIO_CONVERSIONS(name, Integer)                                                    \
    GPUNETIO_EACH_ROUNDING(GPUNETIO_CONVERSION, float2##name, to_integer, float, Integer)      \
    GPUNETIO_EACH_ROUNDING(GPUNETIO_CONVERSION, double2##name, to_integer, double, Integer)    \
    GPUNETIO_EACH_ROUNDING(GPUNETIO_CONVERSION, name##2float, narrow, Integer, float)
GPUNETIO_CONVERSIONS(int, int)
GPUNETIO_CONVERSIONS(uint, unsigned)
GPUNETIO_CONVERSIONS(ll, long long)
GPUNETIO_CONVERSIONS(ull, unsigned long long)
GPUNETIO_EACH_ROUNDING(GPUNETIO_CONVERSION, double2float, narrow, double, float)
GPUNETIO_EACH_ROUNDING(GPUNETIO_CONVERSION, ll2double, narrow, long long, double)
GPUNETIO_EACH_ROUNDING(GPUNETIO_CONVERSION, ull2double, narrow, unsigned long long, double)
#undef GPUNETIO_CONVERSIONS
#undef GPUNETIO_CONVERSION

GPUNETIO_BUILT_IN double __int2double_rn(int x) { return x; }
GPUNETIO_BUILT_IN double __uint2double_rn(unsigned x) { return x; }
GPUNETIO_BUILT_IN float __frsqrt_rn(float x) { return float(1 / sqrtl(x)); }
