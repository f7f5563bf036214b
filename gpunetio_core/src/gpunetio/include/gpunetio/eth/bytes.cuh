// A view of bytes that checks each access, and assumes no alignment.
#pragma once

#include <gpunetio/core/types.cuh>

namespace gpunetio::eth {

namespace detail {

template <size_t bytes>
struct Unsigned;
template <> struct Unsigned<1> { using Type = uint8_t; };
template <> struct Unsigned<2> { using Type = uint16_t; };
template <> struct Unsigned<4> { using Type = uint32_t; };
template <> struct Unsigned<8> { using Type = uint64_t; };

}  // namespace detail

class Bytes {
public:
    GPUNETIO_DEVICE Bytes() {}
    GPUNETIO_DEVICE Bytes(void* data, size_t size) : data_(static_cast<uint8_t*>(data)), size_(size) {}
    GPUNETIO_DEVICE explicit Bytes(Buffer buffer) : Bytes(buffer.ptr<uint8_t>(), buffer.size()) {}

    GPUNETIO_DEVICE size_t size() const { return size_; }
    GPUNETIO_DEVICE bool empty() const { return !size_; }
    GPUNETIO_DEVICE uint8_t* data() const { return data_; }
    GPUNETIO_DEVICE bool has(size_t offset, size_t bytes) const { return gpunetio::detail::fits(offset, bytes, size_); }

    // As much of that range as lies in this view.
    GPUNETIO_DEVICE Bytes slice(size_t offset, size_t bytes = ~size_t(0)) const {
        if (offset > size_) return {};
        return {data_ + offset, bytes < size_ - offset ? bytes : size_ - offset};
    }

    // A big-endian integer or float; 0 unless all of it lies in the view.
    template <class T>
    GPUNETIO_DEVICE T be(size_t offset) const {
        typename detail::Unsigned<sizeof(T)>::Type bits = 0;
        if (has(offset, sizeof(T)))
            for (size_t i = 0; i < sizeof(T); ++i) bits = uint64_t(bits) << 8 | data_[offset + i];
        T value;
        memcpy(&value, &bits, sizeof(T));
        return value;
    }

    // Stores nothing, and gives false, unless all of it lies in the view.
    template <class T>
    GPUNETIO_DEVICE bool set_be(size_t offset, T value) const {
        if (!has(offset, sizeof(T))) return false;
        typename detail::Unsigned<sizeof(T)>::Type bits;
        memcpy(&bits, &value, sizeof(T));
        for (size_t i = 0; i < sizeof(T); ++i) data_[offset + i] = uint8_t(bits >> 8 * (sizeof(T) - 1 - i));
        return true;
    }

private:
    uint8_t* data_ = nullptr;
    size_t size_ = 0;
};

// Copies as much as both views hold, and returns that count. They must not overlap. It is quickest when their
// addresses are equal modulo 16.
inline GPUNETIO_OUTLINED size_t copy(Bytes to, Bytes from) {
    const size_t bytes = to.size() < from.size() ? to.size() : from.size();
    uint8_t* dst = to.data();
    const uint8_t* src = from.data();
#ifdef GPUNETIO_CPU
    if (bytes) memcpy(dst, src, bytes);
#else
    constexpr size_t kInFlight = 4;  // loads that share one trip to memory
    size_t done = 0;
    if ((uint64_t(dst) ^ uint64_t(src)) % sizeof(uint4) == 0) {
        for (; done < bytes && uint64_t(src + done) % sizeof(uint4); ++done) dst[done] = src[done];
        while (size_t count = (bytes - done) / sizeof(uint4)) {
            uint4 words[kInFlight];
#pragma unroll
            for (size_t i = 0; i < kInFlight; ++i)
                if (i < count) words[i] = reinterpret_cast<const uint4*>(src + done)[i];
#pragma unroll
            for (size_t i = 0; i < kInFlight; ++i)
                if (i < count) reinterpret_cast<uint4*>(dst + done)[i] = words[i];
            done += (count < kInFlight ? count : kInFlight) * sizeof(uint4);
        }
    }
    for (; done < bytes; ++done) dst[done] = src[done];
#endif
    return bytes;
}

}  // namespace gpunetio::eth
