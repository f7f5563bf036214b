/* The benchmarks' native baselines. cffi parses this file too: keep it plain C. */
#ifndef GPUNETIO_DMA_BASELINES_H
#define GPUNETIO_DMA_BASELINES_H

#include "api.h"

#endif
