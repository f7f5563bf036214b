// The threads of a Scope, which make one call together with the same arguments.
#pragma once

#include <gpunetio/core/lanes.cuh>
#include <gpunetio/core/types.cuh>

namespace gpunetio {

// One member's place among those who divide some work.
struct Share {
    unsigned rank;
    unsigned members;
};

class Group {
public:
    GPUNETIO_DEVICE explicit Group(Scope scope) : scope_(scope) {}

    GPUNETIO_DEVICE Share share() const {
        if (scope_ == Scope::block) return {Lanes::thread_in_block(), blockDim.x * blockDim.y * blockDim.z};
        return {scope_ == Scope::warp ? platform::lane() : 0, lanes().count()};
    }
    GPUNETIO_DEVICE bool is_leader() const {
        return scope_ == Scope::block ? Lanes::thread_in_block() == 0 : lanes().is_leader();
    }

    // Both also order each member's earlier accesses before whatever the others do next.
    GPUNETIO_DEVICE void sync() const {
        if (scope_ == Scope::block) __syncthreads();
        else lanes().sync();
    }
    GPUNETIO_DEVICE bool all(bool holds) const {
        if (scope_ == Scope::block) return __syncthreads_and(holds);
        sync();
        return lanes().all(holds);
    }

    // The leader calls `act` for all, and everyone gets its result.
    template <class Act>
    GPUNETIO_DEVICE uint64_t led(Act act) const {
        uint64_t result = is_leader() ? uint64_t(act()) : 0;
        if (scope_ == Scope::block) return from_first_thread(result);
        lanes().sync();  // what the leader did or acquired comes before the others' next steps
        return lanes().from_leader(result);
    }

private:
    GPUNETIO_DEVICE Lanes lanes() const { return scope_ == Scope::warp ? Lanes::warp() : Lanes::alone(); }

    static GPUNETIO_DEVICE uint64_t from_first_thread(uint64_t value) {
        __shared__ uint64_t shared;
        __syncthreads();  // everyone has read the last one
        if (Lanes::thread_in_block() == 0) shared = value;
        __syncthreads();
        return shared;
    }

    Scope scope_;
};

}  // namespace gpunetio
