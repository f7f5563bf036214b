// How kernels send frames, now or at a set time.
#pragma once

#include <gpunetio/eth/outbox.cuh>
#include <gpunetio/eth/packet.cuh>

// Written for each compile: the backends' headers, and detail::Backends, their list.
#include <gpunetio/generated/eth.cuh>

namespace gpunetio::eth {

namespace detail {

template <class Visit>
GPUNETIO_DEVICE void visit_outbox(gpunetio_queue queue, gpunetio_call call, Visit visit) {
    visit_queue<Outbox, Backends>(queue, call, visit);
}

// The ways to name a frame. `Self::post` gives it its place in the ring.
template <class Self>
struct Sends {
    gpunetio_queue raw = {};

    // The buffer is read later: leave it alone until the ticket completes.
    GPUNETIO_DEVICE Ticket send(Buffer frame, size_t bytes, Post when = Post::now) const {
        return from_buffer(Outgoing::kUntimed, frame, bytes, when);
    }
    GPUNETIO_DEVICE Ticket send_at(uint64_t ns, Buffer frame, size_t bytes, Post when = Post::now) const {
        return from_buffer(timed(ns), frame, bytes, when);
    }

    // These copy the frame before they return, so it may be any memory, or any device's packet.
    GPUNETIO_DEVICE Ticket send(Bytes frame, Post when = Post::now) const {
        return checked(Outgoing::kUntimed, frame, frame.size(), Outgoing::kUnregistered, when);
    }
    GPUNETIO_DEVICE Ticket send_at(uint64_t ns, Bytes frame, Post when = Post::now) const {
        return checked(timed(ns), frame, frame.size(), Outgoing::kUnregistered, when);
    }
    GPUNETIO_DEVICE Ticket send(const Packet& packet, Post when = Post::now) const {
        return checked(Outgoing::kUntimed, packet.frame(), packet.wire_size(), Outgoing::kUnregistered, when);
    }
    GPUNETIO_DEVICE Ticket send_at(uint64_t ns, const Packet& packet, Post when = Post::now) const {
        return checked(timed(ns), packet.frame(), packet.wire_size(), Outgoing::kUnregistered, when);
    }

protected:
    GPUNETIO_DEVICE gpunetio_state* state() const { return platform::pointer<gpunetio_state>(raw.state); }

    GPUNETIO_DEVICE Ticket enqueue(Outgoing frame, Post when) const {
        Ticket ticket = Ticket::refused();
        visit_outbox(raw, GPUNETIO_CALL_SEND, [&](auto* outbox, Control control) {
            if (!control.has_failed()) ticket = static_cast<const Self*>(this)->post(outbox, control, frame, when);
        });
        if (ticket.was_refused()) gpunetio::detail::fail_launch(raw);
        return ticket;
    }

private:
    static GPUNETIO_DEVICE uint64_t timed(uint64_t ns) { return ns - (ns == Outgoing::kUntimed); }

    GPUNETIO_DEVICE Ticket refuse(gpunetio_cause cause, uint64_t first = 0, uint64_t second = 0, uint64_t third = 0) const {
        Control(state(), GPUNETIO_CALL_SEND).refuse(cause, first, second, third);
        gpunetio::detail::fail_launch(raw);
        return Ticket::refused();
    }

    GPUNETIO_DEVICE Ticket from_buffer(uint64_t time, const Buffer& frame, size_t bytes, Post when) const {
        const gpunetio_buffer& buffer = frame.raw;
        if (!raw.state) return Ticket::refused();
        if (buffer.device != state()->device) return refuse(GPUNETIO_CAUSE_FOREIGN_HANDLE);
        if (!gpunetio::detail::fits(buffer.offset, bytes, buffer.bytes))
            return refuse(GPUNETIO_CAUSE_LOCAL_RANGE, buffer.offset, bytes, buffer.bytes);
        return checked(time, Bytes(frame.ptr<uint8_t>(), bytes), bytes, buffer.keys[0], when);
    }

    GPUNETIO_DEVICE Ticket checked(uint64_t time, Bytes frame, size_t wire_bytes, uint64_t key, Post when) const {
        if (!raw.state) return Ticket::refused();
        uint64_t longest = state()->max_send_bytes;
        if (frame.size() < GPUNETIO_ETH_HEADER_BYTES || frame.size() > longest)
            return refuse(GPUNETIO_CAUSE_FRAME_SIZE, frame.size(), longest);
        return enqueue({reinterpret_cast<uint64_t>(frame.data()), key, uint32_t(frame.size()), uint32_t(wire_bytes), time}, when);
    }
};

}  // namespace detail

// From Sender::in_turn: one place in a sender's order, which takes one send or a skip.
struct Turn : detail::Sends<Turn> {
    uint64_t number;

    GPUNETIO_DEVICE Ticket skip() const { return enqueue({0, Outgoing::kUnregistered, 0, 0, Outgoing::kUntimed}, Post::now); }

private:
    friend struct detail::Sends<Turn>;

