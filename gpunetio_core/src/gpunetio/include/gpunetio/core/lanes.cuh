// The lanes of a warp that happen to make the same call on the same object, so that one can act for all.
#pragma once

#include <gpunetio/core/platform.cuh>

namespace gpunetio {

class Lanes {
public:
    static GPUNETIO_DEVICE Lanes sharing(uint64_t key) {
        return Lanes(__match_any_sync(__activemask(), (unsigned long long)key));
    }

    static GPUNETIO_DEVICE Lanes present() { return Lanes(__activemask()); }
    static GPUNETIO_DEVICE Lanes alone() { return Lanes(1u << platform::lane()); }

    // Every lane of the caller's warp. A block's last warp may be short.
    static GPUNETIO_DEVICE Lanes warp() {
        unsigned left = blockDim.x * blockDim.y * blockDim.z - (thread_in_block() & ~31u);
        return Lanes(left < 32 ? (1u << left) - 1 : ~0u);
    }
    static GPUNETIO_DEVICE unsigned thread_in_block() {
        return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
    }

    // Waits for all of these lanes, which may call from different places, and keeps those with the same key.
    GPUNETIO_DEVICE Lanes agreeing(uint64_t key) const {
        return is_alone() ? *this : Lanes(__match_any_sync(mask_, (unsigned long long)key));
    }

    GPUNETIO_DEVICE unsigned count() const { return __popc(mask_); }
    GPUNETIO_DEVICE unsigned rank() const { return __popc(mask_ & ((1u << platform::lane()) - 1)); }
    // The last lane leads: what it writes comes last, so it can name the end of the group's work.
    GPUNETIO_DEVICE bool is_leader() const { return mask_ >> platform::lane() == 1; }

    template <class T>
    GPUNETIO_DEVICE T from_leader(T value) const {
        return is_alone() ? value : is_whole() ? __shfl_sync(~0u, value, 31) : __shfl_sync(mask_, value, 31 - __clz(mask_));
    }
    // Any struct of whole words, from one lane by its number in the warp.
    template <class T>
    GPUNETIO_DEVICE T from_lane(unsigned lane, T value) const {
        static_assert(sizeof(T) % sizeof(uint64_t) == 0, "lanes exchange whole words");
        uint64_t words[sizeof(T) / sizeof(uint64_t)];
        memcpy(words, &value, sizeof(T));
#pragma unroll
        for (uint64_t& word : words) word = __shfl_sync(mask_, word, lane);
        memcpy(&value, words, sizeof(T));
        return value;
    }
    GPUNETIO_DEVICE unsigned mask() const { return mask_; }
    GPUNETIO_DEVICE bool all(bool holds) const { return is_alone() ? holds : is_whole() ? __all_sync(~0u, holds) : __all_sync(mask_, holds); }

    // Also orders each lane's earlier writes before whatever the others do next.
    GPUNETIO_DEVICE void sync() const {
        if (is_whole()) __syncwarp();
        else if (!is_alone()) __syncwarp(mask_);
    }

private:
    GPUNETIO_DEVICE explicit Lanes(unsigned mask) : mask_(mask) {}
    GPUNETIO_DEVICE bool is_alone() const { return !(mask_ & (mask_ - 1)); }
    // A mask that the compiler knows saves it a match and a reduction in each step.
    GPUNETIO_DEVICE bool is_whole() const { return mask_ == ~0u; }

    unsigned mask_;
};

// As Lanes::alone(), but known to the compiler.
struct OneLane {
    GPUNETIO_DEVICE unsigned count() const { return 1; }
    GPUNETIO_DEVICE unsigned rank() const { return 0; }
    GPUNETIO_DEVICE bool is_leader() const { return true; }
    template <class T>
    GPUNETIO_DEVICE T from_leader(T value) const { return value; }
    GPUNETIO_DEVICE bool all(bool holds) const { return holds; }
    GPUNETIO_DEVICE void sync() const {}
};

}  // namespace gpunetio
