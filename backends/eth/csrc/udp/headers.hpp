// The headers that a datagram would have had on a wire. A socket tells only its addresses and ports.
#pragma once

#include <gpunetio/eth/layers.h>

#include <cstring>

namespace gpunetio::eth::udp {

constexpr uint32_t kEthernetBytes = 14, kIpv4Bytes = 20, kIpv6Bytes = 40, kUdpBytes = 8;

constexpr uint32_t header_bytes(bool ipv6) { return kEthernetBytes + (ipv6 ? kIpv6Bytes : kIpv4Bytes) + kUdpBytes; }

struct Flow {
    bool ipv6;
    const uint8_t *source, *destination;
    uint16_t source_port, destination_port;
};

inline void set_be16(uint8_t* at, uint32_t value) { at[0] = value >> 8, at[1] = value; }

inline void write_ethernet(uint8_t* frame, const Flow& flow) {
    constexpr uint8_t kMadeUp[12] = {2, 0, 0, 0, 0, 1, 2, 0, 0, 0, 0, 2};  // locally administered: to, then from
    const uint8_t* to = flow.destination;
    memcpy(frame, kMadeUp, sizeof kMadeUp);
    if (flow.ipv6 && to[0] == 0xff) {
        const uint8_t group[6] = {0x33, 0x33, to[12], to[13], to[14], to[15]};
        memcpy(frame, group, sizeof group);
    } else if (!flow.ipv6 && to[0] >> 4 == 0xe) {
        const uint8_t group[6] = {1, 0, 0x5e, uint8_t(to[1] & 0x7f), to[2], to[3]};
        memcpy(frame, group, sizeof group);
    } else if (!flow.ipv6 && (to[0] & to[1] & to[2] & to[3]) == 0xff) {
        memset(frame, 0xff, 6);
    }
    set_be16(frame + 12, flow.ipv6 ? kIpv6 : kIpv4);
}

// The UDP checksum is 0: Linux has checked the real one, and another would cost a pass over the payload.
inline void write_headers(uint8_t* frame, const Flow& flow, uint32_t payload_bytes) {
    constexpr uint8_t kHopLimit = 64, kDontFragment = 0x40;
    write_ethernet(frame, flow);
    uint8_t* ip = frame + kEthernetBytes;
    uint32_t udp_bytes = kUdpBytes + payload_bytes;
    if (flow.ipv6) {
        uint8_t header[kIpv6Bytes] = {0x60, 0, 0, 0, 0, 0, kUdp, kHopLimit};
        set_be16(header + 4, udp_bytes);
        memcpy(header + 8, flow.source, 16);
        memcpy(header + 24, flow.destination, 16);
        memcpy(ip, header, sizeof header);
    } else {
        uint8_t header[kIpv4Bytes] = {0x45, 0, 0, 0, 0, 0, kDontFragment, 0, kHopLimit, kUdp};
        set_be16(header + 2, kIpv4Bytes + udp_bytes);
        memcpy(header + 12, flow.source, 4);
        memcpy(header + 16, flow.destination, 4);
        uint32_t sum = 0;
        for (uint32_t at = 0; at < kIpv4Bytes; at += 2) sum += detail::be16(header + at);
        sum = (sum & 0xffff) + (sum >> 16);
        set_be16(header + 10, ~(sum + (sum >> 16)));
        memcpy(ip, header, sizeof header);
    }
    uint8_t* udp = frame + header_bytes(flow.ipv6) - kUdpBytes;
    set_be16(udp, flow.source_port);
    set_be16(udp + 2, flow.destination_port);
    set_be16(udp + 4, udp_bytes);
    set_be16(udp + 6, 0);
}

}  // namespace gpunetio::eth::udp
