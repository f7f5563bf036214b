/* The part of libmlx5's DEVX interface that we use, after rdma-core's mlx5dv.h. cffi parses this file: keep it plain C. */
#ifndef GPUNETIO_DEVX_ABI_H
#define GPUNETIO_DEVX_ABI_H

#include <gpunetio_verbs_open/verbs/abi.h>

enum { MLX5DV_FLOW_ACTION_DEST_DEVX = 5 };

struct mlx5dv_devx_umem_in {
    void* addr; /* or an offset in the dma-buf */
    size_t size;
    uint32_t access;
    uint64_t pgsz_bitmap;
    uint64_t comp_mask;
    int dmabuf_fd;
};

struct mlx5dv_devx_umem {
    uint32_t umem_id;
};

struct mlx5dv_devx_uar {
    void* reg_addr;
    void* base_addr;
    uint32_t page_id;
    int64_t mmap_off;
    uint64_t comp_mask;
};

struct mlx5dv_devx_event_channel {
    int fd;
};

struct mlx5dv_pd {
    uint32_t pdn;
    uint64_t comp_mask;
};

struct mlx5_wqe_av {
    uint8_t unused_1[20];
    uint8_t rmac[6];
    uint8_t unused_2[22];
};

struct mlx5dv_ah {
    struct mlx5_wqe_av* av;
    uint64_t comp_mask;
};

struct mlx5dv_devx_umem* mlx5dv_devx_umem_reg_ex(struct ibv_context*, struct mlx5dv_devx_umem_in*);
int mlx5dv_devx_umem_dereg(struct mlx5dv_devx_umem*);
struct mlx5dv_devx_uar* mlx5dv_devx_alloc_uar(struct ibv_context*, uint32_t kind);
void mlx5dv_devx_free_uar(struct mlx5dv_devx_uar*);
int mlx5dv_devx_query_eqn(struct ibv_context*, uint32_t vector, uint32_t* eqn);
int mlx5dv_devx_general_cmd(struct ibv_context*, const void* command, size_t, void* answer, size_t);
int mlx5dv_devx_obj_modify(void* object, const void* command, size_t, void* answer, size_t);
struct mlx5dv_devx_event_channel* mlx5dv_devx_create_event_channel(struct ibv_context*, uint32_t flags);
void mlx5dv_devx_destroy_event_channel(struct mlx5dv_devx_event_channel*);
int mlx5dv_devx_subscribe_devx_event(struct mlx5dv_devx_event_channel*, void* object, uint16_t bytes, uint16_t* events,
                                     uint64_t cookie);
int _mlx5dv_query_port(struct ibv_context*, uint32_t port, void* info, size_t);
void* ibv_create_ah(struct ibv_pd*, struct ibv_ah_attr*);
int ibv_destroy_ah(void*);

#endif
