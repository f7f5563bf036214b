// Which steps the next piece of a job takes, and how long that piece is.
#pragma once

#include <algorithm>

#include "piece.hpp"

namespace gpunetio::dma {

struct Cut {
    Route route;
    uint64_t bytes;
};

namespace routes {

constexpr uint64_t kLongestCopy = 64 << 20;  // a millisecond or two on the bus, which is how long an abort waits
constexpr uint64_t kLongestWork = 1 << 20;   // so that several workers share one job
constexpr uint64_t kLongestDirect = 4 << 20;
constexpr uint64_t kAlignment = GPUNETIO_DMA_DIRECT_ALIGNMENT;

inline Cut staged(Route route, uint64_t left) { return {route, std::min<uint64_t>(left, GPUNETIO_DMA_SLOT_BYTES)}; }

inline Cut between_buffers(const gpunetio_dma_region& to, const gpunetio_dma_region& from, uint64_t left) {
    if (!to.in_gpu && !from.in_gpu) return {{false, Work::move, false}, std::min(left, kLongestWork)};
    if (to.in_gpu && from.in_gpu) return staged({true, Work::none, true}, left);
    if (to.in_parts || from.in_parts) return staged({bool(from.in_gpu), Work::move, bool(to.in_gpu)}, left);
    return {{false, Work::none, true}, std::min(left, kLongestCopy)};
}

// cuFile gets only whole pages that line up in the file and the buffer: it takes anything else through a copy
// within the GPU.
inline Cut with_file(bool reads, const gpunetio_dma_region& file, uint64_t offset, const gpunetio_dma_region& buffer,
                     uint64_t address, uint64_t left) {
    const Work work = reads ? Work::read : Work::write;
    if (!buffer.in_gpu) return {{false, work, false}, std::min(left, kLongestWork)};
    if (file.direct && buffer.direct && (address - offset) % kAlignment == 0 && buffer.address % kAlignment == 0) {
        if (offset % kAlignment) left = std::min(left, -offset % kAlignment);
        else if (left >= kAlignment)
            return {{false, reads ? Work::direct_read : Work::direct_write, false},
                    std::min(left - left % kAlignment, kLongestDirect)};
    }
    return staged({!reads, work, reads}, left);
}

}  // namespace routes

inline Cut next_cut(const gpunetio_dma_job& job, uint64_t done, const gpunetio_dma_region& to,
                    const gpunetio_dma_region& from) {
    const uint64_t dst = job.dst + done, src = job.src + done, left = job.bytes - done;
    if (job.verb == GPUNETIO_DMA_READ) return routes::with_file(true, from, src, to, dst, left);
    if (job.verb == GPUNETIO_DMA_WRITE) return routes::with_file(false, to, dst, from, src, left);
    return routes::between_buffers(to, from, left);
}

}  // namespace gpunetio::dma
