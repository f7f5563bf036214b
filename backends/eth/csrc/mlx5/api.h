/* What a host thread does for the mlx5 driver. cffi parses this file too: keep it plain C. */
#ifndef GPUNETIO_ETH_MLX5_API_H
#define GPUNETIO_ETH_MLX5_API_H

#include <gpunetio_eth/mlx5/layout.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Addresses. */
typedef struct gpunetio_eth_mlx5_clock {
    uint64_t context;     /* an ibv_context */
    uint64_t read_cycles; /* its query_rt_values; or 0, to read `clock_id` */
    uint64_t read_scale;  /* mlx5dv_get_clock_info; or 0, if no stamp is in cycles */
    uint64_t scales;
    uint64_t page; /* a gpunetio_eth_clock */
    int32_t clock_id;
} gpunetio_eth_mlx5_clock;

/* Any thread may read the NIC's clock. It returns 0, or an errno. */
int gpunetio_eth_mlx5_now(const gpunetio_eth_mlx5_clock*, uint64_t* ns);
/* A drain's `poll`, with a clock as its context. It keeps the scales and the page new. */
int gpunetio_eth_mlx5_tick(void* clock);

typedef struct gpunetio_eth_mlx5_ringer {
    gpunetio_eth_mlx5_sender queue;
    const gpunetio_eth_mlx5_clock* clock;
    uint64_t ring, assist; /* verbs_open's gpunetio_mlx5_ring, and its context */
    uint64_t report;
    uint64_t late;
} gpunetio_eth_mlx5_ringer;

/* A drain's `poll`, with a ringer as its context. It rings for what kernels hand over, each frame at its time. */
int gpunetio_eth_mlx5_ring_due(void* ringer);

#ifdef __cplusplus
}
#endif

#endif
