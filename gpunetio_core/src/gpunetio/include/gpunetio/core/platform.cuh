// Every instruction that differs between a GPU and the cpu executor: PTX first, its host twin below.
#pragma once

#include <gpunetio/core/integers.h>

#define GPUNETIO_DEVICE __device__ __forceinline__
// For long or rare paths: one copy of each keeps kernels small and quick to compile.
#define GPUNETIO_OUTLINED __device__ __noinline__

namespace gpunetio::platform {

// Who must agree on an access: this GPU's threads, or the host and its cards as well.
enum Reach { gpu, system };

struct alignas(16) Words4 {
    uint32_t word[4];
};

struct Pair {
    uint64_t first, second;
};

#ifndef GPUNETIO_CPU

#define GPUNETIO_ACCESSES(Type, bits, reg)                                                                   \
    template <Reach reach>                                                                                   \
    GPUNETIO_DEVICE Type load(const Type* at) {                                                              \
        Type value;                                                                                          \
        if (reach == gpu) asm volatile("ld.relaxed.gpu.global.b" bits " %0, [%1];" : "=" reg(value) : "l"(at) : "memory"); \
        else asm volatile("ld.relaxed.sys.global.b" bits " %0, [%1];" : "=" reg(value) : "l"(at) : "memory"); \
        return value;                                                                                        \
    }                                                                                                        \
    template <Reach reach>                                                                                   \
    GPUNETIO_DEVICE Type load_acquire(const Type* at) {                                                      \
        Type value;                                                                                          \
        if (reach == gpu) asm volatile("ld.acquire.gpu.global.b" bits " %0, [%1];" : "=" reg(value) : "l"(at) : "memory"); \
        else asm volatile("ld.acquire.sys.global.b" bits " %0, [%1];" : "=" reg(value) : "l"(at) : "memory"); \
        return value;                                                                                        \
    }                                                                                                        \
    template <Reach reach>                                                                                   \
    GPUNETIO_DEVICE void store(Type* at, Type value) {                                                       \
        if (reach == gpu) asm volatile("st.relaxed.gpu.global.b" bits " [%0], %1;" ::"l"(at), reg(value) : "memory"); \
        else asm volatile("st.relaxed.sys.global.b" bits " [%0], %1;" ::"l"(at), reg(value) : "memory");     \
    }                                                                                                        \
    GPUNETIO_DEVICE Type compare_exchange(Type* at, Type expected, Type desired) {                           \
        Type old;                                                                                            \
        asm volatile("atom.relaxed.gpu.global.cas.b" bits " %0, [%1], %2, %3;"                               \
                     : "=" reg(old) : "l"(at), reg(expected), reg(desired) : "memory");                      \
        return old;                                                                                          \
    }
GPUNETIO_ACCESSES(uint32_t, "32", "r")
GPUNETIO_ACCESSES(uint64_t, "64", "l")
#undef GPUNETIO_ACCESSES

// Two relaxed loads of neighbours, aligned to 16 bytes, in one request: a line that all threads read serves only so many.
GPUNETIO_DEVICE Pair load_pair(const uint64_t* at) {
    Pair pair;
    asm volatile("ld.relaxed.gpu.global.v2.b64 {%0, %1}, [%2];" : "=l"(pair.first), "=l"(pair.second) : "l"(at) : "memory");
    return pair;
}

// A load that the compiler may move, as out of a loop, so its value may be as old as the kernel. It gives 0 unless
// `wanted`: a branch around it would keep it in the loop.
GPUNETIO_DEVICE uint64_t load_settled(uint64_t address, bool wanted) {
    uint64_t value;
    asm("{ .reg .pred p; setp.ne.u32 p, %2, 0; mov.b64 %0, 0; @p ld.global.b64 %0, [%1]; }"
        : "=&l"(value) : "l"(address), "r"(unsigned(wanted)));
    return value;
}

// The same with the host and other GPUs. Each of the two words is whole, but they need not be of one store.
GPUNETIO_DEVICE Pair load_pair_system(const uint64_t* at) {
    Pair pair;
    asm volatile("ld.relaxed.sys.global.v2.b64 {%0, %1}, [%2];" : "=l"(pair.first), "=l"(pair.second) : "l"(at) : "memory");
    return pair;
}
GPUNETIO_DEVICE void store_pair_system(uint64_t* at, Pair pair) {
    asm volatile("st.relaxed.sys.global.v2.b64 [%0], {%1, %2};" ::"l"(at), "l"(pair.first), "l"(pair.second) : "memory");
}

// Read-modify-writes are for GPU memory: a GPU has no native atomics on the host's.
#define GPUNETIO_FETCH(name, instruction)                                                    \
    GPUNETIO_DEVICE uint64_t name(uint64_t* at, uint64_t value) {                            \
        uint64_t old;                                                                        \
        asm volatile(instruction " %0, [%1], %2;" : "=l"(old) : "l"(at), "l"(value) : "memory"); \
        return old;                                                                          \
    }
GPUNETIO_FETCH(fetch_add, "atom.relaxed.gpu.global.add.u64")
GPUNETIO_FETCH(fetch_add_acq_rel, "atom.acq_rel.gpu.global.add.u64")
GPUNETIO_FETCH(fetch_or, "atom.relaxed.gpu.global.or.b64")
GPUNETIO_FETCH(exchange, "atom.relaxed.gpu.global.exch.b64")
// Those named _system also reach a peer GPU over NVLink. On host memory they are atomic only among this GPU's threads.
GPUNETIO_FETCH(fetch_add_system, "atom.relaxed.sys.global.add.u64")
#undef GPUNETIO_FETCH

// False, but the assembler cannot tell, and takes it to depend on the lane.
GPUNETIO_DEVICE bool opaque_false() {
    unsigned own_bit;
    asm("mov.u32 %0, %%lanemask_eq;" : "=r"(own_bit));
    return !own_bit;
}

// The same address. The assembler joins the lanes' adds to one that does not depend on the lane, which for one lane's
// add only brings a branch, and a wait for the result.
GPUNETIO_DEVICE uint64_t* for_one_lane(uint64_t* at) { return at + opaque_false(); }

// Makes words that have just been loaded depend on the last, so that their loads share one trip. To save registers,
// the assembler would else use each before it loads the next.
template <int count>
GPUNETIO_DEVICE void await_together(uint32_t (&words)[count]) {
    const uint32_t zero = opaque_false() ? words[count - 1] : 0;
#pragma unroll
    for (int i = 0; i < count - 1; ++i) words[i] |= zero;
}

// Keeps the compiler from moving a use of this word ahead of a branch, where it would wait for the word's load.
GPUNETIO_DEVICE void use_from_here(uint64_t& word) { asm volatile("" : "+l"(word)); }

GPUNETIO_DEVICE void increase_if(bool wanted, uint64_t* at, uint64_t value) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p red.relaxed.gpu.global.add.u64 [%0], %1; }"
                 ::"l"(for_one_lane(at)), "l"(value), "r"(unsigned(wanted)));
}

