#pragma once
#pragma GCC system_header

#include_next <cuda_fp16.h>
#include <gpunetio/cpu/halves.h>

GPUNETIO_HALVES(__half, __half2, half)
