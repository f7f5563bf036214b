#pragma once

#include <gpunetio/cpu/runtime.h>

#include <atomic>
#include <mutex>
#include <string>
#include <vector>

#include "check/streams.hpp"

namespace gpunetio::cpu {

// One kernel launch, shared by the OS threads that run its blocks.
struct Launch {
    struct alignas(64) Chunk {
        char bytes[64];
    };

    void (*entry)(const char* parameters);
    uint3 grid, block;
    std::vector<Chunk> parameters;  // aligned for any parameter type
    uint64_t seed;
    bool is_resident = false;  // all of its blocks run at once

    std::atomic<uint64_t> next_block{0};
    std::atomic<uint64_t> grid_arrivals{0};  // of blocks, at all of the grid's barriers so far
    std::atomic<bool> stopped{false};
    std::mutex mutex;
    std::string error;
    check::LaunchOrder order;

    uint64_t blocks() const { return uint64_t(grid.x) * grid.y * grid.z; }
    unsigned threads() const { return block.x * block.y * block.z; }

    // The first is kept, and the kernel goes on, so that no peer waits for it in vain.
    void note(const std::string& why) {
        std::lock_guard lock(mutex);
        if (error.empty()) error = why;
    }
    bool has_error() {
        std::lock_guard lock(mutex);
        return !error.empty();
    }
    void fail(const std::string& why) { note(why), stopped = true; }
};

}  // namespace gpunetio::cpu
