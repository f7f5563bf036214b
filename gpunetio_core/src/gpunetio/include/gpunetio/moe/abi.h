/* What gpunetio.moe's host side and its kernels share. cffi parses this file too: keep it plain C.
 *
 * A token has top_k choices, each of an expert. The expert's rank owns the choice. A token that reaches a rank is one
 * of that rank's arrivals, which are numbered by source rank and then by token. */
#ifndef GPUNETIO_MOE_ABI_H
#define GPUNETIO_MOE_ABI_H

#include <gpunetio/core/abi.h>

enum {
    GPUNETIO_MOE_MOST_RANKS = 512,
    GPUNETIO_MOE_MOST_EXPERTS = 2048,
    GPUNETIO_MOE_MOST_LOCAL_EXPERTS = 1024,
    GPUNETIO_MOE_MOST_CHOICES = 32,
    GPUNETIO_MOE_MOST_TOKENS = 65536,
    GPUNETIO_MOE_GROUP = 128,         /* channels that share an fp8 scale */
    GPUNETIO_MOE_RING_BYTES = 16384,  /* of one entry of the ring through which rows leave for the network */
    GPUNETIO_MOE_SHARE_BITS = 10,     /* of a round's control word, below the call: the blocks add up its last step */
    GPUNETIO_MOE_EPOCH_SHIFT = 38     /* a call's number is its epoch above its count; unmasking starts an epoch */
};

/* What one launch does of a call. One that takes also waits. */
enum gpunetio_moe_phase { GPUNETIO_MOE_SEND = 1, GPUNETIO_MOE_WAIT = 2, GPUNETIO_MOE_TAKE = 4 };

/* A rank has a control word of each kind for each rank. */
enum gpunetio_moe_word {
    GPUNETIO_MOE_WORD_SENT,    /* the last call for which that rank has sent all */
    GPUNETIO_MOE_WORD_RELAYED, /* the last for which it has done its part as a gateway */
    GPUNETIO_MOE_WORD_GAVE_UP, /* 1 + the epoch in which it masked this rank or halted, then 16 bits for the fault */
    GPUNETIO_MOE_WORD_READING, /* two, by the call's parity: not 0 while it may still load from this rank */
    GPUNETIO_MOE_WORDS = 5
};

/* Of several, the greatest is kept. Kernels pack one above the rank to blame. */
enum gpunetio_moe_fault {
    GPUNETIO_MOE_FAULT_NONE,
    GPUNETIO_MOE_FAULT_OTHER_DISPATCH,
    GPUNETIO_MOE_FAULT_DIFFERS,
    GPUNETIO_MOE_FAULT_FAILED_DISPATCH,
    GPUNETIO_MOE_FAULT_CAPACITY,
    GPUNETIO_MOE_FAULT_BAD_ID,
    /* Python refused the call: */
    GPUNETIO_MOE_FAULT_EARLIER,
    GPUNETIO_MOE_FAULT_STALE,
    GPUNETIO_MOE_FAULT_ARGUMENTS,
    GPUNETIO_MOE_FAULT_TOO_MANY,
    GPUNETIO_MOE_FAULT_CUT_OFF, /* a rank masked this one during the call */
    /* These halt the arena until its next epoch: */
    GPUNETIO_MOE_FAULT_LATE,
    GPUNETIO_MOE_FAULT_MISSED,
    GPUNETIO_MOE_FAULT_LOST,
    GPUNETIO_MOE_FAULT_ABORTED
};

enum gpunetio_moe_cast {
    GPUNETIO_MOE_CAST_NONE,
    GPUNETIO_MOE_CAST_GIVEN, /* the tokens are fp8 already, and come with scales */
    GPUNETIO_MOE_CAST_FLOAT32,
    GPUNETIO_MOE_CAST_POWER_OF_TWO,
    GPUNETIO_MOE_CAST_UE8M0
};

enum gpunetio_moe_layout { GPUNETIO_MOE_LAYOUT_FIXED, GPUNETIO_MOE_LAYOUT_COMPACT, GPUNETIO_MOE_LAYOUT_BY_RANK };

