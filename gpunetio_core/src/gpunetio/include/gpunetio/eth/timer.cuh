// The device's clock, as a kernel reads it: the GPU's own timer, kept in step with a word that a host thread stores.
#pragma once

#include <gpunetio/core/control.cuh>
#include <gpunetio/eth/abi.h>

namespace gpunetio::eth::detail {

class Timer {
public:
    GPUNETIO_DEVICE uint64_t now(Control control) {
        using namespace platform;
#ifdef GPUNETIO_CPU
        return now_ns() + load<platform::system>(&pointer<gpunetio_eth_clock>(raw_.clock)->from_monotonic);
#else
        uint64_t due = load<gpu>(&raw_.due);
        // Acquires the offset that was stored before it.
        uint64_t sampled_at = load_acquire<gpu>(&raw_.sampled_at), now = now_ns();
        if (now - sampled_at > kStaleNs || gpunetio::detail::is_due(due, now, kIntervalNs)) refresh(control);
        return load<gpu>(&raw_.offset) + now_ns();
#endif
    }

private:
    static constexpr uint64_t kIntervalNs = 1000000, kStaleNs = 50 * kIntervalNs, kRetryNs = 20000;
    static constexpr int64_t kSlewNs = 100;      // in each interval: less than a call takes, so time never goes back
    static constexpr int64_t kOutlierNs = 20000;  // the host thread was held up between reading and storing
    static constexpr uint64_t kWayBackNs = 700;   // half of a load's trip over the bus

    // A stale offset may have drifted far, so everyone waits for a new one.
    GPUNETIO_OUTLINED void refresh(Control control) {
        using namespace platform;
        control.wait_until([&] {
            bool stale = is_stale();
            if (gpunetio::detail::take_turn(&raw_.due, load<gpu>(&raw_.due), stale ? kRetryNs : kIntervalNs)) sample(stale);
            return !is_stale();
        });
    }

    GPUNETIO_DEVICE bool is_stale() {
        uint64_t sampled_at = platform::load_acquire<platform::gpu>(&raw_.sampled_at);
        return platform::now_ns() - sampled_at > kStaleNs;
    }

    GPUNETIO_DEVICE void sample(bool stale) {
        using namespace platform;
        const uint64_t* word = &pointer<gpunetio_eth_clock>(raw_.clock)->now;
        // Only a word that changed between two loads is known to be new. The first acquires, so they do not overlap.
        uint64_t before = load_acquire<platform::system>(word), host = load_acquire<platform::system>(word);
        if (host == before) return;
        uint64_t now = now_ns(), offset = host + kWayBackNs - now, old = load<gpu>(&raw_.offset);
        int64_t change = int64_t(offset - old);
        if (!stale && change < -kOutlierNs) return;  // if the clock really was set back, the old offset goes stale
        store<gpu>(&raw_.offset, !stale && change < -kSlewNs ? old - kSlewNs : offset);
        fence<gpu>();  // the offset, before the word that vouches for it
        store<gpu>(&raw_.sampled_at, now);
    }

    gpunetio_eth_timer raw_;
};

}  // namespace gpunetio::eth::detail
