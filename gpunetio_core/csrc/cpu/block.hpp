// Runs blocks on one OS thread, with a fiber for each CUDA thread.
#pragma once

#include <deque>
#include <memory>
#include <random>
#include <vector>

#include "check/threads.hpp"
#include "context.hpp"
#include "faults.hpp"
#include "launch.hpp"

namespace gpunetio::cpu {

class Block {
public:
    // Takes blocks from the launch and runs each to its end, until none is left.
    static void serve(Launch& launch);

    static Block* running_here() { return current_; }

    // The calls below are for a running fiber.
    static Block& current() { return *current_; }
    const gpunetio_cpu_indices& indices() const { return running_->indices; }
    void tick() {
        if (--ticks_left_ <= 0) yield();
    }
    void sleep(unsigned ns);
    unsigned active_mask(const void* call_site);
    uint64_t meet_lanes(gpunetio_cpu_collective kind, unsigned mask, uint64_t value, unsigned source);
    gpunetio_cpu_votes barrier(bool vote);
    bool grid_is_resident() const { return launch_.is_resident; }
    void grid_barrier();
    [[noreturn]] void trap(const std::string& what, const char* file = nullptr, int line = 0);

    // For the race checker.
    bool is_on_stack(const void* address) const { return running_->stack->holds(address); }
    check::Threads& checked_threads() {
        if (!checked_) checked_ = std::make_unique<check::Threads>(launch_, index_);
        checked_->switch_to(unsigned(running_ - fibers_.data()));
        return *checked_;
    }

    void set_blocked(bool is_blocked);
    // 0 while any block can go on by itself. Otherwise a number that stays the same until one does.
    static uint64_t standstill() { return moving_blocks_ ? 0 : moves_.load(); }

    // For a signal handler.
    bool is_in_fiber() const { return is_in_fiber_; }
    [[noreturn]] void crash(int signal, const void* address, bool has_address);

private:
    struct Fiber {
        gpunetio_cpu_indices indices;
        unsigned warp;
        void* context;
        std::unique_ptr<Stack> stack;
        bool is_blocked;
        // While it waits for other lanes:
        const void* call_site;
        gpunetio_cpu_collective kind;
        unsigned mask, source;
        uint64_t value, result;
    };

    struct Warp {
        unsigned live;      // lanes that have not returned
        unsigned meeting;   // lanes blocked in meet_lanes
        unsigned gathering; // lanes in active_mask that have no group yet
    };

    explicit Block(Launch& launch);
    ~Block() { current_ = nullptr, set_moving(false); }
    static void start_fiber();
    void begin(uint64_t block);
    void run();
    void resume(Fiber& fiber);
    void finish(Fiber& fiber);
    void yield();
    void suspend() { running_->stack->leave(&running_->context, scheduler_); }
    void release_lanes_if_met(unsigned warp, unsigned mask);
    void release_barrier_if_met();
    void rest();
    void set_moving(bool is_moving);
    bool is_checked() { return checked_ && checked_threads().is_looking(); }
    void report_crash();
    std::string running_thread() const;
    Fiber& lane(unsigned warp, unsigned index) { return fibers_[warp * 32 + index]; }

    static thread_local Block* current_;
    static inline std::atomic<uint64_t> moving_blocks_{0}, moves_{1};

    Launch& launch_;
    std::vector<Fiber> fibers_;
    std::vector<Warp> warps_;
    std::deque<Fiber*> runnable_;
    std::vector<Fiber*> at_barrier_;
    std::vector<std::unique_ptr<Stack>> spare_stacks_;
    Fiber* running_ = nullptr;
    void* scheduler_ = nullptr;
    volatile bool is_in_fiber_ = false;
    Crash crash_;
    uint64_t index_ = 0;
    std::unique_ptr<check::Threads> checked_;  // once a checked kernel has run
    bool returned_ = false;  // the fiber that just stopped has ended
    unsigned live_ = 0, barrier_votes_ = 0;
    gpunetio_cpu_votes barrier_result_{};
    uint64_t grid_barriers_ = 0;  // that this block has reached
    int ticks_left_ = 0;
    bool slept_ = false;           // the fiber that just stopped asked to sleep
    bool is_moving_ = false;
    bool has_moved_ = false;  // a fiber that is not blocked has run since the last rest
    size_t sleepers_in_a_row_ = 0;
    unsigned shortest_sleep_ns_ = ~0u;
    std::minstd_rand random_;
};

}  // namespace gpunetio::cpu