/* A rank's mask: 0, or who began it. */
enum gpunetio_moe_mask { GPUNETIO_MOE_MASK_OWN = 1, GPUNETIO_MOE_MASK_IN_ANSWER = 2 };

/* How a rank reaches another. Over the network, a token goes to one gateway on each host, whose neighbours load it. */
typedef struct gpunetio_moe_link {
    uint16_t host, is_near;
    uint16_t gateway, area_there; /* where this rank's tokens for that one go */
    uint16_t relay, area;         /* where that one's tokens lie for this rank */
    uint16_t relayed_source;      /* of link `i`: the rank whose tokens lie in this rank's area `i` */
    uint16_t unused;
    uint64_t words[3]; /* as this rank has last set them there */
    uint64_t ticket;   /* of the last of those */
} gpunetio_moe_link;

typedef struct gpunetio_moe_ring_entry {
    uint64_t lap, ticket, rank;
} gpunetio_moe_ring_entry;

/* In the executor's memory. The pairs are for a call's two rounds. */
typedef struct gpunetio_moe_state {
    uint64_t calls, halted;
    uint64_t claimed[2], finished[2], leaders[2], verdicts[2], departed;
    uint64_t ring_taken;
} gpunetio_moe_state;

/* In host memory. A word for each rank follows, which blames it: the call, then 8 bits for the fault. Then come the
 * rows of each expert, as uint32_t. */
typedef struct gpunetio_moe_report {
    uint32_t has_failed, arrivals, rows, unused; /* of a dispatch that has waited, and not yet taken */
} gpunetio_moe_report;

typedef struct gpunetio_moe_arena {
    uint64_t state, links, masks, ring, report;
    uint64_t slot_bytes; /* calls use two slots in turn, which come first in the memory */
    uint64_t ring_at;
    uint32_t ring_entries, serial;
    uint16_t relayed_sources;
    uint8_t may_mask, has_gateways;
} gpunetio_moe_arena;

/* All of a launch but its arrays. Offsets are into a slot. */
typedef struct gpunetio_moe_plan {
    gpunetio_moe_arena arena;
    uint64_t signature;                      /* what the ranks' calls must share */
    uint64_t manifest_bytes, manifest_stride; /* each rank's to this one, and then this one's to it before it is put */
    uint64_t rows_at, area_stride, inbox_stride;
    uint64_t outputs_at; /* into the memory, if the experts' outputs lie there; or 0 */
    uint32_t token_bytes, cell_bytes, cells_per_token;
    uint32_t local_experts, hidden, top_k, max_tokens, tokens;
    uint32_t most_arrivals, most_rows;
    uint8_t phases, layout, cast, fault;
    uint8_t is_float16, has_wide_ids, has_rows, has_weights, has_extras, has_scales_in_columns, sums_by_rank, sums_by_host;
} gpunetio_moe_plan;

/* A dispatch's manifest follows it with the rows for each expert, and an entry for each arrival: its token, a bit for
 * each choice of that rank's experts, a word for each such choice, and their weights.
 * A combine's to a gateway follows it with the cells of the routing, and the weights. */
typedef struct gpunetio_moe_header {
    uint64_t call, signature;
    uint64_t dispatch; /* which this call answers or repeats; or 0 */
    uint64_t outputs_at;
    uint32_t fault, count;
    int64_t detail;
} gpunetio_moe_header;

/* The start of what a dispatch records for its combine. Arrays of int32_t follow: ranges [local experts, ranks, 2],
 * counts [local experts], arrivals from each rank [ranks], ids [tokens, top_k] and cells [tokens, top_k].
 * A second record has origins [arrivals]; ids, rows, weights and ordinals [arrivals, top_k]; and sources [rows]. */
typedef struct gpunetio_moe_routing {
    uint64_t call;
    uint32_t has_failed, arrivals;
} gpunetio_moe_routing;

#endif
