// The arithmetic of an all-reduce. Operands combine in rank order, so every rank gets the same bits.
#pragma once

#include <gpunetio/floats.cuh>
#include <gpunetio/team/call.cuh>

namespace gpunetio {

// As in NumPy, integers wrap and a NaN spreads.
enum class Reduce { sum, min, max };

namespace teams {

template <class T>
struct Number {
    static_assert(T(0.5) == T(0), "all_reduce takes integers, float, double, Float16 and BFloat16.");
    using Wide = T;
    static constexpr int kType = (T(-1) < T(0) ? GPUNETIO_TEAM_TYPE_INT8 : GPUNETIO_TEAM_TYPE_UINT8) +
                                 (sizeof(T) == 8 ? 3 : sizeof(T) / 2);
    static GPUNETIO_DEVICE T add(T a, T b) { return T(uint64_t(a) + uint64_t(b)); }
    static GPUNETIO_DEVICE T narrow(T value) { return value; }
};

// 16-bit floats add up in float, and are rounded once.
template <class T, class Sum, int type>
struct Floating {
    using Wide = Sum;
    static constexpr int kType = type;
    static GPUNETIO_DEVICE Sum add(Sum a, Sum b) { return a + b; }
    // Processors differ in which NaN they make.
    static GPUNETIO_DEVICE T narrow(Sum value) {
        return T(value == value || sizeof(T) == 2 ? value : Sum(__longlong_as_double(0x7ff8000000000000)));
    }
};
template <> struct Number<Float16> : Floating<Float16, float, GPUNETIO_TEAM_TYPE_FLOAT16> {};
template <> struct Number<BFloat16> : Floating<BFloat16, float, GPUNETIO_TEAM_TYPE_BFLOAT16> {};
template <> struct Number<float> : Floating<float, float, GPUNETIO_TEAM_TYPE_FLOAT32> {};
template <> struct Number<double> : Floating<double, double, GPUNETIO_TEAM_TYPE_FLOAT64> {};

// Whether every rank gets every operand, and does all of the arithmetic.
GPUNETIO_DEVICE bool is_short(const gpunetio_team_state& state, uint64_t bytes) {
    constexpr uint64_t kShortBytes = 16 << 10;
    return (bytes <= kShortBytes) & (bytes <= state.slot_bytes);
}

// Where each member's part of a range lies: in its own buffer, or else in its slot of this rank's staging memory.
struct Operands {
    Members members;
    int rank;
    uint64_t own;
    Span<rdma::Remote> mapped;  // empty for staged operands
    uint64_t offset;            // into those buffers
    uint64_t slots, slot_bytes;

