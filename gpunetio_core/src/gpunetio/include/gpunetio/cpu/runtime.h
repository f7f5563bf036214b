/* What a kernel built for the CPU calls in the core's extension. */
#ifndef GPUNETIO_CPU_RUNTIME_H
#define GPUNETIO_CPU_RUNTIME_H

#include <stdint.h>

#define GPUNETIO_CPU_API extern "C" __attribute__((visibility("default")))
/* A template, which costs nothing to compile until it is used, and gives way to a plain function of the same name. */
#define GPUNETIO_BUILT_IN template <int = 0>

struct uint3 {
    unsigned x, y, z;
};

struct gpunetio_cpu_indices {
    uint3 threadIdx, blockIdx, blockDim, gridDim;
    unsigned lane;
};

enum gpunetio_cpu_collective { GPUNETIO_CPU_SYNC, GPUNETIO_CPU_SHUFFLE, GPUNETIO_CPU_BALLOT, GPUNETIO_CPU_MATCH };

enum gpunetio_cpu_rounding { GPUNETIO_CPU_NEAREST, GPUNETIO_CPU_TO_ZERO, GPUNETIO_CPU_DOWN, GPUNETIO_CPU_UP };
enum gpunetio_cpu_operation { GPUNETIO_CPU_FMA, GPUNETIO_CPU_MUL, GPUNETIO_CPU_DIV, GPUNETIO_CPU_SQRT };

struct gpunetio_cpu_votes {
    unsigned yes, all;
};

GPUNETIO_CPU_API const gpunetio_cpu_indices* gpunetio_cpu_thread();
/* Meets the lanes of `mask`. A shuffle gives `source`'s value; a ballot and a match give a mask. */
GPUNETIO_CPU_API uint64_t gpunetio_cpu_warp(gpunetio_cpu_collective, unsigned mask, uint64_t value, unsigned source);
/* Groups lanes by the address that they call from, so the calls in two branches must stay two. */
#if __has_attribute(nomerge)
GPUNETIO_CPU_API __attribute__((nomerge, convergent)) unsigned gpunetio_cpu_active_mask();
#else
GPUNETIO_CPU_API unsigned gpunetio_cpu_active_mask();
#endif
GPUNETIO_CPU_API gpunetio_cpu_votes gpunetio_cpu_barrier(int vote);
GPUNETIO_CPU_API bool gpunetio_cpu_grid_is_resident();
GPUNETIO_CPU_API void gpunetio_cpu_grid_barrier();
GPUNETIO_CPU_API void gpunetio_cpu_sleep(unsigned ns);
/* Whether the thread is in a wait that only another can end. */
GPUNETIO_CPU_API void gpunetio_cpu_set_blocked(bool);
GPUNETIO_CPU_API uint64_t gpunetio_cpu_now_ns();
GPUNETIO_CPU_API float gpunetio_cpu_round_float(gpunetio_cpu_operation, gpunetio_cpu_rounding, float, float, float);
GPUNETIO_CPU_API double gpunetio_cpu_round_double(gpunetio_cpu_operation, gpunetio_cpu_rounding, double, double, double);
/* Ends the launch with an error that names `what`, the thread and the line. With no `file`, that is the user's call. */
GPUNETIO_CPU_API __attribute__((noreturn)) void gpunetio_cpu_trap(const char* what, const char* file, int line);

#endif
