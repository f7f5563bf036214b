// Rings the NIC for the sends that kernels hand over, and holds the doorbell back at a timed one until its time.
#include <endian.h>
#include <gpunetio/host.h>
#include <gpunetio_eth/mlx5/time.h>

#include <algorithm>

#include "host/api.h"
#include "mlx5/api.h"

namespace {

constexpr uint64_t kBatch = 256;
constexpr uint64_t kAwakeNs = 6000000;  // more than a host thread's longest sleep

struct Due {
    uint64_t end;
    bool stay_awake;
};

// Passes the sends whose times the NIC cannot mistake for past ones.
Due find_near(const gpunetio_eth_mlx5_ringer& ringer, uint64_t first, uint64_t end) {
    using namespace gpunetio::eth::connectx;
    constexpr uint64_t kNearNs = GPUNETIO_ETH_MLX5_CYCLE_SECONDS / 4 * kSecond;
    if (ringer.queue.wait_condition != GPUNETIO_ETH_MLX5_WAIT_CYCLIC) return {end, true};
    uint64_t now, index = first;
    if (gpunetio_eth_mlx5_now(ringer.clock, &now)) return {first, true};
    const auto* times = reinterpret_cast<const uint64_t*>(ringer.queue.times);
    while (index < end && times[index & (ringer.queue.depth - 1)] <= real_time(now + kNearNs)) ++index;
    return {index, false};
}

// Passes the sends that may leave now, and counts the late ones.
Due find_due(gpunetio_eth_mlx5_ringer& ringer, uint64_t first, uint64_t end) {
    uint64_t now = 0;
    for (uint64_t index = first; index < end; ++index) {
        uint64_t& word = reinterpret_cast<uint64_t*>(ringer.queue.times)[index & (ringer.queue.depth - 1)];
        if (!word) continue;
        if (!now && gpunetio_eth_mlx5_now(ringer.clock, &now)) return {index, true};
        uint64_t time = word - 1;
        if (time > now) return {index, time - now < kAwakeNs};
        if (now - time > GPUNETIO_ETH_SEND_PRECISION_NS) __atomic_store_n(&ringer.late, ringer.late + 1, __ATOMIC_RELAXED);
        word = 0;
    }
    return {end, true};
}

}  // namespace

int gpunetio_eth_mlx5_ring_due(void* context) {
    auto& ringer = *static_cast<gpunetio_eth_mlx5_ringer*>(context);
    const auto& queue = ringer.queue;
    auto& handover = *reinterpret_cast<gpunetio_eth_mlx5_handover*>(queue.handover);
    uint64_t handed = __atomic_load_n(&handover.handed, __ATOMIC_ACQUIRE);  // the WQEs, their times and the record
    auto* report = reinterpret_cast<gpunetio_report*>(ringer.report);
    if (handed == handover.rung || __atomic_load_n(&report->host_failure, __ATOMIC_RELAXED)) return 0;

    // Kernels may have rung since we last did. The record says how far, and is ours until we catch up.
    uint32_t shift = queue.nic_keeps_time, record = be32toh(*reinterpret_cast<const uint32_t*>(queue.record));
    uint64_t first = handed - (uint16_t((handed << shift) - record) >> shift);
    Due due = queue.nic_keeps_time ? find_near(ringer, first, handed) : find_due(ringer, first, std::min(handed, first + kBatch));
    if (due.end != first)
        reinterpret_cast<uint64_t (*)(void*, uint64_t, uint64_t)>(ringer.ring)(reinterpret_cast<void*>(ringer.assist),
                                                                              first << shift, due.end << shift);
    __atomic_store_n(&handover.rung, due.end, __ATOMIC_RELEASE);  // our doorbell, before a kernel's next
    return due.end != first || due.stay_awake;
}
