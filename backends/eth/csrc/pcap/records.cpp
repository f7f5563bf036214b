#include "pcap/records.hpp"

#include <algorithm>

namespace gpunetio::eth::pcap {

namespace {

constexpr uint32_t kLongestBlock = 16 << 20, kMostInterfaces = 65536;
constexpr char kTooLong[] = "a packet is said to have over 262,144 bytes";

}  // namespace

template <class Number>
Number Records::read(const uint8_t* at) const {
    Number number;
    memcpy(&number, at, sizeof number);
    return is_swapped_ ? Number(__builtin_bswap64(number) >> (64 - 8 * sizeof number)) : number;
}

uint64_t Records::Interface::time_of(uint64_t ticks) const {
    const uint64_t ns = ticks_per_second == kNsPerSecond ? ticks
                        : ticks_per_second == 1000000    ? ticks * 1000
                                                         : uint64_t((unsigned __int128)ticks * kNsPerSecond / ticks_per_second);
    return ns + offset_seconds * kNsPerSecond;
}

Records::Step Records::next(Record& record) {
    return format_ == kPcap ? read_record(record) : format_ == kPcapng ? read_block(record) : read_header(record);
}

void Records::rewind() {
    input_.rewind();
    format_ = kUnknown;
}

Records::Step Records::read_header(Record& record) {
    const uint8_t* header = input_.peek(4);
    if (!header) return short_of_bytes();
    auto is_pcap = [](uint32_t magic) { return magic == kMicrosecondMagic || magic == kNanosecondMagic || magic == kModifiedMagic; };
    is_swapped_ = false;
    is_swapped_ = !is_pcap(read<uint32_t>(header));
    const uint32_t magic = read<uint32_t>(header);
    if (magic == kSectionBlock) return format_ = kPcapng, kOther;
    if (!is_pcap(magic)) return fail(GPUNETIO_ETH_PCAP_NOT_A_CAPTURE);
    if (!(header = input_.peek(kFileHeaderBytes))) return short_of_bytes();
    if (read<uint16_t>(header + 4) != 2) return fail(GPUNETIO_ETH_PCAP_DAMAGED, "its version of pcap is not 2");

    // Above the link type, a flag and a count of 16-bit words describe a checksum.
    const uint32_t link = read<uint32_t>(header + 20), checksum_bytes = link & 0x04000000 ? 2 * (link >> 28) : 0;
    record.link_type = link & 0xffff;
    interfaces_ = {{record.link_type, 0, checksum_bytes, magic == kNanosecondMagic ? kNsPerSecond : 1000000}};
    record_header_bytes_ = kRecordHeaderBytes + (magic == kModifiedMagic ? 8 : 0);
    input_.pass(kFileHeaderBytes);
    format_ = kPcap, has_had_interface_ = true;
    return kInterface;
}

Records::Step Records::read_record(Record& record) {
    const uint8_t* header = input_.peek(record_header_bytes_);
    if (!header) return short_of_bytes();
    const uint32_t bytes = read<uint32_t>(header + 8);
    if (bytes > GPUNETIO_ETH_PCAP_SNAP_BYTES) return fail(GPUNETIO_ETH_PCAP_DAMAGED, kTooLong);
    if (!(header = input_.peek(record_header_bytes_ + bytes))) return short_of_bytes();
    const Interface& on = interfaces_[0];
    const uint64_t time = read<uint32_t>(header) * kNsPerSecond + on.time_of(read<uint32_t>(header + 4));
    record = {header + record_header_bytes_, bytes, read<uint32_t>(header + 12), time, 0, on.link_type, on.checksum_bytes};
    input_.pass(record_header_bytes_ + bytes);
    return kPacket;
}

Records::Step Records::read_block(Record& record) {
    constexpr uint32_t kShortest = 12, kShortestSection = 28;
    const uint8_t* block = input_.peek(kShortest);
    if (!block) return short_of_bytes();
    const uint32_t type = read<uint32_t>(block);
    if (type == kSectionBlock && read<uint32_t>(block + 8) != kByteOrderMagic) {
        is_swapped_ = !is_swapped_;
        if (read<uint32_t>(block + 8) != kByteOrderMagic)
            return fail(input_.offset() ? GPUNETIO_ETH_PCAP_DAMAGED : GPUNETIO_ETH_PCAP_NOT_A_CAPTURE, "a section has no byte order");
    }
    const uint32_t stated = read<uint32_t>(block + 4);
    if (stated < (type == kSectionBlock ? kShortestSection : kShortest) || stated > kLongestBlock)
        return fail(GPUNETIO_ETH_PCAP_DAMAGED, "a block is said to be shorter than its header, or over 16 MiB");
    const uint32_t length = padded(stated);  // some writers leave the padding out of the count
    if (!(block = input_.peek(length))) return short_of_bytes();
    if (padded(read<uint32_t>(block + length - kTrailerBytes)) != length)
        return fail(GPUNETIO_ETH_PCAP_DAMAGED, "the lengths at a block's two ends differ");

    Step step = kOther;
    if (type == kSectionBlock) {
        if (read<uint16_t>(block + 12) != 1) return fail(GPUNETIO_ETH_PCAP_DAMAGED, "a section's version of pcapng is not 1");
        interfaces_.clear();
    } else if (type == kInterfaceBlock) {
        step = read_interface(block, length, record);
    } else if (type == kPacketBlock || type == kOldPacketBlock || type == kSimplePacketBlock) {
        step = read_packet(block, length, type, record);
    }
    if (step != kFailed) input_.pass(length);
    return step;
}

template <class Visit>
void Records::each_option(const uint8_t* block, uint32_t at, uint32_t length, Visit visit) const {
    for (const uint32_t end = length - kTrailerBytes; at + 4 <= end;) {
        const uint32_t code = read<uint16_t>(block + at), bytes = read<uint16_t>(block + at + 2);
        if (!code || at + 4 + bytes > end) return;
        visit(code, block + at + 4, bytes);
        at += 4 + padded(bytes);
    }
}

Records::Step Records::read_interface(const uint8_t* block, uint32_t length, Record& record) {
    constexpr uint32_t kOptions = 16;
    if (length < kOptions + kTrailerBytes) return fail(GPUNETIO_ETH_PCAP_DAMAGED, "an interface's block is too short");
    if (interfaces_.size() == kMostInterfaces) return fail(GPUNETIO_ETH_PCAP_DAMAGED, "a section has over 65,536 interfaces");
    Interface found{read<uint16_t>(block + 8), read<uint32_t>(block + 12)};
    each_option(block, kOptions, length, [&](uint32_t code, const uint8_t* value, uint32_t bytes) {
        if (code == kResolutionOption && bytes == 1) {
            found.ticks_per_second = 1;
            for (int power = *value & 0x7f; power--;)
                if (__builtin_mul_overflow(found.ticks_per_second, *value & 0x80 ? 2 : 10, &found.ticks_per_second))
                    found.ticks_per_second = 0;
        }
        // The draft says bits, and its example is in bytes. No checksum has fewer than 8 bits, or as many bytes.
        if (code == kChecksumOption && bytes == 1) found.checksum_bytes = *value < 8 ? *value : *value / 8;
        if (code == kTimeOffsetOption && bytes == 8) found.offset_seconds = read<uint64_t>(value);
    });
    if (!found.ticks_per_second) return fail(GPUNETIO_ETH_PCAP_DAMAGED, "an interface's unit of time is too small for 64 bits");
    interfaces_.push_back(found);
    record.link_type = found.link_type, has_had_interface_ = true;
    return kInterface;
}

Records::Step Records::read_packet(const uint8_t* block, uint32_t length, uint32_t type, Record& record) {
    const bool is_simple = type == kSimplePacketBlock;
    const uint32_t header_bytes = is_simple ? 12 : kPacketHeaderBytes;
    if (length < header_bytes + kTrailerBytes) return fail(GPUNETIO_ETH_PCAP_DAMAGED, "a packet's block is too short");
    const uint32_t number = is_simple ? 0 : type == kPacketBlock ? read<uint32_t>(block + 8) : read<uint16_t>(block + 8);
    if (number >= interfaces_.size()) return fail(GPUNETIO_ETH_PCAP_DAMAGED, "a packet's interface was never described");
    const Interface& on = interfaces_[number];
    const uint32_t wire_bytes = read<uint32_t>(block + header_bytes - 4);
    const uint32_t bytes = is_simple ? std::min(wire_bytes, on.snap_bytes ? on.snap_bytes : wire_bytes) : read<uint32_t>(block + 20);
    if (bytes > GPUNETIO_ETH_PCAP_SNAP_BYTES) return fail(GPUNETIO_ETH_PCAP_DAMAGED, kTooLong);
    if (bytes > length - header_bytes - kTrailerBytes) return fail(GPUNETIO_ETH_PCAP_DAMAGED, "a packet is longer than its block");

    uint32_t checksum_bytes = on.checksum_bytes;
    if (!is_simple) {
        last_time_ = on.time_of(uint64_t(read<uint32_t>(block + 12)) << 32 | read<uint32_t>(block + 16));
        each_option(block, header_bytes + padded(bytes), length, [&](uint32_t code, const uint8_t* value, uint32_t size) {
            if (code == kFlagsOption && size == 4 && read<uint32_t>(value) >> 5 & 15) checksum_bytes = read<uint32_t>(value) >> 5 & 15;
        });
    }
    record = {block + header_bytes, bytes, wire_bytes, last_time_, number, on.link_type, checksum_bytes};
    return kPacket;
}

Records::Step Records::short_of_bytes() {
    if (input_.shortfall() == Input::kNotYet) return kNotYet;
    if (input_.shortfall() == Input::kError) return fail(GPUNETIO_ETH_PCAP_UNREADABLE);
    if (input_.bytes_read() < 4) return fail(GPUNETIO_ETH_PCAP_NOT_A_CAPTURE);
    if (input_.offset() == input_.bytes_read()) return kEnd;
    return fail(has_had_interface_ ? GPUNETIO_ETH_PCAP_CUT : GPUNETIO_ETH_PCAP_CUT_IN_HEADER);
}

Records::Step Records::fail(int failure, const char* damage) {
    failure_ = failure, damage_ = damage;
    return kFailed;
}

}  // namespace gpunetio::eth::pcap
