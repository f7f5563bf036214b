// What the ringed backend's kernels and its host thread share, in host memory.
#pragma once

#include <gpunetio/core/integers.h>

namespace ringed {

struct Work {
    uint64_t is_signal, dst, writable, src, amount;
};

// `depth` of Work follow it.
struct Shared {
    uint64_t depth, report;
    uint64_t executed;   // by post
    uint64_t completed;  // by poll, for kernels
};

}  // namespace ringed
