/* The pcap driver's calls. cffi parses this file too: keep it plain C. */
#ifndef GPUNETIO_ETH_PCAP_API_H
#define GPUNETIO_ETH_PCAP_API_H

#include "host/api.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
    GPUNETIO_ETH_PCAP_SNAP_BYTES = 262144, /* the most in one record, as in libpcap and Wireshark */
    GPUNETIO_ETH_PCAP_FRAME_SLACK = 80,    /* the most that a frame takes in the arena, beyond its own bytes */
    /* Why a file could not be read to its end. */
    GPUNETIO_ETH_PCAP_NOT_A_CAPTURE = 1,
    GPUNETIO_ETH_PCAP_CUT_IN_HEADER,
    GPUNETIO_ETH_PCAP_CUT,
    GPUNETIO_ETH_PCAP_DAMAGED,
    GPUNETIO_ETH_PCAP_UNREADABLE,
    GPUNETIO_ETH_PCAP_LINK_TYPE, /* no interface has one that can become Ethernet */
    GPUNETIO_ETH_PCAP_FEED       /* whoever fills the pipe has failed */
};

/* How far a reader has come. It is the caller's, starts as zeros, and outlives the reader. */
typedef struct gpunetio_eth_pcap_progress {
    uint64_t arrived, too_long, incomplete;
    uint64_t foreign; /* packets of a link type that cannot become Ethernet */
    uint64_t packets; /* whole records, matching or not */
    uint64_t offset;  /* in the capture: of the next record, or of a cut */
    int link_type;    /* of the first interface that can become Ethernet, else of the last; -1 before any */
    int has_ended;
    int failure;
    int feed_has_failed; /* the caller's, stored before it closes a pipe */
    int error;           /* an errno */
    const char* damage;
} gpunetio_eth_pcap_progress;

typedef struct gpunetio_eth_pcap_reading {
    const gpunetio_eth_filter* filter; /* it must outlive the reader */
    uint64_t arena_bytes;              /* at the ring's `frames`; they must hold a frame of `longest` bytes */
    uint32_t longest;
    int reassembles;
    uint64_t passes, most_packets, most_ns; /* each is 0 for no limit */
} gpunetio_eth_pcap_reading;

/* Reads a file from its start without moving `fd`, or a pipe that does not block. Null if there is no memory. */
void* gpunetio_eth_pcap_open(int fd, int is_pipe, gpunetio_eth_pcap_progress* progress);
/* Reads up to the first packet. It gives 0 if a pipe has yet to bring it. Afterwards the reader can only be closed. */
int gpunetio_eth_pcap_try_first(void* reader);
/* Before the first poll. */
void gpunetio_eth_pcap_attach(void* reader, const gpunetio_eth_host_receiver* ring, const gpunetio_eth_pcap_reading* reading);
int gpunetio_eth_pcap_poll(void* reader);
void gpunetio_eth_pcap_close(void* reader);

typedef struct gpunetio_eth_pcap_writing {
    int is_pcapng;
    uint64_t rotate_bytes, rotate_ns; /* each is 0 for no limit */
    int rotation_event;               /* an eventfd, raised once the writer has left a file and waits for the next */
} gpunetio_eth_pcap_writing;

/* It waits for its first file. Null if there is no memory. */
void* gpunetio_eth_pcap_writer(const gpunetio_eth_pcap_writing* writing);
/* Gives a waiting writer an empty file, or a pipe that does not block, which stays the caller's. A negative `fd` is an
 * errno. It returns 0, or the errno with which sends then fail. */
int gpunetio_eth_pcap_start_file(void* writer, int fd, int is_pipe);
/* A wire's `transmit`, whose codes are errnos. A file ends with a whole record whenever it returns. */
int gpunetio_eth_pcap_write(void* writer, const gpunetio_eth_departure* frames, uint32_t count);
/* A drain's `poll`, which passes on what a full pipe has held back. */
int gpunetio_eth_pcap_flush(void* writer);
int gpunetio_eth_pcap_has_backlog(void* writer);
void gpunetio_eth_pcap_finish(void* writer);

#ifdef __cplusplus
}
#endif

#endif
