// The counts behind stats().
#pragma once

#include <gpunetio/recorder/recorder.cuh>

namespace gpunetio::recorder {

// Nothing waits for these adds, and their addresses need no load.
GPUNETIO_DEVICE void count_posts(uint64_t state, uint64_t posts, uint64_t bytes) {
    if constexpr (kIsOn) {
        auto* const counters = reinterpret_cast<gpunetio_counters*>(of(state)) - 1 - blockIdx.x % GPUNETIO_RECORDER_SHARDS;
        platform::increase(counters->posts + platform::lane(), posts);
        if (bytes) platform::increase(counters->bytes + platform::lane(), bytes);
    }
}

// Shorter waits are left out, so that none which a program's latency consists of is slowed.
constexpr uint64_t kShortestCountedNs = 16000;

// Counts the part of a wait so far that no other has counted, so the sum is the time in which any thread was waiting.
GPUNETIO_DEVICE void count_waiting(gpunetio_recorder* recorder, uint64_t start, uint64_t now) {
    using namespace platform;
    constexpr uint64_t kSmallestStepNs = 8000, kSetBackNs = 1000000000;
    const uint64_t until = load<gpu>(&recorder->waited_until);
    if (until + kSmallestStepNs - now < kSetBackNs) return;  // further ahead than that, the clock was set back
    if (compare_exchange(&recorder->waited_until, until, now) == until && until < now)
        increase(&recorder->waited_ns, now - (until > start ? until : start));
}

}  // namespace gpunetio::recorder
