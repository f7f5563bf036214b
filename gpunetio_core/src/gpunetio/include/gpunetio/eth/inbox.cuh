// Shares a receiver's packets among any number of threads, each packet exactly once.
//
// One thread at a time polls the backend, and adds what it finds to a count from which the others take. Nobody
// takes an index whose packet has not come, so a wait that ends leaves no hole. Slots go back in order.
#pragma once

#include <gpunetio/eth/backend.cuh>

namespace gpunetio::eth::detail {

struct Taken {
    uint64_t first;
    uint32_t count;
    Status status;  // why there are none
};

// The packets that nobody has taken.
struct Backlog {
    uint64_t first;
    uint32_t count;
    bool has_ended;
};

template <class Backend>
class Inbox {
public:
    // Up to `wanted` consecutive packets. It waits until the whole receiver has heard nothing for `patience`.
    GPUNETIO_OUTLINED Taken take(Control control, uint32_t wanted, uint64_t patience) {
        using namespace platform;
        if (Status failed = control.status(); failed != Status::ok) return {0, 0, failed};
        uint32_t count = 0;
        bool polled = false;
        auto found = [&] {
            // Whoever has just polled in vain is likely to be the one who hears the next packet, so it keeps at it.
            int tries = polled && patience >= kShortWaitNs ? kTriesInARow : 1;
            uint64_t arrived = load<gpu>(&raw_.arrived);
            count = take_available(wanted);
            polled = !count && !(arrived & kFlags) && compare_exchange(&raw_.arrived, arrived, arrived | kPolling) == arrived;
            if (polled) count = poll(arrived >> GPUNETIO_ETH_ARRIVED_SHIFT, wanted, tries, true);
            return count || is_drained(arrived);
        };
        for (uint64_t limit = patience;;) {
            Status status = control.wait_until(found, Timeout::ns(limit), [&] { return longest_pause(polled); });
            if (status == Status::ok) return count ? Taken{ring_.take(count), count, status} : Taken{0, 0, ending(control)};
            uint64_t heard = load<gpu>(&raw_.heard), quiet = now_ns() - heard;
            if (status != Status::timeout || quiet >= patience) return {0, 0, status};
            limit = patience - quiet;
        }
    }

    // For a thread that has the receiver to itself. It may read the packets before it consumes them.
    GPUNETIO_OUTLINED Backlog look(bool heeds_stop) {
        using namespace platform;
        const uint64_t first = ring_.last().value;
        uint64_t arrived = load<gpu>(&raw_.arrived);
        for (uint64_t fresh = kFewPackets; fresh >= kFewPackets && !(arrived & kEnded);) {
            const uint64_t known = arrived >> GPUNETIO_ETH_ARRIVED_SHIFT;
            poll(known, 0, 1, heeds_stop);
            arrived = load<gpu>(&raw_.arrived), fresh = (arrived >> GPUNETIO_ETH_ARRIVED_SHIFT) - known;
        }
        return {first, uint32_t((arrived >> GPUNETIO_ETH_ARRIVED_SHIFT) - first), bool(arrived & kEnded)};
    }

    GPUNETIO_OUTLINED void consume(uint64_t first, uint32_t count) {
        platform::fetch_add(&raw_.available, 0 - uint64_t(count));
        ring_.take(count);
        ring_.publish_run(first, count, Recycler{&backend_});
    }

    GPUNETIO_DEVICE Frame frame(uint64_t index) {
        platform::fence_acquire<platform::system>();  // the packet, and drops what the slot held a lap ago
        return backend_.frame(index);
    }

    GPUNETIO_DEVICE void release(Lanes lanes, bool has, uint64_t index) {
        ring_.publish_each(lanes, has, index, Recycler{&backend_});
    }

