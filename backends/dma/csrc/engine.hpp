// What a device's queues share: its buffers and files, staging memory, and workers.
#pragma once

#include <unordered_map>

#include "workers.hpp"

struct gpunetio_dma_engine {
    gpunetio_dma_engine(const gpunetio_dma_cuda* functions, uint8_t* staging, uint64_t staging_bytes, uint32_t most_workers)
        : cuda(functions), workers(most_workers, functions) {
        for (uint64_t count = staging_bytes / GPUNETIO_DMA_SLOT_BYTES; count--;)
            free_slots.push_back(staging + count * GPUNETIO_DMA_SLOT_BYTES);
    }

    const gpunetio_dma_region* find(uint64_t key) const {
        auto found = regions.find(key);
        return found == regions.end() ? nullptr : &found->second;
    }

    const gpunetio_dma_cuda* cuda;
    std::unordered_map<uint64_t, gpunetio_dma_region> regions;
    std::vector<uint8_t*> free_slots;  // the last freed is the first reused, while it is still in the cache
    gpunetio::dma::Workers workers;
};
