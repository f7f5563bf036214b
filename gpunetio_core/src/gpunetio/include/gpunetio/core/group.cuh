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

    // The cpu executor ends the launch unless every member is here with the same arguments. Once `has_failed()`,
    // members may rightly have left at different times.
    template <class HasFailed, class... Arguments>
    GPUNETIO_DEVICE void expect_all([[maybe_unused]] HasFailed has_failed, [[maybe_unused]] const Arguments&... arguments) const {
#ifdef GPUNETIO_CPU
        if (scope_ == Scope::thread) return;
        uint64_t digest = 0;
        (mix(digest, arguments), ...);
        const Presence presence = scope_ == Scope::block ? meet_block(digest) : meet_warp(digest);
        if (presence == Presence::whole || has_failed()) return;
        const bool is_block = scope_ == Scope::block;
        gpunetio_cpu_trap(presence == Presence::differing
                              ? "a warp's or block's call whose members pass different arguments, seen"
                          : is_block ? "a Scope::block call that some threads of the block do not make, seen"
                                     : "a Scope::warp call that some lanes of the warp do not make, seen",
                          nullptr, 0);
#endif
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

#ifdef GPUNETIO_CPU
    enum class Presence { whole, partial, differing };

    template <class Argument>
    static void mix(uint64_t& digest, const Argument& argument) {
        uint64_t words[(sizeof(Argument) + 7) / 8] = {};
        memcpy(words, &argument, sizeof(Argument));
        for (uint64_t word : words) digest = (digest ^ digest >> 32 ^ word) * 0x9e3779b97f4a7c15;
    }

    Presence meet_block(uint64_t digest) const {
        __shared__ uint64_t leaders;
        if (is_leader()) leaders = digest;
        const bool is_whole = unsigned(__syncthreads_count(1)) == share().members;
        const bool differs = __syncthreads_or(digest != leaders);  // and everyone has read it before the next call
        return !is_whole ? Presence::partial : differs ? Presence::differing : Presence::whole;
    }

    Presence meet_warp(uint64_t digest) const {
        const unsigned mask = lanes().mask();
        if (__match_any_sync(mask, digest) == mask) return Presence::whole;
        return __ballot_sync(mask, 1) == mask ? Presence::differing : Presence::partial;
    }
#endif

    Scope scope_;
};

}  // namespace gpunetio
