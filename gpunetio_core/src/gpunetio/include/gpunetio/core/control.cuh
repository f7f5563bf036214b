// A queue's failure, deadline and abort. Every wait in every backend is the one loop in this file.
#pragma once

#include <gpunetio/recorder/log.cuh>

namespace gpunetio {

namespace detail {

template <unsigned value>
struct Constant {
    GPUNETIO_DEVICE unsigned operator()() const { return value; }
};

// Threads that poll one host word starve the bus, so one of them reads it for all, this often.
constexpr uint64_t kRelayIntervalNs = 1000000;

// A clock that was set back leaves `due` far ahead; that counts as due too.
GPUNETIO_DEVICE bool is_due(uint64_t due, uint64_t now, uint64_t interval_ns) { return due - now - 1 >= 2 * interval_ns; }

// True for at most one caller in each interval. Unlike a lock, a turn needs no giving back.
GPUNETIO_DEVICE bool take_turn(uint64_t* due, uint64_t seen_due, uint64_t interval_ns) {
    uint64_t now = platform::now_ns();
    return is_due(seen_due, now, interval_ns) && platform::compare_exchange(due, seen_due, now + interval_ns) == seen_due;
}

// Keeps the first failure of a queue, tells the host, and returns the failure that was kept.
inline GPUNETIO_OUTLINED uint64_t record_failure(gpunetio_state* state, uint64_t failure, uint64_t first, uint64_t second,
                                                 uint64_t third, uint32_t call_and_stamp) {
    using namespace platform;
    if (uint64_t kept = load<gpu>(&state->failure)) return kept;
    auto* report = pointer<gpunetio_report>(state->report);
    if (uint64_t earlier = load<platform::system>(&report->host_failure)) failure = earlier, call_and_stamp = 0;
    if (uint64_t kept = compare_exchange(&state->failure, uint64_t(0), failure)) return kept;
    if (recorder::kIsOn) store<gpu>(&recorder::of(state)->culprit, call_and_stamp & kBelowStamp ? recorder::this_thread(call_and_stamp) : 0);
    report->details[0] = first;
    report->details[1] = second;
    report->details[2] = third;
    fence<platform::system>();  // the host reads the details once it sees the failure
    store<platform::system>(&report->kernel_failure, failure);
    return failure;
}

// Brings the host's news to the GPU: a failure, such as an abort, and progress. Shows the host that kernels are alive.
inline GPUNETIO_OUTLINED uint64_t relay(gpunetio_state* state, uint64_t seen_due) {
    using namespace platform;
    if (seen_due && !take_turn(&state->relay_due, seen_due, kRelayIntervalNs)) return 0;
    auto* report = pointer<gpunetio_report>(state->report);
    // All three loads share one trip over the bus.
    const uint64_t failure = load<platform::system>(&report->host_failure);
    const uint64_t progress = load<platform::system>(&report->progress), incoming = load<platform::system>(&report->incoming);
    if (failure) return record_failure(state, failure, 0, 0, 0, 0);
    store<gpu>(&state->progress, progress);
    store<gpu>(&state->incoming, incoming);
    store<platform::system>(&report->kernel_progress, now_ns());
    return 0;
}

}  // namespace detail

// What a backend gets with each call: the way to fail its queue, and the way to wait.
class Control {
public:
    static constexpr unsigned kLongestPauseNs = 250000;

    GPUNETIO_DEVICE Control(gpunetio_state* state, gpunetio_call call, uint32_t stamp = 0)
        : state_(state), call_and_stamp_(detail::restamped(call, stamp)) {}

    // The same queue, with failures blamed on another call.
    GPUNETIO_DEVICE Control during(gpunetio_call call) const { return Control(state_, call, call_and_stamp_); }

    GPUNETIO_DEVICE bool has_failed() const { return failure() != 0; }
    GPUNETIO_DEVICE Status status() const { return status_of(failure()); }

