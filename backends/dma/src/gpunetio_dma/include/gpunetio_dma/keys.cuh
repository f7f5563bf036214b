// How a post learns that its memory is still open, and where that memory lies. layout.h has the format.
#pragma once

#include <gpunetio/core/control.cuh>
#include <gpunetio_dma/layout.h>

namespace gpunetio::keys {

// One look at a board. Making several before asking any lets their loads overlap.
class Look {
public:
    GPUNETIO_DEVICE explicit Look(uint64_t key) : key_(key) {
        constexpr uint64_t kAddress = (uint64_t(1) << GPUNETIO_DMA_GENERATION_SHIFT) - 1 - GPUNETIO_DMA_PLACE_BITS;
        // A handle from before its device gained this backend has no key.
        word_ = key ? platform::load<platform::system>(platform::pointer<uint64_t>(key & kAddress)) : 0;
    }

    GPUNETIO_DEVICE bool is_open() const { return allows(GPUNETIO_DMA_OPEN); }
    GPUNETIO_DEVICE bool allows(uint32_t rights) const {
        return (word_ ^ key_) >> GPUNETIO_DMA_GENERATION_SHIFT == 0 && (word_ & rights) == rights;
    }

private:
    uint64_t key_, word_;
};

GPUNETIO_DEVICE bool in_this_gpu(uint64_t key) { return !(key & GPUNETIO_DMA_PLACE_BITS); }
GPUNETIO_DEVICE bool in_host(uint64_t key) { return key & GPUNETIO_DMA_IN_HOST; }

GPUNETIO_DEVICE bool refuse(Control control, gpunetio_dma_failure failure) {
    control.fail(failure);
    return false;
}

}  // namespace gpunetio::keys
