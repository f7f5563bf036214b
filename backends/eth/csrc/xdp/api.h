/* The xdp driver's work on host threads. cffi parses this file too: keep it plain C. */
#ifndef GPUNETIO_ETH_XDP_API_H
#define GPUNETIO_ETH_XDP_API_H

#include "host/api.h"

#ifdef __cplusplus
extern "C" {
#endif

/* XDP_PKT_CONTD, in the last word of a socket's entry: the frame goes on in the next. */
enum { GPUNETIO_XDP_CONTINUES = 1 };

/* One of an AF_XDP socket's rings, as mapped. */
typedef struct gpunetio_xdp_ring {
    uint32_t* producer;
    uint32_t* consumer;
    void* entries;
    uint32_t size;
} gpunetio_xdp_ring;

/* A stack of the offsets of unused chunks, so that those in use stay few and cached. */
typedef struct gpunetio_xdp_chunks {
    uint64_t* offsets;
    uint32_t count;
} gpunetio_xdp_chunks;

/* An interface's frame memory. Each half belongs to one thread. */
typedef struct gpunetio_xdp_pool {
    uint8_t* frames;
    uint64_t chunk_bytes;

    gpunetio_xdp_chunks for_receiving;
    gpunetio_xdp_ring* fills; /* one for each of the interface's queues */
    uint32_t queues;
    uint32_t stock; /* how many chunks each is kept supplied with */

    gpunetio_xdp_chunks for_sending;
    gpunetio_xdp_ring completions;
} gpunetio_xdp_pool;

typedef struct gpunetio_xdp_receiver {
    gpunetio_xdp_pool* pool;
    gpunetio_eth_host_receiver ring; /* what kernels read */
    gpunetio_xdp_ring* sockets;      /* a receive ring for each of the pool's queues */
    int merges;                      /* 0 if `ring` is the only socket's own */
    uint64_t recycled;               /* the index of the oldest packet whose chunk is not back in the pool */
    uint64_t ring_full;              /* dropped while merging */
    gpunetio_xdp_chunks slots;       /* if it has any: the free ones of `ring`, in which frames' chunks are joined */
    uint32_t longest;                /* frame that a slot holds */
} gpunetio_xdp_receiver;

typedef struct gpunetio_xdp_sender {
    gpunetio_xdp_pool* pool;
    gpunetio_xdp_ring ring;
    int fd;
    int waiting;            /* entries of a frame that is in the ring, and that Linux has yet to take */
    uint64_t dropped_since; /* when the interface first dropped the current frame, or 0 */
} gpunetio_xdp_sender;

/* A drain's `poll`: takes back the chunks that kernels have released, and merges if it must. */
int gpunetio_xdp_serve(void* receiver);
/* Adds `count` chunks, each named by any offset within it, and tops up the fill rings. */
void gpunetio_xdp_restock(gpunetio_xdp_pool* pool, const uint64_t* offsets, uint32_t count);
/* A drain's `poll`, which keeps a 64-bit word at CLOCK_REALTIME less CLOCK_MONOTONIC. */
int gpunetio_xdp_follow_clock(void* offset);

/* A wire. Its codes are errnos, and EBUSY is for a frame that the interface keeps dropping. */
int gpunetio_xdp_transmit(void* sender, const gpunetio_eth_departure* frames, uint32_t count);
/* Takes back the chunks of a frame that will now never leave. */
void gpunetio_xdp_withdraw(gpunetio_xdp_sender* sender);

#ifdef __cplusplus
}
#endif

#endif
