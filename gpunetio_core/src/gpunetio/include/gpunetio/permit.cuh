// How a kernel that moves the bytes itself learns that a buffer or queue is still open. A key, from Python's
// `Permit`, is a generation above the 48-bit address of a word. While the permit is open, that word holds the same
// generation above its rights.
#pragma once

#include <gpunetio/core/types.cuh>

namespace gpunetio {

// `open` is all that the owner needs. Peers need `read` or `write`.
enum class Right : uint64_t { open = 1, read = 2, write = 4 };

GPUNETIO_DEVICE bool permits(uint64_t key, Right right) {
    constexpr unsigned kGenerationShift = 48;
    if (!key) return false;
    const uint64_t address = key & ((uint64_t(1) << kGenerationShift) - 1);
    const uint64_t word = platform::load<platform::system>(platform::pointer<uint64_t>(address));
    return (word ^ key) >> kGenerationShift == 0 && (word & uint64_t(right));
}

}  // namespace gpunetio
