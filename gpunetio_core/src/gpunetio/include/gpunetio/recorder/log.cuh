// The log of waits and failures. It lies in host memory, so reading it takes nothing of a GPU whose kernels are stuck.
#pragma once

#include <gpunetio/recorder/counters.cuh>

namespace gpunetio::recorder {

inline GPUNETIO_OUTLINED void fill(gpunetio_call_record* record, uint32_t call_and_stamp, About about, uint64_t start) {
    record->subject = about.subject, record->wanted = about.wanted, record->seen = about.seen;
    record->call_and_stamp = call_and_stamp, record->line = about.site.line;
    record->block = flat_block(), record->thread = Lanes::thread_in_block();
    const char* name = about.site.line ? about.site.file : "";
#pragma unroll 1
    for (const char* at = name; *at; ++at) name = *at == '/' ? at + 1 : name;
    unsigned length = 0;
#pragma unroll 1
    for (; name[length] && length + 1 < sizeof record->file; ++length) record->file[length] = name[length];
    record->file[length] = 0;
    record->latest_ns = platform::now_ns();
    platform::fence<platform::system>();  // the host reads the rest once it sees the start
    platform::store<platform::system>(&record->since_ns, start);
}

// Many threads find that a queue has failed. Only the one that failed it says where.
GPUNETIO_DEVICE uint64_t this_thread(uint32_t stamp) {
    return hash(hash(stamp >> GPUNETIO_STAMP_SHIFT, 1), uint64_t(flat_block()) << 32 | Lanes::thread_in_block()) | 1;
}

inline GPUNETIO_OUTLINED void log_if_culprit(gpunetio_recorder* recorder, uint32_t call_and_stamp, About about) {
    using namespace platform;
    if (load<gpu>(&recorder->culprit) != this_thread(call_and_stamp)) return;
    fill(&log_of(recorder).failed, call_and_stamp, about, now_ns());
    store<gpu>(&recorder->culprit, uint64_t(0));
}

// A wait's place in the log, if it has one, and the millisecond in which it last asked for one.
struct Shown {
    static constexpr unsigned kPlaceBits = 4, kTickShift = 20;
    uint32_t word;

    GPUNETIO_DEVICE bool has_place() const { return word % (1 << kPlaceBits); }
    GPUNETIO_DEVICE unsigned place() const { return word % (1 << kPlaceBits) - 1; }
};

// For each round of a wait that has stopped spinning. After a millisecond it shows in the log. Of waits that are alike,
// one stands for all, and another takes its place when it ends.
inline GPUNETIO_OUTLINED Shown show(gpunetio_recorder* recorder, Shown shown, uint32_t call_and_stamp, About about, uint64_t start, uint64_t now) {
    using namespace platform;
    count_waiting(recorder, start, now);
    if (shown.has_place()) return store<platform::system>(&log_of(recorder).waits[shown.place()].latest_ns, now), shown;
    const uint32_t tick = uint32_t((now - start) >> Shown::kTickShift) << Shown::kPlaceBits;
    if (tick == shown.word) return shown;
    const uint64_t key = hash(hash(hash(call_and_stamp, about.site.line), about.subject), 0) | 1;
#pragma unroll 1
    for (unsigned step = 0; step < GPUNETIO_RECORDER_WAITS; ++step) {
        const unsigned place = (unsigned(key >> 40) + step) % GPUNETIO_RECORDER_WAITS;
        uint64_t holder = load<gpu>(recorder->shown + place);
        if (!holder) holder = compare_exchange(recorder->shown + place, uint64_t(0), key);
        if (holder == key) break;
        if (holder) continue;
        fence<platform::system>();  // the last holder's stores to the record come before ours
        return fill(log_of(recorder).waits + place, call_and_stamp, about, start), Shown{place + 1};
    }
    return {tick};
}

inline GPUNETIO_OUTLINED void withdraw(gpunetio_recorder* recorder, Shown shown) {
    using namespace platform;
    store<platform::system>(&log_of(recorder).waits[shown.place()].since_ns, uint64_t(0));
    fence<platform::system>();  // before the next holder's stores
    store<gpu>(recorder->shown + shown.place(), uint64_t(0));
}

// Tells the cpu executor that only another thread can end this one's wait, so that the checker can find a circle.
GPUNETIO_DEVICE void set_blocked([[maybe_unused]] bool is_blocked) {
#ifdef GPUNETIO_CHECK
    gpunetio_cpu_set_blocked(is_blocked);
#endif
}

// One thread's wait.
class Watch {
public:
    GPUNETIO_DEVICE explicit Watch(gpunetio_recorder* recorder) : recorder_(recorder) {}
    GPUNETIO_DEVICE ~Watch() {
        if (kIsOn && __builtin_expect(shown_.has_place(), 0)) withdraw(recorder_, shown_);
        set_blocked(false);
    }

    GPUNETIO_DEVICE void go_on(uint32_t call_and_stamp, const About& about, uint64_t start, uint64_t now) {
        if constexpr (kIsOn) shown_ = show(recorder_, shown_, call_and_stamp, about, start, now);
    }

private:
    gpunetio_recorder* recorder_;
    Shown shown_ = {};
};

}  // namespace gpunetio::recorder
