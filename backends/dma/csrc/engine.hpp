// What a device's queues share: its buffers and files, staging memory, and workers.
#pragma once

#include <unordered_map>

#include "api.h"
#include "workers.hpp"

namespace gpunetio::dma {

// CUDA streams get at most half, so that a blocked CUDA call cannot starve the queues that make none.
class StagingSlots {
public:
    StagingSlots(uint8_t* memory, uint64_t bytes) : left_for_streams_(bytes / GPUNETIO_DMA_SLOT_BYTES / 2) {
        for (uint64_t count = bytes / GPUNETIO_DMA_SLOT_BYTES; count--;)
            free_.push_back(memory + count * GPUNETIO_DMA_SLOT_BYTES);
    }

    // Null if none is free.
    uint8_t* take(bool for_stream) {
        if (free_.empty() || (for_stream && !left_for_streams_)) return nullptr;
        left_for_streams_ -= for_stream;
        uint8_t* slot = free_.back();
        free_.pop_back();
        return slot;
    }

    void give_back(uint8_t* slot, bool for_stream) {
        left_for_streams_ += for_stream;
        free_.push_back(slot);
    }

private:
    std::vector<uint8_t*> free_;  // the last freed is the first reused, while it is still in the cache
    uint64_t left_for_streams_;
};

// Keeps the host thread out of the engine for its lifetime.
class Paused {
public:
    explicit Paused(gpunetio_thread* thread) : thread_(thread) { thread_->pause(thread_); }
    ~Paused() { thread_->resume(thread_); }
    Paused(const Paused&) = delete;

private:
    gpunetio_thread* thread_;
};

}  // namespace gpunetio::dma

struct gpunetio_dma_engine {
    gpunetio_dma_engine(gpunetio_thread* host_thread, const gpunetio_dma_cuda* functions, uint8_t* staging,
                        uint64_t staging_bytes, uint32_t most_workers)
        : thread(host_thread), cuda(functions), slots(staging, staging_bytes), workers(most_workers),
          cufile_workers(most_workers) {}

    const gpunetio_dma_region* find(uint64_t key) const {
        auto found = regions.find(key);
        return found == regions.end() ? nullptr : &found->second;
    }

    gpunetio_thread* const thread;
    const gpunetio_dma_cuda* const cuda;
    std::unordered_map<uint64_t, gpunetio_dma_region> regions;
    std::vector<gpunetio_dma_queue*> queues;
    uint64_t progress = 0;  // changes whenever a piece of any queue moves on
    gpunetio::dma::StagingSlots slots;
    gpunetio::dma::Workers workers;
    // These make CUDA calls, which any other thread's may block.
    gpunetio::dma::Workers cufile_workers;
    gpunetio::dma::Workers cuda_worker{1};
};
