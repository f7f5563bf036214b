// Builds send and receive WQEs, segment by segment, as libmlx5 does.
#pragma once

#include <gpunetio/core/platform.cuh>
#include <gpunetio_verbs_open/mlx5/layout.h>

namespace gpunetio::mlx5 {

using Segment = platform::Words4;

// A send WQE, less the index and queue number that write_wqe adds once it has a slot.
struct SendWqe {
    uint32_t opcode;
    uint32_t segments;  // the control segment included
    Segment body[3];
};

namespace segment {

GPUNETIO_DEVICE uint32_t high(uint64_t value) { return platform::swap_bytes(uint32_t(value >> 32)); }
GPUNETIO_DEVICE uint32_t low(uint64_t value) { return platform::swap_bytes(uint32_t(value)); }

GPUNETIO_DEVICE Segment control(const SendWqe& wqe, uint64_t index, uint32_t queue_number, bool wants_cqe = true) {
    const uint32_t fence = wqe.opcode == GPUNETIO_MLX5_DUMP ? GPUNETIO_MLX5_FENCE : 0;
    return {{low((index & 0xffff) << 8 | wqe.opcode), low(queue_number << 8 | wqe.segments),
             low((wants_cqe ? GPUNETIO_MLX5_WANT_CQE : 0) | fence), 0}};
}
GPUNETIO_DEVICE Segment remote(uint64_t address, uint32_t key) { return {{high(address), low(address), low(key), 0}}; }
GPUNETIO_DEVICE Segment data(uint64_t address, uint32_t key, uint32_t bytes) {
    return {{low(bytes), low(key), high(address), low(address)}};
}
GPUNETIO_DEVICE Segment inline_data(uint64_t bits, uint32_t bytes) {
    return {{low(0x80000000u | bytes), uint32_t(bits), uint32_t(bits >> 32), 0}};
}
GPUNETIO_DEVICE Segment atomic(uint64_t swap_or_add, uint64_t compare) {
    return {{high(swap_or_add), low(swap_or_add), high(compare), low(compare)}};
}

}  // namespace segment

GPUNETIO_DEVICE bool is_long(uint64_t bytes) { return bytes > GPUNETIO_MLX5_MIN_PAYLOAD_LIMIT; }

// As much as one WQE carries. A short transfer does not wait to read the limit.
GPUNETIO_DEVICE uint32_t first_part(const gpunetio_mlx5_constants& queue, uint64_t bytes) {
    return !is_long(bytes) || bytes < queue.max_payload ? bytes : queue.max_payload;
}

// A length of 0 would mean 2 GiB to a NIC, so an empty transfer has no data segment.
GPUNETIO_DEVICE SendWqe transfer_wqe(gpunetio_mlx5_opcode opcode, uint64_t remote, uint32_t remote_key,
                                         uint64_t local, uint32_t local_key, uint32_t bytes) {
    return {uint32_t(opcode), bytes ? 3u : 2u,
            {segment::remote(remote, remote_key), segment::data(local, local_key, bytes)}};
}

GPUNETIO_DEVICE SendWqe inline_write_wqe(uint64_t remote, uint32_t remote_key, uint64_t bits, uint32_t bytes) {
    return {GPUNETIO_MLX5_WRITE, 3, {segment::remote(remote, remote_key), segment::inline_data(bits, bytes)}};
}

GPUNETIO_DEVICE SendWqe atomic_wqe(gpunetio_mlx5_opcode opcode, uint64_t remote, uint32_t remote_key,
                                       uint64_t swap_or_add, uint64_t compare, uint64_t old, uint32_t old_key) {
    return {uint32_t(opcode), 4,
            {segment::remote(remote, remote_key), segment::atomic(swap_or_add, compare),
             segment::data(old, old_key, sizeof(uint64_t))}};
}

GPUNETIO_DEVICE SendWqe signal_wqe(const gpunetio_mlx5_constants& queue, uint64_t remote, uint32_t remote_key, uint64_t add) {
    return atomic_wqe(GPUNETIO_MLX5_FETCH_ADD, remote, remote_key, add, 0, queue.discard, queue.discard_key);
}

GPUNETIO_DEVICE SendWqe message_wqe(uint64_t local, uint32_t local_key, uint32_t bytes) {
    return {GPUNETIO_MLX5_SEND, bytes ? 2u : 1u, {segment::data(local, local_key, bytes)}};
}

GPUNETIO_DEVICE SendWqe dump_wqe(uint64_t local, uint32_t local_key) {
    return {GPUNETIO_MLX5_DUMP, 2, {segment::data(local, local_key, 1)}};
}

GPUNETIO_DEVICE Segment receive_wqe(uint64_t local, uint32_t local_key, uint32_t capacity) {
    return capacity ? segment::data(local, local_key, capacity) : segment::data(0, GPUNETIO_MLX5_END_OF_LIST_KEY, 0);
}

GPUNETIO_DEVICE void write_wqe(const gpunetio_mlx5_constants& queue, uint64_t index, const SendWqe& wqe, bool wants_cqe) {
    Segment* slot = platform::pointer<Segment>(queue.send.wqes) + (uint32_t(index) & (queue.depth - 1)) * 4;
    platform::store_words(slot, segment::control(wqe, index, queue.number, wants_cqe));
#pragma unroll
    for (int i = 0; i < 2; ++i) platform::store_words(slot + 1 + i, wqe.body[i]);
    if (wqe.segments > 3) platform::store_words(slot + 3, wqe.body[2]);
}

}  // namespace gpunetio::mlx5
