// Appends senders' frames to a capture, and never leaves part of a record in it.
#include <stdio_ext.h>
#include <unistd.h>

#include <cerrno>
#include <memory>
#include <new>
#include <utility>

#include "host/clock.hpp"
#include "pcap/links.hpp"

namespace gpunetio::eth::pcap {
namespace {

constexpr size_t kBufferBytes = 128 * 1024;
constexpr uint32_t kRecordHeaderBytes = 16;  // in the file
constexpr uint64_t kUntimed = ~uint64_t(0);
constexpr uint64_t kLastTime = (uint64_t(UINT32_MAX) + 1) * kNsPerSecond - 1;  // that the format holds, in 2106

uint32_t kept_bytes(const gpunetio_eth_departure& frame) { return std::min<uint32_t>(frame.bytes, GPUNETIO_ETH_PCAP_SNAP_BYTES); }

class Writer {
public:
    Writer(const gpunetio_eth_libpcap& libpcap, int fd) : libpcap_(libpcap), fd_(fd) {}
    ~Writer() {
        if (dumper_) libpcap_.pcap_dump_close(dumper_);  // and with it the stream
        if (pcap_) libpcap_.pcap_close(pcap_);
    }

    // Returns 0 or an errno.
    int open() {
        pcap_ = libpcap_.pcap_open_dead_with_tstamp_precision(kEthernet, GPUNETIO_ETH_PCAP_SNAP_BYTES, kNanosecondPrecision);
        // pcap_dump reports no failure, so a stream of our own notes the first, and how many bytes went before it.
        FILE* stream = pcap_ ? fopencookie(this, "w", {nullptr, on_write, nullptr, nullptr}) : nullptr;
        if (!stream) return ENOMEM;
        setvbuf(stream, buffer_, _IOFBF, sizeof buffer_);
        __fsetlocking(stream, FSETLOCKING_BYCALLER);
        if (!(dumper_ = libpcap_.pcap_dump_fopen(pcap_, stream))) return EIO;
        libpcap_.pcap_dump_flush(dumper_);
        if (error_) cut_back(0);
        return error_;
    }

    int write(const gpunetio_eth_departure* frames, uint32_t count) {
        uint64_t whole = size_, now = read_clock();
        for (const auto* frame = frames; frame != frames + count; ++frame) {
            uint64_t time = frame->time == kUntimed ? now : std::min(frame->time, kLastTime);
            gpunetio_eth_pcap_record record = {long(time / kNsPerSecond), long(time % kNsPerSecond), kept_bytes(*frame),
                                               std::max(frame->bytes, frame->wire_bytes)};
            libpcap_.pcap_dump(dumper_, &record, reinterpret_cast<const uint8_t*>(frame->address));
        }
        libpcap_.pcap_dump_flush(dumper_);
        int error = std::exchange(error_, 0);
        if (!error) return count;

        uint32_t written = 0;
        for (; written < count && whole + kRecordHeaderBytes + kept_bytes(frames[written]) <= size_; ++written)
            whole += kRecordHeaderBytes + kept_bytes(frames[written]);
        cut_back(whole);
        return written ? int(written) : -error;
    }

private:
    void cut_back(uint64_t size) {
        if (TEMP_FAILURE_RETRY(ftruncate(fd_, size)) == 0) lseek(fd_, size_ = size, SEEK_SET);
    }

    static ssize_t on_write(void* cookie, const char* from, size_t bytes) {
        auto& self = *static_cast<Writer*>(cookie);
        for (size_t done = 0; done < bytes && !self.error_;) {
            ssize_t wrote = TEMP_FAILURE_RETRY(::write(self.fd_, from + done, bytes - done));
            if (wrote > 0) done += wrote, self.size_ += wrote;
            else self.error_ = wrote ? errno : ENOSPC;
        }
        return bytes;  // even on failure, so that the stream keeps nothing to write later
    }

    const gpunetio_eth_libpcap& libpcap_;
    int fd_;
    void* pcap_ = nullptr;
    void* dumper_ = nullptr;
    uint64_t size_ = 0;
    int error_ = 0;
    char buffer_[kBufferBytes];
};

}  // namespace
}  // namespace gpunetio::eth::pcap

using gpunetio::eth::pcap::Writer;

void* gpunetio_eth_pcap_create(const gpunetio_eth_libpcap* libpcap, int fd) {
    std::unique_ptr<Writer> writer(new (std::nothrow) Writer(*libpcap, fd));
    int error = writer ? writer->open() : ENOMEM;
    if (error) writer.reset();
    errno = error;
    return writer.release();
}

int gpunetio_eth_pcap_write(void* writer, const gpunetio_eth_departure* frames, uint32_t count) {
    return static_cast<Writer*>(writer)->write(frames, count);
}

void gpunetio_eth_pcap_finish(void* writer) { delete static_cast<Writer*>(writer); }
