/* What a kernel that was built for the race checker tells it. csrc/cpu/check has the other side. */
#ifndef GPUNETIO_CHECK_RUNTIME_H
#define GPUNETIO_CHECK_RUNTIME_H

#include <gpunetio/cpu/runtime.h>

enum gpunetio_check_kind {
    GPUNETIO_CHECK_PUT,
    GPUNETIO_CHECK_PUT_VALUE,
    GPUNETIO_CHECK_SIGNAL,
    GPUNETIO_CHECK_GET,
    GPUNETIO_CHECK_ATOMIC,
    GPUNETIO_CHECK_SEND,
    GPUNETIO_CHECK_RECV,
    GPUNETIO_CHECK_DMA
};

/* Addresses are this process's, and 0 where there is none. */
struct gpunetio_check_post {
    gpunetio_check_kind kind;
    uint64_t read, written, bytes;
    uint64_t word, add; /* of a signal or an atomic */
};

/* The compiler's instrumentation. `site` is the instruction's address. */
GPUNETIO_CPU_API void gpunetio_check_call(const void* site);
GPUNETIO_CPU_API void gpunetio_check_return();
GPUNETIO_CPU_API void gpunetio_check_access(const void* site, const void* at, uint64_t bytes, bool writes);
GPUNETIO_CPU_API void gpunetio_check_fence();
/* Before an atomic or volatile write, which passes on what its thread last fenced, or with `releases` all. */
GPUNETIO_CPU_API void gpunetio_check_publish(uint64_t key, bool releases);
/* After such a read. */
GPUNETIO_CPU_API void gpunetio_check_acquire(uint64_t key);
GPUNETIO_CPU_API void gpunetio_check_undefined(const void* site, const char* what);

/* A backend's own accesses and barriers promise nothing, so the checker looks away from them. */
GPUNETIO_CPU_API void gpunetio_check_look_away(int levels);
GPUNETIO_CPU_API bool gpunetio_check_is_looking();

/* `queue` is a gpunetio_state. A post's number stands in for its ticket, since a backend's tickets need not differ. */
GPUNETIO_CPU_API uint64_t gpunetio_check_posting(uint64_t queue, const gpunetio_check_post*);
GPUNETIO_CPU_API void gpunetio_check_posted(uint64_t number, uint64_t ticket, bool was_refused);
/* False once that post is forgotten. */
GPUNETIO_CPU_API bool gpunetio_check_ticket_of(uint64_t number, uint64_t* ticket);
GPUNETIO_CPU_API void gpunetio_check_completed(uint64_t number);
GPUNETIO_CPU_API void gpunetio_check_flushed(uint64_t queue);
GPUNETIO_CPU_API void gpunetio_check_failed(uint64_t queue);
GPUNETIO_CPU_API void gpunetio_check_signalled(uint64_t word, uint64_t value);

#endif
