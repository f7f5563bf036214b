// The counts behind stats().
#pragma once

#include <gpunetio/recorder/recorder.cuh>

namespace gpunetio::recorder {

GPUNETIO_DEVICE gpunetio_counters& counters_of(uint64_t queue) {
    return *(reinterpret_cast<gpunetio_counters*>(of(queue)) - 1 - blockIdx.x % GPUNETIO_RECORDER_SHARDS);
}

// Nothing waits for these adds, and their addresses need no load. Where a warp's are alike, the assembler joins them.
GPUNETIO_DEVICE void count_posts(uint64_t queue, uint64_t posts, uint64_t bytes) {
    if constexpr (kIsOn) platform::increase(&counters_of(queue).posts, posts), platform::increase(&counters_of(queue).bytes, bytes);
}

// By all members of a group, with no branch to part them.
GPUNETIO_DEVICE void count_shared_post(uint64_t queue, bool leads, uint64_t bytes) {
    if constexpr (kIsOn) platform::increase_if(leads, &counters_of(queue).posts, 1), platform::increase_if(leads, &counters_of(queue).bytes, bytes);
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
