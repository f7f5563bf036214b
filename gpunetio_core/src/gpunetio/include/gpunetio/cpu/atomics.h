// Atomics, fences and cache-hinted accesses.
#pragma once

#include <gpunetio/cpu/vectors.h>

namespace gpunetio::cpu {

// The checker takes CUDA's atomics for what they are, and makes each as strong as it is here.
#ifdef GPUNETIO_CHECK
constexpr int kAtomicOrder = __ATOMIC_RELAXED;
#else
constexpr int kAtomicOrder = __ATOMIC_SEQ_CST;
#endif

// Keeps an argument out of template deduction, so that atomicAdd(&wide, 1) compiles as in CUDA.
template <class T>
struct Exactly {
    using Type = T;
};

template <class T, class Change>
T update(T* at, Change change) {
    T old, next;
    __atomic_load(at, &old, __ATOMIC_RELAXED);
    do next = change(old);
    while (!__atomic_compare_exchange(at, &old, &next, true, kAtomicOrder, __ATOMIC_RELAXED));
    return old;
}

}  // namespace gpunetio::cpu

#define GPUNETIO_ATOMIC_AS(name, result)                                   \
    template <class T>                                                     \
    T name(T* at, typename gpunetio::cpu::Exactly<T>::Type value) {        \
        return gpunetio::cpu::update(at, [=](T old) -> T { return result; }); \
    }
#define GPUNETIO_ATOMIC(name, result) \
    GPUNETIO_ATOMIC_AS(name, result) GPUNETIO_ATOMIC_AS(name##_block, result) GPUNETIO_ATOMIC_AS(name##_system, result)
GPUNETIO_ATOMIC(atomicAdd, old + value)
GPUNETIO_ATOMIC(atomicSub, old - value)
GPUNETIO_ATOMIC(atomicExch, value)
GPUNETIO_ATOMIC(atomicMin, value < old ? value : old)
GPUNETIO_ATOMIC(atomicMax, value > old ? value : old)
GPUNETIO_ATOMIC(atomicInc, old >= value ? 0 : old + 1)
GPUNETIO_ATOMIC(atomicDec, old == 0 || old > value ? value : old - 1)
GPUNETIO_ATOMIC(atomicAnd, old & value)
GPUNETIO_ATOMIC(atomicOr, old | value)
GPUNETIO_ATOMIC(atomicXor, old ^ value)
#undef GPUNETIO_ATOMIC
#undef GPUNETIO_ATOMIC_AS

template <class T>
T atomicCAS(T* at, typename gpunetio::cpu::Exactly<T>::Type expected, typename gpunetio::cpu::Exactly<T>::Type desired) {
    __atomic_compare_exchange(at, &expected, &desired, false, gpunetio::cpu::kAtomicOrder, __ATOMIC_RELAXED);
    return expected;
}
#define atomicCAS_block atomicCAS
#define atomicCAS_system atomicCAS

// Each element is atomic on its own, as on a GPU.
inline float2 atomicAdd(float2* at, float2 value) { return {atomicAdd(&at->x, value.x), atomicAdd(&at->y, value.y)}; }
inline float4 atomicAdd(float4* at, float4 value) {
    return {atomicAdd(&at->x, value.x), atomicAdd(&at->y, value.y), atomicAdd(&at->z, value.z), atomicAdd(&at->w, value.w)};
}

inline void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void __threadfence_block() { __threadfence(); }
inline void __threadfence_system() { __threadfence(); }

template <class T>
T __ldg(const T* at) {
    __atomic_signal_fence(__ATOMIC_SEQ_CST);  // __ldcv in a loop must load each time round
    return *at;
}
#define __ldca __ldg
#define __ldcg __ldg
#define __ldcs __ldg
#define __ldcv __ldg
#define __ldlu __ldg

template <class T>
void __stwb(T* at, typename gpunetio::cpu::Exactly<T>::Type value) {
    *at = value;
}
#define __stcg __stwb
#define __stcs __stwb
#define __stwt __stwb