    GPUNETIO_DEVICE uint64_t source(unsigned place) const {
        const int peer = members.ranks[place];
        if (peer == rank) return own;
        return mapped.size() ? reinterpret_cast<uint64_t>(mapped[peer].ptr<char>()) + offset : slots + peer * slot_bytes;
    }
    GPUNETIO_DEVICE unsigned targets() const { return mapped.size() ? members.count : 1; }
    GPUNETIO_DEVICE uint64_t target(unsigned place) const { return mapped.size() ? source(place) : own; }
};

template <class T, unsigned width>
struct alignas(width * sizeof(T)) Pack {
    T item[width];
};

template <class T, unsigned width>
GPUNETIO_DEVICE void combine(Reduce op, typename Number<T>::Wide (&totals)[width], const Pack<T, width>& more) {
    using Wide = typename Number<T>::Wide;
#pragma unroll
    for (unsigned i = 0; i < width; ++i) {
        const Wide old = totals[i], next = more.item[i];
        const bool wins = next != next || (op == Reduce::min ? next < old : next > old);
        totals[i] = op == Reduce::sum ? Number<T>::add(old, next) : wins ? next : old;
    }
}

template <class T, unsigned width, unsigned loads_at_once>
GPUNETIO_DEVICE void reduce_packs(Reduce op, const Operands& operands, uint64_t begin, uint64_t end, Share share) {
    using Items = Pack<T, width>;
    const unsigned count = operands.members.count;
    const auto load = [&](unsigned place, uint64_t at) { return *platform::pointer<const Items>(operands.source(place) + at); };
#pragma unroll 1
    for (uint64_t at = begin + share.rank * sizeof(Items); at < end; at += share.members * sizeof(Items)) {
        typename Number<T>::Wide totals[width];
        Items result = load(0, at);
#pragma unroll
        for (unsigned i = 0; i < width; ++i) totals[i] = result.item[i];
#pragma unroll 1
        for (unsigned first = 1; first < count; first += loads_at_once) {
            Items loaded[loads_at_once] = {};
#pragma unroll
            for (unsigned i = 0; i < loads_at_once; ++i)
                if (first + i < count) loaded[i] = load(first + i, at);
#pragma unroll
            for (unsigned i = 0; i < loads_at_once; ++i)
                if (first + i < count) combine(op, totals, loaded[i]);
        }
#pragma unroll
        for (unsigned i = 0; i < width; ++i) result.item[i] = Number<T>::narrow(totals[i]);
#pragma unroll 1
        for (unsigned place = 0; place < operands.targets(); ++place)
            *platform::pointer<Items>(operands.target(place) + at) = result;
    }
}

// One thread's part of the bytes from `begin`, which is a multiple of 16, to `end`.
template <class T>
inline GPUNETIO_OUTLINED void reduce(Reduce op, Operands operands, uint64_t begin, uint64_t end, Share share) {
    constexpr unsigned kWide = 16;
    uint64_t addresses = 0;
#pragma unroll 1
    for (unsigned place = 0; place < operands.members.count; ++place) addresses |= operands.source(place);
    const uint64_t wide_end = addresses % kWide ? begin : end - (end - begin) % kWide;
    reduce_packs<T, kWide / sizeof(T), sizeof(T) == 1 ? 1 : 4>(op, operands, begin, wide_end, share);
    reduce_packs<T, 1, 1>(op, operands, wide_end, end, share);
}

constexpr int kFewRanks = 8;

// Of 16 bytes in each of at most so many slots, all loaded at once.
template <class T>
GPUNETIO_DEVICE platform::Words4 reduce_few(Reduce op, uint64_t first, uint64_t slot_bytes, int count) {
    constexpr unsigned kWidth = sizeof(platform::Words4) / sizeof(T);
    platform::Words4 loaded[kFewRanks] = {};
#pragma unroll
    for (int rank = 0; rank < kFewRanks; ++rank)
        if (rank < count) loaded[rank] = platform::load_words(platform::pointer<platform::Words4>(first + rank * slot_bytes));
    Pack<T, kWidth> items;
    typename Number<T>::Wide totals[kWidth];
    memcpy(&items, &loaded[0], sizeof items);
#pragma unroll
    for (unsigned i = 0; i < kWidth; ++i) totals[i] = items.item[i];
#pragma unroll 1
    for (int rank = 1; rank < count; ++rank) {
#pragma unroll
        for (int i = 1; i < kFewRanks; ++i) loaded[i - 1] = loaded[i];  // registers take no index
        memcpy(&items, &loaded[0], sizeof items);
        combine(op, totals, items);
    }
#pragma unroll
    for (unsigned i = 0; i < kWidth; ++i) items.item[i] = Number<T>::narrow(totals[i]);
    memcpy(&loaded[0], &items, sizeof items);
    return loaded[0];
}

// What to compute, as all_reduce takes it.
template <class T>
struct Reduction {
    Reduce op;

    GPUNETIO_DEVICE int type() const { return Number<T>::kType; }
    GPUNETIO_DEVICE size_t item_bytes() const { return sizeof(T); }
    GPUNETIO_DEVICE void operator()(const Operands& operands, uint64_t begin, uint64_t end, Share share) const {
        reduce<T>(op, operands, begin, end, share);
    }
    GPUNETIO_DEVICE platform::Words4 of_few(uint64_t first, uint64_t slot_bytes, int count) const {
        return reduce_few<T>(op, first, slot_bytes, count);
    }
};

}  // namespace teams
}  // namespace gpunetio