    // A look at the queue's failure that waits for nothing until it is asked, so other work can share its trip to memory.
    struct Glance {
        platform::Pair failure_and_due;
        uint64_t now;

        // The queue works, and the host's news is not due. If not, has_failed decides.
        GPUNETIO_DEVICE bool is_clear() const {
            return !failure_and_due.first & !detail::is_due(failure_and_due.second, now, detail::kRelayIntervalNs);
        }
    };
    GPUNETIO_DEVICE Glance glance() const { return {platform::load_pair(&state_->failure), platform::now_ns()}; }

    // The status of a post that was never made.
    GPUNETIO_DEVICE Status refusal() const {
        Status kept = status();
        return kept == Status::ok ? Status::error : kept;
    }

    GPUNETIO_DEVICE uint64_t nanoseconds(Timeout timeout) const {
        if (timeout.is_explicit) return timeout.nanoseconds;
        // A nonfatal timeout leaves the queue working, yet one kernel's loop of waits must take only one deadline.
        const bool has_expired = awaits_kernel() && platform::load<platform::gpu>(&state_->expired_launch) == launch();
        return has_expired ? 0 : state_->timeout_ns;
    }

    // For a kernel that moves the bytes itself: shows waiters on this queue that a long post is moving.
    GPUNETIO_DEVICE void note_progress() const { platform::store<platform::gpu>(&state_->copied, platform::now_ns()); }

    // Fails the queue with the backend's own code, which its Python queue puts into words.
    GPUNETIO_DEVICE Status fail(uint32_t code) const {
        return record(uint64_t(code) << 32 | GPUNETIO_CAUSE_BACKEND, 0, 0, 0);
    }

    // Fails the queue for one of the core's causes.
    GPUNETIO_DEVICE Status refuse(gpunetio_cause cause, uint64_t first = 0, uint64_t second = 0,
                                  uint64_t third = 0) const {
        return record(cause, first, second, third);
    }

    // Calls `done`, which must not block, until it holds, the queue fails or time runs out.
    //   longest_pause()  in nanoseconds, for a long wait that must still end promptly
    //   progress()       a measure beyond what host threads report: any change in it restarts the deadline
    //   idle()           other work, for a wait that has stopped spinning or is about to time out
    //   about            what the recorder shows of a long wait
    template <class Done, class LongestPause = detail::Constant<kLongestPauseNs>, class Progress = detail::Constant<0>,
              class Idle = detail::Constant<0>>
    GPUNETIO_DEVICE Status wait_until(Done done, Timeout timeout = {}, LongestPause longest_pause = {},
                                      Progress progress = {}, Idle idle = {}, const recorder::About& about = {}) const {
        recorder::Watch watch(recorder::of(state_));
        uint64_t start = 0, moved = 0;
        uint32_t measured = 0;
        // `done` gets one more look after a verdict: what has happened is reported as ok.
        Status verdict = Status::ok;
        while (!done()) {
            if (verdict == Status::timeout && !timeout.is_explicit) return expire();
            if (verdict != Status::ok) return verdict;
            uint64_t limit = nanoseconds(timeout);
            verdict = status();
            uint64_t now = platform::now_ns();
            if (!start || now < moved) start = moved = now;
            // Not sooner, since the measure's cache line is one that posting threads fight over.
            if (!timeout.is_explicit && now - start >= detail::kRelayIntervalNs) {
                const uint32_t measure = uint32_t(progress() + reported_progress());
                if (measure != measured) measured = measure, moved = now;
            }
            if (verdict == Status::ok && now - moved >= limit) verdict = Status::timeout;
            if (now - start >= kSpinNs || verdict == Status::timeout) {
                idle();
                watch.go_on(call_and_stamp_, about, start, now);
                recorder::set_blocked(awaits_kernel() && (!timeout.is_explicit || limit == Timeout::kNever));
            }
            if (verdict == Status::ok) platform::pause(pause_after(now - start, longest_pause()));
        }
        return Status::ok;
    }