    template <class Outbox>
    GPUNETIO_DEVICE Ticket post(Outbox* outbox, Control control, Outgoing frame, Post) const {
        return outbox->post_in_turn(control, frame, number);
    }
};

// Any thread may make any call at any time. Frames leave in the order of their tickets, so one that waits for its
// time holds back those behind it. A sender that tests false does nothing and reports `error`.
struct Sender : detail::Sends<Sender> {
    static constexpr const char* kHandleName = "eth::Sender";

    GPUNETIO_DEVICE explicit operator bool() const { return raw.state != 0; }
    GPUNETIO_DEVICE uint32_t& stamp_word() { return raw.stamp; }

    // For many threads that must keep an order, such as that of Packet::index(). `number` counts this sender's
    // frames from 0. Each must be used once, and not while other threads send without one.
    GPUNETIO_DEVICE Turn in_turn(uint64_t number) const { return {{raw}, number}; }

    // In nanoseconds, on the clock of send_at and of a live packet's time().
    GPUNETIO_DEVICE uint64_t now() const {
        uint64_t now = 0;
        detail::visit_outbox(raw, GPUNETIO_CALL_NOW, [&](auto* outbox, Control control) { now = outbox->now(control); });
        return now;
    }

    // Ends at that time, however far off, or as soon as the sender fails or is aborted.
    GPUNETIO_DEVICE Status sleep_until(uint64_t ns) const {
        return await(GPUNETIO_CALL_NOW, Timeout::never(), {}, [&](auto* outbox, Control control) {
            outbox->ring();
            uint64_t left = 0;
            auto come = [&] { return !(left = gpunetio::detail::remaining(outbox->now(control), ns)); };
            auto longest_pause = [&] { return unsigned(left / 4 < Control::kLongestPauseNs ? left / 4 : Control::kLongestPauseNs); };
            return control.wait_until(come, Timeout::never(), longest_pause);
        });
    }

    // Starts deferred sends.
    GPUNETIO_DEVICE void ring() const {
        detail::visit_outbox(raw, GPUNETIO_CALL_NONE, [&](auto* outbox, Control) { outbox->ring(); });
    }

    // True once wait would not block, failure included.
    GPUNETIO_DEVICE bool test(Ticket ticket) const {
        bool done = false, failed = true;
        detail::visit_outbox(raw, GPUNETIO_CALL_TEST, [&](auto* outbox, Control control) {
            done = !ticket.was_refused() && outbox->test(control, ticket);
            failed = !done && (ticket.was_refused() || control.has_failed());
        });
        if (failed) gpunetio::detail::fail_launch(raw);
        return done || failed;
    }

    // Until that frame and all before it have left, and their buffers may be reused.
    GPUNETIO_DEVICE Status wait(Ticket ticket, Timeout timeout = {}, Site site = Site::here()) const {
        return await(GPUNETIO_CALL_WAIT, timeout, site, [&](auto* outbox, Control control) {
            if (ticket.was_refused()) return control.refusal();
            return await_ticket(outbox, control, ticket, timeout, site);
        });
    }

    // Waits for every send made so far. It is ok only if the sender has refused none.
    GPUNETIO_DEVICE Status flush(Timeout timeout = {}, Site site = Site::here()) const {
        return await(GPUNETIO_CALL_FLUSH, timeout, site, [&](auto* outbox, Control control) {
            Status waited = await_ticket(outbox, control, outbox->last(), timeout, site);
            return waited == Status::ok ? control.status() : waited;
        });
    }

    GPUNETIO_DEVICE Status status() const {
        const Status status = *this ? Control(state(), GPUNETIO_CALL_NONE).status() : Status::error;
        if (status != Status::ok) gpunetio::detail::fail_launch(raw);
        return status;
    }

private:
    friend struct detail::Sends<Sender>;

    template <class Outbox>
    GPUNETIO_DEVICE Ticket post(Outbox* outbox, Control control, Outgoing frame, Post when) const {
        return outbox->post(control, frame, when);
    }

    template <class Outbox>
    static GPUNETIO_DEVICE Status await_ticket(Outbox* outbox, Control control, Ticket ticket, Timeout timeout, Site site) {
        return control.wait_until([&] { return outbox->test(control, ticket); }, timeout,
                                  [] { return Control::kLongestPauseNs; }, [&] { return outbox->progress(); }, {}, {site});
    }

    template <class Body>
    GPUNETIO_DEVICE Status await(gpunetio_call call, Timeout timeout, Site site, Body body) const {
        Status status = Status::error;
        detail::visit_outbox(raw, call, [&](auto* outbox, Control control) {
            status = body(outbox, control);
            if (control.is_failure(status, timeout)) control.log_failure({site}), gpunetio::detail::fail_launch(raw);
        });
        return status;
    }
};

}  // namespace gpunetio::eth
