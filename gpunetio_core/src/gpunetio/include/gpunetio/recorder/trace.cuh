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
    gpunetio_recorder* recorder_;
    uint64_t events_;
    uint32_t capacity_;
};

// For a team's call, which ends now.
inline GPUNETIO_OUTLINED void trace_call(uint64_t state, uint32_t call_and_stamp, unsigned line, uint64_t start, uint64_t subject,
                                         uint64_t value, Status status) {
    const uint64_t now = platform::now_ns(), place = platform::fetch_add(&of(state)->taken, 1);
    Trace(state).write(place, {call_and_stamp, line, start, now, subject, value, unsigned(status)});
}

}  // namespace gpunetio::recorder
