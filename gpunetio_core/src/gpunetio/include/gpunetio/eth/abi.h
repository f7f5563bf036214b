/* The core's part of an eth queue's state. cffi parses this file too: keep it plain C. */
#ifndef GPUNETIO_ETH_ABI_H
#define GPUNETIO_ETH_ABI_H

#include <gpunetio/core/abi.h>

enum {
    GPUNETIO_ETH_STATE_BYTES = 256, /* a backend's state starts this far after the core's */
    GPUNETIO_ETH_RING_OFFSET = 128, /* of the gpunetio_ring within the core's */
    GPUNETIO_ETH_HEADER_BYTES = 14,
    GPUNETIO_ETH_ARRIVED_SHIFT = 2
};

typedef struct gpunetio_eth_inbox {
    uint64_t available; /* packets that nobody has taken; for a moment it may be less, even negative */
    uint64_t arrived;   /* their count, above two flags */
    uint64_t heard;     /* when the last one was noticed */
    uint32_t end_code;  /* the backend's, if its source ended badly */
} gpunetio_eth_inbox;

/* In host memory. A driver's host thread stores both words on each of its passes. */
typedef struct gpunetio_eth_clock {
    uint64_t now;            /* the device's clock, in nanoseconds */
    uint64_t from_monotonic; /* that, less CLOCK_MONOTONIC */
} gpunetio_eth_clock;

typedef struct gpunetio_eth_timer {
    uint64_t clock;      /* the address of a gpunetio_eth_clock */
    uint64_t offset;     /* that clock, less the GPU's timer */
    uint64_t sampled_at; /* by the GPU's timer; 0 for never */
    uint64_t due;        /* when to sample again */
} gpunetio_eth_timer;

/* What a receiver asks for. Each field that is set must match. */
typedef struct gpunetio_eth_filter {
    int32_t udp_port; /* the destination; -1 for any, as with the next two */
    int32_t vlan;     /* of the outermost tag */
    int32_t ethertype; /* after the tags */
    uint32_t group_bytes; /* 4 or 16; 0 for any destination */
    uint8_t group[16];
} gpunetio_eth_filter;

#endif