// Adds 1 and gives the old value if `wanted`, and else gives ~0. The thread goes on until it uses that.
GPUNETIO_DEVICE uint64_t take_number_if(bool wanted, uint64_t* at) {
    uint64_t old;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; mov.b64 %0, -1; @p atom.relaxed.gpu.global.add.u64 %0, [%1], 1; }"
                 : "=&l"(old) : "l"(for_one_lane(at)), "r"(unsigned(wanted)));
    return old;
}

GPUNETIO_DEVICE uint64_t compare_exchange_system(uint64_t* at, uint64_t expected, uint64_t desired) {
    uint64_t old;
    asm volatile("atom.relaxed.sys.global.cas.b64 %0, [%1], %2, %3;" : "=l"(old) : "l"(at), "l"(expected), "l"(desired) : "memory");
    return old;
}

#define GPUNETIO_REDUCE(name, instruction)                                     \
    GPUNETIO_DEVICE void name(uint64_t* at, uint64_t value) {                  \
        asm volatile(instruction " [%0], %1;" ::"l"(at), "l"(value) : "memory"); \
    }
GPUNETIO_REDUCE(increase, "red.relaxed.gpu.global.add.u64")
GPUNETIO_REDUCE(raise_to, "red.relaxed.gpu.global.max.u64")
GPUNETIO_REDUCE(set_bits, "red.relaxed.gpu.global.or.b64")
GPUNETIO_REDUCE(keep_bits, "red.relaxed.gpu.global.and.b64")
GPUNETIO_REDUCE(add_system, "red.relaxed.sys.global.add.u64")
#undef GPUNETIO_REDUCE

