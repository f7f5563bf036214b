// Sends what kernels have posted, in order, and holds a timed frame back until its time.
#include <gpunetio/host.h>

#include <algorithm>
#include <utility>

#include "host/api.h"
#include "host/clock.hpp"

using gpunetio::eth::read_clock;

namespace {

constexpr uint64_t kUntimed = ~uint64_t(0);
constexpr uint32_t kBatch = 64;
constexpr uint64_t kAwakeNs = 6000000;  // more than a host thread's longest sleep

}  // namespace

uint64_t gpunetio_eth_post(void* context, uint64_t first, uint64_t end) {
    auto& pacer = *static_cast<gpunetio_eth_pacer*>(context);
    if (pacer.failed) return first;
    uint32_t slot = first & (pacer.ring.depth - 1);
    const auto* frames = reinterpret_cast<const gpunetio_eth_departure*>(pacer.ring.entries) + slot;
    uint32_t waiting = std::min<uint64_t>({end - first, pacer.ring.depth - slot, kBatch});

    uint32_t done = 0, due = 0;
    uint64_t now = pacer.keeps_time ? read_clock() : kUntimed;
    while (done < waiting && !frames[done].bytes) ++done;
    frames += done;
    while (done + due < waiting && frames[due].bytes && (frames[due].time == kUntimed || frames[due].time <= now))
        ++due;
    pacer.next_time = !due && done < waiting ? frames->time : 0;

    int left = due ? pacer.wire.transmit(pacer.wire.context, frames, due) : 0;
    if (left < 0) {
        pacer.failed = 1;
        gpunetio_report_failure(static_cast<gpunetio_report*>(pacer.report), GPUNETIO_CAUSE_BACKEND, -left);
        left = 0;
    }
    if (pacer.keeps_time && left) {
        // Each frame of a batch is taken to have left after an equal share of the call.
        uint64_t share = (read_clock() - now) / left, late = 0;
        for (int i = 0; i < left; ++i)
            late += frames[i].time != kUntimed && now + i * share - frames[i].time > GPUNETIO_ETH_SEND_PRECISION_NS;
        __atomic_store_n(&pacer.late, pacer.late + late, __ATOMIC_RELAXED);
    }
    __atomic_store_n(&pacer.sent, pacer.sent + left, __ATOMIC_RELAXED);
    uint64_t reached = first + done + left;
    // Releases our reads of those frames, whose memory kernels may now reuse.
    if (reached != first)
        __atomic_store_n(reinterpret_cast<uint64_t*>(pacer.ring.completed), reached, __ATOMIC_RELEASE);
    return reached;
}

int gpunetio_eth_stay_awake(void* context) {
    uint64_t next_time = std::exchange(static_cast<gpunetio_eth_pacer*>(context)->next_time, 0);
    return next_time && next_time < read_clock() + kAwakeNs;
}

int gpunetio_eth_tick(void* clock) {
    gpunetio::eth::publish_time(*static_cast<gpunetio_eth_clock*>(clock), [] { return read_clock(); });
    return 0;
}
