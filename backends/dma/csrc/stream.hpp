// One queue's use of a CUDA stream: copies in batches, and marks that say how far it has come. Every copy has
// pinned memory at one end, since one from GPU to GPU waits for a free multiprocessor.
#pragma once

#include <algorithm>
#include <chrono>
#include <vector>

#include "api.h"

namespace gpunetio::dma {

// CUmemcpyAttributes.
struct CopyAttributes {
    int source_order = 1;  // read in stream order
    int hints[4] = {};
    unsigned flags = 0;
};

class Stream {
public:
    Stream(const gpunetio_dma_cuda* cuda, void* handle, uint64_t* passed) : cuda_(cuda), handle_(handle), passed_(passed) {}

    // The first CUDA error. No copy starts after it, but those before it may still be running.
    int error() const { return error_; }

    // Acquires what the copies before the mark wrote to host memory.
    bool has_passed(uint64_t mark) const { return dead_ || __atomic_load_n(passed_, __ATOMIC_ACQUIRE) >= mark; }
    bool is_idle() const { return has_passed(marks_); }

    // Returns the mark that will follow it.
    uint64_t copy(uint64_t dst, uint64_t src, size_t bytes) {
        dsts_.push_back(dst), srcs_.push_back(src), sizes_.push_back(bytes);
        return marks_ + 1;
    }

    // Starts the copies. With an `address`, `value` is stored there once they are done.
    void submit(uint64_t address, uint64_t value) {
        if (!cuda_) {
            if (address) __atomic_store_n(reinterpret_cast<uint64_t*>(address), value, __ATOMIC_RELEASE);  // releases the bytes
        } else if (address || !sizes_.empty()) {
            call(cuda_->set_context, cuda_->context);
            start_copies();
            if (address) call(cuda_->write_word, handle_, address, value, 0);
            // Even after an error: a staging slot is not free until the copies that did start have ended.
            die_of(cuda_->write_word(handle_, uint64_t(passed_), ++marks_, 0));
            last_heard_ = Clock::now();
        } else if (!is_idle() && Clock::now() - last_heard_ > kSilence) {
            // A stream whose context has died passes no more marks, and only a call says so.
            if (int status = cuda_->query(handle_); status != kNotReady) die_of(status);
            last_heard_ = Clock::now();
        }
    }

private:
    using Clock = std::chrono::steady_clock;
    static constexpr std::chrono::milliseconds kSilence{50};
    static constexpr size_t kLongestBatch = 128;  // longer ones are slower for each copy
    static constexpr int kNotReady = 600;

    template <class Function, class... Arguments>
    void call(Function function, Arguments... arguments) {
        if (!error_) error_ = function(arguments...);
    }

    void die_of(int status) {
        dead_ |= status != 0;
        if (!error_) error_ = status;
    }

    void start_copies() {
        for (size_t i = 0, count; i < sizes_.size(); i += count) {
            CopyAttributes attributes;
            size_t start = 0;
            count = cuda_->copy_batch ? std::min(sizes_.size() - i, kLongestBatch) : 1;
            if (count == 1) call(cuda_->copy, dsts_[i], srcs_[i], sizes_[i], handle_);
            else call(cuda_->copy_batch, &dsts_[i], &srcs_[i], &sizes_[i], count, &attributes, &start, 1, handle_);
        }
        dsts_.clear(), srcs_.clear(), sizes_.clear();
    }

    const gpunetio_dma_cuda* cuda_;
    void* handle_;
    uint64_t* passed_;
    uint64_t marks_ = 0;
    int error_ = 0;
    bool dead_ = false;  // no mark will come, so all count as passed
    Clock::time_point last_heard_;
    std::vector<uint64_t> dsts_, srcs_;
    std::vector<size_t> sizes_;
};

}  // namespace gpunetio::dma
