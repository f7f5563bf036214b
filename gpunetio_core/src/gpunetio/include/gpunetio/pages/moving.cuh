// Shares a transfer of pages among a grid's threads, for any family's queue.
#pragma once

#include <gpunetio/pages/checking.cuh>

namespace gpunetio::pages {

// Bytes of one array at each end.
struct Piece {
    uint64_t dst, src, bytes, array;
};

// Where kernels copy. `post(piece)` is called by a whole warp. Each lane looks one piece up, so that a trip to lists in
// host memory serves many.
template <class Queue, class PostPiece>
GPUNETIO_DEVICE void copy_by_warps(const Plan& plan, const Queue& queue, PostPiece post) {
    const gpunetio_page_shape& shape = plan.shape;
    const Lanes lanes = Lanes::warp();
    const uint64_t in_span = plan.count * shape.pieces, total = in_span * shape.span_count;
    const uint64_t in_block = (blockDim.x + 31) / 32, warp = threadIdx.x / 32 * gridDim.x + blockIdx.x;
    for (uint64_t first = warp * plan.batch; first < total; first += in_block * gridDim.x * plan.batch) {
        Piece mine = {};
        if (const uint64_t number = first + lanes.rank(); lanes.rank() < plan.batch && number < total) {
            const gpunetio_page_span span = plan.span(number / in_span);
            const uint64_t i = number % in_span / shape.pieces, at = number % shape.pieces * shape.piece_bytes;
            const uint64_t left = detail::remaining(at, span.bytes);
            mine = {span.dst_offset + plan.dst(i) * span.dst_stride + at, span.src_offset + plan.src(i) * span.src_stride + at,
                    left < shape.piece_bytes ? left : shape.piece_bytes, span.array};
        }
        if (!lanes.all(queue.status() == Status::ok)) return;
        for (unsigned lane = 0; lane < plan.batch; ++lane)
            if (const Piece piece = lanes.from_lane(lane, mine); piece.bytes && post(piece).was_refused()) return;
    }
}

// Where a NIC or a host thread copies. `post(piece)` is called by one thread, for a run of neighbouring pages.
template <class Queue, class PostPiece>
GPUNETIO_DEVICE void post_runs(const Plan& plan, const Queue& queue, PostPiece post) {
    const uint64_t total = plan.count * plan.shape.span_count;
    if (queue.status() != Status::ok) return;
    for (uint64_t number = blockIdx.x * blockDim.x + threadIdx.x; number < total; number += gridDim.x * blockDim.x) {
        const gpunetio_page_span span = plan.span(number / plan.count);
        const bool has_no_gaps = span.dst_stride == span.bytes && span.src_stride == span.bytes;
        auto continues = [&](uint64_t i) {
            return has_no_gaps && i % plan.shape.longest_run && plan.dst(i) == plan.dst(i - 1) + 1 &&
                   plan.src(i) == plan.src(i - 1) + 1;
        };
        const uint64_t first = number % plan.count;
        if (continues(first)) continue;
        uint64_t end = first + 1;
        while (end < plan.count && continues(end)) ++end;
        const Piece piece{span.dst_offset + plan.dst(first) * span.dst_stride, span.src_offset + plan.src(first) * span.src_stride,
                          (end - first) * span.bytes, span.array};
        if (post(piece).was_refused()) return;
    }
}

// Every thread of the grid calls it after its posts. True in the last block, once every page has arrived.
template <class Queue>
GPUNETIO_DEVICE bool finish(const Plan& plan, const Queue& queue) {
    using namespace platform;
    const Group block(Scope::block);
    gpunetio_page_scratch* const state = plan.state();
    block.sync();
    return block.led([&] {
        fence<platform::system>();  // what this block has copied comes before the last block's signal
        if (fetch_add_acq_rel(&state->finished, 1) + 1 < gridDim.x) return false;
        const bool was_sound = !load<gpu>(&state->fault);
        prepare_next_launch(plan);
        return was_sound && queue.flush() == Status::ok;
    });
}

}  // namespace gpunetio::pages
