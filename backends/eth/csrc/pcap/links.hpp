// Turns a capture's records into Ethernet frames, whatever link they were taken on.
#pragma once

#include <gpunetio/eth/layers.h>

#include <algorithm>
#include <cstring>

#include "pcap/api.h"

namespace gpunetio::eth::pcap {

// libpcap's DLT_ numbers on Linux.
enum LinkType { kNull = 0, kEthernet = 1, kRaw = 12, kLoop = 108, kCooked = 113, kRawIpv4 = 228, kRawIpv6 = 229, kCooked2 = 276 };

constexpr unsigned kNanosecondPrecision = 1;
constexpr uint64_t kNsPerSecond = 1000000000;

struct Frame {
    const uint8_t* data;
    uint32_t bytes, wire_bytes;
};

class Link {
public:
    // The longest frame that `to_ethernet` makes.
    static constexpr uint32_t kLongest = GPUNETIO_ETH_PCAP_SNAP_BYTES + GPUNETIO_ETH_HEADER_BYTES;

    Link() = default;
    // `extension` is the top of the file's link type, where a flag and a count of 16-bit words describe a checksum.
    Link(int type, uint32_t extension) : type_(type), checksum_bytes_(extension & 0x04000000 ? 2 * (extension >> 28) : 0) {}

    bool is_known() const { return type_ == kEthernet || header_bytes() >= 0; }

    // The frame is the record's own bytes, or is built in `scratch`.
    Frame to_ethernet(const gpunetio_eth_pcap_record& record, const uint8_t* data, uint8_t* scratch) const {
        uint32_t wire_bytes = less(std::max(record.wire_bytes, record.bytes), checksum_bytes_);
        uint32_t bytes = std::min<uint32_t>({record.bytes, wire_bytes, GPUNETIO_ETH_PCAP_SNAP_BYTES});
        if (type_ == kEthernet) return {data, bytes, wire_bytes};

        constexpr uint32_t kHeader = GPUNETIO_ETH_HEADER_BYTES;
        uint32_t dropped = header_bytes(), kept = less(bytes, dropped);
        uint32_t carried = std::min(less(wire_bytes, dropped), UINT32_MAX - kHeader);
        memset(scratch, 0, kHeader);
        if (bytes && bytes >= dropped) {
            uint32_t type = describe(data, scratch);
            if (type < kFirstEthertype) type = std::min(carried, kLongest8023);  // such frames have a length there
            scratch[12] = type >> 8, scratch[13] = type;
            memcpy(scratch + kHeader, data + dropped, kept);
        }
        return {scratch, kHeader + kept, kHeader + carried};
    }

private:
    static constexpr uint32_t kFirstEthertype = 0x600, kLongest8023 = 1500, kAddressBytes = 6;

    static uint32_t less(uint32_t from, uint32_t amount) { return from - std::min(from, amount); }

    // Of the link's own header, which an Ethernet one replaces.
    int header_bytes() const {
        switch (type_) {
        case kRaw: case kRawIpv4: case kRawIpv6: return 0;
        case kNull: case kLoop: return 4;
        case kCooked: return 16;
        case kCooked2: return 20;
        default: return -1;
        }
    }

    // Fills in the addresses that the link's header tells of, and returns the ethertype.
    uint32_t describe(const uint8_t* header, uint8_t* frame) const {
        using detail::be16;
        switch (type_) {
        case kCooked: return set_addresses(frame, be16(header), be16(header + 4), header + 6), be16(header + 14);
        case kCooked2: return set_addresses(frame, header[10], header[11], header + 12), be16(header);
        case kNull: case kLoop: return of_family(header[0] | header[3]);  // in the byte order of whoever wrote it
        default: return header[0] >> 4 == 4 ? kIpv4 : header[0] >> 4 == 6 ? kIpv6 : 0;
        }
    }

    static void set_addresses(uint8_t* frame, uint32_t packet_type, uint32_t sender_bytes, const uint8_t* sender) {
        constexpr uint32_t kBroadcast = 1;
        if (packet_type == kBroadcast) memset(frame, 0xff, kAddressBytes);
        if (sender_bytes == kAddressBytes) memcpy(frame + kAddressBytes, sender, kAddressBytes);
    }

    static uint32_t of_family(uint32_t family) {
        switch (family) {
        case 2: return kIpv4;
        case 10: case 23: case 24: case 28: case 30: return kIpv6;  // on Linux, Windows, NetBSD, FreeBSD and macOS
        default: return 0;
        }
    }

    int type_ = kEthernet;
    uint32_t checksum_bytes_ = 0;
};

}  // namespace gpunetio::eth::pcap
