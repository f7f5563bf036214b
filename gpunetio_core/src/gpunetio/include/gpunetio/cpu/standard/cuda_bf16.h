#pragma once
#pragma GCC system_header

#include <cuda_fp16.h>

// NVIDIA's host forms of these take -0 and +0 for equal, and a GPU does not.
#define __hmin_nan gpunetio_unused_hmin
#define __hmax_nan gpunetio_unused_hmax
#define __hmin2_nan gpunetio_unused_hmin2
#define __hmax2_nan gpunetio_unused_hmax2
#include_next <cuda_bf16.h>
#undef __hmin_nan
#undef __hmax_nan
#undef __hmin2_nan
#undef __hmax2_nan

#define GPUNETIO_KEEPING_NAN(name)                                                     \
    inline __nv_bfloat16 name##_nan(__nv_bfloat16 first, __nv_bfloat16 second) {       \
        return __hisnan(first) || __hisnan(second) ? CUDART_NAN_BF16 : name(first, second); \
    }                                                                                  \
    inline __nv_bfloat162 name##2_nan(__nv_bfloat162 first, __nv_bfloat162 second) {   \
        return {name##_nan(first.x, second.x), name##_nan(first.y, second.y)};         \
    }
GPUNETIO_KEEPING_NAN(__hmin)
GPUNETIO_KEEPING_NAN(__hmax)
#undef GPUNETIO_KEEPING_NAN

GPUNETIO_HALVES(__nv_bfloat16, __nv_bfloat162, bfloat16)