    // Whether a wait that gave this status has failed. An explicit timeout that expired has not.
    GPUNETIO_DEVICE bool is_failure(Status waited, Timeout timeout) const {
        return waited != Status::ok && (waited != Status::timeout || !timeout.is_explicit || status() == Status::timeout);
    }

    // For the core, as a call that has failed ends.
    GPUNETIO_DEVICE void log_failure(const recorder::About& about) const {
        if constexpr (recorder::kIsOn) recorder::log_if_culprit(recorder::of(state_), call_and_stamp_, about);
    }

private:
    static constexpr uint64_t kSpinNs = recorder::kShortestCountedNs;

    GPUNETIO_DEVICE uint32_t call() const { return call_and_stamp_ & detail::kBelowStamp; }
    GPUNETIO_DEVICE uint32_t launch() const { return call_and_stamp_ | detail::kBelowStamp; }  // never 0

    GPUNETIO_DEVICE bool awaits_kernel() const {
        return call() == GPUNETIO_CALL_WAIT_SIGNAL || call() == GPUNETIO_CALL_WAIT_RECEIPT;
    }

    // A wait for the peer counts the peer's traffic. Our own would keep it going however dead the peer's kernel is.
    GPUNETIO_DEVICE uint64_t reported_progress() const {
        using namespace platform;
        return awaits_kernel() ? load<gpu>(&state_->incoming) : load<gpu>(&state_->progress) + load<gpu>(&state_->copied);
    }

    GPUNETIO_DEVICE Status expire() const {
        const bool is_nonfatal = state_->nonfatal_timeout;
        if (!is_nonfatal || !awaits_kernel()) return refuse(is_nonfatal ? GPUNETIO_CAUSE_PEER_SILENT : GPUNETIO_CAUSE_DEADLINE);
        if (recorder::kIsOn && nanoseconds({}))  // else this launch has timed out before
            platform::compare_exchange(&recorder::of(state_)->culprit, uint64_t(0), recorder::this_thread(call_and_stamp_));
        if (state_->nonfatal_timeout == GPUNETIO_TIMEOUT_ENDS_LOOP)
            platform::store<platform::gpu>(&state_->expired_launch, launch());
        platform::store<platform::system>(&platform::pointer<gpunetio_report>(state_->report)->expired, uint64_t(1));
        return Status::timeout;
    }

    GPUNETIO_DEVICE uint64_t failure() const {
        const auto [kept, due] = platform::load_pair(&state_->failure);
        const uint64_t now = platform::now_ns();  // while the load is on its way
        return kept || !detail::is_due(due, now, detail::kRelayIntervalNs) ? kept : detail::relay(state_, due);
    }

    // A short wait spins. A long one sleeps a thirty-second of its age, and so ends 3% late at most.
    static GPUNETIO_DEVICE unsigned pause_after(uint64_t waited_ns, unsigned longest_ns) {
        if (waited_ns < kSpinNs) return 0;
        return unsigned(waited_ns / 32 < longest_ns ? waited_ns / 32 : longest_ns);
    }

    static GPUNETIO_DEVICE Status status_of(uint64_t failure) {
        uint32_t cause = failure & 0xff;
        if (cause == GPUNETIO_CAUSE_NONE) return Status::ok;
        if (cause == GPUNETIO_CAUSE_DEADLINE) return Status::timeout;
        return cause == GPUNETIO_CAUSE_ABORTED || cause == GPUNETIO_CAUSE_CLOSED ? Status::aborted : Status::error;
    }

    GPUNETIO_DEVICE Status record(uint64_t failure, uint64_t first, uint64_t second, uint64_t third) const {
        return status_of(detail::record_failure(state_, failure | uint64_t(call()) << 8, first, second, third, call_and_stamp_));
    }

    gpunetio_state* state_;
    uint32_t call_and_stamp_;
};

}  // namespace gpunetio
