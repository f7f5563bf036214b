// CUDA's keywords and built-ins for a host compiler. The cpu executor puts this before every kernel.
#pragma once

#include <gpunetio/cpu/runtime.h>
#include <gpunetio/cpu/toolkit.h>
#include <math.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define __global__
#define __device__
#define __host__
#define __constant__
#define __managed__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __maxnreg__(...)
#define __align__(n) __attribute__((__aligned__(n)))
// A block never leaves its OS thread, and has it to itself. The link step defines `extern __shared__` arrays.
#define __shared__ thread_local

// These expand among the user's own macros, so they use no name but CUDA's and ours.
#define threadIdx (gpunetio_cpu_thread()->threadIdx)
#define blockIdx (gpunetio_cpu_thread()->blockIdx)
#define blockDim (gpunetio_cpu_thread()->blockDim)
#define gridDim (gpunetio_cpu_thread()->gridDim)
constexpr int warpSize = 32;

#define __trap() gpunetio_cpu_trap("__trap()", __FILE__, __LINE__)

#include <gpunetio/cpu/atomics.h>
#include <gpunetio/cpu/bits.h>
#include <gpunetio/cpu/maths.h>
#include <gpunetio/cpu/packed.h>
#include <gpunetio/cpu/rounding.h>
#include <gpunetio/cpu/standard/assert.h>
#include <gpunetio/cpu/vectors.h>
#include <gpunetio/cpu/warps.h>

namespace gpunetio::cpu {

// Reads the next parameter from a block laid out as CUDA lays it out.
template <class T>
T next_parameter(const char* block, size_t& offset) {
    offset = (offset + alignof(T) - 1) / alignof(T) * alignof(T);
    offset += sizeof(T);
    return *reinterpret_cast<const T*>(block + offset - sizeof(T));
}

template <class... Parameters>
struct Call {
    Call(void (*kernel)(Parameters...), Parameters... arguments) { kernel(arguments...); }
};

}  // namespace gpunetio::cpu

template <class... Parameters>
void gpunetio_cpu_call(void (*kernel)(Parameters...), const char* block) {
    using namespace gpunetio::cpu;
    size_t offset = 0;
    Call<Parameters...>{kernel, next_parameter<Parameters>(block, offset)...};  // braces fix the order
}

#define GPUNETIO_CPU_ENTRY(kernel)                                                                            \
    extern "C" __attribute__((__visibility__("default"))) void gpunetio_entry_##kernel(const char* gpunetio_block) { \
        gpunetio_cpu_call(::kernel, gpunetio_block);                                                          \
    }