// Acquires and releases.
template <Reach reach>
GPUNETIO_DEVICE void fence() {
    if (reach == gpu) asm volatile("fence.acq_rel.gpu;" ::: "memory");
    else asm volatile("fence.acq_rel.sys;" ::: "memory");
}

#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
#define GPUNETIO_HAS_ONE_WAY_FENCES
#endif

// Acquires only. From sm_90 that just drops cache lines, where a full fence waits on memory.
template <Reach reach>
GPUNETIO_DEVICE void fence_acquire() {
#ifdef GPUNETIO_HAS_ONE_WAY_FENCES
    if (reach == gpu) asm volatile("fence.acquire.gpu;" ::: "memory");
    else asm volatile("fence.acquire.sys;" ::: "memory");
#else
    fence<reach>();
#endif
}

// Releases only, which leaves the cache as it is.
template <Reach reach>
GPUNETIO_DEVICE void fence_release() {
#ifdef GPUNETIO_HAS_ONE_WAY_FENCES
    if (reach == gpu) asm volatile("fence.release.gpu;" ::: "memory");
    else asm volatile("fence.release.sys;" ::: "memory");
#else
    fence<reach>();
#endif
}

// Any number of polls, and then acquire_polled, acquire what those read. Where that fence is cheap, the polls overlap
// and leave the cache alone.
template <Reach reach>
GPUNETIO_DEVICE uint64_t poll(const uint64_t* at) {
#ifdef GPUNETIO_HAS_ONE_WAY_FENCES
    return load<reach>(at);
#else
    return load_acquire<reach>(at);
#endif
}
template <Reach reach>
GPUNETIO_DEVICE void acquire_polled() {
#ifdef GPUNETIO_HAS_ONE_WAY_FENCES
    fence_acquire<reach>();
#endif
}

GPUNETIO_DEVICE void store_words(Words4* at, Words4 value) {
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};"
                 ::"l"(at), "r"(value.word[0]), "r"(value.word[1]), "r"(value.word[2]), "r"(value.word[3]) : "memory");
}

