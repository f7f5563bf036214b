// The driver's half of a receiver's ring. Where frames lie within `frames` is the driver's own business.
#pragma once

#include <gpunetio_eth/host/layout.h>

#include <cstring>

namespace gpunetio::eth {

class RingWriter {
public:
    explicit RingWriter(const gpunetio_eth_host_receiver& ring) : ring_(ring), produced_(*word(ring.produced)), released_(produced_) {}

    uint32_t depth() const { return ring_.depth; }
    uint32_t produced() const { return produced_; }
    uint8_t* frames() const { return reinterpret_cast<uint8_t*>(ring_.frames); }
    const gpunetio_eth_arrival& entry(uint32_t count) const { return entries()[count & (ring_.depth - 1)]; }

    // Acquires the kernels' last use of the frames that they have released.
    uint32_t look_for_released() { return released_ = __atomic_load_n(word(ring_.released), __ATOMIC_ACQUIRE); }
    uint32_t released() const { return released_; }
    // As of the last look.
    uint32_t room() const { return ring_.depth - (produced_ - released_); }

    // The frame is at `offset` already, which is a multiple of 8 with room for its time before it.
    void add(uint64_t offset, uint32_t bytes, uint32_t wire_bytes, uint64_t time) {
        memcpy(frames() + offset - GPUNETIO_ETH_TIME_BYTES, &time, sizeof time);
        entries()[produced_++ & (ring_.depth - 1)] = {offset, bytes, wire_bytes};
    }

    // Releases the entries and frames added so far.
    void publish() { __atomic_store_n(word(ring_.produced), produced_, __ATOMIC_RELEASE); }

    // No more will come. With a code, the receiver fails once kernels have taken all that came before.
    void finish(uint32_t code = 0) {
        publish();
        __atomic_store_n(word(ring_.ended), code << 1 | GPUNETIO_ETH_ENDED, __ATOMIC_RELEASE);
    }

private:
    static uint32_t* word(uint64_t address) { return reinterpret_cast<uint32_t*>(address); }
    gpunetio_eth_arrival* entries() const { return reinterpret_cast<gpunetio_eth_arrival*>(ring_.entries); }

    gpunetio_eth_host_receiver ring_;
    uint32_t produced_, released_;
};

}  // namespace gpunetio::eth
