/* The state of the mlx5 driver's queues. gpunetio_verbs_open/mlx5/layout.h has the NIC's own formats. cffi parses this
 * file too: keep it plain C. */
#ifndef GPUNETIO_ETH_MLX5_LAYOUT_H
#define GPUNETIO_ETH_MLX5_LAYOUT_H

#include <gpunetio/eth/abi.h>

enum {
    GPUNETIO_ETH_KIND_MLX5 = 1,
    GPUNETIO_ETH_MLX5_INLINE_BYTES = 18, /* a frame's start, which some NICs demand in the WQE, and all accept */
    GPUNETIO_ETH_MLX5_WAIT_ON_TIME = 2,  /* the modifier of a WAIT WQE's opcode */
    GPUNETIO_ETH_MLX5_WAIT_SMALLER = 3,  /* its condition: until its value is less than the clock */
    GPUNETIO_ETH_MLX5_WAIT_CYCLIC = 5,   /* the same within a cycle: a time over half of one away is mistaken */
    GPUNETIO_ETH_MLX5_CYCLE_SECONDS = 8,
    GPUNETIO_ETH_MLX5_NIC_PRECISION_NS = 2000,
    GPUNETIO_ETH_MLX5_SCALES = 16
};

/* The format of a CQE's time. */
enum gpunetio_eth_mlx5_stamps { GPUNETIO_ETH_MLX5_CYCLES, GPUNETIO_ETH_MLX5_REAL_TIME, GPUNETIO_ETH_MLX5_NO_STAMPS };

/* Turns the NIC's cycles into nanoseconds, as libmlx5's clock info does. Each has a GPU's cache line to itself. */
typedef struct gpunetio_eth_mlx5_scale {
    uint64_t cycles, ns, fraction, mask;
    uint32_t multiplier, shift;
    uint8_t unused[88];
} gpunetio_eth_mlx5_scale;

/* In host memory. A new scale goes in the next place, so that a reader never finds one half written. */
typedef struct gpunetio_eth_mlx5_scales {
    gpunetio_eth_mlx5_scale kept[GPUNETIO_ETH_MLX5_SCALES];
    uint32_t newest;
} gpunetio_eth_mlx5_scales;

/* Addresses. Packet i lies in slot i, and completes in place i of `cqes`. */
typedef struct gpunetio_eth_mlx5_receiver {
    uint32_t kind;
    uint32_t depth;
    uint64_t cqes;
    uint64_t record;
    uint64_t slots;
    uint32_t slot_bytes;
    uint32_t longest; /* of a frame in a slot */
    uint32_t stamps;
    uint32_t is_in_gpu; /* the slots, CQEs and record */
    uint64_t scales;
    uint64_t clock;   /* a gpunetio_eth_clock */
    uint64_t noticed; /* the kernels' 64-bit count of arrivals, by which the host widens the NIC's 16 bits */
} gpunetio_eth_mlx5_receiver;

/* The kernels' own words, in the executor's memory. */
typedef struct gpunetio_eth_mlx5_tally {
    uint64_t held;    /* the host thread rings for all sends before this one; 0 if kernels ring again */
    uint64_t lap;     /* the last send to take the first slot, by which the host widens the NIC's 16 bits */
    uint64_t skipped; /* turns that sent nothing */
    uint64_t late;    /* of the frames that the NIC timed, and whose slots have been used again */
} gpunetio_eth_mlx5_tally;

/* In host memory: how kernels leave the doorbell to the host thread, and learn that it has done. Both count sends. */
typedef struct gpunetio_eth_mlx5_handover {
    uint64_t handed;
    uint8_t unused[248];
    uint64_t rung;
} gpunetio_eth_mlx5_handover;

/* Addresses. Send i takes WQE i; or, if the NIC keeps time, WQE 2i to wait in and WQE 2i + 1. */
typedef struct gpunetio_eth_mlx5_sender {
    uint32_t kind;
    uint32_t depth;
    uint32_t number;
    uint32_t nic_keeps_time; /* 0 or 1 */
    uint64_t wqes;
    uint64_t cqes;
    uint64_t record;
    uint64_t doorbell; /* the NIC's register; 0 if only the host thread can reach it */
    uint64_t slots;    /* for each send, room for a copy of its frame */
    uint32_t slot_bytes;
    uint32_t slots_key;
    /* For each send, a word that is 0 if it is untimed. For the host thread, it is 1 more than the time. If the NIC
     * keeps time, it is the last stamp that would not be late. */
    uint64_t times;
    uint64_t tally;
    uint64_t handover;
    uint64_t clock; /* a gpunetio_eth_clock */
    uint32_t wait_condition;
    uint32_t placement; /* a gpunetio_mlx5_placement */
} gpunetio_eth_mlx5_sender;

#endif
