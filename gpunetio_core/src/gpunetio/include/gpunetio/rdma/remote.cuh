// A peer's memory and signals, from dev.attach(descriptor).
#pragma once

#include <gpunetio/core/signals.cuh>

namespace gpunetio::rdma {

struct Remote {
    static constexpr const char* kHandleName = "rdma::Remote";
    gpunetio_remote raw = {};

    GPUNETIO_DEVICE Remote operator+(size_t bytes) const {
        Remote moved = *this;
        moved.raw.offset = gpunetio::detail::advance(raw.offset, bytes);
        return moved;
    }
    GPUNETIO_DEVICE size_t size() const { return gpunetio::detail::remaining(raw.offset, raw.bytes); }

    // Null unless a backend has mapped the memory into this GPU.
    template <class T>
    GPUNETIO_DEVICE T* ptr() const {
        return raw.mapped ? platform::pointer<T>(raw.mapped + raw.offset) : nullptr;
    }
    GPUNETIO_DEVICE explicit operator bool() const { return raw.device != 0; }
};

struct RemoteSignal {
    static constexpr const char* kHandleName = "rdma::RemoteSignal";
    Remote words;

    GPUNETIO_DEVICE RemoteSignal operator[](size_t index) const {
        constexpr size_t kLargest = ~size_t(0) / sizeof(uint64_t);
        return {words + (index < kLargest ? index : kLargest) * sizeof(uint64_t)};
    }
    GPUNETIO_DEVICE size_t size() const { return words.size() / sizeof(uint64_t); }
    GPUNETIO_DEVICE explicit operator bool() const { return bool(words); }

    GPUNETIO_DEVICE uint64_t subject() const { return gpunetio::detail::signal_subject(words.raw.identity, words.raw.offset / sizeof(uint64_t)); }
};

namespace detail {

// As Span's [], for a table that never changes under a kernel, so that a loop loads the handle once.
GPUNETIO_DEVICE Remote settled_remote(gpunetio_span table, size_t index) {
    uint64_t words[sizeof(Remote) / sizeof(uint64_t)];
#pragma unroll
    for (unsigned i = 0; i < sizeof words / sizeof(uint64_t); ++i)
        words[i] = platform::load_settled(table.items + index * sizeof words + i * sizeof(uint64_t), index < table.count);
    Remote remote;
    memcpy(&remote.raw, words, sizeof words);
    remote.raw.offset = 0;  // as in every handle from Python, and now the compiler knows
    return remote;
}

}  // namespace detail
}  // namespace gpunetio::rdma
