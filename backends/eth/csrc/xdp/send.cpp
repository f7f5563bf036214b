// Sends through a socket's transmit ring, one frame to each call into Linux. A dropped frame completes just as a
// sent one does, so only the call's result tells them apart, and only for one frame.
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "host/clock.hpp"
#include "xdp/api.h"

namespace {

constexpr uint64_t kPatienceNs = 250000000;  // an overloaded interface recovers within this

gpunetio_eth_arrival& entry(const gpunetio_xdp_ring& ring, uint32_t count) {
    return static_cast<gpunetio_eth_arrival*>(ring.entries)[count & (ring.size - 1)];
}

void collect_completed(gpunetio_xdp_pool& pool) {
    const gpunetio_xdp_ring& ring = pool.completions;
    uint32_t end = __atomic_load_n(ring.producer, __ATOMIC_ACQUIRE);  // the entries, and Linux's reads of their chunks
    for (uint32_t next = *ring.consumer; next != end; ++next)
        pool.for_sending.offsets[pool.for_sending.count++] = static_cast<uint64_t*>(ring.entries)[next & (ring.size - 1)];
    __atomic_store_n(ring.consumer, end, __ATOMIC_RELEASE);  // our reads of the entries
}

bool offer(gpunetio_xdp_sender& sender, const gpunetio_eth_departure& frame) {
    gpunetio_xdp_pool& pool = *sender.pool;
    collect_completed(pool);
    const uint32_t chunks = (frame.bytes + pool.chunk_bytes - 1) / pool.chunk_bytes;
    if (pool.for_sending.count < chunks) return false;
    uint32_t produced = *sender.ring.producer;
    for (uint32_t done = 0; done < frame.bytes;) {
        const uint32_t part = std::min<uint64_t>(frame.bytes - done, pool.chunk_bytes);
        const uint64_t offset = pool.for_sending.offsets[--pool.for_sending.count];
        memcpy(pool.frames + offset, reinterpret_cast<const void*>(frame.address + done), part);
        done += part;
        entry(sender.ring, produced++) = {offset, part, done < frame.bytes ? uint32_t(GPUNETIO_XDP_CONTINUES) : 0};
    }
    __atomic_store_n(sender.ring.producer, produced, __ATOMIC_RELEASE);  // the entries and their frame
    sender.waiting = chunks;
    return true;
}

// 0 once the interface's driver has the frame, EAGAIN while it may yet, and else why it never will.
int send_one(gpunetio_xdp_sender& sender, const gpunetio_eth_departure& frame) {
    if (!sender.waiting && !offer(sender, frame)) return EAGAIN;
    int error = sendto(sender.fd, nullptr, 0, MSG_DONTWAIT, nullptr, 0) < 0 ? errno : 0;
    if (error == EBUSY) {  // taken and dropped, so it is offered afresh
        sender.waiting = 0;
        uint64_t now = gpunetio::eth::read_clock(CLOCK_MONOTONIC);
        if (!sender.dropped_since) sender.dropped_since = now;
        return now - sender.dropped_since < kPatienceNs ? EAGAIN : EBUSY;
    }
    if (error && error != EAGAIN && error != ENOBUFS && error != ENOMEM && error != EINTR) return error;
    if (error || __atomic_load_n(sender.ring.consumer, __ATOMIC_RELAXED) != *sender.ring.producer) {
        collect_completed(*sender.pool);
        return EAGAIN;
    }
    sender.waiting = 0;
    sender.dropped_since = 0;
    return 0;
}

}  // namespace

int gpunetio_xdp_transmit(void* context, const gpunetio_eth_departure* frames, uint32_t count) {
    for (uint32_t sent = 0; sent < count; ++sent)
        if (int error = send_one(*static_cast<gpunetio_xdp_sender*>(context), frames[sent]))
            return sent || error == EAGAIN ? int(sent) : -error;
    return count;
}

void gpunetio_xdp_withdraw(gpunetio_xdp_sender* sender) {
    gpunetio_xdp_chunks& unused = sender->pool->for_sending;
    for (uint32_t next = *sender->ring.consumer; sender->waiting && next != *sender->ring.producer; ++next)
        unused.offsets[unused.count++] = entry(sender->ring, next).offset;
    sender->waiting = 0;
}
