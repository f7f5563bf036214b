// How a kernel that moves the bytes itself learns that a buffer or queue is still open. A key, from Python's
// `KeyTable`, is a 16-bit generation above the 48-bit address of a word, whose low three bits are the driver's flags.
// While the key is open, that word holds the same generation above its rights.
#pragma once

#include <gpunetio/core/types.cuh>

namespace gpunetio {

// Peers need `read` or `write`. Bits 4 to 31 are the driver's.
enum class Right : uint32_t { open = 1, read = 2, write = 4, local_write = 8 };

// One load of a key's word. Construct several before asking any, so that their loads overlap.
class KeyCheck {
public:
    static constexpr uint64_t kTableBytes = sizeof(uint64_t) << 16;

    // Of its word.
    static GPUNETIO_DEVICE uint64_t address(uint64_t key) { return key & ((uint64_t(1) << kGenerationShift) - 8); }

    // A handle from before its device gained this backend has no key.
    GPUNETIO_DEVICE explicit KeyCheck(uint64_t key) : KeyCheck(key, key != 0) {}
    GPUNETIO_DEVICE KeyCheck(uint64_t key, bool exists)
        : key_(key), word_(exists ? platform::load<platform::system>(platform::pointer<uint64_t>(address(key))) : 0) {}

    GPUNETIO_DEVICE bool is_open() const { return allows(Right::open); }
    GPUNETIO_DEVICE bool allows(Right right) const {
        return (word_ ^ key_) >> kGenerationShift == 0 && (word_ & uint32_t(right));
    }
    // 0 if it allows that. Several combine by `|`, which is quicker than as many tests.
    GPUNETIO_DEVICE uint32_t lacks(Right right) const {
        return uint32_t((word_ ^ key_) >> kGenerationShift) | (~uint32_t(word_) & uint32_t(right));
    }

private:
    static constexpr unsigned kGenerationShift = 48;

    uint64_t key_, word_;
};

}  // namespace gpunetio
