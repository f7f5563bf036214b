// Vector types, with CUDA's sizes and alignments.
#pragma once

#include <gpunetio/cpu/runtime.h>

#define GPUNETIO_VECTORS_124(name, T)                                            \
    struct name##1 { T x; };                                                     \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; };                           \
    struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
    inline name##1 make_##name##1(T x) { return {x}; }                           \
    inline name##2 make_##name##2(T x, T y) { return {x, y}; }                   \
    inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }           \
    inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
#define GPUNETIO_VECTORS(name, T) \
    struct name##3 { T x, y, z; }; \
    GPUNETIO_VECTORS_124(name, T)
GPUNETIO_VECTORS(char, signed char)
GPUNETIO_VECTORS(uchar, unsigned char)
GPUNETIO_VECTORS(short, short)
GPUNETIO_VECTORS(ushort, unsigned short)
GPUNETIO_VECTORS(int, int)
GPUNETIO_VECTORS_124(uint, unsigned)  // uint3 is the runtime's
GPUNETIO_VECTORS(long, long)
GPUNETIO_VECTORS(ulong, unsigned long)
GPUNETIO_VECTORS(longlong, long long)
GPUNETIO_VECTORS(ulonglong, unsigned long long)
GPUNETIO_VECTORS(float, float)
GPUNETIO_VECTORS(double, double)
#undef GPUNETIO_VECTORS
#undef GPUNETIO_VECTORS_124

#define GPUNETIO_WIDE_VECTOR(name, T, bytes)            \
    struct alignas(bytes) name##4_##bytes##a { T x, y, z, w; }; \
    inline name##4_##bytes##a make_##name##4_##bytes##a(T x, T y, T z, T w) { return {x, y, z, w}; }
#define GPUNETIO_WIDE_VECTORS(name, T) GPUNETIO_WIDE_VECTOR(name, T, 16) GPUNETIO_WIDE_VECTOR(name, T, 32)
GPUNETIO_WIDE_VECTORS(long, long)
GPUNETIO_WIDE_VECTORS(ulong, unsigned long)
GPUNETIO_WIDE_VECTORS(longlong, long long)
GPUNETIO_WIDE_VECTORS(ulonglong, unsigned long long)
GPUNETIO_WIDE_VECTORS(double, double)
#undef GPUNETIO_WIDE_VECTORS
#undef GPUNETIO_WIDE_VECTOR

struct dim3 {
    unsigned x, y, z;

    constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
    constexpr dim3(uint3 size) : x(size.x), y(size.y), z(size.z) {}
};
