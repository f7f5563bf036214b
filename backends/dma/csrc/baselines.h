/* The benchmarks' baselines: what a native program does from the CPU. cffi parses this file too: keep it plain C. */
#ifndef GPUNETIO_DMA_BASELINES_H
#define GPUNETIO_DMA_BASELINES_H

#include "api.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct gpunetio_dma_baseline {
    const gpunetio_dma_cuda* cuda;
    int (*synchronize)(void* stream);
    int (*launch)(void* function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void* stream,
                  void**, void**);
    void* stream;
} gpunetio_dma_baseline;

/* Each returns 0 or a CUDA error. */
/* Copies in calls of `batch` each, and waits for them all. With a batch of 1 the call is cuMemcpyAsync. */
int gpunetio_dma_copy_all(const gpunetio_dma_baseline*, uint64_t* dsts, uint64_t* srcs, size_t* sizes, size_t count,
                          size_t batch);
/* Times `count` rounds of launching `empty`, copying, and waiting. */
int gpunetio_dma_time_rounds(const gpunetio_dma_baseline*, void* empty, uint64_t dst, uint64_t src, size_t bytes,
                             uint64_t* nanoseconds, size_t count);

#ifdef __cplusplus
}
#endif

#endif
