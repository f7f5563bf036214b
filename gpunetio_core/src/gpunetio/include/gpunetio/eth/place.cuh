// What a placement says of a packet, for gpunetio.eth.Assembler.
#pragma once

#include <gpunetio/eth/bytes.cuh>

namespace gpunetio::eth {

// `return {number, payload};` for a packet of the stream, and `return {};` for any other.
struct Place {
    enum Kind : uint8_t { kIgnored, kMalformed, kNumbered };

    GPUNETIO_DEVICE Place() {}
    // A counter of fewer than 64 `bits` wraps, and the assembler counts its wraps.
    GPUNETIO_DEVICE Place(uint64_t number, Bytes payload, unsigned bits = 64)
        : number(number), payload(payload), bits(uint8_t(bits)), kind(bits >= 2 && bits <= 64 ? kNumbered : kMalformed) {}

    // For one that should be of the stream, and cannot be read.
    static GPUNETIO_DEVICE Place malformed() { return {0, {}, 0}; }

    uint64_t number = 0;
    Bytes payload;
    uint8_t bits = 64;
    Kind kind = kIgnored;
};

}  // namespace gpunetio::eth
