// Copies pages through shared memory by sm_90's bulk copies (TMA), which fill PCIe from half as many SMs as loads do.
#pragma once

#include <gpunetio/pages/moving.cuh>

namespace gpunetio::pages {

// Each of a warp's first lanes has one slot of the block's dynamic shared memory.
class BulkCopier {
public:
    static constexpr unsigned kSlotBytes = GPUNETIO_PAGES_BULK_BYTES, kLanes = GPUNETIO_PAGES_BULK_LANES;

    GPUNETIO_DEVICE BulkCopier() {
        extern __shared__ __align__(128) char bulk_slots[];
        __shared__ uint64_t barriers[32 * kLanes];
        if (threadIdx.x % 32 >= kLanes) return;
        const unsigned own = threadIdx.x / 32 * kLanes + threadIdx.x % 32;
        slot_ = uint32_t(__cvta_generic_to_shared(bulk_slots + own * kSlotBytes));
        barrier_ = uint32_t(__cvta_generic_to_shared(barriers + own));
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;\n"
                     "fence.proxy.async;" ::"r"(barrier_) : "memory");  // the barrier, before copies that signal it
    }

    // Starts the first `batch` lanes' transfers. Addresses and sizes are multiples of 16, and each fits a slot.
    GPUNETIO_DEVICE void copy_batch(Lanes lanes, Transfer mine, unsigned batch) {
        for (unsigned first = 0; first < batch; first += kLanes) {
            const unsigned lane = first + lanes.rank();
            const Transfer next = lanes.from_lane(lane % 32, mine);
            if (lanes.rank() < kLanes && lane < batch && next.bytes) copy(next);
        }
    }

    GPUNETIO_DEVICE void finish() const {
        asm volatile("cp.async.bulk.wait_group 0;\n"
                     "fence.proxy.async;" ::: "memory");  // those copies, before the fence that ends the transfer
    }

private:
    GPUNETIO_DEVICE void copy(Transfer transfer) {
        asm volatile("{\n"
                     ".reg .pred arrived;\n"
                     "cp.async.bulk.wait_group.read 0;\n"  // the slot's last piece has left
                     "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %4;\n"
                     "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%1], [%3], %4, [%0];\n"
                     "WAIT: mbarrier.try_wait.parity.shared::cta.b64 arrived, [%0], %5;\n"
                     "@!arrived bra WAIT;\n"
                     "cp.async.bulk.global.shared::cta.bulk_group [%2], [%1], %4;\n"
                     "cp.async.bulk.commit_group;\n"
                     "}" ::"r"(barrier_), "r"(slot_), "l"(transfer.dst), "l"(transfer.src),
                     "r"(uint32_t(transfer.bytes)), "r"(phase_) : "memory");
        phase_ ^= 1;
    }

    uint32_t slot_ = 0, barrier_ = 0, phase_ = 0;
};

}  // namespace gpunetio::pages
