// libcu++ includes this for the toolkit's version. NVIDIA's declares the host's API, which no kernel can call.
#pragma once

#include <cuda.h>

#define CUDART_VERSION CUDA_VERSION
