// The numbers of pcap and pcapng, as the IETF's drafts draft-ietf-opsawg-pcap and -pcapng give them.
#pragma once

#include <cstdint>

namespace gpunetio::eth::pcap {

constexpr uint64_t kNsPerSecond = 1000000000;

constexpr uint32_t kMicrosecondMagic = 0xa1b2c3d4, kNanosecondMagic = 0xa1b23c4d;
constexpr uint32_t kModifiedMagic = 0xa1b2cd34;  // of some routers' captures, whose records' headers are longer
constexpr uint32_t kFileHeaderBytes = 24, kRecordHeaderBytes = 16;

constexpr uint32_t kSectionBlock = 0x0a0d0d0a, kByteOrderMagic = 0x1a2b3c4d;
constexpr uint32_t kInterfaceBlock = 1, kOldPacketBlock = 2, kSimplePacketBlock = 3, kPacketBlock = 6;
constexpr uint32_t kPacketHeaderBytes = 28, kTrailerBytes = 4;
constexpr uint16_t kFlagsOption = 2, kResolutionOption = 9, kChecksumOption = 13, kTimeOffsetOption = 14;

enum LinkType { kNull = 0, kEthernet = 1, kRaw = 101, kLoop = 108, kCooked = 113, kRawIpv4 = 228, kRawIpv6 = 229, kCooked2 = 276 };
constexpr int kRawOfLinux = 12, kRawOfOpenBsd = 14;  // which old writers left in files

constexpr uint32_t padded(uint32_t bytes) { return (bytes + 3) / 4 * 4; }

}  // namespace gpunetio::eth::pcap
