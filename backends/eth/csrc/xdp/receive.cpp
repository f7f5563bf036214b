// Passes chunks from the pool to Linux, and from receivers back to the pool. On an interface with one queue, no
// packet waits for any of this.
#include <algorithm>

#include "host/clock.hpp"
#include "host/ring_writer.hpp"
#include "xdp/api.h"

using gpunetio::eth::RingWriter;

namespace {

void put_back(gpunetio_xdp_pool& pool, uint64_t offset) {
    pool.for_receiving.offsets[pool.for_receiving.count++] = offset & ~(pool.chunk_bytes - 1);
}

void top_up(gpunetio_xdp_pool& pool) {
    gpunetio_xdp_chunks& unused = pool.for_receiving;
    for (uint32_t queue = 0; queue < pool.queues; ++queue) {
        const gpunetio_xdp_ring& fill = pool.fills[queue];
        // Acquires Linux's reads of the entries that are overwritten next.
        uint32_t produced = *fill.producer, level = produced - __atomic_load_n(fill.consumer, __ATOMIC_ACQUIRE);
        if (level >= pool.stock) continue;
        for (uint32_t count = std::min(pool.stock - level, unused.count); count; --count)
            static_cast<uint64_t*>(fill.entries)[produced++ & (fill.size - 1)] = unused.offsets[--unused.count];
        __atomic_store_n(fill.producer, produced, __ATOMIC_RELEASE);  // those entries, and all use of their chunks
    }
}

// Frames stay where they are. It empties the socket's ring even so, or the receiver would hold more than its depth.
bool merge(gpunetio_xdp_receiver& receiver, const gpunetio_xdp_ring& socket, RingWriter& writer) {
    uint32_t next = *socket.consumer, end = __atomic_load_n(socket.producer, __ATOMIC_ACQUIRE);  // entries and frames
    if (next == end) return false;
    for (; next != end; ++next) {
        const auto& entry = static_cast<const gpunetio_eth_arrival*>(socket.entries)[next & (socket.size - 1)];
        if (writer.room()) {
            uint64_t time;
            memcpy(&time, writer.frames() + entry.offset - GPUNETIO_ETH_TIME_BYTES, sizeof time);
            writer.add(entry.offset, entry.bytes - GPUNETIO_ETH_TIME_BYTES, 0, time);
        } else {
            put_back(*receiver.pool, entry.offset);
            ++receiver.ring_full;
        }
    }
    writer.publish();
    __atomic_store_n(socket.consumer, end, __ATOMIC_RELEASE);  // our reads of the entries
    return true;
}

// Linux gives a long frame in several chunks, and publishes all of their entries at once.
bool join(gpunetio_xdp_receiver& receiver, const gpunetio_xdp_ring& socket, RingWriter& writer) {
    constexpr uint32_t kMostFrames = 16;  // before kernels hear of them
    uint32_t next = *socket.consumer, end = __atomic_load_n(socket.producer, __ATOMIC_ACQUIRE);  // entries and frames
    if (next == end) return false;
    for (uint32_t frames = 1; next != end; ++frames) {
        const uint64_t offset = receiver.slots.count ? receiver.slots.offsets[--receiver.slots.count] : 0;
        uint8_t* const start = writer.frames() + offset - GPUNETIO_ETH_TIME_BYTES;
        uint32_t bytes = 0;
        for (bool continues = true; continues && next != end; ++next) {
            const auto& entry = static_cast<const gpunetio_eth_arrival*>(socket.entries)[next & (socket.size - 1)];
            const uint32_t part = std::min(entry.bytes, GPUNETIO_ETH_TIME_BYTES + receiver.longest - bytes);
            if (offset) memcpy(start + bytes, receiver.pool->frames + entry.offset, part);
            bytes += part, continues = entry.wire_bytes & GPUNETIO_XDP_CONTINUES;
            put_back(*receiver.pool, entry.offset);
        }
        if (offset) writer.add(offset, bytes - GPUNETIO_ETH_TIME_BYTES, 0, *reinterpret_cast<const uint64_t*>(start));
        else ++receiver.ring_full;
        if (frames % kMostFrames == 0) writer.publish();
    }
    writer.publish();
    __atomic_store_n(socket.consumer, end, __ATOMIC_RELEASE);  // our reads of the entries
    return true;
}

}  // namespace

int gpunetio_xdp_serve(void* context) {
    auto& receiver = *static_cast<gpunetio_xdp_receiver*>(context);
    gpunetio_xdp_pool& pool = *receiver.pool;
    // Acquires the kernels' last use of the frames that they have released.
    uint32_t released = __atomic_load_n(reinterpret_cast<uint32_t*>(receiver.ring.released), __ATOMIC_ACQUIRE);
    bool worked = released != uint32_t(receiver.recycled);
    // Linux writes the producer's word for each batch, and an idle look at it would slow that.
    if (!worked && !receiver.merges) return 0;

    RingWriter writer(receiver.ring);
    released = writer.look_for_released();
    const bool joins = receiver.slots.offsets;
    for (; uint32_t(receiver.recycled) != released; ++receiver.recycled) {
        const uint64_t offset = writer.entry(receiver.recycled).offset;
        if (joins) receiver.slots.offsets[receiver.slots.count++] = offset;
        else put_back(pool, offset);
    }
    for (uint32_t queue = 0; receiver.merges && queue < pool.queues; ++queue)
        worked |= (joins ? join : merge)(receiver, receiver.sockets[queue], writer);
    if (worked) top_up(pool);
    // Releases everyone's reads of the entries, once there are chunks for the room that this makes.
    if (!receiver.merges) __atomic_store_n(receiver.sockets->consumer, released, __ATOMIC_RELEASE);
    return worked;
}

void gpunetio_xdp_restock(gpunetio_xdp_pool* pool, const uint64_t* offsets, uint32_t count) {
    for (uint32_t i = 0; i < count; ++i) put_back(*pool, offsets[i]);
    top_up(*pool);
}

int gpunetio_xdp_follow_clock(void* word) {
    auto* offset = static_cast<uint64_t*>(word);
    gpunetio_eth_clock clock{0, *offset};
    gpunetio::eth::publish_time(clock, [] { return gpunetio::eth::read_clock(); });
    // The program reads it for each packet, so it is stored only when it has moved.
    if (clock.from_monotonic != *offset) __atomic_store_n(offset, clock.from_monotonic, __ATOMIC_RELAXED);
    return 0;
}
