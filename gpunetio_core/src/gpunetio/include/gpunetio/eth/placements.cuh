// Where packets of some common protocols belong. gpunetio.eth.placements calls these, and a `place` of your own may.
#pragma once

#include <gpunetio/eth/place.cuh>

namespace gpunetio::eth {

constexpr int64_t kAny = -1;

// A counter of `bytes` at `offset`, and the payload after a header.
GPUNETIO_DEVICE Place place_by_counter(Bytes packet, size_t offset, unsigned bytes, bool is_big_endian, size_t header_bytes) {
    if (!packet.has(offset, bytes) || packet.size() < header_bytes) return Place::malformed();
    uint64_t counter = 0;
#pragma unroll
    for (unsigned i = 0; i < 8; ++i)
        if (i < bytes) counter = counter << 8 | packet.data()[offset + (is_big_endian ? i : bytes - 1 - i)];
    return {counter, packet.slice(header_bytes), 8 * bytes};
}

struct SpeadHeaps {
    uint64_t heap_bytes, payload_bytes;
    uint64_t item = 1, first = 0, step = 1;  // the immediate item that counts heaps, and its values
};

// SPEAD version 4, with item pointers of 64 bits. Heaps of other sizes, such as descriptors, are no part of the stream.
GPUNETIO_DEVICE Place place_spead(Bytes packet, SpeadHeaps heaps) {
    constexpr uint64_t kHeapSize = 2, kHeapOffset = 3, kPayloadLength = 4, kDescriptor = 5, kStreamControl = 6, kNone = ~0ull;
    const uint64_t header = packet.be<uint64_t>(0), items = header & 0xffff;
    const unsigned id_bits = 8 * (header >> 40 & 0xff), value_bits = 8 * (header >> 32 & 0xff);
    if (header >> 48 != 0x5304 || !id_bits || !value_bits || id_bits + value_bits != 64 || !packet.has(8, 8 * items))
        return Place::malformed();
    uint64_t count = kNone, size = heaps.heap_bytes, offset = kNone, length = kNone;
    bool is_data = true;
    for (unsigned i = 0; i < items; ++i) {
        const uint64_t pointer = packet.be<uint64_t>(8 + 8 * i), id = pointer << 1 >> 1 >> value_bits;
        const uint64_t value = pointer << id_bits >> id_bits;
        is_data &= id != kDescriptor && id != kStreamControl;
        if (!(pointer >> 63)) continue;  // its value is in the payload
        if (id == heaps.item) count = value;
        if (id == kHeapSize) size = value;
        if (id == kHeapOffset) offset = value;
        if (id == kPayloadLength) length = value;
    }
    if (!is_data || size != heaps.heap_bytes) return {};
    const Bytes payload = packet.slice(8 + 8 * items, length);
    if (count == kNone || offset >= size || length == kNone) return Place::malformed();
    if (count < heaps.first || (count - heaps.first) % heaps.step) return {};
    if (payload.size() == heaps.payload_bytes && offset % heaps.payload_bytes) return Place::malformed();
    return {(count - heaps.first) / heaps.step * (size / heaps.payload_bytes) + offset / heaps.payload_bytes, payload};
}

// Signal data packets of VITA 49, by their count of 4 bits.
GPUNETIO_DEVICE Place place_vita49(Bytes packet, int64_t stream = kAny) {
    const uint32_t header = packet.be<uint32_t>(0), type = header >> 28;
    if (packet.size() < 4) return Place::malformed();
    if (type > 1 || (stream != kAny && (!type || packet.be<uint32_t>(4) != stream))) return {};
    // A stream id, a class id and two timestamps may come first, and a trailer last.
    const int start = 4 + 4 * type + 8 * (header >> 27 & 1) + 4 * !!(header >> 22 & 3) + 8 * !!(header >> 20 & 3);
    const int size = 4 * (header & 0xffff), end = size - 4 * (header >> 26 & 1);
    if (end < start || !packet.has(0, size)) return Place::malformed();
    return {header >> 16 & 15, packet.slice(start, end - start), 4};
}

// RTP (RFC 3550), by its sequence number. `skip` is the bytes of a payload's own header.
GPUNETIO_DEVICE Place place_rtp(Bytes packet, int64_t payload_type = kAny, int64_t ssrc = kAny, size_t skip = 0) {
    const uint32_t header = packet.be<uint32_t>(0), type = header >> 16 & 0x7f;
    if (header >> 30 != 2) return Place::malformed();
    if (type >= 64 && type < 96) return {};  // RTCP on the same port (RFC 5761)
    size_t start = 12 + 4 * (header >> 24 & 15);
    if (header >> 28 & 1) start += 4 + 4 * packet.be<uint16_t>(start + 2);
    const size_t padding = header >> 29 & 1 ? packet.be<uint8_t>(packet.size() - 1) : 0;
    if (packet.size() < 12) return Place::malformed();
    if ((payload_type != kAny && type != payload_type) || (ssrc != kAny && packet.be<uint32_t>(8) != ssrc)) return {};
    if (!packet.has(start + skip, padding)) return Place::malformed();
    return {header & 0xffff, packet.slice(start + skip, packet.size() - start - skip - padding), 16};
}

}  // namespace gpunetio::eth
