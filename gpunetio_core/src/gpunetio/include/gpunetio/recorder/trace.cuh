// The events behind gpunetio.trace.
//
// A call that is not traced must lose little to that, and one that is must wait for no trip to memory. So a call asks
// for its place in the trace as it begins, and writes there in a rare branch that it has anyway.
#pragma once

#include <gpunetio/recorder/recorder.cuh>

namespace gpunetio::recorder {

// What an event says, as in a gpunetio_event.
struct Event {
    uint32_t call_and_stamp, line;
    uint64_t start, extent, subject, value;
    unsigned count;
};

// Of one queue or team. A loop looks it up only once, so a kernel that was running when it began may be left out.
class Trace {
public:
    static constexpr uint64_t kNoPlace = ~uint64_t(0);

    GPUNETIO_DEVICE explicit Trace(uint64_t state) : recorder_(of(state)) {
        const auto settled = [&](unsigned word) { return kIsOn ? platform::load_settled(state - GPUNETIO_RECORDER_BYTES + 8 * word, state) : 0; };
        events_ = settled(0), capacity_ = uint32_t(settled(1));
    }

    // As it is now, for a call that has found it to be on.
    static GPUNETIO_DEVICE Trace current(uint64_t state) { return {of(state), platform::load_pair(&of(state)->events)}; }
    Trace() = default;

    GPUNETIO_DEVICE explicit operator bool() const { return capacity_; }

    GPUNETIO_DEVICE uint64_t take_place(bool wanted = true) const {
        return kIsOn ? platform::take_number_if(wanted & bool(*this), &recorder_->taken) : kNoPlace;
    }

    GPUNETIO_DEVICE void write(uint64_t place, const Event& event) const {
        if (place >= capacity_) return;
        auto* const words = reinterpret_cast<platform::Words4*>(platform::pointer<gpunetio_event>(events_) + place);
        platform::store_words(words + 2, {{event.call_and_stamp, event.line, flat_block(), Lanes::thread_in_block() | event.count << 16}});
        platform::store_words(words + 1, platform::words_of(event.subject, event.value));
        platform::store_words(words, platform::words_of(event.start, event.extent));
    }

    // Lanes whose posts are alike share one event. Their leader takes a place, unless it has one.
    GPUNETIO_DEVICE void write_posts(uint64_t place, Event event) const {
#ifdef GPUNETIO_CPU
        const Lanes lanes = Lanes::alone();  // there, meeting costs more than an event
#else
        const Lanes lanes = Lanes::sharing(hash(hash(hash(events_, event.extent), event.subject), event.value) ^ event.count);
#endif
        event.extent *= lanes.count(), event.value *= lanes.count(), event.count *= lanes.count();
        if (lanes.is_leader()) write(place == kNoPlace ? take_place() : place, event);
    }

private:
    GPUNETIO_DEVICE Trace(gpunetio_recorder* recorder, platform::Pair events_and_capacity)
        : recorder_(recorder), events_(events_and_capacity.first), capacity_(uint32_t(events_and_capacity.second)) {}

    gpunetio_recorder* recorder_;
    uint64_t events_;
    uint32_t capacity_;
};

// One call of a team, for one thread. What `prepare` asks of memory is not needed until `end`.
class TracedCall {
public:
    GPUNETIO_DEVICE void prepare(uint64_t state) { trace_ = Trace::current(state), place_ = platform::take_number_if(true, &of(state)->taken); }

    GPUNETIO_DEVICE void end(uint32_t call_and_stamp, unsigned line, uint64_t start, uint64_t subject, uint64_t value, Status status) const {
        trace_.write(place_, {call_and_stamp, line, start, platform::now_ns(), subject, value, unsigned(status)});
    }

private:
    Trace trace_;
    uint64_t place_;
};

// For a team's call that ends now, and is long enough to wait for a trip to memory.
inline GPUNETIO_OUTLINED void trace_call(uint64_t state, uint32_t call_and_stamp, unsigned line, uint64_t start, uint64_t subject,
                                         uint64_t value, Status status) {
    TracedCall call;
    call.prepare(state);
    call.end(call_and_stamp, line, start, subject, value, status);
}

}  // namespace gpunetio::recorder
