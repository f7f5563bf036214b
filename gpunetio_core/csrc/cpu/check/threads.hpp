// What the checker knows of one running block's threads.
#pragma once

#include "../launch.hpp"
#include "checker.hpp"

namespace gpunetio::cpu::check {

class Threads {
public:
    Threads(Launch& launch, uint64_t block);
    ~Threads();

    // The calls below are for the thread that is running. gpunetio/check/runtime.h says what each means.
    void switch_to(unsigned thread) { me_ = &threads_[thread]; }
    void call(const void* site) { me_->calls.push_back(site); }
    void leave_call() { me_->calls.pop_back(); }
    void look_away(int levels) { me_->unchecked += levels; }
    bool is_looking() const { return !me_->unchecked; }

    void access(const void* site, uint64_t address, uint64_t bytes, bool writes);
    void undefined(const void* site, const std::string& what);
    void fence();
    void publish(uint64_t key, bool releases);
    void acquire(uint64_t key);
    void meet_block();
    void meet_lanes(unsigned warp, unsigned mask);

    uint64_t post(const void* site, uint64_t state, const gpunetio_check_post& post);
    void completed(uint64_t number);
    void flushed(uint64_t state);
    void signalled(uint64_t word, uint64_t value);

private:
    struct Thread {
        Clock known, fenced;
        bool has_acted = false;  // since its own entry in `known` was made
        uint64_t polled = 0;     // the word that it last read, if it must acquire that again
        Clock acquired;          // the last, since a polling loop meets the same one many times
        std::set<std::pair<uint32_t, uint64_t>> fetching;  // the queues and words of its atomics
        int unchecked = 0;
        std::vector<const void*> calls;
        std::vector<std::shared_ptr<Origin>> origins;  // of its latest accesses
    };

    struct SignalWait {
        uint64_t word, value;
        Clock before, gained;
    };

    std::shared_ptr<Origin> new_origin(const void* site);
    const Clock& release(Thread& thread);
    void catch_up(Thread& thread);
    void take(Thread& thread, uint64_t key);
    void complete(const Queue& queue, Promise promise, const Clock& known);
    void visit(uint64_t address, uint64_t bytes, const Access& access);
    void rely_on_wait(const Race& use, const Access& access);
    void report_alone(const void* site, const std::string& what);

    Checker& checker_ = Checker::get();
    Launch& launch_;
    Moment moment_;  // its time rises with every release in the block
    std::vector<Thread> threads_;
    std::deque<SignalWait> waits_;  // the latest, of all its threads
    Thread* me_ = nullptr;
};

}  // namespace gpunetio::cpu::check
