// Packs frames of any size end to end, round and round, so that one long frame costs no more than its own bytes.
#pragma once

#include "host/ring_writer.hpp"
#include "pcap/api.h"

namespace gpunetio::eth::pcap {

class Arena {
public:
    Arena(const gpunetio_eth_host_receiver& ring, uint64_t bytes) : ring_(ring), bytes_(bytes) {}

    RingWriter& ring() { return ring_; }

    // False if kernels must release something first.
    bool add(const uint8_t* frame, uint32_t bytes, uint32_t wire_bytes, uint64_t time) {
        uint64_t offset = place(bytes);
        if (!offset) {
            ring_.look_for_released();  // only now, since the kernels keep writing that word
            if (!(offset = place(bytes))) return false;
        }
        memcpy(ring_.frames() + offset, frame, bytes);
        ring_.add(offset, bytes, wire_bytes, time);
        end_ = offset + bytes;
        return true;
    }

private:
    // A frame starts a little way into a cache line, which then holds its time and its usual headers.
    static constexpr uint64_t kLine = 64, kLead = 16;
    static_assert(kLead >= GPUNETIO_ETH_TIME_BYTES && kLine + kLead <= GPUNETIO_ETH_PCAP_FRAME_SLACK);

    // An offset, or 0.
    uint64_t place(uint32_t bytes) const {
        if (!ring_.room()) return 0;
        uint64_t next = (end_ + kLine - 1) / kLine * kLine + kLead;
        bool fits_before_the_end = next + bytes <= bytes_;
        if (ring_.released() == ring_.produced()) return fits_before_the_end ? next : kLead;
        uint64_t oldest = ring_.entry(ring_.released()).offset - kLead;
        if (end_ <= oldest) return next + bytes <= oldest ? next : 0;
        return fits_before_the_end ? next : kLead + bytes <= oldest ? kLead : 0;
    }

    RingWriter ring_;
    uint64_t bytes_;
    uint64_t end_ = 0;  // of the newest frame
};

}  // namespace gpunetio::eth::pcap
