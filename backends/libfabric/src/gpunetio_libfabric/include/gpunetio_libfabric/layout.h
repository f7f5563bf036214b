/* What kernels and the host thread share, in host memory. cffi parses this file too: keep it plain C. */
#ifndef GPUNETIO_LIBFABRIC_LAYOUT_H
#define GPUNETIO_LIBFABRIC_LAYOUT_H

#include <gpunetio/core/integers.h>

enum gpunetio_ofi_verb {
    GPUNETIO_OFI_PUT,
    GPUNETIO_OFI_PUT_VALUE,
    GPUNETIO_OFI_GET,
    GPUNETIO_OFI_SIGNAL,
    GPUNETIO_OFI_FETCH_ADD,
    GPUNETIO_OFI_COMPARE_SWAP,
    GPUNETIO_OFI_SEND
};

/* Regions go by the backend's own numbers. The host thread finds the provider's keys for them. */
typedef struct gpunetio_ofi_post {
    uint64_t verb;
    uint64_t bytes;
    uint64_t local; /* an address */
    uint64_t local_region;
    uint64_t remote; /* an offset */
    uint64_t remote_region;
    uint64_t value;
    uint64_t expected;
} gpunetio_ofi_post;

typedef struct gpunetio_ofi_receive {
    uint64_t local;
    uint64_t local_region;
    uint64_t capacity;
    uint64_t length; /* from the host thread */
} gpunetio_ofi_receive;

/* The index after the last finished entry of each ring. Only the host thread writes them. */
typedef struct gpunetio_ofi_progress {
    uint64_t posts;
    uint64_t unused[7];
    uint64_t receives;
} gpunetio_ofi_progress;

#endif
