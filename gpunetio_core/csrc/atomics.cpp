// The atomic accesses that Python cannot make itself.
#include "native.h"

void gpunetio_fail_from_host(gpunetio_report* report, gpunetio_cause cause, uint32_t code) {
    gpunetio_report_failure(report, cause, code);
}

uint64_t gpunetio_load_acquire(const uint64_t* word) { return __atomic_load_n(word, __ATOMIC_ACQUIRE); }

void gpunetio_fence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
