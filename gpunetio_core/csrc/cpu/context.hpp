// Stacks, and switching between them. Only callee-saved registers move, so a switch is a few instructions.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __has_feature  // clang's way to say what gcc's macros do
#if __has_feature(address_sanitizer) && !defined(__SANITIZE_ADDRESS__)
#define __SANITIZE_ADDRESS__ 1
#endif
#if __has_feature(thread_sanitizer) && !defined(__SANITIZE_THREAD__)
#define __SANITIZE_THREAD__ 1
#endif
#endif

namespace gpunetio::cpu {

// Saves the caller's registers and stack pointer in `*from`, then continues whoever saved `to`.
extern "C" __attribute__((visibility("hidden"))) void gpunetio_switch_context(void** from, void* to);

// A CUDA thread's stack, above a guard that turns an overflow into a fault.
class Stack {
public:
    static constexpr size_t kBytes = 512 << 10;  // CUDA's own limit on a thread's local memory

    Stack();  // throws std::system_error
    ~Stack();
    Stack(const Stack&) = delete;
    Stack& operator=(const Stack&) = delete;

    // A context that calls `entry`, which must never return. Stacks with different `colour`s start at
    // different offsets, or all of their tops would compete for the same few cache sets.
    void* prepare(void (*entry)(), unsigned colour);

    bool is_guard(const void* address) const { return uintptr_t(address) - uintptr_t(mapping_) < kGuardBytes; }
    bool holds(const void* address) const { return uintptr_t(address) - uintptr_t(mapping_) < kGuardBytes + kBytes; }

    // A switch from the scheduler to this stack, a switch back, and the first call of `entry`. A sanitizer must be
    // told of each, or it takes the fibers of one OS thread for a single call stack.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
    void enter(void** scheduler, void* context);
    void leave(void** context, void* scheduler);
    void entered();
#else
    void enter(void** scheduler, void* context) { gpunetio_switch_context(scheduler, context); }
    void leave(void** context, void* scheduler) { gpunetio_switch_context(context, scheduler); }
    void entered() {}
#endif

private:
    void forget_frames();  // a fiber never returns from `entry`, so a sanitizer still holds its frames

    static constexpr size_t kGuardBytes = 64 << 10;  // a whole page on every system

    char* mapping_;
#if defined(__SANITIZE_ADDRESS__)
    const void* scheduler_bottom_ = nullptr;
    size_t scheduler_bytes_ = 0;
#elif defined(__SANITIZE_THREAD__)
    void *fiber_ = nullptr, *scheduler_fiber_ = nullptr;
#endif
};

}  // namespace gpunetio::cpu
