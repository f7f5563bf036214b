/* What a team's host side and its kernels share. cffi parses this file too: keep it plain C.
 *
 * The members are the ranks that collectives cover. A member's place is its index among them, in rank order. */
#ifndef GPUNETIO_TEAM_ABI_H
#define GPUNETIO_TEAM_ABI_H

#include <gpunetio/recorder/abi.h>

enum {
    GPUNETIO_TEAM_HEARTBEAT_NS = 20000000, /* how often a rank's host shows that it is alive */
    GPUNETIO_TEAM_LEFT_BIT = 63,           /* set in a heartbeat once its rank has aborted or closed */
    GPUNETIO_TEAM_MOST_LANES = 16,         /* a lane is one block's share of a collective */
    GPUNETIO_TEAM_CACHED_ROUTES = 16,
    GPUNETIO_TEAM_FEW_RANKS = 8,    /* on one host, up to so many have quicker paths */
    GPUNETIO_TEAM_REQUESTS = 16,    /* receives from one peer that can be open at once */
    GPUNETIO_TEAM_FEW_TRANSFERS = 4,
    GPUNETIO_TEAM_MOST_TRANSFERS = 120, /* in one launch, whose arguments have 4 KiB */
    GPUNETIO_TEAM_SCRATCH_WORDS = 5, /* for each lane and member */
    GPUNETIO_TEAM_HISTORY = 64,      /* collectives that the recorder keeps */
    GPUNETIO_TEAM_RANK_BITS = 12
};

/* A rank has these control words for each member, which alone writes them. A note takes four. */
enum gpunetio_team_word {
    GPUNETIO_TEAM_WORD_FAILED = 0,  /* two, by the call's parity: the call, then its fault */
    GPUNETIO_TEAM_WORD_BARRIER = 2, /* two, likewise: the barrier, then 1 + a rank that withdrew from it */
    GPUNETIO_TEAM_WORD_HALTED = 4,  /* the call from which on all fail, then the fault */
    GPUNETIO_TEAM_WORD_SENT = 5,    /* chunks of sends */
    GPUNETIO_TEAM_WORD_TAKEN = 6,   /* chunks of receives */
    GPUNETIO_TEAM_WORD_BROKEN = 7,  /* set once a send or receive between the two was given up */
    GPUNETIO_TEAM_WORD_GRANT = 8,   /* a note: the receive that the chunks are for */
    GPUNETIO_TEAM_WORD_CLOSED = 12, /* a subteam's last word; its parent's queues stay open */
    GPUNETIO_TEAM_WORD_REQUESTS = 16, /* a note for each open receive */
    GPUNETIO_TEAM_WORD_OFFERS = 80,   /* as many words: 1 + the tag of a send that has waited for its receive, or 0 */
    GPUNETIO_TEAM_WORD_NICS = 96,     /* for each NIC but the first: those of gpunetio_team_nic_word */
    GPUNETIO_TEAM_WORD_LANES = 112    /* for each lane and parity: a note of the call, whose last word is the step */
};

/* Two NICs keep no order between them, and their adds to one word can lose each other. So each word goes through one
 * NIC only, and one that must be ordered with a further NIC's puts has a copy for that NIC. */
enum gpunetio_team_nic_word {
    GPUNETIO_TEAM_NIC_FAILED = 0, /* two */
    GPUNETIO_TEAM_NIC_SENT = 2,   /* the last chunk of which this NIC carried a stripe */
    GPUNETIO_TEAM_NIC_CLOSED = 3,
    GPUNETIO_TEAM_NIC_WORDS = 4
};

/* Why a call failed. Of several, the greatest is kept. Kernels pack one above the rank to blame. */
enum gpunetio_team_fault {
    GPUNETIO_TEAM_FAULT_NONE,
    GPUNETIO_TEAM_FAULT_REFUSED,
    GPUNETIO_TEAM_FAULT_DIFFERS,
    GPUNETIO_TEAM_FAULT_MISSED,
    GPUNETIO_TEAM_FAULT_LATE,
    /* These halt the team until shrink() or rejoin(): */
    GPUNETIO_TEAM_FAULT_OUT_OF_STEP,
    GPUNETIO_TEAM_FAULT_BUSY,
    GPUNETIO_TEAM_FAULT_STALE_KERNEL,
    GPUNETIO_TEAM_FAULT_LOST_BY_PEER, /* which is no reason to lose that rank here */
    GPUNETIO_TEAM_FAULT_CLOSED,
    GPUNETIO_TEAM_FAULT_LOST,
    GPUNETIO_TEAM_FAULT_EVICTED,
    GPUNETIO_TEAM_FAULT_ABORTED,
    /* In this rank's own arguments. Peers hear REFUSED: */
    GPUNETIO_TEAM_FAULT_NO_SUCH_RANK,
    GPUNETIO_TEAM_FAULT_NOT_MEMBER,
    GPUNETIO_TEAM_FAULT_RANGE,
    GPUNETIO_TEAM_FAULT_OVERLAP,
    GPUNETIO_TEAM_FAULT_COUNTS,
    GPUNETIO_TEAM_FAULT_OVERFLOW,
    GPUNETIO_TEAM_FAULT_UNEXPECTED_COUNT,
    GPUNETIO_TEAM_FAULT_OPERATION,
    GPUNETIO_TEAM_FAULT_WITHDRAWN
};

