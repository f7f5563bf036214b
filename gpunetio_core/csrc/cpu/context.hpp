// Stacks, and switching between them. Only callee-saved registers move, so a switch is a few instructions.
#pragma once

#include <cstddef>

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

private:
    static constexpr size_t kGuardBytes = 64 << 10;  // a whole page on every system

    char* mapping_;
};

}  // namespace gpunetio::cpu
