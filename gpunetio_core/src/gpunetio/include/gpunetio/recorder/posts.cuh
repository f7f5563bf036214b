// A post is recorded while the loads for its checks are on their way, since its thread has nothing else to do then.
// That is before it is known to be sound, so one that is refused is taken off the counts again.
#pragma once

#include <gpunetio/core/group.cuh>
#include <gpunetio/recorder/counters.cuh>
#include <gpunetio/recorder/trace.cuh>

namespace gpunetio::recorder {

struct Posted {
    Site site;
    uint64_t bytes = 0;
    Scope scope = Scope::thread;
    uint64_t signal = 0, add = 0;
};

// For a thread's post that has been made by a short cut, ahead of which even this would show.
GPUNETIO_DEVICE void record_afterwards(gpunetio_queue queue, gpunetio_call call, const Trace& trace, const Posted& posted) {
    count_posts(queue.state, 1, posted.bytes);
    if (__builtin_expect(bool(trace), 0))
        trace.write_posts(Trace::kNoPlace, {detail::restamped(call, queue.stamp), posted.site.line, platform::now_ns(), posted.bytes, posted.signal, posted.add, 1});
}

class PostRecord {
public:
    GPUNETIO_DEVICE PostRecord(gpunetio_queue queue, gpunetio_call call, const Posted& posted)
        : state_(queue.state), call_and_stamp_(detail::restamped(call, queue.stamp)), posted_(posted), trace_(queue.state) {
#ifndef GPUNETIO_CPU
        place_ = trace_.take_place(posted.scope == Scope::thread ? Lanes::present().is_leader() : leads());
#endif
    }

    GPUNETIO_DEVICE Site site() const { return posted_.site; }
    GPUNETIO_DEVICE bool is_traced() const { return bool(trace_); }
    GPUNETIO_DEVICE bool counts_by_leader() const { return kIsOn && posted_.scope != Scope::thread; }

    // It has no branch, which would part the loads before it from those after.
    GPUNETIO_DEVICE void begin(uint64_t now) {
        if (!kIsOn) return;
        has_begun_ = true, start_ = now;
        if (posted_.scope == Scope::thread) count_posts(state_, 1, posted_.bytes);
        else count_shared_post(state_, leads(), posted_.bytes);
    }

    // Once it is known to be sound, if it is traced.
    GPUNETIO_DEVICE void trace() const {
        const Event event{call_and_stamp_, posted_.site.line, start_, posted_.bytes, posted_.signal, posted_.add, 1};
        if (posted_.scope == Scope::thread) trace_.write_posts(place_, event);
        else if (leads()) trace_.write(place_ == Trace::kNoPlace ? trace_.take_place() : place_, event);
    }

    GPUNETIO_DEVICE void take_back() const {
        if (has_begun_ && leads()) count_posts(state_, ~uint64_t(0), 0 - posted_.bytes);
    }

private:
    GPUNETIO_DEVICE bool leads() const { return posted_.scope == Scope::thread || Group(posted_.scope).is_leader(); }

    uint64_t state_;
    uint32_t call_and_stamp_;
    Posted posted_;
    Trace trace_;
    uint64_t start_ = 0, place_ = Trace::kNoPlace;
    bool has_begun_ = false;
};

}  // namespace gpunetio::recorder
