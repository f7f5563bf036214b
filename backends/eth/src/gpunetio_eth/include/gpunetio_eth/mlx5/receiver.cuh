// The eth contract on a raw packet receive queue. Its WQEs never change: WQE i always names slot i.
#pragma once

#include <gpunetio/eth/backend.cuh>
#include <gpunetio_eth/mlx5/time.h>
#include <gpunetio_verbs_open/mlx5/cqes.cuh>
#include <gpunetio_verbs_open/mlx5/doorbells.cuh>

namespace gpunetio::eth::connectx {

struct Receiver {
    gpunetio_eth_mlx5_receiver raw;

    // Packets complete in order, so the furthest of a few CQEs, read in one trip, gives a count.
    GPUNETIO_DEVICE Arrivals poll(uint64_t known) const {
        constexpr int kProbes = 6;
        constexpr uint32_t kCounts[kProbes] = {1, 2, 4, 12, 32, 128};
        const mlx5::Cq ring = cqes();
        Entry wqes[kProbes];
        ring.probes(known - 1, kCounts, wqes);
        if (wqes[0] == Entry::failed) {
            platform::fence_acquire<platform::system>();  // the syndrome, written before the kind that was probed
            return {known, true, ring.code(known)};
        }
        uint32_t fresh = 0;
#pragma unroll
        for (int i = 0; i < kProbes; ++i)
            if (wqes[i] == Entry::done) fresh = kCounts[i];
        if (fresh) {
            platform::store<platform::system>(platform::pointer<uint64_t>(raw.noticed), known + fresh);
            platform::fence<platform::gpu>();  // before any of them is taken, and before the next poller's larger count
        }
        return {known + fresh, false, 0};
    }

    GPUNETIO_DEVICE Frame frame(uint64_t index) const {
        uint32_t wire_bytes = cqes().length(index);
        return {raw.slots + uint64_t(uint32_t(index) & (raw.depth - 1)) * raw.slot_bytes,
                wire_bytes < raw.longest ? wire_bytes : raw.longest, wire_bytes, time(index)};
    }

    GPUNETIO_DEVICE void release(uint32_t end) const {
        using namespace platform;
        mlx5::release_to_nic(raw.is_in_gpu);  // our use of the slots, before the NIC may fill them again
        store<platform::system>(pointer<uint32_t>(raw.record), swap_bytes((end + raw.depth) & 0xffff));
        fence<gpu>();  // the next releaser's larger value must land after this one
    }

private:
    // Plain loads, which cost nothing if the time goes unused.
    GPUNETIO_DEVICE uint64_t time(uint64_t index) const {
        if (raw.stamps == GPUNETIO_ETH_MLX5_REAL_TIME) return from_real_time(cqes().stamp(index));
        if (raw.stamps == GPUNETIO_ETH_MLX5_NO_STAMPS) return platform::pointer<const gpunetio_eth_clock>(raw.clock)->now;
        const auto& scales = *platform::pointer<const gpunetio_eth_mlx5_scales>(raw.scales);
        return nanoseconds(scales.kept[scales.newest], cqes().stamp(index));
    }

    GPUNETIO_DEVICE mlx5::Cq cqes() const { return {raw.cqes, raw.depth, GPUNETIO_MLX5_RESPONDER_SEND}; }
};

}  // namespace gpunetio::eth::connectx
