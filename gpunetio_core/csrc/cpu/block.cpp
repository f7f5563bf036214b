#include "block.hpp"

#include <sched.h>
#include <signal.h>
#include <time.h>

#include <algorithm>
#include <system_error>
#include <utility>

namespace gpunetio::cpu {

namespace {

// A fiber runs for a random number of basic blocks. Mostly that is long enough for a warp's lanes to
// reach the same call together; now and then it is short, so that they part at awkward places.
constexpr int kLongSliceTicks = 4096, kShortSliceTicks = 64;
constexpr unsigned kSlicesPerShortOne = 8;
constexpr unsigned kShortestRealSleepNs = 20000;

uint3 unflatten(uint64_t index, uint3 size) {
    return {unsigned(index % size.x), unsigned(index / size.x % size.y), unsigned(index / size.x / size.y)};
}

template <class Visit>
void for_each_lane(unsigned mask, Visit visit) {
    for (; mask; mask &= mask - 1) visit(unsigned(__builtin_ctz(mask)));
}

}  // namespace

thread_local Block* Block::current_ = nullptr;

Block::Block(Launch& launch) : launch_(launch), fibers_(launch.threads()), warps_((launch.threads() + 31) / 32) {
    for (unsigned i = 0; i < fibers_.size(); ++i) {
        fibers_[i].indices = {unflatten(i, launch.block), {}, launch.block, launch.grid, i % 32};
        fibers_[i].warp = i / 32;
    }
    current_ = this;
    set_moving(true);
}

void Block::serve(Launch& launch) try {
    const CrashCatcher catcher;
    Block block(launch);
    for (uint64_t index; !launch.stopped && (index = launch.next_block++) < launch.blocks();) {
        block.begin(index);
        block.run();
        block.checked_.reset();
    }
} catch (const std::exception& error) {
    launch.fail(std::string("there is no memory for its threads' stacks (") + error.what() +
                "); run fewer kernels at once, or raise vm.max_map_count");
}

void Block::begin(uint64_t block) {
    random_.seed(uint32_t((launch_.seed * 0x9e3779b97f4a7c15 + block * 0xbf58476d1ce4e5b9) >> 33) + 1);
    uint3 place = unflatten(block, launch_.grid);
    for (Fiber& fiber : fibers_) {
        fiber.indices.blockIdx = place;
        warps_[fiber.warp].live |= 1u << fiber.indices.lane;
        runnable_.push_back(&fiber);
    }
    live_ = fibers_.size();
    grid_barriers_ = 0;
    index_ = block;
}

void Block::run() {
    while (live_ && !launch_.stopped.load(std::memory_order_relaxed)) {
        if (runnable_.empty())
            return launch_.fail("every thread of a block waits at a __syncthreads or a _sync call that the others "
                                "never reach; check the masks, and the branches around them");
        Fiber& fiber = *runnable_.front();
        runnable_.pop_front();
        resume(fiber);
        if (crash_.signal) return report_crash();
        if (std::exchange(returned_, false)) finish(fiber);
        if (!std::exchange(slept_, false)) sleepers_in_a_row_ = 0;
        else if (++sleepers_in_a_row_ >= runnable_.size()) rest();
    }
}

void Block::resume(Fiber& fiber) {
    if (!fiber.stack) {
        if (spare_stacks_.empty()) spare_stacks_.push_back(std::make_unique<Stack>());
        fiber.stack = std::move(spare_stacks_.back());
        spare_stacks_.pop_back();
        fiber.context = fiber.stack->prepare(start_fiber, unsigned(&fiber - fibers_.data()));
    }
    unsigned draw = random_();
    ticks_left_ = 1 + draw / kSlicesPerShortOne % (draw % kSlicesPerShortOne ? kLongSliceTicks : kShortSliceTicks);
    running_ = &fiber;
    if (!fiber.is_blocked) has_moved_ = true, set_moving(true);
    is_in_fiber_ = true;
    fiber.stack->enter(&scheduler_, fiber.context);
    is_in_fiber_ = false;
}

void Block::start_fiber() {
    Block& block = current();
    block.running_->stack->entered();
    block.launch_.entry(block.launch_.parameters.data()->bytes);
    block.returned_ = true;
    block.suspend();
}

// A thread that has returned counts as having reached every barrier.
void Block::finish(Fiber& fiber) {
    spare_stacks_.push_back(std::move(fiber.stack));
    Warp& warp = warps_[fiber.warp];
    warp.live &= ~(1u << fiber.indices.lane);
    --live_;
    for_each_lane(warp.meeting, [&](unsigned other) {
        if (warp.meeting >> other & 1) release_lanes_if_met(fiber.warp, lane(fiber.warp, other).mask);
    });
    release_barrier_if_met();
}

void Block::yield() {
    runnable_.push_back(running_);
    suspend();
}

void Block::sleep(unsigned ns) {
    slept_ = true;
    shortest_sleep_ns_ = std::min(shortest_sleep_ns_, ns);
    yield();
}

// Every fiber is waiting for something outside the block, so whoever makes it needs this core more.
void Block::rest() {
    set_moving(std::exchange(has_moved_, false));
    timespec nap{0, long(std::min(shortest_sleep_ns_, 1000000u))};
    if (shortest_sleep_ns_ >= kShortestRealSleepNs) nanosleep(&nap, nullptr);
    else sched_yield();
    sleepers_in_a_row_ = 0;
    shortest_sleep_ns_ = ~0u;
}

void Block::set_moving(bool is_moving) {
    if (std::exchange(is_moving_, is_moving) == is_moving) return;
    if (is_moving) ++moves_, ++moving_blocks_;
    else --moving_blocks_;
}

void Block::set_blocked(bool is_blocked) {
    running_->is_blocked = is_blocked;
    if (!is_blocked) has_moved_ = true, set_moving(true);
}

// Lets the other lanes run once, then groups those that came to the same call.
unsigned Block::active_mask(const void* call_site) {
    Fiber& me = *running_;
    Warp& warp = warps_[me.warp];
    unsigned my_bit = 1u << me.indices.lane;
    if (warp.live == my_bit) return my_bit;
    me.call_site = call_site;
    warp.gathering |= my_bit;
    yield();
    if (warp.gathering & my_bit) {
        unsigned group = 0;
        for_each_lane(warp.gathering, [&](unsigned other) {
            if (lane(me.warp, other).call_site == call_site) group |= 1u << other;
        });
        for_each_lane(group, [&](unsigned other) { lane(me.warp, other).result = group; });
        warp.gathering &= ~group;
    }
    return unsigned(me.result);
}

uint64_t Block::meet_lanes(gpunetio_cpu_collective kind, unsigned mask, uint64_t value, unsigned source) {
    Fiber& me = *running_;
    unsigned my_bit = 1u << me.indices.lane;
    if (!(mask & my_bit)) trap("a _sync call with a mask that leaves it out,");
    if (mask == my_bit) return kind == GPUNETIO_CPU_SHUFFLE ? value : kind == GPUNETIO_CPU_MATCH || value ? my_bit : 0;
    me.kind = kind;
    me.mask = mask;
    me.value = value;
    me.source = source;
    warps_[me.warp].meeting |= my_bit;
    release_lanes_if_met(me.warp, mask);
    suspend();
    return me.result;
}

void Block::release_lanes_if_met(unsigned warp, unsigned mask) {
    unsigned members = mask & warps_[warp].live;
    if (members & ~warps_[warp].meeting) return;
    bool same_call = true, all_equal = true;
    unsigned votes = 0;
    const Fiber& first = lane(warp, __builtin_ctz(members));
    for_each_lane(members, [&](unsigned index) {
        const Fiber& fiber = lane(warp, index);
        same_call &= fiber.mask == mask && fiber.kind == first.kind;
        all_equal &= fiber.value == first.value;
        votes |= unsigned(fiber.value != 0) << index;
    });
    if (!same_call) return;
    if (first.kind == GPUNETIO_CPU_SYNC && is_checked()) checked_->meet_lanes(warp, members);

    for_each_lane(members, [&](unsigned index) {
        Fiber& fiber = lane(warp, index);
        if (fiber.kind == GPUNETIO_CPU_SHUFFLE) {
            fiber.result = members >> fiber.source & 1 ? lane(warp, fiber.source).value : fiber.value;
        } else if (fiber.kind == GPUNETIO_CPU_MATCH && !all_equal) {
            fiber.result = 0;
            for_each_lane(members, [&](unsigned other) {
                fiber.result |= unsigned(lane(warp, other).value == fiber.value) << other;
            });
        } else {
            fiber.result = fiber.kind == GPUNETIO_CPU_MATCH ? members : votes;
        }
        runnable_.push_back(&fiber);
    });
    warps_[warp].meeting &= ~members;
}

gpunetio_cpu_votes Block::barrier(bool vote) {
    barrier_votes_ += vote;
    at_barrier_.push_back(running_);
    release_barrier_if_met();
    suspend();
    return barrier_result_;  // the next barrier cannot open before this fiber has reached it
}

void Block::release_barrier_if_met() {
    if (at_barrier_.size() != live_) return;
    if (live_ && is_checked()) checked_->meet_block();
    barrier_result_ = {std::exchange(barrier_votes_, 0), live_};
    runnable_.insert(runnable_.end(), at_barrier_.begin(), at_barrier_.end());
    at_barrier_.clear();
}

void Block::grid_barrier() {
    if (!grid_is_resident()) trap("a sync() of a grid too large to be resident, which cooperative=True would refuse,");
    const uint64_t number = grid_barriers_ + 1;
    barrier(false);
    // The first fiber to go on arrives for its block. The count also orders each block's writes before the others' reads.
    const uint64_t key = reinterpret_cast<uint64_t>(&launch_.grid_arrivals) + number % 2;
    if (std::exchange(grid_barriers_, number) != number) {
        if (is_checked()) checked_->publish(key, true);
        ++launch_.grid_arrivals;
    }
    while (launch_.grid_arrivals < number * launch_.blocks()) sleep(kShortestRealSleepNs);
    if (is_checked()) checked_threads().acquire(key);
}

std::string Block::running_thread() const {
    auto text = [](uint3 index, uint3 size) {
        const std::string x = std::to_string(index.x);
        return size.y * size.z == 1 ? x : "(" + x + ", " + std::to_string(index.y) + ", " + std::to_string(index.z) + ")";
    };
    return " in thread " + text(indices().threadIdx, launch_.block) + " of block " + text(indices().blockIdx, launch_.grid);
}

void Block::trap(const std::string& what, const char* file, int line) {
    if (file) {
        launch_.fail(what + " at " + file + ":" + std::to_string(line) + "," + running_thread());
    } else {
        Backtrace backtrace;
        backtrace.take();
        launch_.fail(what + running_thread() + backtrace.encode(reinterpret_cast<void*>(launch_.entry)));
    }
    suspend();
    __builtin_unreachable();  // a stopped launch resumes no fiber
}

void Block::crash(int signal, const void* address, bool has_address) {
    if (!crash_.signal) {  // else a damaged stack has made the unwinder fault too, and the frames so far must do
        crash_.signal = signal, crash_.address = address, crash_.has_address = has_address;
        crash_.backtrace.take();
    }
    suspend();
    __builtin_unreachable();
}

void Block::report_crash() {
    const void* entry = reinterpret_cast<void*>(launch_.entry);
    const bool is_overflow = crash_.signal == SIGSEGV && running_->stack->is_guard(crash_.address);
    const std::string why = (is_overflow ? "an overflow of the 512 KiB stack" : crash_.describe()) + running_thread();
    if (!crash_.backtrace.ends_near(entry)) die_of(crash_, entry, why);
    launch_.fail(why + crash_.backtrace.encode(entry));
}

}  // namespace gpunetio::cpu

