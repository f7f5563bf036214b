/* What kernels record of a queue or a team, for Python to read while they run. cffi parses this file too: keep it plain C. */
#ifndef GPUNETIO_RECORDER_ABI_H
#define GPUNETIO_RECORDER_ABI_H

#include <gpunetio/core/abi.h>

enum {
    GPUNETIO_RECORDER_BYTES = 256, /* a gpunetio_recorder starts this far before the state of its queue or team */
    GPUNETIO_RECORDER_SHARDS = 16, /* so many gpunetio_counters come before a queue's */
    GPUNETIO_RECORDER_WAITS = 8    /* that one can show at once */
};

/* Each has a cache line, since one serves only so many adds a second. */
typedef struct gpunetio_counters {
    uint64_t posts, bytes;
    uint64_t unused[14];
} gpunetio_counters;

/* A call that is waiting, or that has failed.
 *
 *   call           subject                                 wanted    seen
 *   wait_signal    the signals' identity above the index   at_least  its value, once the call has failed
 *   collective     its number                              its kind  its bytes
 *   barrier, moe   its number
 *   team's send    the tag                                           its bytes
 */
typedef struct gpunetio_call_record {
    uint64_t since_ns; /* stored last; 0 if the record is empty */
    uint64_t latest_ns;
    uint64_t subject, wanted, seen;
    uint32_t call_and_stamp;
    uint32_t line; /* 0 in gpunetio's own kernels */
    uint32_t block, thread;
    char file[72];
} gpunetio_call_record;

/* In host memory. A team's is followed, for each wait, by a bit for each rank that it is for, in whole words. */
typedef struct gpunetio_recorder_log {
    gpunetio_call_record failed;
    gpunetio_call_record waits[GPUNETIO_RECORDER_WAITS];
} gpunetio_recorder_log;

/* One entry of a trace. */
typedef struct gpunetio_event {
    uint64_t start_ns; /* 0 if it is empty */
    uint64_t extent;   /* a post's bytes, or a wait's end */
    uint64_t subject;  /* as in a gpunetio_call_record, but a collective's has its kind in the top byte */
    uint64_t value;    /* what a post adds to a signal; what a wait for one wanted; a collective's bytes */
    uint32_t call_and_stamp;
    uint32_t line;
    uint32_t block;
    uint16_t thread;
    uint16_t count; /* of the posts that it stands for; or a wait's Status */
} gpunetio_event;

/* In the executor's memory. */
typedef struct gpunetio_recorder {
    uint64_t events, capacity; /* the trace's; the capacity is 0 if there is none */
    uint64_t log;
    uint64_t unused[13];       /* kernels read those often, and write the rest */
    uint64_t taken;            /* events, those beyond the capacity included */
    uint64_t waited_ns, waited_until;
    uint64_t culprit; /* the thread whose call is to fill `failed` */
    uint64_t shown[GPUNETIO_RECORDER_WAITS]; /* a hash of each of the log's waits, or 0 */
} gpunetio_recorder;

#endif
