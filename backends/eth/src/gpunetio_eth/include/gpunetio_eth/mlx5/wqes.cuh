// The WQEs of a raw packet send queue. Each fills one block and asks for a CQE.
#pragma once

#include <gpunetio/eth/bytes.cuh>
#include <gpunetio_eth/mlx5/time.h>
#include <gpunetio_verbs_open/mlx5/wqes.cuh>

namespace gpunetio::eth::connectx {

using mlx5::Segment;

struct Block {
    Segment* segments;
    uint64_t index;
    uint32_t queue_number;

    GPUNETIO_DEVICE void nothing() const { control(GPUNETIO_MLX5_NOP, 1); }

    // Holds back the WQEs behind it until the NIC's real-time clock has passed `ns`.
    GPUNETIO_DEVICE void wait_until(uint64_t ns, uint32_t condition) const {
        using namespace mlx5::segment;
        uint64_t stamp = real_time(ns);
        uint32_t seconds = condition == GPUNETIO_ETH_MLX5_WAIT_CYCLIC ? GPUNETIO_ETH_MLX5_CYCLE_SECONDS - 1 : ~0u;
        control(GPUNETIO_ETH_MLX5_WAIT_ON_TIME << 24 | GPUNETIO_MLX5_WAIT, 3);
        platform::store_words(segments + 1, {{low(condition), 0, 0, 0}});
        platform::store_words(segments + 2, {{high(stamp), low(stamp), low(seconds), ~0u}});  // and a mask of the bits to compare
    }

    // The Ethernet segment ends with the frame's first two bytes, and the next 16 follow it. The NIC fetches the rest
    // from `registered`, where the whole frame lies.
    GPUNETIO_DEVICE void send(Bytes frame, uint64_t registered, uint32_t key) const {
        constexpr uint32_t kInline = GPUNETIO_ETH_MLX5_INLINE_BYTES;
        const uint32_t bytes = uint32_t(frame.size()), inlined = bytes < kInline ? bytes : kInline;
        const uint8_t* start = frame.data();
        platform::store_words(segments + 1, {{0, 0, 0, inlined << 8 | uint32_t(start[0]) << 16 | uint32_t(start[1]) << 24}});
        Segment header = {};
#pragma unroll
        for (uint32_t i = 2; i < kInline; ++i)
            if (i < GPUNETIO_ETH_HEADER_BYTES || i < inlined) header.word[(i - 2) / 4] |= uint32_t(start[i]) << (i - 2) % 4 * 8;
        platform::store_words(segments + 2, header);
        // A length of 0 would mean 2 GiB to a NIC, so a frame that is all inline has no data segment.
        if (bytes > kInline) platform::store_words(segments + 3, mlx5::segment::data(registered + kInline, key, bytes - kInline));
        control(GPUNETIO_MLX5_SEND, bytes > kInline ? 4 : 3);
    }

private:
    GPUNETIO_DEVICE void control(uint32_t opcode, uint32_t count) const {
        platform::store_words(segments, mlx5::segment::control({opcode, count, {}}, index, queue_number));
    }
};

}  // namespace gpunetio::eth::connectx
