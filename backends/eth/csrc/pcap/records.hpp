// Parses pcap and pcapng. Like Wireshark, and unlike libpcap, it believes a record's length over the snap length, and
// lets interfaces and sections differ.
#pragma once

#include "pcap/api.h"
#include "pcap/formats.hpp"
#include "pcap/input.hpp"

namespace gpunetio::eth::pcap {

struct Record {
    const uint8_t* data;  // it lasts until the next record is read
    uint32_t bytes, wire_bytes;
    uint64_t time;
    uint32_t interface;
    int link_type;
    uint32_t checksum_bytes;  // at the end of the frame on the wire
};

class Records {
public:
    enum Step { kPacket, kInterface, kOther, kNotYet, kEnd, kFailed };

    explicit Records(Input& input) : input_(input) {}

    // Of an interface, it fills in only the link type.
    Step next(Record& record);
    void rewind();

    bool has_one_interface() const { return format_ == kPcap; }
    int failure() const { return failure_; }
    const char* damage() const { return damage_; }

private:
    struct Interface {
        int link_type;
        uint32_t snap_bytes;
        uint32_t checksum_bytes = 0;
        uint64_t ticks_per_second = 1000000;
        uint64_t offset_seconds = 0;

        uint64_t time_of(uint64_t ticks) const;
    };

    Step read_header(Record& record);
    Step read_record(Record& record);
    Step read_block(Record& record);
    Step read_interface(const uint8_t* block, uint32_t length, Record& record);
    Step read_packet(const uint8_t* block, uint32_t length, uint32_t type, Record& record);
    template <class Visit>
    void each_option(const uint8_t* block, uint32_t at, uint32_t length, Visit visit) const;
    Step short_of_bytes();
    Step fail(int failure, const char* damage = nullptr);
    template <class Number>
    Number read(const uint8_t* at) const;

    Input& input_;
    enum { kUnknown, kPcap, kPcapng } format_ = kUnknown;
    bool is_swapped_ = false, has_had_interface_ = false;
    uint32_t record_header_bytes_ = kRecordHeaderBytes;
    std::vector<Interface> interfaces_;  // of this section
    uint64_t last_time_ = 0;             // for a block that has none
    int failure_ = 0;
    const char* damage_ = nullptr;
};

}  // namespace gpunetio::eth::pcap
