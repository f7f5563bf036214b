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

typedef struct gpunetio_eth_outbox {
    gpunetio_eth_timer timer;
    uint64_t latest;  /* of the times at which frames are to leave */
    uint64_t skipped; /* turns */
} gpunetio_eth_outbox;

enum gpunetio_eth_field {
    GPUNETIO_ETH_UDP_PORT,  /* the destination */
    GPUNETIO_ETH_VLAN,      /* of the outermost tag */
    GPUNETIO_ETH_ETHERTYPE, /* after the tags */
    GPUNETIO_ETH_GROUP,
    GPUNETIO_ETH_SOURCE,
    GPUNETIO_ETH_MAC, /* the destination */
    GPUNETIO_ETH_SOURCE_MAC,
    GPUNETIO_ETH_FIELDS
};

/* A field's value as one number, with its highest word first. That word is an IP address's version. */
typedef struct gpunetio_eth_key {
    uint64_t words[3];
} gpunetio_eth_key;

typedef struct gpunetio_eth_range {
    gpunetio_eth_key first, last;
} gpunetio_eth_range;

/* What a receiver asks for. Each field that has ranges must be in one of them, and they are in rising order. */
typedef struct gpunetio_eth_filter {
    uint32_t starts[8]; /* of each field's ranges, and then their end */
#ifndef __CUDACC__ /* which has no such member */
    gpunetio_eth_range ranges[];
#endif
} gpunetio_eth_filter;

#endif
