// A sender's ring, over any backend's entries.
#pragma once

#include <gpunetio/eth/backend.cuh>
#include <gpunetio/eth/timer.cuh>

namespace gpunetio::eth::detail {

template <class Backend>
class Outbox {
public:
    GPUNETIO_DEVICE Ticket post(Control control, Outgoing frame, Post when) {
        Claim claim = ring_.reserve(control, when, HasCompleted{this, control});
        if (!claim) return Ticket::refused();
        write(claim.mine(), frame);
        ring_.publish(claim, Bell{&backend_});
        return {claim.mine() + 1};
    }

    GPUNETIO_DEVICE Ticket post_in_turn(Control control, Outgoing frame, uint64_t turn) {
        if (!ring_.reserve_index(control, turn, HasCompleted{this, control})) return Ticket::refused();
        write(turn, frame);
        ring_.publish_each(Lanes::alone(), true, turn, Bell{&backend_});
        return {turn + 1};
    }

    GPUNETIO_DEVICE bool test(Control control, Ticket ticket) {
        auto* backend = &backend_;
        const bool is_done = ring_.reap(
            ticket, Bell{backend}, [backend](uint64_t index) { return backend->probe(index); },
            [backend, control](uint64_t failed, uint64_t oldest) { control.fail(backend->code(failed, oldest)); });
        if (!is_done && platform::load<platform::gpu>(&latest_)) note_timekeeping(control);
        return is_done;
    }

    GPUNETIO_DEVICE void ring() { ring_.ring(Bell{&backend_}); }
    GPUNETIO_DEVICE Ticket last() { return ring_.last(); }
    GPUNETIO_DEVICE uint64_t progress() const { return ring_.completed(); }
    GPUNETIO_DEVICE uint64_t now(Control control) { return timer_.now(control); }

private:
    struct Bell {
        typename Backend::Sender* backend;

        GPUNETIO_DEVICE void ring(uint32_t end) const { backend->ring(end); }
    };

    struct HasCompleted {
        Outbox* outbox;
        Control control;

        GPUNETIO_DEVICE bool operator()(Ticket ticket) const { return outbox->test(control, ticket); }
    };

    GPUNETIO_DEVICE void write(uint64_t index, Outgoing frame) {
        if (frame.time != Outgoing::kUntimed) platform::raise_to(&latest_, frame.time);
        if (!frame.bytes) platform::fetch_add(&skipped_, 1);
        backend_.write(index, frame);
    }

    // Holding a frame back until its time is progress, so no deadline runs meanwhile.
    GPUNETIO_OUTLINED void note_timekeeping(Control control) {
        if (timer_.now(control) < platform::load<platform::gpu>(&latest_)) control.note_progress();
    }

    Timer timer_;  // these three are a gpunetio_eth_outbox
    uint64_t latest_, skipped_;
    alignas(GPUNETIO_ETH_RING_OFFSET) Ring ring_;
    alignas(GPUNETIO_ETH_STATE_BYTES - GPUNETIO_ETH_RING_OFFSET) typename Backend::Sender backend_;
};

}  // namespace gpunetio::eth::detail
