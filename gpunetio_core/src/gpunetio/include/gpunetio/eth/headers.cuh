// Builds headers and checksums. A call that cannot do all of its work changes nothing.
#pragma once

#include <gpunetio/eth/bytes.cuh>
#include <gpunetio/eth/layers.h>

namespace gpunetio::eth {

struct Endpoint {
    uint8_t mac[6];
    uint16_t port;
    uint8_t address[16];  // as on the wire; IPv4 has the first four
};

// Where frames come from and go to. gpunetio.eth.Flow makes one in Python. A kernel may change its copy.
struct Flow {
    Endpoint source, destination;
    int16_t vlan;           // -1 for no tag
    uint8_t priority;       // the tag's
    uint8_t ip_version;     // 4 or 6; 0 for Ethernet alone
    uint8_t traffic_class;  // four times the DSCP
    uint8_t ttl;
};

// A frame whose headers are written, and the part of it that is left to fill. It tests false if they were not.
struct Draft {
    Bytes frame, payload;

    GPUNETIO_DEVICE explicit operator bool() const { return !frame.empty(); }
};

// The Internet checksum, for set_be. To cover several parts, pass that of those before, each of an even size.
GPUNETIO_DEVICE uint16_t checksum(Bytes bytes, uint16_t earlier = 0xffff) {
    const uint8_t* at = bytes.data();
    const uint8_t* end = at + bytes.size();
    // Words are added as they lie in memory, which at worst swaps the two bytes of the sum (RFC 1071).
    uint64_t sum = 0;
    for (; at != end && uint64_t(at) % sizeof(uint4); ++at) sum += uint32_t(*at) << uint64_t(at) % 2 * 8;
    for (; size_t(end - at) >= sizeof(uint4); at += sizeof(uint4)) {
        uint4 words;
#ifdef GPUNETIO_CPU
        memcpy(&words, at, sizeof words);
#else
        words = *reinterpret_cast<const uint4*>(at);
#endif
        sum += uint64_t(words.x) + words.y + words.z + words.w;
    }
    for (; at != end; ++at) sum += uint32_t(*at) << uint64_t(at) % 2 * 8;
    if (uint64_t(bytes.data()) % 2 == 0) sum = ((sum & 0xffffffff) + (sum >> 32)) << 8;
    sum += uint16_t(~earlier);
    while (sum >> 16) sum = (sum & 0xffff) + (sum >> 16);
    return uint16_t(~sum);
}

namespace detail {

constexpr uint32_t kMacBytes = 6, kUdpHeaderBytes = 8;

GPUNETIO_DEVICE void store_bytes(uint8_t* to, const uint8_t* from, uint32_t bytes) {
    for (uint32_t i = 0; i < bytes; ++i) to[i] = from[i];
}

GPUNETIO_DEVICE void swap_halves(Bytes both) {
    uint8_t *first = both.data(), *second = first + both.size() / 2;
    for (size_t i = 0; i < both.size() / 2; ++i) {
        uint8_t kept = first[i];
        first[i] = second[i];
        second[i] = kept;
    }
}

GPUNETIO_DEVICE void set_ipv4_checksum(Bytes header) {
    header.set_be<uint16_t>(10, 0);
    header.set_be(10, checksum(header));
}

// The parts of a frame that holds all of a UDP datagram. For any other frame they are empty.
struct Datagram {
    uint8_t ip_version = 0;
    Bytes ip_header, addresses, udp;

