// 16-bit floats that build on both executors, and give the same bits on each. They are for storage: compute in float.
#pragma once

#include <gpunetio/core/platform.cuh>

namespace gpunetio {

namespace detail {

constexpr uint16_t kNaN16 = 0x7fff;  // as a GPU makes it

GPUNETIO_DEVICE uint32_t shift_to_nearest_even(uint32_t bits, unsigned by) {
    return (bits + (1u << (by - 1)) - 1 + (bits >> by & 1)) >> by;
}

}  // namespace detail

struct BFloat16 {
    uint16_t bits;

    BFloat16() = default;
    GPUNETIO_DEVICE explicit BFloat16(float value) {  // nvcc would show an initialiser list to the host's compiler
        bits = value != value ? detail::kNaN16 : uint16_t(detail::shift_to_nearest_even(__float_as_uint(value), 16));
    }
    GPUNETIO_DEVICE operator float() const { return __uint_as_float(uint32_t(bits) << 16); }
};

// IEEE 754's binary16.
struct Float16 {
    uint16_t bits;

    Float16() = default;

#ifndef GPUNETIO_CPU
    GPUNETIO_DEVICE explicit Float16(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
    GPUNETIO_DEVICE operator float() const {
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
        return value;
    }
#else
    explicit Float16(float value) {
        const float size = fabsf(value);
        const uint32_t sign = __float_as_uint(value) >> 16 & 0x8000;
        if (value != value) bits = detail::kNaN16;
        else if (size >= 65520.0f) bits = sign | kInfinity;
        else if (size < 0x1p-14f) bits = sign | lrintf(size * 0x1p24f);
        else bits = sign | detail::shift_to_nearest_even(__float_as_uint(size) - kBiasGap, 13);
    }
    operator float() const {
        const uint32_t rest = bits & 0x7fff;
        const float size = rest > kInfinity    ? NAN
                           : rest == kInfinity ? INFINITY
                           : rest < 0x400      ? rest * 0x1p-24f
                                               : __uint_as_float((rest << 13) + kBiasGap);
        return bits & 0x8000 ? -size : size;
    }

private:
    static constexpr uint32_t kInfinity = 0x7c00, kBiasGap = (127 - 15) << 23;
#endif
};

}  // namespace gpunetio
