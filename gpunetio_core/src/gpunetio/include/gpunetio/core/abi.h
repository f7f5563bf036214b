/* The structs that Python fills and kernels read. cffi parses this file too: keep it plain C. */
#ifndef GPUNETIO_ABI_H
#define GPUNETIO_ABI_H

#include <gpunetio/core/integers.h>

enum {
    GPUNETIO_ABI_VERSION = 4, /* raise it whenever a layout below changes */
    GPUNETIO_MAX_BACKENDS = 3, /* on one device: the chosen one and those from also= */
    GPUNETIO_STATE_BYTES = 128, /* a backend's state starts this far into a queue's state */
    GPUNETIO_SCRATCH_WORDS = 64, /* put_value's, for a backend that has none of its own */
    GPUNETIO_STAMP_SHIFT = 8 /* a stamp is the number of a launch's outcome, shifted by this; 0 is no launch */
};

/* Why a queue failed. A failure word is cause | call << 8 | the backend's code << 32. */
enum gpunetio_cause {
    GPUNETIO_CAUSE_NONE,
    GPUNETIO_CAUSE_ABORTED,
    GPUNETIO_CAUSE_CLOSED,
    GPUNETIO_CAUSE_DEADLINE,
    GPUNETIO_CAUSE_BACKEND,
    GPUNETIO_CAUSE_UNCONNECTED,
    GPUNETIO_CAUSE_LOCAL_RANGE,
    GPUNETIO_CAUSE_REMOTE_RANGE,
    GPUNETIO_CAUSE_SIGNAL_RANGE,
    GPUNETIO_CAUSE_FOREIGN_HANDLE,
    GPUNETIO_CAUSE_WRONG_PEER,
    GPUNETIO_CAUSE_NO_ROUTE,
    GPUNETIO_CAUSE_MISALIGNED,
    GPUNETIO_CAUSE_TOO_LONG,
    GPUNETIO_CAUSE_UNSUPPORTED,
    GPUNETIO_CAUSE_UNKNOWN_BACKEND,
    GPUNETIO_CAUSE_STALE_RECEIPT,
    GPUNETIO_CAUSE_FRAME_SIZE,
    GPUNETIO_CAUSE_TURN_TAKEN,
    GPUNETIO_CAUSE_OVERLAP,
    GPUNETIO_CAUSE_FILE_RANGE,
    GPUNETIO_CAUSE_NOT_READABLE,
    GPUNETIO_CAUSE_NOT_WRITABLE,
    GPUNETIO_CAUSE_PEER_SILENT,
    GPUNETIO_CAUSE_PEER_LOST,
    GPUNETIO_CAUSE_EXCLUSIVE
};

/* What the kernel was doing when it failed. */
enum gpunetio_call {
    GPUNETIO_CALL_NONE,
    GPUNETIO_CALL_PUT,
    GPUNETIO_CALL_PUT_SIGNAL,
    GPUNETIO_CALL_SIGNAL,
    GPUNETIO_CALL_PUT_VALUE,
    GPUNETIO_CALL_GET,
    GPUNETIO_CALL_FETCH_ADD,
    GPUNETIO_CALL_COMPARE_SWAP,
    GPUNETIO_CALL_SEND,
    GPUNETIO_CALL_RECV,
    GPUNETIO_CALL_TEST,
    GPUNETIO_CALL_WAIT,
    GPUNETIO_CALL_WAIT_RECEIPT,
    GPUNETIO_CALL_FLUSH,
    GPUNETIO_CALL_READ_SIGNAL,
    GPUNETIO_CALL_WAIT_SIGNAL,
    GPUNETIO_CALL_WAIT_ROOM,
    GPUNETIO_CALL_WAIT_RECEIVE_ROOM,
    GPUNETIO_CALL_NOW,
    GPUNETIO_CALL_COPY,
    GPUNETIO_CALL_READ,
    GPUNETIO_CALL_WRITE,
    GPUNETIO_CALL_POSTS, /* a run of an owner's, in a trace */
    GPUNETIO_CALL_COLLECTIVE,
    GPUNETIO_CALL_BARRIER,
    GPUNETIO_CALL_TEAM_SEND,
    GPUNETIO_CALL_TEAM_RECV,
    GPUNETIO_CALL_MOE
};

/* What the configured deadline does to a wait for a peer's kernel. */
enum gpunetio_timeout {
    GPUNETIO_TIMEOUT_FAILS_QUEUE,
    GPUNETIO_TIMEOUT_ENDS_LOOP, /* the queue goes on, and that launch's later waits on it end at once */
    GPUNETIO_TIMEOUT_ENDS_WAIT
};

