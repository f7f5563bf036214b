/* Fixed-width integers for C, C++ and NVRTC, which has no standard headers. */
#ifndef GPUNETIO_INTEGERS_H
#define GPUNETIO_INTEGERS_H

#ifdef __CUDACC_RTC__
/* The same choices as <cuda/std/cstdint>, so that a kernel may include both. */
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long long int64_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned int uint32_t;
typedef unsigned long long uint64_t;
typedef int64_t intptr_t;
typedef uint64_t uintptr_t;
#else
#include <stddef.h>
#include <stdint.h>
#endif

#endif
