// The events behind gpunetio.trace. A call learns whether it is traced from a word that it loads anyway.
#pragma once

#include <gpunetio/recorder/recorder.cuh>

namespace gpunetio::recorder {

// Of the `device` of a gpunetio_state.
GPUNETIO_DEVICE bool is_traced(uint64_t device) { return kIsOn && device >> GPUNETIO_TRACED_BIT; }
GPUNETIO_DEVICE uint64_t without_flag(uint64_t device) { return kIsOn ? device & ~(uint64_t(1) << GPUNETIO_TRACED_BIT) : device; }

// Null once the trace is full. It takes one trip to memory.
GPUNETIO_DEVICE gpunetio_event* take_event(gpunetio_recorder* recorder) {
    const uint64_t index = platform::fetch_add(&recorder->taken, 1);
    const auto [events, capacity] = platform::load_pair(&recorder->events);
    return index < capacity ? platform::pointer<gpunetio_event>(events) + index : nullptr;
}

GPUNETIO_DEVICE void write_event(gpunetio_event* event, uint32_t call_and_stamp, unsigned line, uint64_t start, uint64_t extent,
                                 uint64_t subject, uint64_t value, unsigned count) {
    if (!event) return;
    auto* const words = reinterpret_cast<platform::Words4*>(event);
    platform::store_words(words + 2, {{call_and_stamp, line, flat_block(), Lanes::thread_in_block() | count << 16}});
    platform::store_words(words + 1, platform::words_of(subject, value));
    platform::store_words(words, platform::words_of(start, extent));
}

// Lanes whose posts are alike share one event. `signal` is 0 for none.
inline GPUNETIO_OUTLINED void trace_posts(gpunetio_recorder* recorder, uint32_t call_and_stamp, unsigned line, unsigned posts,
                                          uint64_t bytes, uint64_t signal, uint64_t add) {
    const uint64_t now = platform::now_ns();
#ifdef GPUNETIO_CPU
    const Lanes lanes = Lanes::alone();  // there, lanes that come from different calls would meet here
#else
    const Lanes lanes = Lanes::sharing(hash(hash(hash(reinterpret_cast<uint64_t>(recorder) ^ uint64_t(line) << 48, bytes), signal), add ^ uint64_t(call_and_stamp) << 32) + posts);
#endif
    if (!lanes.is_leader()) return;
    write_event(take_event(recorder), call_and_stamp, line, now, bytes * lanes.count(), signal, add * lanes.count(), posts * lanes.count());
}

// A wait or a collective, which ends now.
inline GPUNETIO_OUTLINED void trace_wait(gpunetio_recorder* recorder, uint32_t call_and_stamp, unsigned line, uint64_t start,
                                         uint64_t subject, uint64_t value, Status status) {
    const uint64_t now = platform::now_ns();
    write_event(take_event(recorder), call_and_stamp, line, start, now, subject, value, unsigned(status));
}

}  // namespace gpunetio::recorder