    GPUNETIO_DEVICE Status status(Control control) {
        return is_drained(platform::load<platform::gpu>(&raw_.arrived)) ? ending(control) : control.status();
    }

private:
    static constexpr uint64_t kPolling = 1, kEnded = 2, kFlags = kPolling | kEnded;
    static constexpr uint64_t kShortWaitNs = 1000000;
    static constexpr uint64_t kFewPackets = 12;  // after more, a backend that reports them in parts may have others
#ifdef GPUNETIO_CPU  // spinning would take a core from whoever brings the packets
    static constexpr int kTriesInARow = 1;
    static GPUNETIO_DEVICE unsigned longest_pause(bool) { return Control::kLongestPauseNs; }
#else
    static constexpr int kTriesInARow = 16;
    static GPUNETIO_DEVICE unsigned longest_pause(bool polled) { return polled ? 0 : 8000; }
#endif

    struct Recycler {
        typename Backend::Receiver* backend;

        GPUNETIO_DEVICE void ring(uint32_t end) const { backend->release(end); }
    };

    // Takes too many and returns the rest, which unlike a compare-and-swap never has to start again.
    GPUNETIO_DEVICE uint32_t take_available(uint32_t wanted) {
        using namespace platform;
        if (int64_t(load<gpu>(&raw_.available)) <= 0) return 0;
        int64_t before = int64_t(fetch_add(&raw_.available, 0 - uint64_t(wanted)));
        uint32_t count = before <= 0 ? 0 : before < wanted ? uint32_t(before) : wanted;
        if (count < wanted) fetch_add(&raw_.available, wanted - count);
        return count;
    }

    // The caller has set kPolling, which this clears. It returns how many packets it kept for the caller.
    GPUNETIO_DEVICE uint32_t poll(uint64_t known, uint32_t wanted, int tries, bool heeds_stop) {
        using namespace platform;
        auto* state = pointer<gpunetio_state>(reinterpret_cast<uint64_t>(this) - GPUNETIO_STATE_BYTES);
        const uint64_t* stopping = &pointer<gpunetio_report>(state->report)->stopping;
        Arrivals arrivals;
        bool ended;
        do {
            uint64_t stop = heeds_stop ? load<platform::system>(stopping) : 0;  // shares its trip over the bus with the poll
            arrivals = backend_.poll(known);
            ended = stop || arrivals.ended;
        } while (!ended && arrivals.count == known && --tries);
        if (ended) {
            // Acquires all that came before the end. A backend may report those packets a few at a time.
            fence_acquire<platform::system>();
            for (uint64_t seen = known - 1; seen != arrivals.count && arrivals.count - known < ring_.depth();)
                arrivals = backend_.poll(seen = arrivals.count);
            store<gpu>(&raw_.end_code, arrivals.code);
        }

        uint64_t fresh = arrivals.count - known;
        uint32_t kept = fresh < wanted ? uint32_t(fresh) : wanted;
        if (fresh) store<gpu>(&raw_.heard, now_ns());
        if (ended || fresh > kept) fence<gpu>();  // passes on what we saw, packets and code, to the other takers
        if (fresh > kept) fetch_add(&raw_.available, fresh - kept);
        store<gpu>(&raw_.arrived, arrivals.count << GPUNETIO_ETH_ARRIVED_SHIFT | (ended ? kEnded : 0));
        return kept;
    }

    GPUNETIO_DEVICE bool is_drained(uint64_t arrived) {
        return arrived & kEnded && ring_.last().value == arrived >> GPUNETIO_ETH_ARRIVED_SHIFT;
    }

    GPUNETIO_DEVICE Status ending(Control control) {
        platform::fence_acquire<platform::gpu>();  // the code, stored before kEnded
        if (uint32_t code = platform::load<platform::gpu>(&raw_.end_code)) return control.fail(code);
        Status status = control.status();
        return status == Status::ok ? Status::closed : status;
    }

    gpunetio_eth_inbox raw_;
    alignas(GPUNETIO_ETH_RING_OFFSET) Ring ring_;
    alignas(GPUNETIO_ETH_STATE_BYTES - GPUNETIO_ETH_RING_OFFSET) typename Backend::Receiver backend_;
};

}  // namespace gpunetio::eth::detail
