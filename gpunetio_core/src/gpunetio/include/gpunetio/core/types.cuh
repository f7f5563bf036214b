// The words and handles that every family shares.
#pragma once

#include <gpunetio/core/outcome.cuh>

namespace gpunetio {

enum class Status { ok, timeout, aborted, error, closed };

// `defer` lets a post wait for the next ring(), test, wait or undeferred post. It is only a hint.
enum class Post { now, defer };

// Who makes a call together.
enum class Scope { thread, warp, block };

// Timeout{} is the configured deadline: it counts time without progress, and its expiry fails the queue. An explicit
// one counts all time, and only ends its wait.
struct Timeout {
    static constexpr uint64_t kNever = ~uint64_t(0);

    uint64_t nanoseconds = 0;
    bool is_explicit = false;

    static GPUNETIO_DEVICE constexpr Timeout ns(uint64_t n) { return {n, true}; }
    static GPUNETIO_DEVICE constexpr Timeout ms(uint64_t n) { return ns(n < kNever / 1000000 ? n * 1000000 : kNever); }
    static GPUNETIO_DEVICE constexpr Timeout never() { return ns(kNever); }
};

// Where a call is in the source, for errors and dev.waits(). Each call that can fail takes one last, which is its
// caller's by default. A function of your own can do likewise, and pass it on.
struct Site {
    const char* file = nullptr;
    unsigned line = 0;

    static GPUNETIO_DEVICE constexpr Site here([[maybe_unused]] const char* file = __builtin_FILE(), [[maybe_unused]] unsigned line = __builtin_LINE()) {
#ifdef GPUNETIO_OWN_KERNELS
        return {};
#else
        return {file, line};
#endif
    }
};

// Stands for a post and all before it on its queue. Ticket{} is always complete.
struct Ticket {
    uint64_t value = 0;

    static GPUNETIO_DEVICE constexpr Ticket refused() { return {~uint64_t(0)}; }
    GPUNETIO_DEVICE constexpr bool was_refused() const { return value == ~uint64_t(0); }
};

namespace detail {

// Saturates, so that an offset that has left its buffer can never come back into it.
GPUNETIO_DEVICE uint64_t advance(uint64_t offset, uint64_t by) {
    return offset + by < offset ? ~uint64_t(0) : offset + by;
}

GPUNETIO_DEVICE uint64_t remaining(uint64_t offset, uint64_t size) { return offset < size ? size - offset : 0; }

GPUNETIO_DEVICE bool fits(uint64_t offset, uint64_t bytes, uint64_t size) {
    return (offset <= size) & (bytes <= size - offset);  // with no branch
}

}  // namespace detail

// Registered memory of this device, from some offset to its end.
struct Buffer {
    static constexpr const char* kHandleName = "Buffer";
    gpunetio_buffer raw = {};

    GPUNETIO_DEVICE Buffer operator+(size_t bytes) const {
        Buffer moved = *this;
        moved.raw.offset = detail::advance(raw.offset, bytes);
        return moved;
    }
    GPUNETIO_DEVICE size_t size() const { return detail::remaining(raw.offset, raw.bytes); }
    template <class T>
    GPUNETIO_DEVICE T* ptr() const {
        return platform::pointer<T>(raw.base + raw.offset);
    }
    GPUNETIO_DEVICE explicit operator bool() const { return raw.device != 0; }
};

// This device's 64-bit counters, from some index on. A queue call uses the first.
struct Signal {
    static constexpr const char* kHandleName = "Signal";
    gpunetio_signal raw = {};

    GPUNETIO_DEVICE Signal operator[](size_t index) const {
        Signal moved = *this;
        moved.raw.index = detail::advance(raw.index, index);
        return moved;
    }
    GPUNETIO_DEVICE size_t size() const { return detail::remaining(raw.index, raw.count); }
    GPUNETIO_DEVICE explicit operator bool() const { return raw.device != 0; }
};

// A table of handles. An index past its end gives a handle that tests false.
template <class T>
struct Span {
    using HandleItem = T;
    gpunetio_span raw = {};

    GPUNETIO_DEVICE T operator[](size_t index) const {
        if (index >= raw.count) return T{};
        T item = platform::pointer<const T>(raw.items)[index];
        detail::stamp_handle(item, raw.stamp, 0);
        return item;
    }
    GPUNETIO_DEVICE size_t size() const { return raw.count; }
    GPUNETIO_DEVICE uint32_t& stamp_word() { return raw.stamp; }
};

}  // namespace gpunetio