    GPUNETIO_DEVICE explicit Datagram(Bytes frame) {
        uint32_t size = uint32_t(frame.size());
        Layers layers = find_layers(frame.data(), size, size);
        Extent payload = find_udp_payload(frame.data(), size, size, layers);
        if (!payload.offset || layers.more_fragments) return;
        ip_version = layers.ip_version;
        ip_header = frame.slice(layers.network, layers.transport - layers.network);
        addresses = frame.slice(layers.source_address(), 2 * layers.address_bytes());
        udp = frame.slice(layers.transport, kUdpHeaderBytes + payload.bytes);
    }
};

}  // namespace detail

// Starts a frame at the front of `room`. It fails if the frame does not fit.
GPUNETIO_DEVICE Draft write_ethernet(Bytes room, const Flow& flow, uint16_t ethertype, size_t payload_bytes) {
    const size_t header = GPUNETIO_ETH_HEADER_BYTES + (flow.vlan < 0 ? 0 : 4);
    if (!room.has(header, payload_bytes) || flow.vlan > 0xfff || flow.priority > 7) return {};
    detail::store_bytes(room.data(), flow.destination.mac, detail::kMacBytes);
    detail::store_bytes(room.data() + detail::kMacBytes, flow.source.mac, detail::kMacBytes);
    if (flow.vlan >= 0) room.set_be<uint32_t>(12, 0x81000000 | flow.priority << 13 | flow.vlan);
    room.set_be(header - 2, ethertype);
    return {room.slice(0, header + payload_bytes), room.slice(header, payload_bytes)};
}

// Likewise, with IP and UDP headers; the flow needs addresses. It leaves the UDP checksum at 0, which IPv4 allows
// and IPv6 does not: call set_checksums once the payload is there.
GPUNETIO_DEVICE Draft write_udp(Bytes room, const Flow& flow, size_t payload_bytes) {
    const bool is_ipv4 = flow.ip_version == 4;
    const size_t ip_header = is_ipv4 ? 20 : 40, udp_bytes = detail::kUdpHeaderBytes + payload_bytes;
    const size_t longest = 0xffff - detail::kUdpHeaderBytes - (is_ipv4 ? ip_header : 0);
    if ((!is_ipv4 && flow.ip_version != 6) || payload_bytes > longest) return {};
    Draft draft = write_ethernet(room, flow, is_ipv4 ? kIpv4 : kIpv6, ip_header + udp_bytes);
    if (!draft) return {};
    Bytes ip = draft.payload.slice(0, ip_header), udp = draft.payload.slice(ip_header);
    if (is_ipv4) {
        constexpr uint32_t kDoNotFragment = 0x4000;  // so it needs no identification (RFC 6864)
        ip.set_be<uint32_t>(0, 0x45000000 | flow.traffic_class << 16 | uint32_t(ip_header + udp_bytes));
        ip.set_be<uint32_t>(4, kDoNotFragment);
        ip.set_be<uint16_t>(8, flow.ttl << 8 | kUdp);
        detail::store_bytes(ip.data() + 12, flow.source.address, 4);
        detail::store_bytes(ip.data() + 16, flow.destination.address, 4);
        detail::set_ipv4_checksum(ip);
    } else {
        ip.set_be<uint32_t>(0, 0x60000000 | flow.traffic_class << 20);
        ip.set_be<uint32_t>(4, uint32_t(udp_bytes) << 16 | kUdp << 8 | flow.ttl);
        detail::store_bytes(ip.data() + 8, flow.source.address, 16);
        detail::store_bytes(ip.data() + 24, flow.destination.address, 16);
    }
    udp.set_be(0, flow.source.port);
    udp.set_be(2, flow.destination.port);
    udp.set_be<uint32_t>(4, uint32_t(udp_bytes) << 16);
    return {draft.frame, udp.slice(detail::kUdpHeaderBytes)};
}

// Sets the UDP checksum, and IPv4's. It fails unless the frame holds all of a UDP datagram. The destination is
// taken to be the IP header's, which it is not while a source route has hops left.
GPUNETIO_DEVICE bool set_checksums(Bytes frame) {
    const detail::Datagram found(frame);
    if (found.udp.empty()) return false;
    if (found.ip_version == 4) detail::set_ipv4_checksum(found.ip_header);
    uint32_t protocol_and_length = kUdp + uint32_t(found.udp.size());  // the rest of the pseudo-header
    protocol_and_length = (protocol_and_length & 0xffff) + (protocol_and_length >> 16);
    found.udp.set_be<uint16_t>(6, 0);
    uint16_t sum = checksum(found.udp, checksum(found.addresses, uint16_t(~protocol_and_length)));
    return found.udp.set_be<uint16_t>(6, sum ? sum : 0xffff);  // 0 would mean that there is none
}

// Makes a UDP frame its own reply: swaps its MACs, addresses and ports, and gives it a new TTL. Checksums that were
// right stay right. It fails unless the frame holds all of a datagram, and for a multicast or broadcast frame, whose
// destination cannot be a source.
GPUNETIO_DEVICE bool turn_around(Bytes frame, uint8_t ttl = 64) {
    const detail::Datagram found(frame);
    if (found.udp.empty()) return false;
    const bool is_ipv4 = found.ip_version == 4;
    uint8_t first_of_destination = found.addresses.be<uint8_t>(found.addresses.size() / 2);
    if ((frame.be<uint8_t>(0) & 1) || first_of_destination >= (is_ipv4 ? 224 : 255)) return false;
    detail::swap_halves(frame.slice(0, 2 * detail::kMacBytes));
    detail::swap_halves(found.addresses);
    detail::swap_halves(found.udp.slice(0, 4));
    found.ip_header.set_be(is_ipv4 ? 8 : 7, ttl);
    if (is_ipv4) detail::set_ipv4_checksum(found.ip_header);
    return true;
}

}  // namespace gpunetio::eth