/* What failed: an outcome's first detail. Its second is the call's number, then the packed fault in 20 bits. */
enum gpunetio_team_subject { GPUNETIO_TEAM_COLLECTIVE, GPUNETIO_TEAM_BARRIER, GPUNETIO_TEAM_TRANSFER, GPUNETIO_TEAM_POST };

enum gpunetio_team_kind {
    GPUNETIO_TEAM_ALL_REDUCE,
    GPUNETIO_TEAM_REDUCE_SCATTER,
    GPUNETIO_TEAM_ALL_GATHER,
    GPUNETIO_TEAM_BROADCAST,
    GPUNETIO_TEAM_ALL_TO_ALL,
    GPUNETIO_TEAM_ALL_TO_ALL_COUNTED
};

/* The integers come first, so that a type's low two bits give its width. */
enum gpunetio_team_type {
    GPUNETIO_TEAM_TYPE_UINT8,
    GPUNETIO_TEAM_TYPE_UINT16,
    GPUNETIO_TEAM_TYPE_UINT32,
    GPUNETIO_TEAM_TYPE_UINT64,
    GPUNETIO_TEAM_TYPE_INT8,
    GPUNETIO_TEAM_TYPE_INT16,
    GPUNETIO_TEAM_TYPE_INT32,
    GPUNETIO_TEAM_TYPE_INT64,
    GPUNETIO_TEAM_TYPE_FLOAT64,
    GPUNETIO_TEAM_TYPE_FLOAT32,
    GPUNETIO_TEAM_TYPE_FLOAT16,
    GPUNETIO_TEAM_TYPE_BFLOAT16
};

/* One collective's arguments, but for its pointers. */
typedef struct gpunetio_team_request {
    uint64_t bytes;    /* of the tensor; of each rank's part, if it has parts; of a row, with counts */
    uint64_t identity; /* names the shared memory that the operands lie in, if every member can load from it; or 0 */
    uint64_t remotes;  /* that memory's table */
    uint64_t offset;   /* into it */
    uint64_t source_rows, target_rows;
    uint32_t shape; /* 24 bits for the shape and type; 0 agrees with any */
    uint16_t root;
    uint8_t kind, type, op;
    uint8_t nan;   /* the byte of which a NaN is made, or 0 */
    uint8_t fault; /* what is wrong with the arguments */
    uint8_t sent_width, received_width;
    uint8_t expects_counts; /* the counts received are given, as int64, and are checked instead of written */
} gpunetio_team_request;

/* One send or receive. */
typedef struct gpunetio_team_transfer {
    uint64_t address, bytes;
    uint32_t tag, shape;
    uint16_t rank;
    uint16_t after; /* 1 + the index of the last before it with this rank, tag and direction; or 0 */
    uint8_t is_send, nan, fault;
} gpunetio_team_transfer;

/* In host memory. For collectives and then for barriers, a word for each rank follows: the last call that blamed it,
 * then 8 bits for the fault. */
typedef struct gpunetio_team_report {
    gpunetio_outcome unstamped; /* for kernels that gpunetio did not launch */
    uint64_t failures;          /* changes with each */
} gpunetio_team_report;

/* What every call needs of a member. */
typedef struct gpunetio_team_route {
    uint64_t words;   /* this rank's control words there; 0 unless the member is on this host */
    uint64_t staging; /* likewise */
    uint64_t queue;   /* the state of the first queue to it */
    uint32_t rank;
    uint32_t host;
} gpunetio_team_route;

