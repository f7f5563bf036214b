// The lanes of a warp that happen to make the same call on the same object, so that one can act for all.
#pragma once

#include <gpunetio/core/platform.cuh>

namespace gpunetio {

class Lanes {
public:
    static GPUNETIO_DEVICE Lanes sharing(const void* object) {
        return Lanes(__match_any_sync(__activemask(), reinterpret_cast<unsigned long long>(object)));
    }

    GPUNETIO_DEVICE unsigned count() const { return __popc(mask_); }
    GPUNETIO_DEVICE unsigned rank() const { return __popc(mask_ & ((1u << platform::lane()) - 1)); }
    GPUNETIO_DEVICE bool is_leader() const { return rank() == 0; }
    GPUNETIO_DEVICE bool is_whole_warp() const { return mask_ == ~0u; }

    template <class T>
    GPUNETIO_DEVICE T from_leader(T value) const {
        return __shfl_sync(mask_, value, __ffs(mask_) - 1);
    }
    GPUNETIO_DEVICE bool all(bool holds) const { return __all_sync(mask_, holds); }

    // Also orders each lane's earlier writes before whatever the others do next.
    GPUNETIO_DEVICE void sync() const { __syncwarp(mask_); }

private:
    GPUNETIO_DEVICE explicit Lanes(unsigned mask) : mask_(mask) {}

    unsigned mask_;
};

}  // namespace gpunetio
