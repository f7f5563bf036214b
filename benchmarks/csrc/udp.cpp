// The benchmarks' paced sender.
#include <sched.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstring>

#include "clock.hpp"
#include "native.h"

int64_t gpunetio_eth_udp_make_offer(const gpunetio_eth_udp_offer* offer) {
    uint64_t sent = 0;
    for (uint64_t due = offer->start, now; (now = now_ns()) < offer->end || !sent;) {
        if (now < due) {
            sched_yield();
            continue;
        }
        for (uint32_t i = 0; i < offer->count; ++i, ++sent) {
            const uint64_t number = offer->is_spead ? __builtin_bswap64(uint64_t(0x8001) << 48 | sent) : sent;
            memcpy(offer->train + i * offer->payload_bytes + 8 * offer->is_spead, &number, sizeof number);
        }
        while (send(offer->fd, offer->train, offer->count * offer->payload_bytes, 0) < 0)
            if (errno != EINTR) return -errno;
        due += offer->interval_ns;
    }
    return sent;
}

void gpunetio_spead2_place_heap(gpunetio_spead2_place* place, uint64_t, const uint64_t* packets_and_bytes) {
    const uint64_t number = place->items[0], packets = packets_and_bytes[0], bytes = packets_and_bytes[1];
    if (uint64_t(place->items[1]) != bytes) return;
    place->chunk = number / packets, place->row = number % packets, place->offset = place->row * bytes;
}

int64_t gpunetio_send_when(int fd, const uint8_t* data, uint64_t bytes, uint64_t when) {
    uint64_t now;
    while ((now = now_ns()) < when) sched_yield();
    return send(fd, data, bytes, 0) < 0 ? -errno : int64_t(now);
}
