// One received frame, and views of its parts. No view reaches outside the frame, whatever its headers claim.
#pragma once

#include <gpunetio/eth/backend.cuh>
#include <gpunetio/eth/layers.h>

namespace gpunetio::eth {

class Packet {
public:
    GPUNETIO_DEVICE Packet() {}
    GPUNETIO_DEVICE Packet(Frame frame, uint64_t index) : frame_(frame), index_(index) {}
    // Views over bytes of your own.
    GPUNETIO_DEVICE explicit Packet(Bytes frame)
        : frame_{reinterpret_cast<uint64_t>(frame.data()), uint32_t(frame.size()), uint32_t(frame.size()), 0} {}

    GPUNETIO_DEVICE explicit operator bool() const { return frame_.address != 0; }
    GPUNETIO_DEVICE uint64_t index() const { return index_; }
    GPUNETIO_DEVICE uint64_t time() const { return frame_.time; }
    // From the destination address on, without the checksum. The kernel may change it.
    GPUNETIO_DEVICE Bytes frame() const { return {data(), frame_.bytes}; }
    // More than frame().size() if a capture kept only the start.
    GPUNETIO_DEVICE size_t wire_size() const { return frame_.wire_bytes; }

    // Each of the rest reads the headers anew: keep what you use twice.
    GPUNETIO_DEVICE Layers layers() const {
        constexpr uint32_t kSectorBytes = 32;  // a GPU fetches this much at once, and the usual headers span two
        if (frame_.bytes > kSectorBytes) platform::prefetch(data() + kSectorBytes);
        return find_layers(data(), frame_.bytes, frame_.wire_bytes);
    }

    // The IP header and all that it carries, without Ethernet's padding.
    GPUNETIO_DEVICE Bytes ip() const {
        Layers found = layers();
        if (!found.ip_version || found.end > frame_.wire_bytes || found.end < found.headers_end) return {};
        return frame().slice(found.network, found.end - found.network);
    }

    GPUNETIO_DEVICE Bytes udp_header() const {
        uint32_t payload = udp_extent().offset;
        return payload ? Bytes(data() + payload - 8, 8) : Bytes();
    }

    GPUNETIO_DEVICE Bytes udp_payload() const {
        Extent found = udp_extent();
        return found.offset ? Bytes(data() + found.offset, found.bytes) : Bytes();
    }

private:
    GPUNETIO_DEVICE uint8_t* data() const { return platform::pointer<uint8_t>(frame_.address); }
    GPUNETIO_DEVICE Extent udp_extent() const {
        return find_udp_payload(data(), frame_.bytes, frame_.wire_bytes, layers());
    }

    Frame frame_ = {};
    uint64_t index_ = 0;
};

}  // namespace gpunetio::eth
