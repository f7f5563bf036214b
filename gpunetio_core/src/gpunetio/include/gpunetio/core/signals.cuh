// Reading and awaiting this device's signals, which may lie in host memory.
#pragma once

#include <gpunetio/core/control.cuh>

namespace gpunetio::detail {

// One counter, as the recorder names it.
GPUNETIO_DEVICE uint64_t signal_subject(uint32_t identity, uint64_t index) { return uint64_t(identity) << 32 | uint32_t(index); }

GPUNETIO_DEVICE bool check_signal(Control control, uint64_t device, const gpunetio_signal& signal) {
    if (signal.device != device) control.refuse(GPUNETIO_CAUSE_FOREIGN_HANDLE);
    else if (signal.index >= signal.count) control.refuse(GPUNETIO_CAUSE_SIGNAL_RANGE, signal.index, signal.count);
    else return true;
    return false;
}

// Parts only rise, so their sum never runs ahead of the counter. The first two share one trip to memory.
GPUNETIO_DEVICE uint64_t poll_signal(const gpunetio_signal& signal) {
    using namespace platform;
    const uint64_t* word = pointer<uint64_t>(signal.words) + signal.index;
    const unsigned parts = signal.parts;
    const uint64_t first = poll<platform::system>(word), second = parts > 1 ? poll<platform::system>(word + signal.count) : 0;
    uint64_t rest = 0;
#pragma unroll 1
    for (unsigned part = 2; part < parts; ++part) rest += poll<platform::system>(word + part * signal.count);
    return first + second + rest;
}

// Acquires the puts that came before the value read.
GPUNETIO_DEVICE uint64_t read_signal(const gpunetio_signal& signal) {
    const uint64_t value = poll_signal(signal);
    platform::acquire_polled<platform::system>();
    return value;
}

// Every waiter makes a few reads of its own, for latency. After that they take turns and share what they
// see: thousands of threads polling one host word would slow every other transfer on the bus.
// `idle` and `about` are as in Control::wait_until.
template <class Idle>
GPUNETIO_DEVICE Status wait_signal(Control control, const gpunetio_signal& signal, uint64_t at_least, Timeout timeout,
                                   Idle idle, const recorder::About& about) {
    using namespace platform;
    constexpr unsigned kOwnReads = 8, kReadsInARow = 16;
    constexpr uint64_t kTurnNs = 1000;
    gpunetio_mirror* mirror = pointer<gpunetio_mirror>(signal.mirrors) + signal.index;
    unsigned reads = 0;
    auto has_come = [&] {
        if (!signal.mirrors) {  // in GPU memory, where a read is quicker than a look at the queue's failure
#pragma unroll 1
            for (unsigned i = 0; i < kReadsInARow; ++i) {
                if (poll_signal(signal) < at_least) continue;
                acquire_polled<platform::system>();  // the puts that came before that value
                return true;
            }
            return false;
        }
        if (reads < kOwnReads) {
            ++reads;
            return read_signal(signal) >= at_least;
        }
        uint64_t due = load<gpu>(&mirror->due);
        uint64_t shared = load_acquire<platform::system>(&mirror->value);  // acquires as read_signal does
        if (shared >= at_least) return true;
        if (!take_turn(&mirror->due, due, kTurnNs)) return false;
        uint64_t value = read_signal(signal);
        if (value > shared) {
            fence<gpu>();  // passes what we acquired on to the mirror's readers
            raise_to(&mirror->value, value);
        }
        return value >= at_least;
    };
    auto progress = [&] { return signal.mirrors ? load<gpu>(&mirror->value) : poll_signal(signal); };
    return control.wait_until(has_come, timeout, [] { return Control::kLongestPauseNs; }, progress, idle, about);
}

}  // namespace gpunetio::detail
