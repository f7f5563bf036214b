#include "workers.hpp"

#include <sched.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cstring>

namespace gpunetio::dma {
namespace {

// Waking a thread costs about as much as a 64 KiB read, so one that has just worked stays up for the next piece.
constexpr std::chrono::microseconds kLookBeforeSleep{200};

// `move(done)` returns what pread or pwrite would, or one of cuFile's errors, negated.
template <class Move>
uint32_t move_all(uint64_t bytes, bool reads, Move move) {
    const gpunetio_dma_failure failed = reads ? GPUNETIO_DMA_READ_FAILED : GPUNETIO_DMA_WRITE_FAILED;
    for (uint64_t done = 0; done < bytes;) {
        const ssize_t moved = move(done);
        if (moved > 0) done += moved;
        else if (moved == 0) return reads ? failure_code(GPUNETIO_DMA_END_OF_FILE) : failure_code(failed, ENOSPC);
        else if (moved < -1) return failure_code(GPUNETIO_DMA_CUFILE_FAILED, -moved);
        else if (errno != EINTR) return failure_code(failed, errno);
    }
    return 0;
}

// After a short transfer the rest is no longer aligned, and cuFile would take it through a copy within the GPU,
// which can wait for ever beside a waiting kernel. Such a transfer has met the end of the file or of the disk.
uint32_t move_directly(gpunetio_dma_cufile_call call, bool reads, const gpunetio_dma_region& file, uint64_t offset,
                       const gpunetio_dma_region& buffer, uint64_t address, uint64_t bytes) {
    return move_all(bytes, reads, [&](uint64_t done) -> ssize_t {
        if (done % GPUNETIO_DMA_DIRECT_ALIGNMENT) return 0;
        return call(file.cufile_handle, reinterpret_cast<void*>(buffer.address), bytes - done, offset + done,
                    address - buffer.address + done);
    });
}

}  // namespace

uint32_t carry_out(const Piece& piece) {
    const uint64_t dst = piece.work_dst(), src = piece.work_src(), bytes = piece.bytes;
    auto at = [](uint64_t address) { return reinterpret_cast<void*>(address); };
    switch (piece.route.work) {
        case Work::none: break;
        case Work::move: memcpy(at(dst), at(src), bytes); break;
        case Work::read:
            return move_all(bytes, true, [&](uint64_t done) {
                return pread(piece.from.descriptor, at(dst + done), bytes - done, src + done);
            });
        case Work::write:
            return move_all(bytes, false, [&](uint64_t done) {
                return pwrite(piece.to.descriptor, at(src + done), bytes - done, dst + done);
            });
        case Work::direct_read: return move_directly(piece.from.cufile_read, true, piece.from, src, piece.to, dst, bytes);
        case Work::direct_write: return move_directly(piece.to.cufile_write, false, piece.to, dst, piece.from, src, bytes);
    }
    return 0;
}

Workers::~Workers() {
    {
        std::lock_guard lock(mutex_);
        closing_ = true;
    }
    wanted_.notify_all();
    for (std::thread& thread : threads_) thread.join();
}

bool Workers::take(Piece& piece) {
    std::unique_lock lock(mutex_);
    if (waiting_.size() >= looking_ + sleeping_ && threads_.size() < most_) {
        try {
            threads_.emplace_back([this] { run(); });
            pthread_setname_np(threads_.back().native_handle(), "gpunetio-dma");
        } catch (const std::exception&) {
            if (threads_.empty()) return false;
        }
    }
    waiting_.push_back(&piece);
    waiting_count_.store(waiting_.size(), std::memory_order_relaxed);
    const bool wakes = sleeping_ && waiting_.size() > looking_;
    lock.unlock();
    if (wakes) wanted_.notify_one();
    return true;
}

void Workers::run() {
    if (cuda_) cuda_->set_context(cuda_->context);  // for cuFile, which reports it if this failed
    while (Piece* piece = next()) {
        piece->code = carry_out(*piece);
        piece->stage.store(Stage::to_deliver, std::memory_order_release);
    }
}

Piece* Workers::next() {
    std::unique_lock lock(mutex_);
    if (waiting_.empty()) {
        ++looking_;
        const auto end = std::chrono::steady_clock::now() + kLookBeforeSleep;
        auto in_time = [&] { return std::chrono::steady_clock::now() < end; };
        while (waiting_.empty() && in_time()) {
            lock.unlock();
            while (!waiting_count_.load(std::memory_order_relaxed) && in_time()) sched_yield();
            lock.lock();
        }
        --looking_, ++sleeping_;
        wanted_.wait(lock, [&] { return closing_ || !waiting_.empty(); });
        --sleeping_;
        if (waiting_.empty()) return nullptr;
    }
    Piece* piece = waiting_.front();
    waiting_.pop_front();
    waiting_count_.store(waiting_.size(), std::memory_order_relaxed);
    return piece;
}

}  // namespace gpunetio::dma
