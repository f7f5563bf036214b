/* What Python and the kernels behind batches and blocks tell each other. cffi parses this file too: keep it plain C. */
#ifndef GPUNETIO_STREAM_ABI_H
#define GPUNETIO_STREAM_ABI_H

#include <gpunetio/core/abi.h>

enum {
    GPUNETIO_STREAM_ROUND = 2048, /* the most packets that a kernel looks at together */
    GPUNETIO_STREAM_MOST_BLOCKS = 64,
    GPUNETIO_STREAM_WIDEST_WINDOW = 32,
    /* Of a launch. */
    GPUNETIO_STREAM_WAITS = 1, /* the consumer is waiting for it */
    GPUNETIO_STREAM_STOPS = 2, /* the source ends here */
    GPUNETIO_STREAM_ENDS_AT_FIRST = 4
};

/* In GPU memory: the copies of one round, and the packets that they read. */
typedef struct gpunetio_stream_copies {
    uint64_t first;
    uint32_t count, longest;
    uint64_t finished; /* blocks of the grid that was left to make them */
    uint64_t transfers[6144]; /* three words for each packet */
} gpunetio_stream_copies;

/* In host memory, at the start of each report. */
typedef struct gpunetio_stream_outcome {
    uint32_t has_ended;
    uint32_t left_copies; /* too many for one block: a grid must make them before the next launch */
    uint32_t consumed;    /* packets */
    uint32_t ready;       /* an assembler's new blocks, or the packets in a batch */
} gpunetio_stream_outcome;

typedef struct gpunetio_stream_row {
    uint64_t offset, time;
    uint32_t bytes, padding;
} gpunetio_stream_row;

typedef struct gpunetio_stream_batch_report {
    gpunetio_stream_outcome outcome;
    uint64_t used; /* bytes of the stage */
    uint32_t longest, is_full;
} gpunetio_stream_batch_report;

/* Payloads wait end to end in a stage, until the longest is known. */
typedef struct gpunetio_stream_stage {
    uint64_t copies, report, rows, payloads;
    uint64_t bytes;
    uint32_t packets;
} gpunetio_stream_stage;

typedef struct gpunetio_stream_counts {
    uint64_t placed, late, repeated, dropped, stray, malformed, ignored;
    uint64_t lost, restarts;
    uint64_t wrong_bytes; /* one more than the size of the last payload that was not payload_bytes */
} gpunetio_stream_counts;

typedef struct gpunetio_stream_block {
    uint64_t index, restarts;
    uint32_t slot, present;
} gpunetio_stream_block;

typedef struct gpunetio_stream_block_report {
    gpunetio_stream_outcome outcome;
    gpunetio_stream_counts counts;
    gpunetio_stream_block blocks[64];
} gpunetio_stream_block_report;

/* An assembler's state between launches, in GPU memory. */
typedef struct gpunetio_stream_window {
    gpunetio_stream_counts counts;
    uint64_t oldest;      /* the first block that is not closed */
    uint64_t newest;      /* the highest number so far */
    uint64_t tag_offset;  /* from a block to its tag, which grows across restarts too */
    uint64_t free_slots;  /* a bit for each */
    uint64_t heard_until; /* the ring's index after the last packet of the stream that was seen */
    uint64_t heard_at;
    uint32_t has_started, has_closed; /* a block, since the last restart */
    uint32_t is_stalled, bits;
    uint32_t slots[32], present[32]; /* of the open blocks */
} gpunetio_stream_window;

typedef struct gpunetio_stream_blocks {
    uint64_t window, copies, report;
    uint64_t data, stride, present; /* the blocks' rows, the bytes from one block to the next, and a flag for each row */
    uint64_t seen;                  /* a word for each row of twice the window */
    uint64_t linger_ns;             /* 0 for never */
    uint32_t depth;                 /* of the receiver's ring */
    uint32_t never_drops, may_pause;
} gpunetio_stream_blocks;

#endif
