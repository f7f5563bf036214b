// The sign of life by which a team or a link tells a stopped process from one that is only late.
#include <algorithm>
#include <cerrno>
#include <chrono>
#include <future>
#include <system_error>
#include <thread>
#include <utility>

#include "native.h"
#include "signals_blocked.hpp"

using Clock = std::chrono::steady_clock;

constexpr int kMostIntervals = 5;  // a longer gap means that the process was suspended

struct gpunetio_heartbeat {
    std::promise<void> stop;
    std::thread thread;
};

gpunetio_heartbeat* gpunetio_heartbeat_start(uint64_t* word, uint64_t interval_ns) {
    gpunetio::SignalsBlocked blocked;
    auto heartbeat = std::make_unique<gpunetio_heartbeat>();
    try {
        heartbeat->thread = std::thread([=, stopped = heartbeat->stop.get_future()] {
            pthread_setname_np(pthread_self(), "gpunetio-beat");
            const std::chrono::nanoseconds interval(interval_ns);
            for (auto last = Clock::now(); stopped.wait_for(interval) == std::future_status::timeout;) {
                const auto now = Clock::now();
                const std::chrono::nanoseconds passed = now - std::exchange(last, now);
                __atomic_fetch_add(word, std::min(passed, kMostIntervals * interval).count(), __ATOMIC_RELAXED);
            }
        });
    } catch (const std::system_error& error) {
        errno = error.code().value();
        return nullptr;
    }
    return heartbeat.release();
}

void gpunetio_heartbeat_stop(gpunetio_heartbeat* heartbeat) {
    heartbeat->stop.set_value();
    heartbeat->thread.join();
    delete heartbeat;
}
