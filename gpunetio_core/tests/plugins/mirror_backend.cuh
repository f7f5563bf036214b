// An eth backend with no host half at all: what a kernel sends, a kernel receives. Both queues share one `Wire`.
#pragma once

#include <gpunetio/eth/backend.cuh>

namespace mirror {

using namespace gpunetio;

constexpr uint32_t kDepth = 64, kSlotBytes = 128;

struct Wire {
    uint32_t rung, released;
    uint32_t lengths[kDepth];
    alignas(16) uint8_t slots[kDepth][kSlotBytes];
};

struct Backend {
    struct Receiver {
        Wire* wire;

        __device__ eth::Arrivals poll(uint64_t known) const {
            return {known + uint32_t(platform::load<platform::system>(&wire->rung) - known), false, 0};
        }
        __device__ eth::Frame frame(uint64_t index) const {
            uint32_t bytes = wire->lengths[index % kDepth];
            return {reinterpret_cast<uint64_t>(wire->slots[index % kDepth]), bytes, bytes, index};
        }
        __device__ void release(uint32_t end) const { HostDoorbell{&wire->released}.ring(end); }
    };

    struct Sender {
        Wire* wire;

        __device__ void write(uint64_t index, eth::Outgoing frame) const {
            wire->lengths[index % kDepth] = copy(eth::Bytes(wire->slots[index % kDepth], kSlotBytes), frame.view());
        }
        __device__ void ring(uint32_t end) const { HostDoorbell{&wire->rung}.ring(end); }
        __device__ Entry probe(uint64_t index) const {
            return int32_t(platform::load<platform::system>(&wire->released) - index) > 0 ? Entry::done : Entry::pending;
        }
        __device__ uint32_t code(uint64_t, uint64_t) const { return 0; }
    };
};

}  // namespace mirror
