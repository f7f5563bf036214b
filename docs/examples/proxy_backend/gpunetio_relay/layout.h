/* What kernels and the host thread share, in host memory. __init__.py has the same sizes. */
#pragma once

#include <gpunetio/core/integers.h>

typedef struct relay_entry {
    uint64_t is_signal, dst, dst_key, src, src_key;
    uint64_t amount; /* the bytes to put, or the number to add */
} relay_entry;
