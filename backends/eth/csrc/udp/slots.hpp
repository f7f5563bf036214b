// A ring's free slots. The last released is the first reused, so while kernels keep up, a few slots that are in the
// cache do all the work, however deep the ring is.
#pragma once

#include <vector>

#include "host/ring_writer.hpp"
#include "udp/api.h"

namespace gpunetio::eth::udp {

class FreeSlots {
public:
    FreeSlots(const RingWriter& ring, uint32_t slot_bytes) : reclaimed_(ring.produced()) {
        offsets_.reserve(ring.depth());
        for (uint64_t slot = ring.depth(); slot--;)
            offsets_.push_back(slot * slot_bytes + GPUNETIO_ETH_FRAME_OFFSET);
    }

    void reclaim(RingWriter& ring) {
        for (uint32_t released = ring.look_for_released(); reclaimed_ != released && reclaimed_ != ring.produced();)
            offsets_.push_back(ring.entry(reclaimed_++).offset);
    }

    uint32_t count() const { return offsets_.size(); }
    // What `take` will give, after that many other calls.
    uint64_t peek(uint32_t ahead) const { return offsets_[offsets_.size() - 1 - ahead]; }

    // The offset for a frame.
    uint64_t take() {
        uint64_t offset = offsets_.back();
        offsets_.pop_back();
        return offset;
    }

private:
    std::vector<uint64_t> offsets_;
    uint32_t reclaimed_;
};

}  // namespace gpunetio::eth::udp
