// Reductions by a lone thread of the cpu executor, 16 bytes at a time. They give the bits of arithmetic.cuh.
#pragma once

#include <gpunetio/team/arithmetic.cuh>

#ifdef GPUNETIO_CPU

// These wait for nothing, so they need none of the calls that pre-empt a thread, which would take most of their time.
#ifdef __clang__
#define GPUNETIO_UNINTERRUPTED __attribute__((noinline, no_sanitize("coverage")))
#elif __GNUC__ >= 12
#define GPUNETIO_UNINTERRUPTED __attribute__((noinline, no_sanitize_coverage))
#else
#define GPUNETIO_UNINTERRUPTED
#endif

namespace gpunetio::teams::vectors {

constexpr unsigned kTile = 64;  // vectors whose totals stay in the cache, and fit a kernel's stack

template <class T, unsigned bytes = 16>
struct Of {
    typedef T Vector __attribute__((vector_size(bytes)));
};
using Words = Of<uint32_t>::Vector;
using Signed = Of<int32_t>::Vector;
using Floats = Of<float>::Vector;
using Halves = Of<uint16_t, 8>::Vector;

template <class T>
GPUNETIO_UNINTERRUPTED void combine_as(Reduce op, void* out, const void* first, const void* second, unsigned count) {
    using Vector = typename Of<T>::Vector;
    Vector* const to = static_cast<Vector*>(out);
    const Vector *const a = static_cast<const Vector*>(first), *const b = static_cast<const Vector*>(second);
    if (op == Reduce::min) for (unsigned i = 0; i < count; ++i) to[i] = (b[i] != b[i]) | (b[i] < a[i]) ? b[i] : a[i];
    else if (op == Reduce::max) for (unsigned i = 0; i < count; ++i) to[i] = (b[i] != b[i]) | (b[i] > a[i]) ? b[i] : a[i];
    else if constexpr (T(0.5) != T(0) || T(-1) > T(0)) {  // signed integers come here as unsigned ones, which wrap
        if (op == Reduce::prod) for (unsigned i = 0; i < count; ++i) to[i] = a[i] * b[i];
        else for (unsigned i = 0; i < count; ++i) to[i] = a[i] + b[i];
    }
}

inline GPUNETIO_UNINTERRUPTED void combine_bits(Reduce op, void* out, const void* first, const void* second, unsigned count) {
    const Words *const a = static_cast<const Words*>(first), *const b = static_cast<const Words*>(second);
    for (unsigned i = 0; i < count; ++i)
        static_cast<Words*>(out)[i] = op == Reduce::bit_and ? a[i] & b[i] : op == Reduce::bit_or ? a[i] | b[i] : a[i] ^ b[i];
}

using Combine = void (*)(Reduce, void*, const void*, const void*, unsigned);

inline Combine combine_for(unsigned type, Reduce op) {
    static constexpr Combine kByType[] = {combine_as<uint8_t>, combine_as<uint16_t>, combine_as<uint32_t>, combine_as<uint64_t>, combine_as<int8_t>,
                                          combine_as<int16_t>, combine_as<int32_t>,  combine_as<int64_t>,  combine_as<double>,   combine_as<float>};
    if (type >= GPUNETIO_TEAM_TYPE_FLOAT64) return kByType[arithmetic::is_narrow(type) ? unsigned(GPUNETIO_TEAM_TYPE_FLOAT32) : type];
    return arithmetic::is_bitwise(op) ? combine_bits : kByType[op == Reduce::min || op == Reduce::max ? type : type % 4];
}

// Divides, and gives every NaN the type's one.
template <class T>
GPUNETIO_UNINTERRUPTED void finish(void* totals, unsigned count, unsigned divisor) {
    using Vector = typename Of<T>::Vector;
    Vector *const all = static_cast<Vector*>(totals), nan = Vector{} + T(NAN);
    for (unsigned i = 0; divisor > 1 && i < count; ++i) all[i] /= T(divisor);
    for (unsigned i = 0; i < count; ++i) all[i] = all[i] == all[i] ? all[i] : nan;
}

inline GPUNETIO_UNINTERRUPTED void widen(unsigned type, Words* out, const Halves* halves, unsigned count) {
    for (unsigned i = 0; i < count; ++i) {
        const Words bits = __builtin_convertvector(halves[i], Words);
        if (type == GPUNETIO_TEAM_TYPE_BFLOAT16) {
            out[i] = bits << 16;
            continue;
        }
        const Signed size = Signed(bits & 0x7fff);
        const Words normal = Words(size << 13) + (112u << 23), subnormal = Words(__builtin_convertvector(size, Floats) * 0x1p-24f);
        out[i] = (size < 0x400 ? subnormal : size < 0x7c00 ? normal : normal + (112u << 23)) | (bits & 0x8000) << 16;
    }
}

// To the nearest, and at a tie to the even one.
inline GPUNETIO_UNINTERRUPTED void narrow(unsigned type, Halves* out, const Words* floats, unsigned count) {
    for (unsigned i = 0; i < count; ++i) {
        const Words bits = floats[i], size = bits & 0x7fffffff;
        Words rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
        if (type == GPUNETIO_TEAM_TYPE_FLOAT16) {
            const Words normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
            const Words subnormal = Words(Floats(size) + 0.5f) - (126u << 23);  // the sum's last bit stands for 2^-24
            rounded = (Signed(size) < 113 << 23 ? subnormal : Signed(size) < 143 << 23 ? normal : Words{} + 0x7c00) | (bits >> 16 & 0x8000);
        }
        out[i] = __builtin_convertvector(Signed(size) > 0x7f800000 ? Words{} + 0x7fff : rounded, Halves);
    }
}

inline void reduce_narrow(uint64_t target, const uint64_t* operands, unsigned count, unsigned bytes, unsigned type, Reduce op, unsigned divisor) {
    Words total[kTile], next[kTile];
    for (unsigned at = 0; at < bytes; at += sizeof(Halves) * kTile) {
        const unsigned left = (bytes - at + sizeof(Halves) - 1) / sizeof(Halves), vectors = left < kTile ? left : kTile;
        for (unsigned place = 0; place < count; ++place) {
            widen(type, place ? next : total, reinterpret_cast<const Halves*>(operands[place] + at), vectors);
            if (place) combine_as<float>(op, total, total, next, vectors);
        }
        if (divisor > 1) finish<float>(total, vectors, divisor);
        narrow(type, reinterpret_cast<Halves*>(target + at), total, vectors);
    }
}

// As reduce_listed in moving.cuh. False, with nothing done, for what is left to that.
inline bool reduce(uint64_t target, const uint64_t* operands, unsigned count, unsigned bytes, unsigned type, Reduce op, unsigned divisor) {
    constexpr unsigned kPieceBytes = 8192;
    if (type < GPUNETIO_TEAM_TYPE_FLOAT64 && divisor > 1) return false;
    if (arithmetic::is_narrow(type)) return reduce_narrow(target, operands, count, bytes, type, op, divisor), true;
    const Combine combine = combine_for(type, op);
    for (unsigned at = 0; at < bytes; at += kPieceBytes) {
        const unsigned vectors = ((bytes - at < kPieceBytes ? bytes - at : kPieceBytes) + sizeof(Words) - 1) / sizeof(Words);
        const auto in = [at](uint64_t address) { return reinterpret_cast<void*>(address + at); };
        if (count == 1) __builtin_memmove(in(target), in(operands[0]), vectors * sizeof(Words));
        for (unsigned place = 1; place < count; ++place) combine(op, in(target), in(place == 1 ? operands[0] : target), in(operands[place]), vectors);
        if (type == GPUNETIO_TEAM_TYPE_FLOAT32) finish<float>(in(target), vectors, divisor);
        if (type == GPUNETIO_TEAM_TYPE_FLOAT64) finish<double>(in(target), vectors, divisor);
    }
    return true;
}

}  // namespace gpunetio::teams::vectors

#undef GPUNETIO_UNINTERRUPTED
#endif
