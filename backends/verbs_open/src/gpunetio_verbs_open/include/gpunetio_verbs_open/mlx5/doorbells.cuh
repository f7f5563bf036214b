// How mlx5 rings are rung. gpunetio/doorbell.cuh says what each must order.
#pragma once

#include <gpunetio/ring.cuh>
#include <gpunetio_verbs_open/mlx5/layout.h>

#ifndef TUNE_EARLY
#define TUNE_EARLY 1
#endif
#ifndef TUNE_THIRD
#define TUNE_THIRD 0
#endif

namespace gpunetio::mlx5 {

// The doorbell record alone, which is all that a receive ring has.
struct RecordDoorbell {
    uint32_t* record;

    GPUNETIO_DEVICE void ring(uint32_t end) const { HostDoorbell{record}.ring(platform::swap_bytes(end & 0xffff)); }
};

// A NIC reads GPU memory through the GPU's own cache, so only what lies elsewhere needs a system fence.
GPUNETIO_DEVICE void release_to_nic(bool is_in_gpu_memory) {
    if (is_in_gpu_memory) platform::fence_release<platform::gpu>();
    else platform::fence_release<platform::system>();
}

// All that a NIC reads of a doorbell: the index after the last WQE, and the QP's number.
GPUNETIO_DEVICE uint64_t doorbell_value(uint32_t end, uint32_t number) {
    return platform::swap_bytes(uint64_t(end & 0xffff) << 40 | number << 8);
}

// A NIC may drop doorbells under load, and then recovers by reading the record. So the doorbell that counts comes
// after the record. One before it only starts the NIC a fence sooner.
struct RegisterDoorbell {
    uint32_t* record;
    uint64_t* doorbell;
    uint32_t number;
    uint32_t placement;  // a gpunetio_mlx5_placement
    bool rings_early = false;

    GPUNETIO_DEVICE void ring(uint32_t end) const {
        release_wqes();
        if (TUNE_EARLY == 2 || (TUNE_EARLY && rings_early)) platform::store_register(doorbell, doorbell_value(end, number));
        record_and_ring(end);
    }

    // The WQEs and their sources, before a doorbell or the record tells of them.
    GPUNETIO_DEVICE void release_wqes() const { release_to_nic(placement == GPUNETIO_MLX5_ALL_IN_GPU); }

    GPUNETIO_DEVICE void record_and_ring(uint32_t end) const {
        platform::store<platform::system>(record, platform::swap_bytes(end & 0xffff));
        release_to_nic(placement != GPUNETIO_MLX5_RINGS_IN_HOST);  // the record, before this doorbell and the next record
        platform::store_register(doorbell, doorbell_value(end, number));
        if (TUNE_THIRD) platform::fence_release<platform::gpu>();  // the next ringer's doorbell must land after this one
    }
};

// What a post knows, and a call that only starts deferred WQEs does not. It is one word, since calls copy it.
class PostFacts {
public:
    PostFacts() = default;
    GPUNETIO_DEVICE PostFacts(uint32_t placement, const Claim& claim)
        : bits_(placement | claim.is_only * kIdle | (claim.count == 1 && !claim.publish_state) * kLone | claim.end() << 16) {}

    GPUNETIO_DEVICE uint32_t placement() const { return bits_ & 3; }
    GPUNETIO_DEVICE bool queue_was_idle() const { return bits_ & kIdle; }
    GPUNETIO_DEVICE bool is_one_wqe_ending_at(uint32_t end) const { return bits_ & kLone && bits_ >> 16 == (end & 0xffff); }

private:
    static constexpr uint32_t kIdle = 4, kLone = 8;
    uint32_t bits_ = GPUNETIO_MLX5_RINGS_IN_HOST;
};

// Whichever of them the queue was made with.
struct SendDoorbell {
    const gpunetio_mlx5_constants* queue;
    PostFacts post = {};

    GPUNETIO_DEVICE void ring(uint32_t end) const {
        using platform::pointer;
        const uint32_t kind = queue->doorbell_kind;
        if (kind == GPUNETIO_MLX5_DOORBELL_HOST) return HostDoorbell{pointer<uint32_t>(queue->doorbell)}.ring(end);
        const RegisterDoorbell doorbell{pointer<uint32_t>(queue->send.record), pointer<uint64_t>(queue->doorbell),
                                        queue->number, post.placement(), post.queue_was_idle()};
#ifdef GPUNETIO_MLX5_BLUEFLAME  // its copy takes shared memory, which other kernels should not pay for
        if (kind == GPUNETIO_MLX5_DOORBELL_BLUEFLAME && post.is_one_wqe_ending_at(end) && !platform::lane())
            return blueflame(doorbell, end);
#endif
        doorbell.ring(end);
    }

private:
#ifdef GPUNETIO_MLX5_BLUEFLAME
    // The last WQE itself is the early doorbell, so that the NIC need not fetch it. Its slot cannot be reused yet: CQEs
    // count only once the ringer has moved publish_state.
    GPUNETIO_DEVICE void blueflame(const RegisterDoorbell& doorbell, uint32_t end) const {
        const uint64_t wqe = queue->send.wqes + ((end - 1) & (queue->depth - 1)) * GPUNETIO_MLX5_WQE_BYTES;
        doorbell.release_wqes();
        platform::copy_to_register(doorbell.doorbell, platform::pointer<const platform::Words4>(wqe));
        doorbell.record_and_ring(end);
    }
#endif
};

}  // namespace gpunetio::mlx5
