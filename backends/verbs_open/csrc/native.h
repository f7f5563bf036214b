/* What Python calls in verbs_open's extension. cffi parses this file too: keep it plain C.
 * The core's objects arrive as void pointers: each extension has its own cffi types. */
#ifndef GPUNETIO_VERBS_OPEN_NATIVE_H
#define GPUNETIO_VERBS_OPEN_NATIVE_H

#include <gpunetio_verbs_open/mlx5/layout.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { GPUNETIO_SOFT_VERSION = 1 }; /* of the packets that processes exchange */

enum gpunetio_soft_access {
    GPUNETIO_SOFT_LOCAL_WRITE = 1,
    GPUNETIO_SOFT_REMOTE_READ = 2,
    GPUNETIO_SOFT_REMOTE_WRITE = 4 /* atomics too */
};

typedef struct gpunetio_soft_queue {
    gpunetio_mlx5_constants rings;
    uint64_t domain; /* a queue may use only keys of its own domain */
    uint64_t first_index;
    uint32_t depth;
    void* report;
} gpunetio_soft_queue;

typedef struct gpunetio_soft_fault {
    uint64_t after; /* WQEs that still run normally */
    uint64_t delay_ns;
    uint32_t syndrome;
    uint32_t stall;
} gpunetio_soft_fault;

/* One software NIC serves a whole process. Calls that return int give 0 or an errno. */
typedef struct gpunetio_soft_nic gpunetio_soft_nic;
int gpunetio_soft_open(void* thread, uint64_t id, gpunetio_soft_nic** nic);
void gpunetio_soft_close(gpunetio_soft_nic*);

/* Addresses and handles. The functions are CUDA's: cuCtxSetCurrent, cuThreadExchangeStreamCaptureMode, cuLaunchKernel
 * and cuStreamSynchronize. */
typedef struct gpunetio_soft_copier_spec {
    uint64_t counters, ring, staging, staging_bytes, longest_stall_ns;
    uint64_t set_context, exchange_capture_mode, launch, synchronize;
    uint64_t context, kernel, stream;
} gpunetio_soft_copier_spec;
/* One GPU's, for as long as the process lasts. Null if there is no memory. */
void* gpunetio_soft_make_copier(const gpunetio_soft_copier_spec*);

/* `copier` is null for host memory. */
int gpunetio_soft_register(gpunetio_soft_nic*, uint64_t domain, uint64_t address, uint64_t bytes, uint32_t access,
                           void* copier, uint32_t* key);
void gpunetio_soft_deregister(gpunetio_soft_nic*, uint32_t key);

int gpunetio_soft_create(gpunetio_soft_nic*, const gpunetio_soft_queue*);
int gpunetio_soft_connect(gpunetio_soft_nic*, uint32_t number, uint64_t peer_nic, uint32_t peer_number);
void gpunetio_soft_inject(gpunetio_soft_nic*, uint32_t number, const gpunetio_soft_fault*);
/* Starts no more WQEs, and returns how many requests another process has yet to answer. */
uint32_t gpunetio_soft_quiesce(gpunetio_soft_nic*, uint32_t number);
/* Lets go of the rings, until gpunetio_soft_create starts the same number afresh. The peer's posts wait meanwhile. */
void gpunetio_soft_suspend(gpunetio_soft_nic*, uint32_t number);
void gpunetio_soft_destroy(gpunetio_soft_nic*, uint32_t number);

/* The CPU-assisted doorbell. gpunetio_mlx5_ring is a drain's `post`, with one of these as its context. */
typedef struct gpunetio_mlx5_assist {
    uint64_t record, doorbell; /* addresses for the CPU */
    uint32_t number;
} gpunetio_mlx5_assist;
uint64_t gpunetio_mlx5_ring(void* assist, uint64_t first, uint64_t end);
/* The code of the error that failed a QP, from its CQEs; 0 if there is none. */
uint32_t gpunetio_mlx5_first_error(uint64_t send_cqes, uint64_t receive_cqes, uint32_t depth);

/* The thread that reads an ibv_context's events, by ibv_get_async_event and ibv_ack_async_event. All are addresses.
 * `start` gives null and sets errno on failure. `watch` with a report of 0 forgets the QP. */
typedef struct gpunetio_events gpunetio_events;
gpunetio_events* gpunetio_events_start(uint64_t context, uint64_t get, uint64_t acknowledge);
void gpunetio_events_stop(gpunetio_events*);
int gpunetio_events_watch(gpunetio_events*, uint64_t qp, uint64_t report);
/* Also reads a DEVX event channel, whose cookies are the `qp` that was given to `watch`. */
void gpunetio_events_add_channel(gpunetio_events*, int fd);

#ifdef __cplusplus
}
#endif

#endif
