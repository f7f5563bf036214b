/* The udp driver's packet path. Python makes and closes the sockets. cffi parses this file too: keep it plain C. */
#ifndef GPUNETIO_ETH_UDP_API_H
#define GPUNETIO_ETH_UDP_API_H

#include "host/api.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Why a frame cannot be sent. Lower codes are errnos. */
enum {
    GPUNETIO_ETH_UDP_NOT_UDP = 4096,
    GPUNETIO_ETH_UDP_FRAGMENT,
    GPUNETIO_ETH_UDP_BAD_LENGTH,
    GPUNETIO_ETH_UDP_NO_PORT
};

/* A socket, and the address that it is bound to or sends to. */
typedef struct gpunetio_eth_udp_socket {
    int fd;
    uint8_t ipv4, ipv6;  /* which it carries; with both it is an IPv6 socket */
    uint16_t port;       /* a sender's may be 0, for each frame's own */
    uint8_t address[16]; /* all zeros for every address */
    uint32_t zone;       /* the interface of link-local peers. A receiver keeps it at the last one's */
} gpunetio_eth_udp_socket;

typedef struct gpunetio_eth_udp_counts {
    uint64_t arrived, ring_full, too_long;
} gpunetio_eth_udp_counts;

/* `watcher` is an epoll descriptor for the sockets; one socket needs none. `coalesces` says that
 * they have UDP_GRO. A `filter` chooses among their datagrams. The structs must outlive the reader. Null if there is no
 * memory. */
void* gpunetio_eth_udp_reader(const gpunetio_eth_host_receiver* ring, gpunetio_eth_udp_socket* sockets, uint32_t count,
                              int watcher, const gpunetio_eth_filter* filter, uint32_t slot_bytes, uint32_t longest_frame,
                              int coalesces);
void gpunetio_eth_udp_free_reader(void* reader);
/* A drain's `poll`. */
int gpunetio_eth_udp_read(void* reader);
/* Any thread may call it. With `catch_up`, datagrams that are in the sockets now are counted too. */
gpunetio_eth_udp_counts gpunetio_eth_udp_count(void* reader, int catch_up);

/* The sockets of a device's receivers. It changes only while the sending thread is paused. */
typedef struct gpunetio_eth_udp_listeners {
    gpunetio_eth_udp_socket** sockets;
    uint32_t count;
} gpunetio_eth_udp_listeners;

typedef struct gpunetio_eth_udp_writer {
    gpunetio_eth_udp_socket to_url;
    const gpunetio_eth_udp_listeners* listeners;
} gpunetio_eth_udp_writer;

/* A wire's `transmit`, with a writer as its context. */
int gpunetio_eth_udp_transmit(void* writer, const gpunetio_eth_departure* frames, uint32_t count);

#ifdef __cplusplus
}
#endif

#endif
