// Outside the kernels' own code, so that no thread is pre-empted while the rounding mode is changed.
#include <gpunetio/cpu/runtime.h>

#include <cfenv>
#include <cmath>

namespace {

template <class Real>
Real rounded(gpunetio_cpu_operation operation, gpunetio_cpu_rounding mode, Real first, Real second, Real third) {
    static constexpr int kModes[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
    volatile Real a = first, b = second, c = third, result;  // keeps the arithmetic between the changes of mode
    if (mode != GPUNETIO_CPU_NEAREST) std::fesetround(kModes[mode]);
    switch (operation) {
        case GPUNETIO_CPU_FMA: result = std::fma(a, b, c); break;
        case GPUNETIO_CPU_MUL: result = a * b; break;
        case GPUNETIO_CPU_DIV: result = a / b; break;
        case GPUNETIO_CPU_SQRT: result = std::sqrt(a); break;
    }
    if (mode != GPUNETIO_CPU_NEAREST) std::fesetround(FE_TONEAREST);
    return result;
}

}  // namespace

float gpunetio_cpu_round_float(gpunetio_cpu_operation operation, gpunetio_cpu_rounding mode, float a, float b, float c) {
    return rounded(operation, mode, a, b, c);
}

double gpunetio_cpu_round_double(gpunetio_cpu_operation operation, gpunetio_cpu_rounding mode, double a, double b, double c) {
    return rounded(operation, mode, a, b, c);
}
