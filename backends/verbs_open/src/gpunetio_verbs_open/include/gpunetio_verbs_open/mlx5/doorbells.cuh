// How mlx5 rings are rung. gpunetio/doorbell.cuh says what each must order.
#pragma once

#include <gpunetio/ring.cuh>
#include <gpunetio_verbs_open/mlx5/layout.h>

// Its copy takes shared memory, which other kernels should not pay for.
#if defined(GPUNETIO_MLX5_BLUEFLAME) && (defined(GPUNETIO_CPU) || __CUDA_ARCH__ >= 900)
#define GPUNETIO_MLX5_COPIES_WQES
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
    bool rings_next = false;  // this thread rings next too, or fences before another does

    GPUNETIO_DEVICE void ring(uint32_t end) const {
        // The quickest case gets code of its own, since a fence that is skipped still takes time.
        if (placement == GPUNETIO_MLX5_ALL_IN_GPU) RegisterDoorbell{record, doorbell, number, GPUNETIO_MLX5_ALL_IN_GPU, rings_next}.ring_twice(end);
        else ring_twice(end);
    }

    GPUNETIO_DEVICE void ring_twice(uint32_t end) const {
        release_wqes();
        ring_early(end);
        record_and_ring(end);
    }

    // The WQEs and their sources, before a doorbell or the record tells of them.
    GPUNETIO_DEVICE void release_wqes() const { release_to_nic(placement == GPUNETIO_MLX5_ALL_IN_GPU); }

    GPUNETIO_DEVICE void ring_early(uint32_t end) const { platform::store_register(doorbell, doorbell_value(end, number)); }

    GPUNETIO_DEVICE void record_and_ring(uint32_t end) const {
        platform::store<platform::system>(record, platform::swap_bytes(end & 0xffff));
        release_to_nic(placement != GPUNETIO_MLX5_RINGS_IN_HOST);  // the record, before this doorbell
        platform::store_register(doorbell, doorbell_value(end, number));
        if (!rings_next) platform::fence_release<platform::gpu>();  // the next ringer's doorbell must land after this one
    }
};

// A gpunetio_mlx5_placement.
GPUNETIO_DEVICE uint32_t placement_of(const gpunetio_mlx5_constants& queue) {
    return queue.placement ? platform::load<platform::gpu>(platform::pointer<uint32_t>(queue.placement)) : 0;
}

// What a post knows, and a call that only starts deferred WQEs does not. It is one word, since calls copy it.
struct PostFacts {
    static constexpr uint32_t kOwner = 4, kLone = 8;
    uint32_t bits = GPUNETIO_MLX5_RINGS_IN_HOST;

    static GPUNETIO_DEVICE PostFacts of(uint32_t placement, uint32_t end, bool is_lone) {
        return {placement | is_lone * kLone | end << 16};
    }
    static GPUNETIO_DEVICE PostFacts of_owner(uint32_t placement, uint32_t end, bool is_lone) {
        return of(placement | kOwner, end, is_lone);
    }

    GPUNETIO_DEVICE uint32_t placement() const { return bits & 3; }
    GPUNETIO_DEVICE bool is_of_owner() const { return bits & kOwner; }
    GPUNETIO_DEVICE bool is_one_wqe_ending_at(uint32_t end) const { return bits & kLone && bits >> 16 == (end & 0xffff); }
};

// Whichever of them the queue was made with.
struct SendDoorbell {
    const gpunetio_mlx5_constants* queue;
    PostFacts post = {};

    GPUNETIO_DEVICE void ring(uint32_t end) const {
        const uint32_t kind = queue->doorbell_kind;
        const RegisterDoorbell doorbell = of_register();  // first, so that these loads share one trip
        if (kind == GPUNETIO_MLX5_DOORBELL_HOST) return HostDoorbell{reinterpret_cast<uint32_t*>(doorbell.doorbell)}.ring(end);
#ifdef GPUNETIO_MLX5_COPIES_WQES
        if (kind == GPUNETIO_MLX5_DOORBELL_BLUEFLAME && post.is_one_wqe_ending_at(end) && !platform::lane())
            return blueflame(doorbell, end);
#endif
        doorbell.ring(end);
    }

    GPUNETIO_DEVICE void ring_released(uint32_t end) const {
        if (post.placement() != GPUNETIO_MLX5_ALL_IN_GPU) return ring(end);
        const RegisterDoorbell doorbell = of_register();
        doorbell.ring_early(end);
        doorbell.record_and_ring(end);
    }

private:
    GPUNETIO_DEVICE RegisterDoorbell of_register() const {
        return {platform::pointer<uint32_t>(queue->send.record), platform::pointer<uint64_t>(queue->doorbell), queue->number,
                post.placement(), post.is_of_owner()};
    }

#ifdef GPUNETIO_MLX5_COPIES_WQES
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
