// What rdma's and dma's queues share: finding the backend, and the calls that take tickets.
#pragma once

#include <gpunetio/check/calls.cuh>
#include <gpunetio/core/checks.cuh>
#include <gpunetio/core/dispatch.cuh>
#include <gpunetio/core/group.cuh>

namespace gpunetio::detail {

GPUNETIO_DETECT(ring)
GPUNETIO_DETECT(snapshot)
GPUNETIO_DETECT(longest_pause)
GPUNETIO_DETECT(progress)
GPUNETIO_DETECT(assist)
GPUNETIO_DETECT(test_in_wait)

template <template <class, class> class Has, class Pointer>
constexpr bool offers = Has<typename Pointee<Pointer>::Type, void>::value;

// Any thread may make any call at any time. A queue that tests false does nothing and reports `error`.
template <class Backends, class FamilyChecks>
struct Queue {
    gpunetio_queue raw = {};

    GPUNETIO_DEVICE explicit operator bool() const { return raw.state != 0; }
    GPUNETIO_DEVICE uint32_t& stamp_word() { return raw.stamp; }

    // Starts deferred posts.
    GPUNETIO_DEVICE void ring() const {
        visit(GPUNETIO_CALL_NONE, [&](auto* backend, Control control) { start_deferred(backend, control); });
    }

    // True once wait would not block, failure included.
    GPUNETIO_DEVICE bool test(Ticket ticket) const {
        GPUNETIO_CHECKED(test(*this, ticket))
        bool done = false, failed = true;
        visit(GPUNETIO_CALL_TEST, [&](auto* backend, Control control) {
            done = !ticket.was_refused() && backend->test(control, ticket);
            failed = !done && (ticket.was_refused() || control.has_failed());
            if (!done && !failed) assist(backend, control);
        });
        if (failed) fail_launch(raw);
        return done || failed;
    }

    GPUNETIO_DEVICE Status wait(Ticket ticket, Timeout timeout = {}, Site site = Site::here()) const {
        GPUNETIO_CHECKED(wait(*this, ticket, timeout, site))
        return await(GPUNETIO_CALL_WAIT, timeout, {site}, [&](auto* backend, Control control) {
            return ticket.was_refused() ? control.refusal() : await_ticket(backend, control, ticket, timeout, site);
        });
    }

    // Waits for every post made so far. It is ok only if the queue has refused none.
    GPUNETIO_DEVICE Status flush(Timeout timeout = {}, Site site = Site::here()) const {
        GPUNETIO_CHECKED(flush(*this, timeout, site))
        return await(GPUNETIO_CALL_FLUSH, timeout, {site}, [&](auto* backend, Control control) {
            Status waited = await_ticket(backend, control, backend->last(control), timeout, site);
            return waited == Status::ok ? control.status() : waited;
        });
    }

    GPUNETIO_DEVICE Status status() const {
        GPUNETIO_UNCHECKED;
        const Status status = *this ? Control(state(), GPUNETIO_CALL_NONE).status() : Status::error;
        if (status != Status::ok) fail_launch(raw);
        return status;
    }

protected:
    GPUNETIO_DEVICE gpunetio_state* state() const { return platform::pointer<gpunetio_state>(raw.state); }

    template <class Visit>
    GPUNETIO_DEVICE void visit(gpunetio_call call, Visit visit) const {
        GPUNETIO_UNCHECKED;
        if (!*this) return;
        Control control(state(), call, raw.stamp);
        auto with_control = [&](auto* backend) { visit(backend, control); };
        if (!Backends::dispatch(raw.tag, raw.state + GPUNETIO_STATE_BYTES, with_control)) {
            control.refuse(GPUNETIO_CAUSE_UNKNOWN_BACKEND, GPUNETIO_ABI_VERSION);
            fail_launch(raw);
        }
    }

    template <class Result = Ticket, class Body>
    GPUNETIO_DEVICE Result post(gpunetio_call call, const recorder::Posted& posted, Body body) const {
        GPUNETIO_UNCHECKED;
        recorder::PostRecord record(raw, call, posted);
        Result result = Result::refused();
        visit(call, [&](auto* backend, Control control) {
            if constexpr (offers<has_snapshot, decltype(backend)>) {
                // Of the backend's own type: a subclass that inherits its base's would silently lose its overrides.
                typename Pointee<decltype(backend)>::Type snapshot = backend->snapshot();
                FamilyChecks checks(raw, control, platform::load_pair(&state()->device), &record);
                result = body(&snapshot, control, checks);
            } else {
                FamilyChecks checks(raw, control, platform::load_pair(&state()->device), &record);
                result = body(backend, control, checks);
            }
            if (__builtin_expect(result.was_refused(), 0)) record.take_back(), control.log_failure({record.site()}), fail_launch(raw);
        });
        return result;
    }