using gpunetio::cpu::Block;

const gpunetio_cpu_indices* gpunetio_cpu_thread() { return &Block::current().indices(); }

uint64_t gpunetio_cpu_warp(gpunetio_cpu_collective kind, unsigned mask, uint64_t value, unsigned source) {
    return Block::current().meet_lanes(kind, mask, value, source);
}

unsigned gpunetio_cpu_active_mask() { return Block::current().active_mask(__builtin_return_address(0)); }

gpunetio_cpu_votes gpunetio_cpu_barrier(int vote) { return Block::current().barrier(vote != 0); }

bool gpunetio_cpu_grid_is_resident() { return Block::current().grid_is_resident(); }

void gpunetio_cpu_grid_barrier() { Block::current().grid_barrier(); }

void gpunetio_cpu_sleep(unsigned ns) { Block::current().sleep(ns); }

void gpunetio_cpu_set_blocked(bool is_blocked) { Block::current().set_blocked(is_blocked); }

uint64_t gpunetio_cpu_now_ns() {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ull + now.tv_nsec;
}

void gpunetio_cpu_trap(const char* what, const char* file, int line) {
    Block::current().trap(what, file, line);
}

// Kernels are built with -fsanitize-coverage=trace-pc, which calls this in every basic block: that is
// what pre-empts a thread that spins. Their static constructors run outside any block.
GPUNETIO_CPU_API void __sanitizer_cov_trace_pc() {
    if (Block* block = Block::running_here()) block->tick();
}
