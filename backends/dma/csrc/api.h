/* What Python calls in the dma backend's extension. cffi parses this file too: keep it plain C.
 * Any thread may make these calls: they pause the engine's host thread by themselves. */
#ifndef GPUNETIO_DMA_API_H
#define GPUNETIO_DMA_API_H

#include <gpunetio/host.h>
#include <gpunetio_dma/layout.h>
#include <sys/types.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The CUDA driver's functions arrive as addresses, so that nothing here links against it. */
typedef struct gpunetio_dma_cuda {
    int (*set_context)(void* context);
    int (*copy)(uint64_t dst, uint64_t src, size_t bytes, void* stream);
    /* Null before CUDA 13. */
    int (*copy_batch)(uint64_t* dsts, uint64_t* srcs, size_t* sizes, size_t count, void* attributes,
                      size_t* attribute_starts, size_t attribute_count, void* stream);
    int (*write_word)(void* stream, uint64_t address, uint64_t value, unsigned flags);
    int (*query)(void* stream);
    void* context;
} gpunetio_dma_cuda;

/* cuFileRead or cuFileWrite. */
typedef ssize_t (*gpunetio_dma_cufile_call)(void* handle, void* base, size_t bytes, int64_t offset, int64_t base_offset);

/* A buffer or a file. */
typedef struct gpunetio_dma_region {
    uint64_t key;
    uint64_t address, bytes; /* a buffer's */
    int in_gpu;
    int read_only;
    int in_parts;  /* host memory of several pinned ranges, which CUDA cannot copy across */
    int direct;    /* cuFile has registered it */
    int descriptor; /* a file's, or -1 */
    void* cufile_handle;
    gpunetio_dma_cufile_call cufile_read, cufile_write;
} gpunetio_dma_region;

typedef struct gpunetio_dma_queue_memory {
    gpunetio_dma_job* jobs;
    uint64_t depth;
    uint64_t first_index;
    uint64_t* completed; /* the count of jobs that kernels read */
    uint64_t* passed;    /* a pinned word, zeroed, where the stream says how far it has come */
    gpunetio_report* report;
    void* stream; /* null with no GPU */
} gpunetio_dma_queue_memory;

typedef struct gpunetio_dma_engine gpunetio_dma_engine;
typedef struct gpunetio_dma_queue gpunetio_dma_queue;

/* `thread` is a gpunetio_thread. With no GPU, `cuda` is null and there is no staging memory. Null if out of memory. */
gpunetio_dma_engine* gpunetio_dma_engine_open(void* thread, const gpunetio_dma_cuda* cuda, uint8_t* staging,
                                              uint64_t staging_bytes, uint32_t workers);
/* Its queues are all closed. */
void gpunetio_dma_engine_close(gpunetio_dma_engine*);

/* Adds or replaces one. Returns 0 or an errno. */
int gpunetio_dma_set_region(gpunetio_dma_engine*, const gpunetio_dma_region*);
void gpunetio_dma_remove_region(gpunetio_dma_engine*, uint64_t key);

gpunetio_dma_queue* gpunetio_dma_queue_open(gpunetio_dma_engine*, const gpunetio_dma_queue_memory*);
/* It starts nothing more. If its kernels have ended, it takes back the staging slots that they still had. */
void gpunetio_dma_queue_stop(gpunetio_dma_queue*, int kernels_ended);
/* Whether that queue, or with none any, has begun to move bytes of that region and not finished. A key of 0 stands for
 * every region. A queue that was closed is not busy. */
int gpunetio_dma_is_busy(gpunetio_dma_engine*, const gpunetio_dma_queue*, uint64_t key);
/* The job that failed on the host, or null. */
const gpunetio_dma_job* gpunetio_dma_queue_failed_job(const gpunetio_dma_queue*);
/* Only once it is not busy, and has left the thread. */
void gpunetio_dma_queue_close(gpunetio_dma_queue*);

/* For a gpunetio_drain, whose context is the queue. */
uint64_t gpunetio_dma_post(void* queue, uint64_t first, uint64_t end);
int gpunetio_dma_poll(void* queue);

#ifdef __cplusplus
}
#endif

#endif
