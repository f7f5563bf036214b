/* The benchmarks' baselines: what a native program does from the CPU. cffi parses this file too: keep it plain C. */
#ifndef GPUNETIO_BENCHMARKS_NATIVE_H
#define GPUNETIO_BENCHMARKS_NATIVE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The CUDA driver's calls, and the stream to make them on. */
typedef struct gpunetio_cuda_calls {
    int (*copy)(uint64_t dst, uint64_t src, size_t bytes, void* stream);
    int (*copy_batch)(uint64_t* dsts, uint64_t* srcs, size_t* sizes, size_t count, void* attributes,
                      size_t* attribute_starts, size_t attribute_count, void* stream); /* null before CUDA 13 */
    int (*copy_to_gpu)(uint64_t dst, const void* src, size_t bytes, void* stream);
    int (*synchronize)(void* stream);
    int (*launch)(void* function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void* stream,
                  void**, void**);
    void* stream;
} gpunetio_cuda_calls;

/* These three return 0 or a CUDA error. This one copies in calls of `batch` each, and waits for them all. */
int gpunetio_copy_all(const gpunetio_cuda_calls*, uint64_t* dsts, uint64_t* srcs, size_t* sizes, size_t count,
                      size_t batch);
/* Times `count` rounds of launching `empty`, copying, and waiting. */
int gpunetio_time_copies(const gpunetio_cuda_calls*, void* empty, uint64_t dst, uint64_t src, size_t bytes,
                         uint64_t* nanoseconds, size_t count);
int gpunetio_time_launches(const gpunetio_cuda_calls*, void* empty, int synchronize_each, uint64_t* nanoseconds,
                           size_t count);

/* `rounds` times, one memcpy for each of `count` messages. */
void gpunetio_copy_messages(char* dst, const char* src, size_t bytes, size_t count, size_t rounds);

/* For the proxy benchmark: a provider that only tallies and completes requests, and its baseline loop. */
typedef struct gpunetio_null_provider {
    void* pair;
    void* completions;
    uint64_t writes, bytes, addresses;
} gpunetio_null_provider;
gpunetio_null_provider* gpunetio_null_create(void);
void gpunetio_null_destroy(gpunetio_null_provider*);
void gpunetio_null_post_singly(gpunetio_null_provider*, uint64_t count, uint32_t bytes);

/* Sends `train`, which is `count` payloads on end, again and again on a connected socket that has
 * UDP_SEGMENT. Each payload starts with a 64-bit number, which counts up from 0. Times are CLOCK_MONOTONIC's. */
typedef struct gpunetio_eth_udp_offer {
    int fd;
    uint8_t* train;
    uint32_t payload_bytes, count;
    uint64_t start, end, interval_ns; /* from one train to the next */
    uint32_t is_spead;                /* then the number is each payload's heap counter, in its first item */
} gpunetio_eth_udp_offer;

/* Returns how many payloads it sent, or an errno, negated. */
int64_t gpunetio_eth_udp_make_offer(const gpunetio_eth_udp_offer* offer);

/* The start of spead2's chunk_place_data, and a callback that gives each heap its row among `packets`. */
typedef struct gpunetio_spead2_place {
    const uint8_t* packet;
    uint64_t packet_bytes;
    const int64_t* items;
    int64_t chunk;
    uint64_t row, offset;
} gpunetio_spead2_place;
void gpunetio_spead2_place_heap(gpunetio_spead2_place* place, uint64_t place_bytes, const uint64_t* packets_and_bytes);

/* A packet socket, and a frame whose UDP payload starts with a big-endian number. */
typedef struct gpunetio_xdp_traffic {
    int fd;
    uint8_t* frame;
    uint32_t bytes, payload_offset;
} gpunetio_xdp_traffic;

/* How a packet reaches a GPU without gpunetio. With no `cuda`, it stops after the socket. */
typedef struct gpunetio_xdp_baseline {
    int fd;
    void* staging; /* pinned */
    uint64_t staging_bytes;
    const gpunetio_cuda_calls* cuda;
    void* function;
    uint64_t on_gpu, answer; /* the kernel's two arguments */
} gpunetio_xdp_baseline;

/* Each returns 0, an errno, or a CUDA error negated. This one sends `count` numbers as fast as it can. */
int gpunetio_xdp_offer(const gpunetio_xdp_traffic* traffic, uint32_t first, uint32_t count);
/* Sends the numbers from 1, and times each until `answer` holds it. `baseline` or `answer` may be null. */
int gpunetio_xdp_time_trips(const gpunetio_xdp_traffic* traffic, const gpunetio_xdp_baseline* baseline,
                            const uint32_t* answer, uint64_t* nanoseconds, uint32_t count);

/* Sends `bytes` once CLOCK_MONOTONIC reaches `when`, and gives the time just before the call, or an errno, negated. */
int64_t gpunetio_send_when(int fd, const uint8_t* data, uint64_t bytes, uint64_t when);

/* libpcap's own loop, given pcap_open_offline, pcap_next_ex and pcap_close. Returns the bytes captured, or -1. */
int64_t gpunetio_pcap_loop(void* open, void* next, void* close, const char* path);

#ifdef __cplusplus
}
#endif

#endif
