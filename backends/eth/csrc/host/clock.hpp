#pragma once

#include <time.h>

#include <cstdint>

namespace gpunetio::eth {

inline uint64_t read_clock(clockid_t clock = CLOCK_REALTIME) {
    timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000000000ull + now.tv_nsec;
}

// Keeps a gpunetio_eth_clock new, from any clock.
template <class Clock, class Read>
void publish_time(Clock& clock, Read read) {
    constexpr uint64_t kUninterruptedNs = 5000, kNoiseNs = 1000;
    uint64_t before = read_clock(CLOCK_MONOTONIC), now = read();
    __atomic_store_n(&clock.now, now, __ATOMIC_RELAXED);
    uint64_t took = read_clock(CLOCK_MONOTONIC) - before, offset = now - (before + took / 2);
    // Left alone unless it has really moved, so that kernels on the CPU never see time go back.
    bool moved = offset - clock.from_monotonic + kNoiseNs + took > 2 * (kNoiseNs + took);
    if ((moved && took < kUninterruptedNs) || !clock.from_monotonic)
        __atomic_store_n(&clock.from_monotonic, offset, __ATOMIC_RELAXED);
}

}  // namespace gpunetio::eth
