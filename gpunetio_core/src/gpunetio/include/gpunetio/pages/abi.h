/* A transfer of pages, as Python describes it to a kernel. cffi parses this file too: keep it plain C. */
#ifndef GPUNETIO_PAGES_ABI_H
#define GPUNETIO_PAGES_ABI_H

#include <gpunetio/core/abi.h>

/* Pages with the same number in each end's array, or in a file. */
typedef struct gpunetio_page_span {
    uint64_t array;                  /* which of the caller's */
    uint64_t dst_offset, src_offset; /* of what moves of page 0 */
    uint64_t dst_stride, src_stride;
    uint64_t bytes; /* of each page */
} gpunetio_page_span;

/* What stays the same from one transfer to the next. */
typedef struct gpunetio_page_shape {
    uint64_t spans, span_count;
    uint64_t pieces, piece_bytes; /* where kernels copy, warps share a long page */
    uint64_t longest_run;         /* elsewhere, the most pages in one post */
    uint64_t shares_memory;       /* then destination page n is source page n + shift */
    int64_t shift;
    uint64_t serial, outcomes; /* of whoever explains a fault */
} gpunetio_page_shape;

typedef struct gpunetio_page_plan {
    gpunetio_page_shape shape;
    uint64_t dst_pages, src_pages;
    uint64_t dst_list, src_list, count;
    uint32_t dst_width, src_width; /* bytes of an index */
    uint64_t batch;                /* pieces that a warp takes at once */
    uint64_t scratch;              /* a gpunetio_page_scratch, then `slots` words */
    uint64_t slots;                /* a power of two; 0 if the host has checked the lists */
} gpunetio_page_plan;

/* Each launch leaves it ready for the next. */
typedef struct gpunetio_page_scratch {
    uint64_t claimed, checked; /* parts of the lists */
    uint64_t finished;         /* blocks */
    uint64_t fault;
    uint64_t launches; /* tells this launch's slots from older ones */
    uint64_t padding[3];
} gpunetio_page_scratch;

/* A bulk copy's piece, and how many lanes of a warp have a slot for one. */
enum { GPUNETIO_PAGES_BULK_BYTES = 4096, GPUNETIO_PAGES_BULK_LANES = 3 };

/* Codes in a launch's outcome. A queue's own failure is 0. */
enum gpunetio_page_fault {
    GPUNETIO_PAGES_DST_RANGE = 1, /* the index, and the number of pages */
    GPUNETIO_PAGES_SRC_RANGE,
    GPUNETIO_PAGES_REPEATED, /* the page */
    GPUNETIO_PAGES_READ_AND_WRITTEN,
    GPUNETIO_PAGES_NO_ROOM /* for a link's notice */
};

#endif
