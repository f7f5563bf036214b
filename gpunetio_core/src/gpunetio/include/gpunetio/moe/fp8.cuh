// The cast to float8_e4m3fn, with a scale for each group of channels. Both executors give the same bits.
#pragma once

#include <gpunetio/moe/rows.cuh>

namespace gpunetio::moe::fp8 {

constexpr float kLargest = 448, kLeastMagnitude = 1e-4f;
constexpr unsigned kGroupVectors = GPUNETIO_MOE_GROUP / kChannels;

// To the nearest, with ties to even. What is too large becomes the largest.
GPUNETIO_DEVICE uint32_t encode_pair(float low, float high) {
#if __CUDA_ARCH__ >= 890
    uint16_t pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
#else
    const auto encode = [](float value) -> uint32_t {
        constexpr uint32_t kNaN = 0x7f, kBiasGap = (127 - 7) << 23;
        if (value != value) return kNaN;
        const float size = fminf(fabsf(value), kLargest);
        const uint32_t sign = __float_as_uint(value) >> 24 & 0x80;
        return sign | (size < 0x1p-6f ? uint32_t(__float2int_rn(size * 0x1p9f)) : detail::shift_to_nearest_even(__float_as_uint(size) - kBiasGap, 20));
    };
    return encode(low) | encode(high) << 8;
#endif
}

GPUNETIO_DEVICE float magnitude(const Floats& floats) {
    float most = kLeastMagnitude;
#pragma unroll
    for (const float value : floats.values) most = fmaxf(most, fabsf(value));
    return most;
}

struct Scale {
    float stored, applied;  // each the other's inverse

    GPUNETIO_DEVICE Scale(float magnitude, bool is_power_of_two) {
        constexpr uint32_t kFraction = (1 << 23) - 1;
        stored = platform::divide(magnitude, kLargest);
        if (is_power_of_two) stored = __uint_as_float((__float_as_uint(stored) + kFraction) & ~kFraction);
        applied = is_power_of_two ? platform::divide(1, stored) : platform::divide(kLargest, magnitude);
    }
};

GPUNETIO_DEVICE uint2 encode(const Floats& floats, float factor) {
    const auto pair = [&](unsigned i) { return encode_pair(platform::multiply(floats.values[2 * i], factor), platform::multiply(floats.values[2 * i + 1], factor)); };
    return {pair(0) | pair(1) << 16, pair(2) | pair(3) << 16};
}

#ifndef GPUNETIO_CPU
// By a whole warp, of which each half has a group.
GPUNETIO_DEVICE float most_in_group(float magnitude) {
#pragma unroll
    for (unsigned step = 1; step < kGroupVectors; step *= 2) magnitude = fmaxf(magnitude, __shfl_xor_sync(~0u, magnitude, step));
    return magnitude;
}
#endif

// By a whole warp.
template <class Half>
GPUNETIO_DEVICE void cast_piece(const Vector* row, unsigned vectors, unsigned piece, bool is_power_of_two, uint2* bytes, float* scales) {
#ifdef GPUNETIO_CPU
    for (unsigned first = piece * kPiece + lane() * kGroupVectors; first < least(vectors, (piece + 1) * kPiece); first += lanes() * kGroupVectors) {
        float most = 0;
        for (unsigned i = first; i < first + kGroupVectors; ++i) most = fmaxf(most, magnitude(widen<Half>(row[i])));
        const Scale scale(most, is_power_of_two);
        for (unsigned i = first; i < first + kGroupVectors; ++i) bytes[i] = encode(widen<Half>(row[i]), scale.applied);
        scales[first / kGroupVectors] = scale.stored;
    }
#else
    // Half a warp holds kLoads groups. Its lanes each work out one group's scale, since divisions are slow.
    load_piece(row, vectors, piece, [&](const Loaded& loaded) {
        const unsigned turn = lane() % kLoads;
        float own = 0;
#pragma unroll
        for (unsigned i = 0; i < kLoads; ++i)
            if (const float most = most_in_group(magnitude(widen<Half>(loaded.vectors[i]))); i == turn) own = most;
        const Scale scale(own, is_power_of_two);
        if (lane() % kGroupVectors < kLoads && loaded.index(turn) < loaded.end) scales[loaded.index(turn) / kGroupVectors] = scale.stored;
#pragma unroll
        for (unsigned i = 0; i < kLoads; ++i) {
            const uint2 encoded = encode(widen<Half>(loaded.vectors[i]), __shfl_sync(~0u, scale.applied, i, kGroupVectors));
            if (loaded.index(i) < loaded.end) bytes[loaded.index(i)] = encoded;
        }
    });
#endif
}

}  // namespace gpunetio::moe::fp8
