// NVIDIA's header finds its own neighbours, and so would miss what ours add to them.
#pragma once
#pragma GCC system_header

#include <cuda_bf16.h>
#include_next <cuda_fp8.h>
