// The doca_sdk backend's device code. The SDK's queues are mlx5 queues, with one more way to ring them.
#pragma once

#include <gpunetio_verbs_open/mlx5/queue.cuh>

namespace gpunetio::doca_sdk {

// With no record to read, the NIC takes the end from the doorbell alone.
struct NoRecordDoorbell {
    uint64_t* doorbell;
    uint32_t number;
    uint32_t placement;

    // The NIC reads the WQEs and their sources once it is rung. A release to the GPU serves only if all lie there.
    GPUNETIO_DEVICE void ring(uint32_t end, bool is_released) const {
        const bool is_in_gpu = placement == GPUNETIO_MLX5_ALL_IN_GPU;
        if (!is_released || !is_in_gpu) mlx5::release_to_nic(is_in_gpu);
        platform::store_register(doorbell, mlx5::doorbell_value(end, number));
        platform::fence_release<platform::gpu>();  // the next ringer's later end must land after this one
    }
};

// Whichever the queue was made with.
struct SendDoorbell {
    const gpunetio_mlx5_constants* queue;
    mlx5::PostFacts post = {};

    GPUNETIO_DEVICE void ring(uint32_t end) const {
        if (has_record()) mlx5::SendDoorbell{queue, post}.ring(end);
        else no_record().ring(end, false);
    }

    GPUNETIO_DEVICE void ring_released(uint32_t end) const {
        if (has_record()) mlx5::SendDoorbell{queue, post}.ring_released(end);
        else no_record().ring(end, true);
    }

private:
    GPUNETIO_DEVICE bool has_record() const { return queue->doorbell_kind != GPUNETIO_MLX5_DOORBELL_OWN; }

    GPUNETIO_DEVICE NoRecordDoorbell no_record() const {
        return {platform::pointer<uint64_t>(queue->doorbell), queue->number, post.placement()};
    }
};

struct Queue : mlx5::QueuePair<SendDoorbell> {
    using Covers = mlx5::QueuePair<mlx5::SendDoorbell>;
};

}  // namespace gpunetio::doca_sdk
