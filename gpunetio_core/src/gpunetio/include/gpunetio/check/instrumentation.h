// The functions that -fsanitize=thread, alignment and float-cast-overflow call. The link step builds them into each
// checked module, where no real sanitizer in the process can be taken for them.
#ifndef GPUNETIO_CHECK  // a kernel includes it only so that the cache notices a change

#include <gpunetio/check/runtime.h>
#include <stddef.h>

#define SITE __builtin_return_address(0)

namespace {

bool releases(int order) { return order == __ATOMIC_RELEASE || order == __ATOMIC_ACQ_REL || order == __ATOMIC_SEQ_CST; }
uint64_t key(const volatile void* at) { return reinterpret_cast<uint64_t>(at); }

template <class Change>
auto change(const volatile void* at, int order, Change act) {
    gpunetio_check_publish(key(at), releases(order));
    const auto result = act();
    gpunetio_check_acquire(key(at));
    return result;
}

}  // namespace

// A volatile read is announced before it happens, so it may see a newer value than was acquired here. The checker
// therefore acquires that word once more, at the thread's next event.
#define ACCESSES(form, bytes)                                                                            \
    void __tsan_##form##read##bytes(void* at) { gpunetio_check_access(SITE, at, bytes, false); }         \
    void __tsan_##form##write##bytes(void* at) { gpunetio_check_access(SITE, at, bytes, true); }         \
    void __tsan_##form##volatile_read##bytes(void* at) { gpunetio_check_acquire(key(at)); }              \
    void __tsan_##form##volatile_write##bytes(void* at) { gpunetio_check_publish(key(at), false); }

#define FETCH(bits, name, builtin)                                                                 \
    uint##bits##_t __tsan_atomic##bits##_##name(uint##bits##_t* at, uint##bits##_t value, int order) { \
        return change(at, order, [=] { return builtin(at, value, __ATOMIC_SEQ_CST); });            \
    }
#define COMPARE(bits, strength)                                                                                         \
    bool __tsan_atomic##bits##_compare_exchange_##strength(uint##bits##_t* at, uint##bits##_t* expected, uint##bits##_t desired, \
                                                           int order, int) {                                            \
        return change(at, order, [=] { return __atomic_compare_exchange_n(at, expected, desired, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST); }); \
    }
#define ATOMICS(bits)                                                                       \
    uint##bits##_t __tsan_atomic##bits##_load(const uint##bits##_t* at, int) {              \
        const uint##bits##_t value = __atomic_load_n(at, __ATOMIC_SEQ_CST);                 \
        if (bits == 64) gpunetio_check_signalled(key(at), value);                           \
        return gpunetio_check_acquire(key(at)), value;                                      \
    }                                                                                       \
    void __tsan_atomic##bits##_store(uint##bits##_t* at, uint##bits##_t value, int order) { \
        gpunetio_check_publish(key(at), releases(order));                            \
        __atomic_store_n(at, value, __ATOMIC_SEQ_CST);                                      \
    }                                                                                       \
    FETCH(bits, exchange, __atomic_exchange_n)                                              \
    FETCH(bits, fetch_add, __atomic_fetch_add)                                              \
    FETCH(bits, fetch_sub, __atomic_fetch_sub)                                              \
    FETCH(bits, fetch_and, __atomic_fetch_and)                                              \
    FETCH(bits, fetch_or, __atomic_fetch_or)                                                \
    FETCH(bits, fetch_xor, __atomic_fetch_xor)                                              \
    FETCH(bits, fetch_nand, __atomic_fetch_nand)                                            \
    COMPARE(bits, strong)                                                                   \
    COMPARE(bits, weak)                                                                     \
    uint##bits##_t __tsan_atomic##bits##_compare_exchange_val(uint##bits##_t* at, uint##bits##_t expected, uint##bits##_t desired, \
                                                              int order, int) {             \
        return __tsan_atomic##bits##_compare_exchange_strong(at, &expected, desired, order, 0), expected; \
    }

#define COPY(name, real)                                            \
    void* name(void* to, const void* from, size_t bytes) {          \
        gpunetio_check_access(SITE, from, bytes, false);            \
        gpunetio_check_access(SITE, to, bytes, true);               \
        return real(to, from, bytes);                               \
    }
#define FILL(name)                                        \
    void* name(void* to, int byte, size_t bytes) {        \
        gpunetio_check_access(SITE, to, bytes, true);     \
        return __real_memset(to, byte, bytes);            \
    }

extern "C" {

void __tsan_init() {}
void __tsan_func_entry(void* site) { gpunetio_check_call(site); }
void __tsan_func_exit() { gpunetio_check_return(); }
void __tsan_vptr_update(void**, void*) {}
void __tsan_vptr_read(void**) {}
void __tsan_read_range(void* at, size_t bytes) { gpunetio_check_access(SITE, at, bytes, false); }
void __tsan_write_range(void* at, size_t bytes) { gpunetio_check_access(SITE, at, bytes, true); }
ACCESSES(, 1) ACCESSES(, 2) ACCESSES(, 4) ACCESSES(, 8) ACCESSES(, 16)
ACCESSES(unaligned_, 2) ACCESSES(unaligned_, 4) ACCESSES(unaligned_, 8) ACCESSES(unaligned_, 16)

ATOMICS(8) ATOMICS(16) ATOMICS(32) ATOMICS(64)
void __tsan_atomic_signal_fence(int) {}
void __tsan_atomic_thread_fence(int order) {
    if (releases(order)) gpunetio_check_fence();
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
}

void* __real_memmove(void*, const void*, size_t);
void* __real_memset(void*, int, size_t);
COPY(__wrap_memcpy, __real_memmove) COPY(__wrap_memmove, __real_memmove) FILL(__wrap_memset)
COPY(__tsan_memcpy, __real_memmove) COPY(__tsan_memmove, __real_memmove) FILL(__tsan_memset)

void __ubsan_handle_type_mismatch_v1(void*, void*) { gpunetio_check_undefined(SITE, "a misaligned access, which faults on a GPU,"); }
void __ubsan_handle_alignment_assumption(void*, void*, void*, void*) { gpunetio_check_undefined(SITE, "a pointer that is less aligned than it is assumed to be"); }
void __ubsan_handle_float_cast_overflow(void*, void*) {
    gpunetio_check_undefined(SITE, "a cast of a float that its integer cannot hold, which a GPU saturates and a CPU does not,");
}
}

#endif
