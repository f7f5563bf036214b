// The eth contract on rings in host memory, which a host thread or Linux itself fills and drains.
#pragma once

#include <gpunetio/eth/backend.cuh>
#include <gpunetio_eth/host/layout.h>

namespace gpunetio::eth::host {

struct Receiver {
    gpunetio_eth_host_receiver raw;

    GPUNETIO_DEVICE Arrivals poll(uint64_t known) const {
        using namespace platform;
        uint32_t ended = load<platform::system>(pointer<uint32_t>(raw.ended));
        uint32_t produced = load<platform::system>(pointer<uint32_t>(raw.produced));
        return {known + uint32_t(produced - uint32_t(known)), bool(ended & GPUNETIO_ETH_ENDED), ended >> 1};
    }

    GPUNETIO_DEVICE Frame frame(uint64_t index) const {
        using namespace platform;
        static_assert(sizeof(gpunetio_eth_arrival) == sizeof(Words4), "an entry is read in one load");
        const Words4 entry = pointer<const Words4>(raw.entries)[uint32_t(index) & (raw.depth - 1)];
        uint64_t address = raw.frames + (uint64_t(entry.word[1]) << 32 | entry.word[0]);
        uint32_t bytes = entry.word[2] - raw.excess, wire_bytes = entry.word[3];
        return {address, bytes, wire_bytes > bytes ? wire_bytes : bytes, *pointer<const uint64_t>(address - GPUNETIO_ETH_TIME_BYTES)};
    }

    GPUNETIO_DEVICE void release(uint32_t end) const { HostDoorbell{platform::pointer<uint32_t>(raw.released)}.ring(end); }
};

struct Sender {
    gpunetio_eth_host_sender raw;

    GPUNETIO_DEVICE void write(uint64_t index, Outgoing frame) const {
        using namespace platform;
        uint32_t slot = uint32_t(index) & (raw.depth - 1);
        uint64_t address = frame.address;
        if (frame.key != GPUNETIO_ETH_KEY_HOST) {
            address = raw.slots + slot * raw.slot_bytes + frame.address % sizeof(Words4);  // so that both align alike
            copy(Bytes(pointer<uint8_t>(address), frame.bytes), frame.view());
        }
        static_assert(sizeof(gpunetio_eth_departure) == 2 * sizeof(Words4), "an entry is written in two stores");
        Words4* entry = pointer<Words4>(raw.entries) + 2 * slot;
        store_words(entry, {{uint32_t(address), uint32_t(address >> 32), uint32_t(frame.time), uint32_t(frame.time >> 32)}});
        store_words(entry + 1, {{frame.bytes, frame.wire_bytes, uint32_t(index + 1), uint32_t((index + 1) >> 32)}});
    }

    GPUNETIO_DEVICE void ring(uint32_t end) const { HostDoorbell{platform::pointer<uint32_t>(raw.doorbell)}.ring(end); }

    // The host thread reports a failure itself, and completes nothing after it.
    GPUNETIO_DEVICE Entry probe(uint64_t index) const {
        return index < platform::load<platform::system>(platform::pointer<uint64_t>(raw.completed)) ? Entry::done : Entry::pending;
    }
    GPUNETIO_DEVICE uint32_t code(uint64_t, uint64_t) const { return 0; }
};

}  // namespace gpunetio::eth::host
