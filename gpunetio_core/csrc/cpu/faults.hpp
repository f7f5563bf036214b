// Turns a kernel's crash into an error of its launch, and finds out where it was.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

namespace gpunetio::cpu {

// The calls that a fiber is in, innermost first.
struct Backtrace {
    static constexpr unsigned kMostFrames = 32;

    uintptr_t frames[kMostFrames];
    unsigned count = 0;

    void take();

    // Whether the innermost is in the module of `entry`, or is a call such as memcpy that came straight from there.
    // Deeper within a library, the fiber may hold a lock.
    bool ends_near(const void* entry) const;

    // The module's path and the frames' offsets in it, as _runtime/cpu/faults.py reads them.
    std::string encode(const void* entry) const;
};

struct Crash {
    int signal = 0;
    const void* address = nullptr;
    bool has_address = false;
    Backtrace backtrace;

    std::string describe() const;
};

// While one lives, a fault in a fiber of its OS thread goes to Block::crash, on a stack that no overflow has used up.
class CrashCatcher {
public:
    CrashCatcher();
    ~CrashCatcher();

private:
    std::unique_ptr<char[]> stack_;
};

std::string kernel_name(const void* entry);

// Ends the process as the signal would have, after naming the kernel.
[[noreturn]] void die_of(const Crash& crash, const void* entry, const std::string& why);

}  // namespace gpunetio::cpu
