// The two functions that a card out of kernels' reach must supply.
#include <gpunetio/host.h>
#include <string.h>

#include "ringed_backend.h"

extern "C" uint64_t ringed_post(void* context, uint64_t first, uint64_t end) {
    auto* shared = static_cast<ringed::Shared*>(context);
    for (; first != end; shared->executed = ++first) {
        const ringed::Work& work = reinterpret_cast<ringed::Work*>(shared + 1)[first % shared->depth];
        if (!work.writable) {
            gpunetio_report_failure(reinterpret_cast<gpunetio_report*>(shared->report), GPUNETIO_CAUSE_BACKEND, 13);
            break;
        }
        if (work.is_signal) __atomic_fetch_add(reinterpret_cast<uint64_t*>(work.dst), work.amount, __ATOMIC_RELEASE);
        else memcpy(reinterpret_cast<void*>(work.dst), reinterpret_cast<void*>(work.src), work.amount);
    }
    return first;
}

extern "C" int ringed_poll(void* context) {
    auto* shared = static_cast<ringed::Shared*>(context);
    if (shared->completed == shared->executed) return 0;
    __atomic_store_n(&shared->completed, shared->executed, __ATOMIC_RELEASE);
    return 1;
}
