// The sign of life by which a team tells a stopped process from one that is only late.
#include <cerrno>
#include <chrono>
#include <future>
#include <system_error>
#include <thread>

#include "native.h"
#include "signals_blocked.hpp"

struct gpunetio_pulse {
    std::promise<void> stop;
    std::thread thread;
};

gpunetio_pulse* gpunetio_pulse_start(uint64_t* word, uint64_t interval_ns) {
    gpunetio::SignalsBlocked blocked;
    auto pulse = std::make_unique<gpunetio_pulse>();
    try {
        pulse->thread = std::thread([=, stopped = pulse->stop.get_future()] {
            pthread_setname_np(pthread_self(), "gpunetio-pulse");
            while (stopped.wait_for(std::chrono::nanoseconds(interval_ns)) == std::future_status::timeout)
                __atomic_fetch_add(word, 1, __ATOMIC_RELAXED);
        });
    } catch (const std::system_error& error) {
        errno = error.code().value();
        return nullptr;
    }
    return pulse.release();
}

void gpunetio_pulse_stop(gpunetio_pulse* pulse) {
    pulse->stop.set_value();
    pulse->thread.join();
    delete pulse;
}