GPUNETIO_DEVICE Words4 load_words(const Words4* at) {
    Words4 value;
    asm volatile("ld.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(value.word[0]), "=r"(value.word[1]), "=r"(value.word[2]), "=r"(value.word[3]) : "l"(at) : "memory");
    return value;
}

// Plain accesses that are known to be to global memory.
GPUNETIO_DEVICE uint64_t load_word(const uint64_t* at) {
    uint64_t value;
    asm volatile("ld.global.b64 %0, [%1];" : "=l"(value) : "l"(at) : "memory");
    return value;
}
GPUNETIO_DEVICE void store_word(uint64_t* at, uint64_t value) { asm volatile("st.global.b64 [%0], %1;" ::"l"(at), "l"(value) : "memory"); }

// Starts fetching these bytes into the cache, so that dependent loads do not each cross the bus.
GPUNETIO_DEVICE void prefetch(const void* at) { asm volatile("prefetch.global.L1 [%0];" ::"l"(at)); }

// One store to a card's register, never merged with another or split.
GPUNETIO_DEVICE void store_register(uint64_t* at, uint64_t value) {
    asm volatile("st.mmio.relaxed.sys.global.b64 [%0], %1;" ::"l"(at), "l"(value) : "memory");
}

// 64 bytes to a card's register as one write, which takes sm_90's bulk copy. Only a warp's first lane may call it.
#if __CUDA_ARCH__ >= 900
template <class Word = Words4>  // so that only a kernel that calls it has the shared memory
GPUNETIO_DEVICE void copy_to_register(uint64_t* at, const Word* from) {
    __shared__ Word staged[32][4];
    Word* own = staged[(threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) / 32];
    for (int i = 0; i < 4; ++i) own[i] = load_words(from + i);
    asm volatile("fence.proxy.async;\n"  // those stores, and all that the caller has released, before the copy
                 "cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 64;\n"
                 "cp.async.bulk.commit_group;\n"
                 "cp.async.bulk.wait_group 0;" ::"l"(at), "r"(uint32_t(__cvta_generic_to_shared(own))) : "memory");
}
#endif

// How often a waiter reads one word before it looks at anything else.
constexpr int kSpinLooks = 16;

// For a kernel that may start before the one ahead of it in its stream has ended: waits for that end.
GPUNETIO_DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
// Once every block has said so, such a kernel may start behind this one.
GPUNETIO_DEVICE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

GPUNETIO_DEVICE uint64_t now_ns() {
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

GPUNETIO_DEVICE unsigned lane() {
    unsigned id;
    asm("mov.u32 %0, %%laneid;" : "=r"(id));
    return id;
}

GPUNETIO_DEVICE uint32_t swap_bytes(uint32_t value) { return __byte_perm(value, 0, 0x0123); }

// As IEEE 754 has them, whatever the kernel's options: --use_fast_math would flush small results to zero.
#define GPUNETIO_EXACT(name, instruction)                                    \
    GPUNETIO_DEVICE float name(float a, float b) {                           \
        float result;                                                        \
        asm(instruction " %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));     \
        return result;                                                       \
    }
GPUNETIO_EXACT(add, "add.rn.f32")
GPUNETIO_EXACT(multiply, "mul.rn.f32")
GPUNETIO_EXACT(divide, "div.rn.f32")
#undef GPUNETIO_EXACT

GPUNETIO_DEVICE void pause(unsigned ns) {
    if (ns) __nanosleep(ns);
}

#else

// Stronger than their GPU twins where that costs little: a pass on the CPU says nothing about fences.
template <Reach, class T>
inline T load(const T* at) { return __atomic_load_n(at, __ATOMIC_ACQUIRE); }
template <Reach, class T>
inline T load_acquire(const T* at) { return __atomic_load_n(at, __ATOMIC_ACQUIRE); }
template <Reach>
inline void store(uint32_t* at, uint32_t value) { __atomic_store_n(at, value, __ATOMIC_RELEASE); }
template <Reach>
inline void store(uint64_t* at, uint64_t value) { __atomic_store_n(at, value, __ATOMIC_RELEASE); }

inline Pair load_pair(const uint64_t* at) { return {load<gpu>(at), load<gpu>(at + 1)}; }
inline uint64_t load_settled(uint64_t address, bool wanted) { return wanted ? load<gpu>(reinterpret_cast<uint64_t*>(address)) : 0; }
inline Pair load_pair_system(const uint64_t* at) { return load_pair(at); }
inline void store_pair_system(uint64_t* at, Pair pair) { store<system>(at, pair.first), store<system>(at + 1, pair.second); }

inline uint32_t compare_exchange(uint32_t* at, uint32_t expected, uint32_t desired) {
    return __sync_val_compare_and_swap(at, expected, desired);
}
inline uint64_t compare_exchange(uint64_t* at, uint64_t expected, uint64_t desired) {
    return __sync_val_compare_and_swap(at, expected, desired);
}
inline uint64_t fetch_add(uint64_t* at, uint64_t value) {
    // Else g++ 12 can turn `value + fetch_add(at, value)` into twice the old word.
    const volatile uint64_t old = __atomic_fetch_add(at, value, __ATOMIC_ACQ_REL);
    return old;
}
template <int count>
inline void await_together(uint32_t (&)[count]) {}
inline void use_from_here(uint64_t&) {}
inline void increase(uint64_t* at, uint64_t value) { __atomic_fetch_add(at, value, __ATOMIC_RELAXED); }
inline void increase_if(bool wanted, uint64_t* at, uint64_t value) {
    if (wanted) increase(at, value);
}
inline uint64_t take_number_if(bool wanted, uint64_t* at) { return wanted ? fetch_add(at, 1) : ~uint64_t(0); }
inline uint64_t fetch_add_acq_rel(uint64_t* at, uint64_t value) { return fetch_add(at, value); }
inline uint64_t fetch_or(uint64_t* at, uint64_t value) { return __atomic_fetch_or(at, value, __ATOMIC_ACQ_REL); }
inline uint64_t exchange(uint64_t* at, uint64_t value) { return __atomic_exchange_n(at, value, __ATOMIC_ACQ_REL); }
inline uint64_t fetch_add_system(uint64_t* at, uint64_t value) { return fetch_add(at, value); }
inline void add_system(uint64_t* at, uint64_t value) { fetch_add(at, value); }
inline uint64_t compare_exchange_system(uint64_t* at, uint64_t expected, uint64_t desired) {
    return compare_exchange(at, expected, desired);
}
inline void raise_to(uint64_t* at, uint64_t value) { atomicMax(at, value); }
inline void set_bits(uint64_t* at, uint64_t value) { __atomic_fetch_or(at, value, __ATOMIC_ACQ_REL); }
inline void keep_bits(uint64_t* at, uint64_t value) { __atomic_fetch_and(at, value, __ATOMIC_ACQ_REL); }

template <Reach>
inline void fence() { __atomic_thread_fence(__ATOMIC_ACQ_REL); }
template <Reach>
inline void fence_acquire() { __atomic_thread_fence(__ATOMIC_ACQUIRE); }
template <Reach>
inline void fence_release() { __atomic_thread_fence(__ATOMIC_RELEASE); }
template <Reach reach>
inline uint64_t poll(const uint64_t* at) { return load_acquire<reach>(at); }
template <Reach>
inline void acquire_polled() {}

inline void store_words(Words4* at, Words4 value) { __builtin_memcpy(at, &value, sizeof value); }
inline Words4 load_words(const Words4* at) { return *at; }
inline uint64_t load_word(const uint64_t* at) { return *at; }
inline void store_word(uint64_t* at, uint64_t value) { *at = value; }
inline void prefetch(const void* at) { __builtin_prefetch(at); }
inline void store_register(uint64_t* at, uint64_t value) { __atomic_store_n(at, value, __ATOMIC_SEQ_CST); }
inline void copy_to_register(uint64_t* at, const Words4* from) {
    uint64_t words[8];
    __builtin_memcpy(words, from, sizeof words);
    for (int i = 7; i >= 0; --i) store_register(at + i, words[i]);  // a card that polls the first finds them all
}
constexpr int kSpinLooks = 1;
inline void await_previous_kernel() {}
inline void admit_next_kernel() {}
inline uint64_t now_ns() { return gpunetio_cpu_now_ns(); }
inline unsigned lane() { return gpunetio_cpu_thread()->lane; }
inline uint32_t swap_bytes(uint32_t value) { return __builtin_bswap32(value); }

inline float add(float a, float b) { return a + b; }
inline float multiply(float a, float b) { return a * b; }
inline float divide(float a, float b) { return a / b; }

// Even a pause of 0 lets the block's other threads run: the one awaited may be among them.
inline void pause(unsigned ns) { __nanosleep(ns); }

#endif

GPUNETIO_DEVICE double add(double a, double b) { return a + b; }
GPUNETIO_DEVICE double multiply(double a, double b) { return a * b; }

GPUNETIO_DEVICE uint64_t swap_bytes(uint64_t value) {
    return uint64_t(swap_bytes(uint32_t(value))) << 32 | swap_bytes(uint32_t(value >> 32));
}

GPUNETIO_DEVICE Words4 words_of(uint64_t first, uint64_t second) {
    return {{uint32_t(first), uint32_t(first >> 32), uint32_t(second), uint32_t(second >> 32)}};
}

template <class T>
GPUNETIO_DEVICE T* pointer(uint64_t address) {
    return reinterpret_cast<T*>(address);
}

}  // namespace gpunetio::platform