typedef struct gpunetio_team_link {
    gpunetio_team_route route;
    gpunetio_remote words, staging;
    gpunetio_remote heartbeat; /* empty if the queue cannot read it */
    uint32_t is_p2p;           /* its queues */
    uint32_t nics;             /* which both ends have; queue `i` is on NIC `i % nics` */

    uint64_t beat, beats;            /* its last heartbeat, and how many have differed */
    uint64_t heard, looked;          /* by this rank's own heartbeat */
    uint64_t ask, incoming, posted;  /* the ticket of the last read of it; the queue's counters at that time */
    uint64_t given_up;               /* stands for the launch in which its deadline passed, and how far it had come */
    uint64_t tickets[18];            /* of the last control word: for each lane, for barriers, for transfers */

    uint64_t sending; /* a lock */
    uint64_t sent, taken, requests, open_requests, open_offers, is_broken;
    uint64_t unflushed;  /* a bit for each further NIC that has had posts since the last barrier */
    uint32_t served[16]; /* the last request that was granted from each note */
} gpunetio_team_link;

/* What a block copies to shared memory as it enters a call. */
typedef struct gpunetio_team_layout {
    uint64_t words, staging; /* this rank's own */
    uint64_t halted;         /* the packed fault that fails every call, or 0 */
    uint64_t barriers;       /* twice the number arrived at, less 1 while the members have not been told of the last */
    uint32_t count, place;
    uint32_t place_bits; /* enough for any place */
    uint32_t stride;     /* control words for each member */
    uint32_t lanes, lane_bytes;
    uint32_t one_shot_bytes, two_shot_bytes; /* the longest all-reduces that go as packets; 0 for none */
    uint32_t columns;                        /* packets from each member in each shot */
    uint32_t slot_bytes, lane_slots, first_slot;
    uint32_t pair_slot_bytes, first_pair_slot;
    uint16_t hosts;
    uint8_t nics;        /* the most of any link */
    uint8_t is_traced;
    uint8_t on_one_gpu;  /* and in its memory */
    uint8_t must_flush;  /* some queue is not p2p */
    uint8_t sums_by_host;
    uint8_t has_own_sms; /* no other rank's blocks need the multiprocessors that this one's can take */
    gpunetio_team_route routes[16];
} gpunetio_team_layout;

/* A collective that this rank has entered. */
typedef struct gpunetio_team_entry {
    uint64_t number, bytes;
    uint64_t entered_ns;
    uint32_t shape, line;
    uint32_t barriers; /* arrived at before it */
    uint16_t root;
    uint8_t kind, type, op, fault;
    uint8_t unused[6];
} gpunetio_team_entry;

/* In the executor's memory, after a gpunetio_recorder. Its address lasts as long as the team, whoever leaves and rejoins. */
typedef struct gpunetio_team_state {
    gpunetio_team_layout layout;
    gpunetio_team_entry history[GPUNETIO_TEAM_HISTORY];
    uint64_t turn;       /* collectives that have ended, above a bit for each block that is in the next */
    uint64_t departures; /* of that one's blocks */
    uint64_t fault;      /* likewise */
    uint64_t written[16]; /* for each lane: the last call whose result its block has finished writing */
    uint64_t steps;      /* changes while any of them moves */
    uint64_t withdrawal; /* from the last barrier, as in its control word */
    gpunetio_buffer staging;
    gpunetio_buffer readings; /* of each member's heartbeat */
    uint64_t heartbeat;       /* this rank's: the nanoseconds for which its process has run */
    uint64_t shadow;          /* the control words as this rank has last set them in each member */
    uint64_t scratch;
    uint64_t flushes; /* a ticket for each queue */
    uint64_t hosts;   /* uint32_t: where each host starts in what follows, and the end; then the places, by host */
    uint64_t timeout_ns;
    uint64_t report;
    uint64_t outcomes; /* the executor's */
    uint64_t serial;   /* names the team in one */
    uint64_t collective_bytes;
} gpunetio_team_state;

typedef struct gpunetio_team {
    uint64_t state;
    uint64_t links; /* by place */
    gpunetio_span queues;
    uint32_t rank;
    uint32_t size;
    uint16_t queues_per_peer; /* in the table: enough for each NIC to have one */
    uint16_t user_queues;     /* the first of those, which team.queue() gives */
} gpunetio_team;

typedef struct gpunetio_shared {
    gpunetio_buffer own;
    gpunetio_span remotes;
    uint64_t team;   /* its state's address */
    uint32_t number; /* the same on every rank; 0 unless every member can load from it at its GPU's speed */
    uint32_t nan;    /* as in a request */
} gpunetio_shared;

typedef struct gpunetio_shared_signal {
    gpunetio_signal own;
    gpunetio_span remotes;
} gpunetio_shared_signal;

#endif