/* In host memory. Each half has one writing side, and a cache line of its own. */
typedef struct gpunetio_report {
    uint64_t host_failure; /* from abort, close or a host thread; kernels relay it */
    uint64_t stopping;     /* nonzero once a receiver is to take in no more */
    uint64_t progress;     /* host threads change it whenever this queue's posts move */
    uint64_t incoming;     /* and this, whenever bytes from the peer land */
    uint64_t unused[4];
    uint64_t kernel_failure; /* stored after its details */
    uint64_t details[3];
    uint64_t kernel_progress; /* changes while kernels are making calls on the queue */
    uint64_t expired;         /* set when a nonfatal timeout expires; the host clears it */
} gpunetio_report;

/* In host memory, one for each launch that takes a queue. A kernel fills it when one of its calls fails. */
typedef struct gpunetio_outcome {
    uint32_t source; /* the serial number of the queue, channel or team; stored last */
    uint32_t code;   /* the source's own; 0 points to a queue's failure word */
    uint64_t details[3];
} gpunetio_outcome;

/* In the executor's memory; the backend's own state follows at GPUNETIO_STATE_BYTES. Kernels load its first four
 * words as two pairs. */
typedef struct gpunetio_state {
    uint64_t failure;
    uint64_t relay_due; /* when to read host_failure next; 0 makes every call read it */
    uint64_t device;
    uint64_t peer; /* the connected peer's device, or 0 */
    uint64_t timeout_ns;
    uint64_t report;
    uint64_t max_send_bytes;
    uint64_t scratch; /* a gpunetio_scratch, if the backend has no put_value */
    uint32_t nonfatal_timeout; /* a gpunetio_timeout */
    uint32_t expired_launch;   /* the launch in which a nonfatal one last expired */
    uint32_t serial;           /* names the queue in an outcome */
    uint32_t unused;
    uint64_t outcomes;         /* the address of the executor's table of them */
    uint64_t progress;         /* copies of the report's words, for waiters to poll */
    uint64_t incoming;
    uint64_t copied; /* changes while kernels copy for a post */
} gpunetio_state;

typedef struct gpunetio_scratch_slot {
    uint64_t lap;    /* how many values have been posted from its word */
    uint64_t ticket; /* of the latest */
} gpunetio_scratch_slot;

/* In the executor's memory. Value n of a queue is posted from word n % GPUNETIO_SCRATCH_WORDS. */
typedef struct gpunetio_scratch {
    uint64_t words; /* registered, in host memory */
    uint64_t key;
    uint64_t taken;
    gpunetio_scratch_slot slots[GPUNETIO_SCRATCH_WORDS];
} gpunetio_scratch;

typedef struct gpunetio_queue {
    uint64_t state;
    uint32_t tag;   /* names the backend */
    uint32_t stamp; /* its low bits hold that backend's place in keys[] and routes[] */
} gpunetio_queue;

typedef struct gpunetio_buffer {
    uint64_t base;
    uint64_t offset;
    uint64_t bytes;
    uint64_t device;
    uint64_t keys[GPUNETIO_MAX_BACKENDS];
} gpunetio_buffer;

typedef struct gpunetio_route {
    uint64_t base;
    uint64_t key;
} gpunetio_route;

typedef struct gpunetio_remote {
    uint64_t offset;
    uint64_t bytes;
    uint64_t device;
    uint64_t peer;
    uint64_t mapped; /* where kernels can reach it by loads and stores, or 0 */
    uint64_t alias;  /* its address in this process, if it is this process's own memory, or 0 */
    uint32_t routed; /* a bit for each entry of routes[] that is set */
    uint32_t identity; /* of signals: as in their owner's gpunetio_signal */
    gpunetio_route routes[GPUNETIO_MAX_BACKENDS];
} gpunetio_remote;

/* A signal's last value as seen from the GPU, so that one thread polls host memory for all. */
typedef struct gpunetio_mirror {
    uint64_t value;
    uint64_t due;
} gpunetio_mirror;

/* A counter is the sum of its parts, since a NIC's atomics and a GPU's are not atomic with each other. */
typedef struct gpunetio_signal {
    uint64_t words;   /* `count` for each part in turn */
    uint64_t mirrors; /* 0 if the words are in GPU memory */
    uint64_t index;
    uint64_t count;
    uint32_t parts;
    uint32_t identity; /* tells them from the device's others, for the recorder */
    uint64_t device;
} gpunetio_signal;

typedef struct gpunetio_file {
    uint64_t key;
    uint64_t bytes;
    uint64_t device;
    uint32_t readable;
    uint32_t writable;
} gpunetio_file;

typedef struct gpunetio_span {
    uint64_t items;
    uint32_t count;
    uint32_t stamp; /* for the handles in it */
} gpunetio_span;

/* The counters of ring.cuh. Indices count entries from the queue's start and never wrap. */
typedef struct gpunetio_ring {
    uint64_t reserved;
    uint64_t publish_state;
    uint64_t completed;
    uint64_t ready; /* the address of a bitmap, one bit for each slot */
    uint32_t depth;
    uint32_t polling;
} gpunetio_ring;

#endif
