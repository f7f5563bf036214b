// The functions that CUDA adds to <math.h>. They are at least as accurate as a GPU's, but not equal to the last bit.
#pragma once

#include <gpunetio/cpu/runtime.h>
#include <math.h>

namespace gpunetio::cpu {

constexpr long double kPi = 3.141592653589793238462643383279502884L, kRootPi = 1.772453850905516027298167483341145183L;
constexpr int kNewtonSteps = 8;

// Whole and half turns come out exactly.
inline long double sin_pi(long double x) {
    x = remainderl(x, 2);
    return sinl(kPi * (fabsl(x) <= 0.5L ? x : copysignl(1 - fabsl(x), x)));
}
inline long double cos_pi(long double x) { return sinl(kPi * (0.5L - fabsl(remainderl(x, 2)))); }

inline long double scaled_erfc(long double x) {
    if (x < 100) return expl(x * x) * erfcl(x);
    const long double step = 1 / (2 * x * x);  // beyond that exp overflows, and the asymptotic series is enough
    return (1 - step * (1 - 3 * step * (1 - 5 * step))) / (x * kRootPi);
}

inline long double inverse_erf_near_zero(long double y) {
    long double x = y;
    for (int step = 0; step < kNewtonSteps; ++step) x -= (erfl(x) - y) * expl(x * x) * kRootPi / 2;
    return x;
}
inline long double inverse_erfc(long double y) {
    if (y > 1.5L) return -inverse_erfc(2 - y);
    if (y >= 0.5L) return inverse_erf_near_zero(1 - y);
    long double x = sqrtl(-logl(y));
    // On the logarithm, which is concave, so that the steps never overshoot.
    for (int step = 0; y > 0 && step < kNewtonSteps; ++step) x += logl(erfcl(x) / y) * scaled_erfc(x) * kRootPi / 2;
    return x;
}
inline long double inverse_erf(long double y) {
    return fabsl(y) <= 0.5L ? inverse_erf_near_zero(y) : copysignl(inverse_erfc(1 - fabsl(y)), y);
}

}  // namespace gpunetio::cpu

#define GPUNETIO_MATHS(Real, f)                                                                                          \
    GPUNETIO_BUILT_IN Real sinpi##f(Real x) { return gpunetio::cpu::sin_pi(x); }                                         \
    GPUNETIO_BUILT_IN Real cospi##f(Real x) { return gpunetio::cpu::cos_pi(x); }                                         \
    GPUNETIO_BUILT_IN void sincospi##f(Real x, Real* sine, Real* cosine) { *sine = sinpi##f(x), *cosine = cospi##f(x); } \
    GPUNETIO_BUILT_IN Real rsqrt##f(Real x) { return 1 / sqrt(double(x)); }                                              \
    GPUNETIO_BUILT_IN Real rcbrt##f(Real x) { return 1 / cbrtl(x); }                                                     \
    GPUNETIO_BUILT_IN Real rhypot##f(Real a, Real b) { return 1 / hypotl(a, b); }                                        \
    GPUNETIO_BUILT_IN Real norm3d##f(Real a, Real b, Real c) { return hypotl(hypotl(a, b), c); }                         \
    GPUNETIO_BUILT_IN Real rnorm3d##f(Real a, Real b, Real c) { return 1 / hypotl(hypotl(a, b), c); }                    \
    GPUNETIO_BUILT_IN Real norm4d##f(Real a, Real b, Real c, Real d) { return hypotl(hypotl(a, b), hypotl(c, d)); }      \
    GPUNETIO_BUILT_IN Real rnorm4d##f(Real a, Real b, Real c, Real d) { return 1 / hypotl(hypotl(a, b), hypotl(c, d)); } \
    GPUNETIO_BUILT_IN Real erfcx##f(Real x) { return gpunetio::cpu::scaled_erfc(x); }                                    \
    GPUNETIO_BUILT_IN Real erfinv##f(Real y) { return gpunetio::cpu::inverse_erf(y); }                                   \
    GPUNETIO_BUILT_IN Real erfcinv##f(Real y) { return gpunetio::cpu::inverse_erfc(y); }                                 \
    GPUNETIO_BUILT_IN Real normcdf##f(Real x) { return erfcl(-x / sqrtl(2)) / 2; }                                       \
    GPUNETIO_BUILT_IN Real normcdfinv##f(Real y) { return -sqrtl(2) * gpunetio::cpu::inverse_erfc(2.0L * y); }
GPUNETIO_MATHS(float, f)
GPUNETIO_MATHS(double, )
#undef GPUNETIO_MATHS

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

GPUNETIO_BUILT_IN float __saturatef(float x) { return x > 0 ? fminf(x, 1) : 0; }
GPUNETIO_BUILT_IN float fdividef(float x, float y) { return x / y; }
GPUNETIO_BUILT_IN float __fdividef(float x, float y) { return x / y; }

// Macros, because the C library declares these names for its own use.
#define __expf expf
#define __exp10f exp10f
#define __logf logf
#define __log2f log2f
#define __log10f log10f
#define __powf powf
#define __sinf sinf
#define __cosf cosf
#define __tanf tanf
#define __tanhf tanhf
#define __sincosf sincosf
