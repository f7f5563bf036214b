// The NIC's two formats of time. Kernels and the host thread share this code, so their clocks agree.
#pragma once

#include <gpunetio/eth/layers.h>
#include <gpunetio_eth/mlx5/layout.h>

namespace gpunetio::eth::connectx {

constexpr uint64_t kSecond = 1000000000;

// For a stamp of the free-running clock, within half of its range on either side of the scale's own.
GPUNETIO_ANYWHERE uint64_t nanoseconds(const gpunetio_eth_mlx5_scale& scale, uint64_t cycles) {
    uint64_t since = (cycles - scale.cycles) & scale.mask;
    if (since > scale.mask / 2) since |= ~scale.mask;
    // In halves, since a whole product would overflow for a packet that has waited a few seconds.
    uint64_t high = uint64_t(int64_t(since) >> 32) * scale.multiplier, low = (since & 0xffffffff) * scale.multiplier;
    return scale.ns + (high << (32 - scale.shift)) + ((low + scale.fraction) >> scale.shift);
}

// The real-time format has seconds above nanoseconds. A time beyond its range becomes its last.
GPUNETIO_ANYWHERE uint64_t real_time(uint64_t ns) {
    return ns / kSecond >> 32 ? ~uint64_t(0) : ns / kSecond << 32 | ns % kSecond;
}

GPUNETIO_ANYWHERE uint64_t from_real_time(uint64_t stamp) { return (stamp >> 32) * kSecond + uint32_t(stamp); }

}  // namespace gpunetio::eth::connectx
