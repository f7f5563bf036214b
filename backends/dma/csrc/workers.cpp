#include "workers.hpp"

#include <sched.h>

#include <chrono>

namespace gpunetio::dma {
namespace {

// Waking a thread costs about as much as a 64 KiB read, so one that has just worked stays up for the next task.
constexpr std::chrono::microseconds kSpinBeforeSleep{200};

}  // namespace

Workers::~Workers() {
    {
        std::lock_guard lock(mutex_);
        closing_ = true;
    }
    wanted_.notify_all();
    for (std::thread& thread : threads_) thread.join();
}

bool Workers::take(Task& task, uint64_t series) {
    std::unique_lock lock(mutex_);
    if (const auto held = held_.find(series); held != held_.end()) return held->second.push_back(&task), true;
    if (waiting_.size() >= spinning_ + sleeping_ && threads_.size() < most_) {
        try {
            threads_.emplace_back([this] {
                for (Turn turn = next(0); turn.task; turn = next(turn.series)) turn.task->run();
            });
            pthread_setname_np(threads_.back().native_handle(), "gpunetio-dma");
        } catch (const std::exception&) {
            if (threads_.empty()) return false;
        }
    }
    if (series) held_.try_emplace(series);
    waiting_.push_back({&task, series});
    waiting_count_.store(waiting_.size(), std::memory_order_relaxed);
    const bool wakes = sleeping_ && waiting_.size() > spinning_;
    lock.unlock();
    if (wakes) wanted_.notify_one();
    return true;
}

Workers::Turn Workers::next(uint64_t finished_series) {
    std::unique_lock lock(mutex_);
    if (const auto held = held_.find(finished_series); held != held_.end()) {
        if (held->second.empty()) {
            held_.erase(held);
        } else {  // nobody is woken, since this thread is about to take a task
            waiting_.push_back({held->second.front(), finished_series});
            held->second.pop_front();
        }
    }
    if (waiting_.empty()) {
        ++spinning_;
        const auto end = std::chrono::steady_clock::now() + kSpinBeforeSleep;
        auto in_time = [&] { return std::chrono::steady_clock::now() < end; };
        while (waiting_.empty() && in_time()) {
            lock.unlock();
            while (!waiting_count_.load(std::memory_order_relaxed) && in_time()) sched_yield();
            lock.lock();
        }
        --spinning_, ++sleeping_;
        wanted_.wait(lock, [&] { return closing_ || !waiting_.empty(); });
        --sleeping_;
        if (waiting_.empty()) return {};
    }
    const Turn turn = waiting_.front();
    waiting_.pop_front();
    waiting_count_.store(waiting_.size(), std::memory_order_relaxed);
    return turn;
}

}  // namespace gpunetio::dma
