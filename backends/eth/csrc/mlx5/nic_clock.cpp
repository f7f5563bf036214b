// The NIC's clock in nanoseconds: a clock of Linux's, or its free-running cycles, scaled by libmlx5's clock info.
#include <gpunetio_eth/mlx5/time.h>
#include <gpunetio_verbs_open/verbs/abi.h>

#include <cerrno>
#include <cstring>

#include "host/clock.hpp"
#include "mlx5/api.h"

using gpunetio::eth::connectx::kSecond;
using gpunetio::eth::connectx::nanoseconds;

namespace {

int read_scale(const gpunetio_eth_mlx5_clock& clock, gpunetio_eth_mlx5_scale& scale) {
    mlx5dv_clock_info info{};
    int error = reinterpret_cast<int (*)(ibv_context*, mlx5dv_clock_info*)>(clock.read_scale)(
        reinterpret_cast<ibv_context*>(clock.context), &info);
    scale = {info.last_cycles, info.nsec, info.frac, info.mask, info.mult, info.shift, {}};
    return error;
}

int read_time(const gpunetio_eth_mlx5_clock& clock, const gpunetio_eth_mlx5_scale& scale, uint64_t& ns) {
    if (!clock.read_cycles) {
        timespec now;
        if (clock_gettime(clock.clock_id, &now)) return errno;
        ns = now.tv_sec * kSecond + now.tv_nsec;
        return 0;
    }
    ibv_values_ex values{IBV_VALUES_MASK_RAW_CLOCK, {}};
    int error = reinterpret_cast<int (*)(ibv_context*, ibv_values_ex*)>(clock.read_cycles)(
        reinterpret_cast<ibv_context*>(clock.context), &values);
    if (!error) ns = nanoseconds(scale, values.raw_clock.tv_nsec);
    return error;
}

void publish_scale(gpunetio_eth_mlx5_scales& scales, const gpunetio_eth_mlx5_scale& scale) {
    if (!std::memcmp(&scale, &scales.kept[scales.newest], sizeof scale)) return;
    uint32_t next = (scales.newest + 1) % GPUNETIO_ETH_MLX5_SCALES;
    scales.kept[next] = scale;
    __atomic_store_n(&scales.newest, next, __ATOMIC_RELEASE);  // the scale, before its place is named
}

}  // namespace

int gpunetio_eth_mlx5_now(const gpunetio_eth_mlx5_clock* clock, uint64_t* ns) {
    gpunetio_eth_mlx5_scale scale{};
    if (int error = clock->read_scale ? read_scale(*clock, scale) : 0) return error;
    return read_time(*clock, scale, *ns);
}

int gpunetio_eth_mlx5_tick(void* context) {
    const auto& clock = *static_cast<gpunetio_eth_mlx5_clock*>(context);
    auto& page = *reinterpret_cast<gpunetio_eth_clock*>(clock.page);
    gpunetio_eth_mlx5_scale scale{};
    if (clock.read_scale) {
        if (read_scale(clock, scale)) return 0;  // Linux is rewriting it
        publish_scale(*reinterpret_cast<gpunetio_eth_mlx5_scales*>(clock.scales), scale);
    }
    gpunetio::eth::publish_time(page, [&] {
        uint64_t ns = page.now;  // time stands still if the NIC has gone
        read_time(clock, scale, ns);
        return ns;
    });
    return 0;
}
