// Turns a capture's records into Ethernet frames, whatever link they were taken on.
#pragma once

#include <gpunetio/eth/layers.h>

#include <algorithm>
#include <cstring>

#include "pcap/records.hpp"

namespace gpunetio::eth::pcap {

constexpr uint32_t kLongestFrame = GPUNETIO_ETH_PCAP_SNAP_BYTES + GPUNETIO_ETH_HEADER_BYTES;

struct Frame {
    const uint8_t* data;
    uint32_t bytes, wire_bytes;
    uint64_t time;
};

namespace links {

constexpr uint32_t kFirstEthertype = 0x600, kLongest8023 = 1500, kAddressBytes = 6;

inline uint32_t less(uint32_t from, uint32_t amount) { return from - std::min(from, amount); }

// Of the link's own header, which an Ethernet one replaces.
inline int header_bytes(int type) {
    switch (type) {
    case kRaw: case kRawOfLinux: case kRawOfOpenBsd: case kRawIpv4: case kRawIpv6: return 0;
    case kNull: case kLoop: return 4;
    case kCooked: return 16;
    case kCooked2: return 20;
    default: return -1;
    }
}

inline void set_addresses(uint8_t* frame, uint32_t packet_type, uint32_t sender_bytes, const uint8_t* sender) {
    constexpr uint32_t kBroadcast = 1;
    if (packet_type == kBroadcast) memset(frame, 0xff, kAddressBytes);
    if (sender_bytes == kAddressBytes) memcpy(frame + kAddressBytes, sender, kAddressBytes);
}

inline uint32_t of_family(uint32_t family) {
    switch (family) {
    case 2: return kIpv4;
    case 10: case 23: case 24: case 28: case 30: return kIpv6;  // on Linux, Windows, NetBSD, FreeBSD and macOS
    default: return 0;
    }
}

// Fills in the addresses that the link's header tells of, and returns the ethertype.
inline uint32_t describe(int type, const uint8_t* header, uint8_t* frame) {
    using detail::be16;
    switch (type) {
    case kCooked: return set_addresses(frame, be16(header), be16(header + 4), header + 6), be16(header + 14);
    case kCooked2: return set_addresses(frame, header[10], header[11], header + 12), be16(header);
    case kNull: case kLoop: return of_family(header[0] | header[3]);  // in the byte order of whoever wrote it
    default: return header[0] >> 4 == 4 ? kIpv4 : header[0] >> 4 == 6 ? kIpv6 : 0;
    }
}

}  // namespace links

inline bool is_known(int link_type) { return link_type == kEthernet || links::header_bytes(link_type) >= 0; }

// The frame is the record's own bytes, or is built in `scratch`.
inline Frame to_ethernet(const Record& record, uint8_t* scratch) {
    using namespace links;
    const uint32_t wire_bytes = less(std::max(record.wire_bytes, record.bytes), record.checksum_bytes);
    const uint32_t bytes = std::min(record.bytes, wire_bytes);
    if (record.link_type == kEthernet) return {record.data, bytes, wire_bytes, record.time};

    constexpr uint32_t kHeader = GPUNETIO_ETH_HEADER_BYTES;
    const uint32_t dropped = header_bytes(record.link_type), kept = less(bytes, dropped);
    const uint32_t carried = std::min(less(wire_bytes, dropped), UINT32_MAX - kHeader);
    memset(scratch, 0, kHeader);
    if (bytes && bytes >= dropped) {
        uint32_t type = describe(record.link_type, record.data, scratch);
        if (type < kFirstEthertype) type = std::min(carried, kLongest8023);  // such frames have a length there
        scratch[12] = type >> 8, scratch[13] = type;
        memcpy(scratch + kHeader, record.data + dropped, kept);
    }
    return {scratch, kHeader + kept, kHeader + carried, record.time};
}

}  // namespace gpunetio::eth::pcap
