// What both sides of the posting benchmark share.
#pragma once

#include <gpunetio/core/platform.cuh>

constexpr unsigned kMessageBytes = 64;

struct Tally {
    unsigned long long inverted_start;  // the first block's, so that it is a maximum
    unsigned long long end;
    unsigned long long completed;
    unsigned long long faulty;
    unsigned long long addresses;  // the sum of every entry's remote address
};

// Addresses.
struct QueueMemory {
    uint64_t wqes, cqes, record, doorbell;
};

// Returns the offset of this thread's messages.
__device__ inline size_t begin_posting(Tally* tally) {
    if (threadIdx.x == 0) atomicMax(&tally->inverted_start, ~(unsigned long long)gpunetio::platform::now_ns());
    return size_t(kMessageBytes) * (blockIdx.x * blockDim.x + threadIdx.x);
}
