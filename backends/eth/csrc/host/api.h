/* What the drivers with a host thread share. cffi parses this file too: keep it plain C. */
#ifndef GPUNETIO_ETH_HOST_API_H
#define GPUNETIO_ETH_HOST_API_H

#include <gpunetio_eth/host/layout.h>

#ifdef __cplusplus
extern "C" {
#endif

enum {
    GPUNETIO_ETH_SEND_PRECISION_NS = 20000,
    GPUNETIO_ETH_FRAME_OFFSET = 16, /* within a receiver's slot */
    GPUNETIO_ETH_SLOT_SLACK = 36    /* that, and the 20 bytes by which IPv6's header is the longer */
};

/* A driver's way out. `transmit` starts on `count` frames, none of them empty, and never blocks. It returns how many
 * have left, and is offered the rest again; or a failure's code, negated, if the first cannot be sent. */
typedef struct gpunetio_eth_wire {
    void* context;
    int (*transmit)(void* context, const gpunetio_eth_departure* frames, uint32_t count);
} gpunetio_eth_wire;

/* Hands a sender's frames to its wire, each when its time has come. */
typedef struct gpunetio_eth_pacer {
    gpunetio_eth_host_sender ring;
    gpunetio_eth_wire wire;
    void* report;
    int keeps_time; /* 0 for a file, which only records the time */
    int failed;
    uint64_t next_time; /* of the frame that is being held back, or 0 */
    uint64_t sent, late;
} gpunetio_eth_pacer;

/* A drain's `post` and `poll`, with a pacer as their context. */
uint64_t gpunetio_eth_post(void* pacer, uint64_t first, uint64_t end);
int gpunetio_eth_stay_awake(void* pacer);

/* A drain's `poll`, which stores CLOCK_REALTIME in a gpunetio_eth_clock. */
int gpunetio_eth_tick(void* clock);

#ifdef __cplusplus
}
#endif

#endif
