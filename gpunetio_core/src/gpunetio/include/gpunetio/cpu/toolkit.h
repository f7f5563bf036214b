// Keeps out those of NVIDIA's headers that the prelude stands in for. Its others find them in their own folder.
#pragma once

#define __HOST_DEFINES_H__  // it would define __global__ and __shared__ as nothing
#define __VECTOR_TYPES_H__
#define __VECTOR_FUNCTIONS_H__

#define __device_builtin__
#define __NV_SILENCE_DEPRECATION_BEGIN
#define __NV_SILENCE_DEPRECATION_END
