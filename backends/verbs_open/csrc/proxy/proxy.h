/* What Python calls for the proxy driver. cffi parses this file too: keep it plain C. */
#ifndef GPUNETIO_PROXY_H
#define GPUNETIO_PROXY_H

#include <gpunetio_verbs_open/mlx5/layout.h>

#ifdef __cplusplus
extern "C" {
#endif

enum {
    GPUNETIO_PROXY_RECORDS = 32, /* in a mailbox, and in one job of the loopback */
    GPUNETIO_PROXY_RECORD_BYTES = 32,
    GPUNETIO_PROXY_MESSAGES = 64,    /* the depth of the QP that carries sends beside a mailbox */
    GPUNETIO_PROXY_NO_ATOMICS = 0xf0 /* a failure's code */
};

/* One queue's relay. `post` and `poll` are a drain's, with what `create` returned as their context. */
typedef struct gpunetio_proxy_queue {
    gpunetio_mlx5_constants rings;
    uint32_t depth;
    void* qp; /* an ibv_qp */
    void* cq; /* its one ibv_cq */
    void* report;
} gpunetio_proxy_queue;
void* gpunetio_proxy_create(const gpunetio_proxy_queue*);
void gpunetio_proxy_destroy(void* relay);
uint64_t gpunetio_proxy_post(void* relay, uint64_t first, uint64_t end);
int gpunetio_proxy_poll(void* relay);

/* All calls below need the proxy thread paused, as does gpunetio_proxy_destroy. */

/* Registered memory. */
typedef struct gpunetio_proxy_region {
    uint64_t address, bytes;
    uint32_t local_key, remote_key;
} gpunetio_proxy_region;

/* A QP that is connected to itself. */
typedef struct gpunetio_proxy_loop {
    uint64_t qp, cq;
    gpunetio_proxy_region scratch; /* a word for each record */
    gpunetio_proxy_region flush;   /* a word of GPU memory, if any */
} gpunetio_proxy_loop;

/* One for each device. Null if there is no memory. */
void* gpunetio_loopback_create(int has_atomics);
void gpunetio_loopback_destroy(void* loopback);
/* Null takes its QP away. */
void gpunetio_loopback_attach(void* loopback, const gpunetio_proxy_loop*);
int gpunetio_loopback_works(void* loopback);
/* The memory in which peers' records may raise signals. `admit` gives 0 or an errno. */
int gpunetio_loopback_admit(void* loopback, const gpunetio_proxy_region*, int on_gpu);
void gpunetio_loopback_expel(void* loopback, uint32_t remote_key);

typedef struct gpunetio_proxy_mailbox {
    uint64_t messages;          /* the ibv_qp for sends and receives */
    uint64_t modify_qp;         /* ibv_modify_qp */
    gpunetio_proxy_region own;  /* incoming records, then outgoing ones */
    gpunetio_proxy_region peer; /* its incoming records */
} gpunetio_proxy_mailbox;

void gpunetio_proxy_use_loopback(void* relay, void* loopback);
/* Before the first post, and after gpunetio_proxy_use_loopback. */
void gpunetio_proxy_open_mailbox(void* relay, const gpunetio_proxy_mailbox*);
/* Nonzero while records in either direction are unconfirmed. A peer that has been silent that long is not waited for. */
int gpunetio_proxy_close_mailbox(void* relay, uint64_t patience_ns);

#ifdef __cplusplus
}
#endif

#endif
