/* The rings of the drivers that keep packets in host memory: pcap, udp and xdp. cffi parses this file too: keep
 * it plain C. */
#ifndef GPUNETIO_ETH_HOST_LAYOUT_H
#define GPUNETIO_ETH_HOST_LAYOUT_H

#include <gpunetio/eth/abi.h>

enum {
    GPUNETIO_ETH_KIND_HOST = 0, /* the first word of a queue's state names its format */
    GPUNETIO_ETH_TIME_BYTES = 8, /* a received frame starts at a multiple of 8, straight after its time */
    GPUNETIO_ETH_KEY_HOST = 0,   /* a buffer that the host thread can read */
    GPUNETIO_ETH_KEY_GPU = 1,    /* one that the kernel must copy for it */
    GPUNETIO_ETH_ENDED = 1       /* in the low bit of `ended`; a failure's code is above it */
};

/* Laid out as Linux's xdp_desc, so that kernels read an AF_XDP socket's own ring. */
typedef struct gpunetio_eth_arrival {
    uint64_t offset; /* of the frame, from `frames` */
    uint32_t bytes;
    uint32_t wire_bytes; /* or 0, for the same */
} gpunetio_eth_arrival;

/* Addresses. The two counts are 32-bit words that wrap. */
typedef struct gpunetio_eth_host_receiver {
    uint32_t kind;
    uint32_t depth;
    uint64_t produced; /* the driver's count, stored after the entries and frames */
    uint64_t ended;    /* a 32-bit word that the driver stores after its last count */
    uint64_t entries;
    uint64_t frames;
    uint64_t released; /* the kernels' count of packets that may be overwritten */
    uint32_t excess;   /* each entry's `bytes` is this much more than its frame's */
} gpunetio_eth_host_receiver;

typedef struct gpunetio_eth_departure {
    uint64_t address; /* in host memory */
    uint64_t time;    /* all ones for at once */
    uint32_t bytes;   /* 0 for a skipped turn */
    uint32_t wire_bytes;
    uint64_t ticket; /* its index and 1, which tells an entry that waits from one of an earlier lap */
} gpunetio_eth_departure;

typedef struct gpunetio_eth_host_sender {
    uint32_t kind;
    uint32_t depth;
    uint64_t entries;
    uint64_t doorbell;
    uint64_t completed; /* the host thread's 64-bit count */
    uint64_t slots;     /* for each entry, room for a copy of its frame */
    uint64_t slot_bytes;
} gpunetio_eth_host_sender;

#endif