    // A short cut ahead of `post`, for a backend that `Has` one. A queue's ends and its backend's first word stay as they
    // are while it is connected, so a loop reads them only once, and a post's other loads need not wait for them.
    template <template <class, class> class Has, class List, class Body>
    GPUNETIO_DEVICE Ticket try_post(gpunetio_call call, const recorder::Posted& posted, List list, Body body) const {
        const uint64_t second_pair = raw.state + sizeof(platform::Pair), backend_state = raw.state + GPUNETIO_STATE_BYTES;
        bool has_one = false;
        Backends::dispatch(raw.tag, backend_state, [&](auto* backend) { has_one = offers<Has, decltype(backend)> && *this; });
        auto settled = [&](uint64_t address) { return platform::load_settled(address, has_one); };
        const platform::Pair ends{settled(second_pair), settled(second_pair + sizeof(uint64_t))};
        const uint64_t first_word = settled(backend_state);
        const Control control(state(), call, raw.stamp);
        const recorder::Trace trace(raw.state);
        // Each use keeps only its own part of the work.
        auto checked = [&] {
            FamilyChecks checks(raw, control, ends);
            list(checks);
            return checks;
        };
        auto fits = [&] { return checked().rest_holds(); };

        Ticket ticket = Ticket::refused();
        if (!has_one || !checked().handles_belong()) return ticket;
        Backends::dispatch(raw.tag, backend_state, [&](auto* backend) {
            if constexpr (offers<Has, decltype(backend)>) ticket = body(backend, Attempt<decltype(fits)>{control, first_word, fits});
        });
        if (!ticket.was_refused()) recorder::record_afterwards(raw, call, trace, posted);
        return ticket;
    }

    // `seen()` gives that field of the record of a failure.
    template <class Body, class Seen = Constant<0>>
    GPUNETIO_DEVICE Status await(gpunetio_call call, Timeout timeout, const recorder::About& about, Body body, Seen seen = {}) const {
        GPUNETIO_UNCHECKED;
        const recorder::Trace trace(raw.state);
        Status status = Status::error;
        visit(call, [&](auto* backend, Control control) {
            const uint64_t place = trace.take_place(), start = trace ? platform::now_ns() : 0;
            status = body(backend, control);
            if (__builtin_expect(!trace & (status == Status::ok), 1)) return;
            if (trace) trace.write(place, {restamped(call, raw.stamp), about.site.line, start, platform::now_ns(), about.subject, about.wanted, unsigned(status)});
            if (control.is_failure(status, timeout)) control.log_failure({about.site, about.subject, about.wanted, seen()}), fail_launch(raw);
        });
        return status;
    }

    template <class Backend>
    static GPUNETIO_DEVICE void start_deferred(Backend* backend, Control control) {
        if constexpr (has_ring<Backend>::value) backend->ring(control);
        else backend->test(control, Ticket{});
    }

    // For a backend with no way to share a post among a group's members.
    template <class Lead>
    static GPUNETIO_DEVICE Ticket by_leader(Group group, Lead lead) {
        return {group.led([&] { return lead().value; })};
    }

    template <class Backend>
    static GPUNETIO_DEVICE void assist(Backend* backend, Control control) {
        if constexpr (has_assist<Backend>::value) backend->assist(control);
    }

    template <class Backend>
    static GPUNETIO_DEVICE Status await_ticket(Backend* backend, Control control, Ticket ticket, Timeout timeout, Site site) {
        auto done = [&] {
            if constexpr (has_test_in_wait<Backend>::value) return backend->test_in_wait(control, ticket, timeout);
            else return backend->test(control, ticket);
        };
        auto longest_pause = [] {
            if constexpr (has_longest_pause<Backend>::value) return Backend::longest_pause();
            else return Control::kLongestPauseNs;
        };
        auto progress = [&]() -> uint64_t {
            if constexpr (has_progress<Backend>::value) return backend->progress();
            else return 0;
        };
        return control.wait_until(done, timeout, longest_pause, progress, [&] { assist(backend, control); }, {site});
    }
};

}  // namespace gpunetio::detail
