/* mlx5 queue formats, after rdma-core's providers/mlx5/mlx5dv.h, and the state of one of our queues.
 * Every field of a WQE or CQE is big-endian. cffi parses this file too: keep it plain C. */
#ifndef GPUNETIO_MLX5_LAYOUT_H
#define GPUNETIO_MLX5_LAYOUT_H

#include <gpunetio/core/abi.h>
#include <gpunetio_verbs_open/soft/layout.h>

enum {
    GPUNETIO_MLX5_WQE_BYTES = 64, /* a send WQE: we post only those that fit one basic block */
    GPUNETIO_MLX5_SEGMENT_BYTES = 16, /* also the stride of the receive ring */
    GPUNETIO_MLX5_CQE_BYTES = 64,
    GPUNETIO_MLX5_MIN_DEPTH = 64,
    GPUNETIO_MLX5_MAX_DEPTH = 32768, /* half the range of the 16-bit counters */
    GPUNETIO_MLX5_MAX_WQE_PAYLOAD = 1073741824,
    GPUNETIO_MLX5_MIN_PAYLOAD_LIMIT = 65536, /* no NIC that we accept has a lower one */
    GPUNETIO_MLX5_WANT_CQE = 0x08, /* a WQE that fails gets one anyway */
    GPUNETIO_MLX5_FENCE = 0x80, /* starts only once earlier reads and atomics have ended */
    GPUNETIO_MLX5_END_OF_LIST_KEY = 0x100
};

enum gpunetio_mlx5_opcode {
    GPUNETIO_MLX5_NOP = 0x00,
    GPUNETIO_MLX5_WRITE = 0x08,
    GPUNETIO_MLX5_SEND = 0x0a,
    GPUNETIO_MLX5_WAIT = 0x0f,
    GPUNETIO_MLX5_READ = 0x10,
    GPUNETIO_MLX5_COMPARE_SWAP = 0x11,
    GPUNETIO_MLX5_FETCH_ADD = 0x12,
    GPUNETIO_MLX5_DUMP = 0x23 /* the NIC reads local memory, and sends nothing */
};

/* The top four bits of a CQE's last byte. */
enum gpunetio_mlx5_cqe_kind {
    GPUNETIO_MLX5_REQUESTER = 0,
    GPUNETIO_MLX5_RESPONDER_SEND = 2,
    GPUNETIO_MLX5_REQUESTER_ERROR = 13,
    GPUNETIO_MLX5_RESPONDER_ERROR = 14,
    GPUNETIO_MLX5_INVALID = 15
};

/* Byte offsets in a CQE. Its tail holds the opcode, queue number, counter, kind and owner bit. */
enum {
    GPUNETIO_MLX5_CQE_LENGTH = 44,
    GPUNETIO_MLX5_CQE_STAMP = 48, /* the NIC's clock, in 64 bits; a failure has its syndromes here instead */
    GPUNETIO_MLX5_CQE_SYNDROMES = 52, /* the word whose last two bytes are the vendor's and the syndrome */
    GPUNETIO_MLX5_CQE_TAIL = 56
};

/* A failure's code is a syndrome, with the vendor's syndrome in the byte above it. */
enum gpunetio_mlx5_syndrome {
    GPUNETIO_MLX5_LOCAL_LENGTH = 0x01,
    GPUNETIO_MLX5_LOCAL_OPERATION = 0x02,
    GPUNETIO_MLX5_LOCAL_PROTECTION = 0x04,
    GPUNETIO_MLX5_FLUSHED = 0x05,
    GPUNETIO_MLX5_BAD_RESPONSE = 0x10,
    GPUNETIO_MLX5_LOCAL_ACCESS = 0x11,
    GPUNETIO_MLX5_REMOTE_INVALID_REQUEST = 0x12,
    GPUNETIO_MLX5_REMOTE_ACCESS = 0x13,
    GPUNETIO_MLX5_REMOTE_OPERATION = 0x14,
    GPUNETIO_MLX5_RETRIES_EXCEEDED = 0x15,
    GPUNETIO_MLX5_RNR_RETRIES_EXCEEDED = 0x16,
    GPUNETIO_MLX5_REMOTE_ABORT = 0x22,
    /* The rest are ours. */
    GPUNETIO_MLX5_GPU_STALLED = 0xfa,
    GPUNETIO_MLX5_SEND_OVERLAPS = 0xfb,
    GPUNETIO_MLX5_POST_REFUSED = 0xfc,
    GPUNETIO_MLX5_NIC_FAILED = 0xfd,
    GPUNETIO_MLX5_PEER_REFUSED = 0xfe,
    GPUNETIO_MLX5_UNEXPECTED_CQE = 0xff
};

enum gpunetio_mlx5_doorbell {
    GPUNETIO_MLX5_DOORBELL_HOST,
    GPUNETIO_MLX5_DOORBELL_REGISTER,
    GPUNETIO_MLX5_DOORBELL_BLUEFLAME,
    GPUNETIO_MLX5_DOORBELL_OWN /* left to a backend that brings a doorbell of its own */
};

/* Which of the memory that a NIC reads is the posting GPU's own. */
enum gpunetio_mlx5_placement {
    GPUNETIO_MLX5_RINGS_IN_HOST,
    GPUNETIO_MLX5_RINGS_IN_GPU, /* the doorbell record too */
    GPUNETIO_MLX5_ALL_IN_GPU    /* and every buffer */
};

/* Addresses of one direction's rings. */
typedef struct gpunetio_mlx5_rings {
    uint64_t wqes;
    uint64_t cqes;
    uint64_t record; /* the doorbell record's word for this direction */
} gpunetio_mlx5_rings;

/* What a post needs first comes first: a GPU fetches 32 bytes at a time. */
typedef struct gpunetio_mlx5_constants {
    uint32_t number;
    uint32_t doorbell_kind;
    gpunetio_mlx5_rings send;
    uint64_t doorbell; /* a host word or a NIC's register */
    uint64_t placement; /* of a word that holds a gpunetio_mlx5_placement; 0 for rings in host memory */
    uint64_t discard;  /* a registered word for the old values that signals fetch */
    uint32_t discard_key;
    uint32_t max_payload; /* of one WQE */
    gpunetio_mlx5_rings receive;
    uint64_t claimed; /* for each receive slot, the low 32 bits of the last receipt that was read */
    uint64_t flush;   /* a registered word of GPU memory, if incoming data needs the NIC to read one; or 0 */
    uint32_t flush_key;
    uint32_t depth;
} gpunetio_mlx5_constants;

/* What is seldom written stays off the cache lines that producers fight over. */
typedef struct gpunetio_mlx5_state {
    gpunetio_mlx5_constants constants;
    gpunetio_soft_assist assist;
    gpunetio_ring sends;
    uint64_t send_cursor; /* as in send_cq.cuh */
    uint8_t unused[80];
    gpunetio_ring receives;
} gpunetio_mlx5_state;

#endif
