// A capture's bytes, from a file or from a pipe that does not block.
#pragma once

#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <cstring>
#include <vector>

namespace gpunetio::eth::pcap {

class Input {
public:
    enum Shortfall { kNotYet, kEnd, kError };

    Input(int fd, bool is_pipe) : fd_(fd), is_pipe_(is_pipe), buffer_(kBufferBytes) {}

    // The next bytes, which last until the next call. Null if there are not that many.
    const uint8_t* peek(size_t bytes) { return end_ - start_ >= bytes || fill(bytes) ? buffer_.data() + start_ : nullptr; }
    void pass(size_t bytes) { start_ += bytes; }
    void rewind() { start_ = end_ = read_ = 0; }

    Shortfall shortfall() const { return shortfall_; }
    int error() const { return error_; }
    uint64_t offset() const { return read_ - (end_ - start_); }
    uint64_t bytes_read() const { return read_; }

private:
    static constexpr size_t kBufferBytes = 128 * 1024;  // few system calls, and it stays in a core's own cache

    bool fill(size_t bytes) {
        memmove(buffer_.data(), buffer_.data() + start_, end_ - start_);
        end_ -= start_, start_ = 0;
        if (buffer_.size() < bytes) buffer_.resize(bytes);
        while (end_ < bytes) {
            uint8_t* const into = buffer_.data() + end_;
            const size_t room = buffer_.size() - end_;
            const ssize_t got = TEMP_FAILURE_RETRY(is_pipe_ ? read(fd_, into, room) : pread(fd_, into, room, read_));
            if (got <= 0) {
                error_ = errno, shortfall_ = !got ? kEnd : errno == EAGAIN ? kNotYet : kError;
                return false;
            }
            end_ += got, read_ += got;
        }
        return true;
    }

    const int fd_;
    const bool is_pipe_;
    std::vector<uint8_t> buffer_;
    size_t start_ = 0, end_ = 0;
    uint64_t read_ = 0;
    Shortfall shortfall_ = kNotYet;
    int error_ = 0;
};

}  // namespace gpunetio::eth::pcap
