// Finds a frame's headers. Kernels and drivers' host threads share this code, so views and filters agree.
#pragma once

#include <gpunetio/eth/abi.h>

#if defined(__CUDACC__) || defined(GPUNETIO_CPU)
#define GPUNETIO_ANYWHERE __device__ __forceinline__
#else
#define GPUNETIO_ANYWHERE inline
#endif

namespace gpunetio::eth {

constexpr uint16_t kIpv4 = 0x0800, kIpv6 = 0x86dd;
constexpr uint8_t kUdp = 17;
constexpr int kMostTags = 4, kMostExtensionHeaders = 8;

// Offsets are from the frame's start. Each part is filled in only if all before it is well formed.
struct Layers {
    int vlan = -1;           // the outermost tag's id
    uint16_t ethertype = 0;  // after the tags; 0 for an 802.3 frame, whose field is a length
    uint32_t network = 0;    // what follows the tags

    uint8_t ip_version = 0;    // 4 or 6, with its fixed header in the frame
    uint32_t end = 0;          // of the IP packet, as its header claims
    uint32_t headers_end = 0;  // of its options or extension headers, as far as they were read

    uint8_t protocol = 0;
    uint32_t transport = 0;  // its header; 0 for a later fragment, which has none
    bool more_fragments = false;

    GPUNETIO_ANYWHERE uint32_t address_bytes() const { return ip_version == 4 ? 4 : 16; }
    GPUNETIO_ANYWHERE uint32_t source_address() const { return network + (ip_version == 4 ? 12 : 8); }
    GPUNETIO_ANYWHERE uint32_t destination_address() const { return source_address() + address_bytes(); }
};

struct Extent {
    uint32_t offset = 0, bytes = 0;
};

namespace detail {

GPUNETIO_ANYWHERE uint32_t be16(const uint8_t* at) { return uint32_t(at[0]) << 8 | at[1]; }

GPUNETIO_ANYWHERE void find_ipv4(const uint8_t* frame, uint32_t size, uint32_t wire_size, Layers& found) {
    const uint8_t* ip = frame + found.network;
    if (size - found.network < 20 || ip[0] >> 4 != 4 || (ip[0] & 15) < 5) return;
    uint32_t length = be16(ip + 2), fragment = be16(ip + 6);
    found.ip_version = 4;
    found.end = length ? found.network + length : wire_size;  // 0 is what segmentation offload leaves
    found.protocol = ip[9];
    found.more_fragments = fragment & 0x2000;
    found.headers_end = found.network + 4 * (ip[0] & 15);
    if (!(fragment & 0x1fff)) found.transport = found.headers_end;
}

GPUNETIO_ANYWHERE void find_ipv6(const uint8_t* frame, uint32_t size, Layers& found) {
    constexpr uint8_t kHopByHop = 0, kRouting = 43, kFragment = 44, kAuthentication = 51, kOptions = 60;
    const uint8_t* ip = frame + found.network;
    if (size - found.network < 40 || ip[0] >> 4 != 6) return;
    found.ip_version = 6;
    found.end = found.network + 40 + be16(ip + 4);
    uint8_t next = ip[6];
    uint32_t& at = found.headers_end = found.network + 40;
    for (int passed = 0;; ++passed) {
        if (next != kHopByHop && next != kRouting && next != kFragment && next != kAuthentication && next != kOptions)
            break;
        if (passed == kMostExtensionHeaders || at + 8 > size) return;
        const uint8_t* header = frame + at;
        at += next == kFragment ? 8 : next == kAuthentication ? 4 * (header[1] + 2) : 8 * (header[1] + 1);
        if (next == kFragment) {
            found.more_fragments |= header[3] & 1;
            if (be16(header + 2) & 0xfff8) {
                found.protocol = header[0];
                return;
            }
        }
        next = header[0];
    }
    found.protocol = next;
    found.transport = at;
}

}  // namespace detail

// `size` bytes were captured, of `wire_size`. Nothing past them is read.
GPUNETIO_ANYWHERE Layers find_layers(const uint8_t* frame, uint32_t size, uint32_t wire_size) {
    Layers found;
    uint32_t at = 12, type;
    for (int tags = 0;; ++tags, at += 4) {
        if (at + 2 > size) return found;
        type = detail::be16(frame + at);
        if (type != 0x8100 && type != 0x88a8 && type != 0x9100) break;
        if (tags == kMostTags || at + 4 > size) return found;
        if (!tags) found.vlan = detail::be16(frame + at + 2) & 0xfff;
    }
    found.ethertype = type < 0x600 ? 0 : type;
    found.network = at + 2;
    if (type == kIpv4) detail::find_ipv4(frame, size, wire_size, found);
    if (type == kIpv6) detail::find_ipv6(frame, size, found);
    return found;
}

GPUNETIO_ANYWHERE bool has_udp_header(const Layers& layers, uint32_t size) {
    return layers.protocol == kUdp && layers.transport && layers.transport + 8 <= size;
}

// As much of it as this frame holds: a first fragment or a short snap length has less than the header says.
// The offset is 0 if there is none, or if the lengths disagree.
GPUNETIO_ANYWHERE Extent find_udp_payload(const uint8_t* frame, uint32_t size, uint32_t wire_size,
                                          const Layers& layers) {
    uint32_t start = layers.transport + 8;
    if (!has_udp_header(layers, size) || start > layers.end || layers.end > wire_size) return {};
    uint32_t end = layers.transport + detail::be16(frame + layers.transport + 4);
    if (end < start || (end > layers.end && !layers.more_fragments)) return {};
    if (end > layers.end) end = layers.end;
    return {start, (end < size ? end : size) - start};
}

}  // namespace gpunetio::eth
