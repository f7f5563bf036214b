// The atomic accesses that Python cannot make itself.
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>

#include "native.h"

void gpunetio_fail_from_host(gpunetio_report* report, gpunetio_cause cause, uint32_t code) {
    gpunetio_report_failure(report, cause, code);
}

uint64_t gpunetio_load_acquire(const uint64_t* word) { return __atomic_load_n(word, __ATOMIC_ACQUIRE); }

bool gpunetio_claim(uint64_t* word, uint64_t owner) {
    uint64_t seen = 0;
    return __atomic_compare_exchange_n(word, &seen, owner, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED) || seen == owner;
}

// Has Linux add 0 to the word atomically, which fails with EFAULT where a store of our own would crash.
int gpunetio_is_writable(uint64_t address) {
    uint32_t unused = 0;
    const int add_nothing = FUTEX_OP(FUTEX_OP_ADD, 0, FUTEX_OP_CMP_NE, 0);
    return syscall(SYS_futex, &unused, FUTEX_WAKE_OP_PRIVATE, 0, nullptr, address & ~uint64_t(3), add_nothing) >= 0 || errno != EFAULT;
}

void gpunetio_fence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
