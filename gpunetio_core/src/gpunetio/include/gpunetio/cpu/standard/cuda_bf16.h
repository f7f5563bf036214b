#pragma once
#pragma GCC system_header

#include <cuda_fp16.h>
#include_next <cuda_bf16.h>

GPUNETIO_HALVES(__nv_bfloat16, __nv_bfloat162, bfloat16)
