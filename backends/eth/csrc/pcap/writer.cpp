// Appends senders' frames to a capture, and never leaves part of a record in a file.
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <new>

#include "host/clock.hpp"
#include "pcap/api.h"
#include "pcap/formats.hpp"

namespace gpunetio::eth::pcap {
namespace {

constexpr uint32_t kBatchBytes = 128 * 1024, kLongestRecord = kPacketHeaderBytes + GPUNETIO_ETH_PCAP_SNAP_BYTES + kTrailerBytes;
constexpr uint64_t kUntimed = ~uint64_t(0);
constexpr uint64_t kLastPcapTime = (uint64_t(UINT32_MAX) + 1) * kNsPerSecond - 1;  // in 2106

uint32_t kept_bytes(const gpunetio_eth_departure& frame) { return std::min<uint32_t>(frame.bytes, GPUNETIO_ETH_PCAP_SNAP_BYTES); }

class Writer {
public:
    explicit Writer(const gpunetio_eth_pcap_writing& writing) : writing_(writing) {}

    int start_file(int fd, bool is_pipe) {
        fd_ = fd, is_pipe_ = is_pipe, size_ = 0, has_packet_ = false;
        if (fd >= 0) append_header();
        if ((failure_ = fd < 0 ? -fd : pass_on())) cut_back(0);
        const int failure = failure_;
        waits_for_file_.store(false, std::memory_order_release);  // all of that, to the host thread
        return failure;
    }

    int write(const gpunetio_eth_departure* frames, uint32_t count) {
        if (waits_for_file_.load(std::memory_order_acquire)) return 0;
        flush();
        if (failure_ || has_backlog()) return -failure_;
        const uint64_t now = read_clock();
        uint64_t whole = size_;
        uint32_t taken = 0;
        for (; taken < count && end_ < kBatchBytes; ++taken) {
            const uint64_t time = frames[taken].time == kUntimed ? now : frames[taken].time;
            if (belongs_in_next_file(frames[taken], time)) break;
            append_record(frames[taken], time);
        }
        if (!taken) {
            waits_for_file_.store(true, std::memory_order_release);  // our last use of this file
            eventfd_write(writing_.rotation_event, 1);
            return 0;
        }
        const int error = pass_on();
        if (!error) return taken;
        if (is_pipe_) return -(failure_ = error);

        uint32_t written = 0;
        for (; written < taken && whole + record_bytes(frames[written]) <= size_; ++written) whole += record_bytes(frames[written]);
        cut_back(whole);
        return written ? int(written) : -error;
    }

    bool flush() {
        if (!has_backlog()) return false;
        const uint64_t before = size_;
        failure_ = pass_on();
        return size_ != before;
    }

    bool has_backlog() const { return !waits_for_file_.load(std::memory_order_acquire) && end_; }

private:
    uint32_t record_bytes(const gpunetio_eth_departure& frame) const {
        return writing_.is_pcapng ? kPacketHeaderBytes + padded(kept_bytes(frame)) + kTrailerBytes : kRecordHeaderBytes + kept_bytes(frame);
    }

    bool belongs_in_next_file(const gpunetio_eth_departure& frame, uint64_t time) {
        if (!has_packet_) return has_packet_ = true, first_time_ = time, false;
        return (writing_.rotate_bytes && size_ + end_ + record_bytes(frame) > writing_.rotate_bytes) ||
               (writing_.rotate_ns && int64_t(time - first_time_) >= int64_t(writing_.rotate_ns));
    }

    template <class... Numbers>
    void append(Numbers... numbers) {
        ((memcpy(buffer_ + end_, &numbers, sizeof numbers), end_ += sizeof numbers), ...);
    }

    void append_header() {
        constexpr uint32_t kSnap = GPUNETIO_ETH_PCAP_SNAP_BYTES, kSectionBytes = 28, kInterfaceBytes = 32;
        if (!writing_.is_pcapng) return append(kNanosecondMagic, uint16_t(2), uint16_t(4), uint64_t(0), kSnap, uint32_t(kEthernet));
        append(kSectionBlock, kSectionBytes, kByteOrderMagic, uint16_t(1), uint16_t(0), int64_t(-1), kSectionBytes);
        append(kInterfaceBlock, kInterfaceBytes, uint16_t(kEthernet), uint16_t(0), kSnap);
        append(kResolutionOption, uint16_t(1), uint8_t(9), uint8_t(0), uint16_t(0), uint32_t(0), kInterfaceBytes);
    }

    void append_record(const gpunetio_eth_departure& frame, uint64_t time) {
        const uint32_t bytes = kept_bytes(frame), wire_bytes = std::max(frame.bytes, frame.wire_bytes);
        if (writing_.is_pcapng) {
            append(kPacketBlock, record_bytes(frame), uint32_t(0), uint32_t(time >> 32), uint32_t(time), bytes, wire_bytes);
        } else {
            time = std::min(time, kLastPcapTime);
            append(uint32_t(time / kNsPerSecond), uint32_t(time % kNsPerSecond), bytes, wire_bytes);
        }
        memcpy(buffer_ + end_, reinterpret_cast<const void*>(frame.address), bytes);
        end_ += bytes;
        if (!writing_.is_pcapng) return;
        while (end_ % 4) buffer_[end_++] = 0;
        append(record_bytes(frame));
    }

    // Gives an errno, and then drops the rest. What a full pipe does not take stays as the backlog.
    int pass_on() {
        int error = 0;
        while (start_ < end_ && !error) {
            const ssize_t wrote = TEMP_FAILURE_RETRY(::write(fd_, buffer_ + start_, end_ - start_));
            if (wrote > 0) start_ += wrote, size_ += wrote;
            else error = wrote ? errno : ENOSPC;
        }
        if (error == EAGAIN && is_pipe_) return 0;
        start_ = end_ = 0;
        return error;
    }

    void cut_back(uint64_t size) {
        if (TEMP_FAILURE_RETRY(ftruncate(fd_, size)) == 0) lseek(fd_, size_ = size, SEEK_SET);
    }

    const gpunetio_eth_pcap_writing writing_;
    std::atomic<bool> waits_for_file_{true};
    int fd_ = -1, failure_ = 0;  // one that lasts
    bool is_pipe_ = false, has_packet_ = false;
    uint64_t size_ = 0, first_time_ = 0;
    uint32_t start_ = 0, end_ = 0;
    uint8_t buffer_[kBatchBytes + kLongestRecord];
};

}  // namespace
}  // namespace gpunetio::eth::pcap

using gpunetio::eth::pcap::Writer;

void* gpunetio_eth_pcap_writer(const gpunetio_eth_pcap_writing* writing) { return new (std::nothrow) Writer(*writing); }

int gpunetio_eth_pcap_start_file(void* writer, int fd, int is_pipe) { return static_cast<Writer*>(writer)->start_file(fd, is_pipe); }

int gpunetio_eth_pcap_write(void* writer, const gpunetio_eth_departure* frames, uint32_t count) {
    return static_cast<Writer*>(writer)->write(frames, count);
}

int gpunetio_eth_pcap_flush(void* writer) { return static_cast<Writer*>(writer)->flush(); }

int gpunetio_eth_pcap_has_backlog(void* writer) { return static_cast<Writer*>(writer)->has_backlog(); }

void gpunetio_eth_pcap_finish(void* writer) { delete static_cast<Writer*>(writer); }
