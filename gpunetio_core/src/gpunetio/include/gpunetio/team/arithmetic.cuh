// The arithmetic of reductions, on 8 bytes of elements at a time. Every algorithm goes through it in the same order,
// so a result's bits depend on neither the tensor's size nor the element's place.
#pragma once

#include <gpunetio/floats.cuh>
#include <gpunetio/team/abi.h>

namespace gpunetio {

// As in NumPy, integers wrap and a NaN spreads. The last three take no floats.
enum class Reduce { sum, min, max, prod, avg, bit_and, bit_or, bit_xor };

namespace teams {

template <class T>
struct Element {
    static_assert(T(0.5) == T(0), "Reductions take integers, bool, float, double, Float16 and BFloat16.");
    static constexpr int kType = (T(-1) < T(0) ? GPUNETIO_TEAM_TYPE_INT8 : GPUNETIO_TEAM_TYPE_UINT8) + (sizeof(T) == 8 ? 3 : sizeof(T) / 2);
};
template <> struct Element<bool> { static constexpr int kType = GPUNETIO_TEAM_TYPE_UINT8; };
template <> struct Element<Float16> { static constexpr int kType = GPUNETIO_TEAM_TYPE_FLOAT16; };
template <> struct Element<BFloat16> { static constexpr int kType = GPUNETIO_TEAM_TYPE_BFLOAT16; };
template <> struct Element<float> { static constexpr int kType = GPUNETIO_TEAM_TYPE_FLOAT32; };
template <> struct Element<double> { static constexpr int kType = GPUNETIO_TEAM_TYPE_FLOAT64; };

// The byte of which a NaN is made, for any type that a call moves.
template <class T> inline constexpr uint8_t kNaNByte = 0;
template <> inline constexpr uint8_t kNaNByte<Float16> = 0xff;
template <> inline constexpr uint8_t kNaNByte<BFloat16> = 0xff;
template <> inline constexpr uint8_t kNaNByte<float> = 0xff;
template <> inline constexpr uint8_t kNaNByte<double> = 0xff;

template <class T> inline constexpr bool kIsBool = false;
template <> inline constexpr bool kIsBool<bool> = true;

// The elements so far: four floats for the 16-bit floats, which are rounded once; else the 8 bytes as they are.
struct Total {
    uint32_t word[4];

    GPUNETIO_DEVICE uint64_t bits() const { return uint64_t(word[1]) << 32 | word[0]; }
    static GPUNETIO_DEVICE Total of(uint64_t bits) { return {{uint32_t(bits), uint32_t(bits >> 32), 0, 0}}; }
};

namespace arithmetic {

GPUNETIO_DEVICE bool is_narrow(unsigned type) { return type >= GPUNETIO_TEAM_TYPE_FLOAT16; }
GPUNETIO_DEVICE bool adds(Reduce op) { return op == Reduce::sum || op == Reduce::avg; }
GPUNETIO_DEVICE bool is_bitwise(Reduce op) { return op >= Reduce::bit_and; }

template <class T>
GPUNETIO_DEVICE T combine_floats(Reduce op, T old, T next) {
    if (adds(op)) return platform::add(old, next);
    if (op == Reduce::prod) return platform::multiply(old, next);
    return next != next || (op == Reduce::min ? next < old : next > old) ? next : old;
}

// Each is extended to 64 bits for `act`, and cut back afterwards.
template <class Act>
GPUNETIO_DEVICE uint64_t each_integer(unsigned type, uint64_t first, uint64_t second, Act act) {
    const unsigned bits = 8u << type % 4, spare = 64 - bits;
    const bool is_signed = type >= GPUNETIO_TEAM_TYPE_INT8;
    const auto extend = [&](uint64_t value) { return is_signed ? uint64_t(int64_t(value << spare) >> spare) : value << spare >> spare; };
    uint64_t result = 0;
#pragma unroll 1
    for (unsigned at = 0; at < 64; at += bits) result |= act(extend(first >> at), extend(second >> at), is_signed) << spare >> spare << at;
    return result;
}

GPUNETIO_DEVICE Total widen(unsigned type, uint64_t unit) {
    if (!is_narrow(type)) return Total::of(unit);
    Total total;
#pragma unroll
    for (unsigned i = 0; i < 4; ++i) {
        Float16 half;
        half.bits = uint16_t(unit >> 16 * i);
        total.word[i] = type == GPUNETIO_TEAM_TYPE_FLOAT16 ? __float_as_uint(half) : uint32_t(half.bits) << 16;
    }
    return total;
}

GPUNETIO_DEVICE Total combine(unsigned type, Reduce op, Total total, Total next) {
    if (type == GPUNETIO_TEAM_TYPE_FLOAT64)
        return Total::of(__double_as_longlong(combine_floats(op, __longlong_as_double(total.bits()), __longlong_as_double(next.bits()))));
    if (type < GPUNETIO_TEAM_TYPE_FLOAT64 && is_bitwise(op)) {
        const uint64_t a = total.bits(), b = next.bits();
        return Total::of(op == Reduce::bit_and ? a & b : op == Reduce::bit_or ? a | b : a ^ b);
    }
    if (type < GPUNETIO_TEAM_TYPE_FLOAT64)
        return Total::of(each_integer(type, total.bits(), next.bits(), [op](uint64_t a, uint64_t b, bool is_signed) {
            const bool is_less = is_signed ? int64_t(b) < int64_t(a) : b < a;
            return adds(op) ? a + b : op == Reduce::prod ? a * b : is_less == (op == Reduce::min) ? b : a;
        }));
#pragma unroll
    for (unsigned i = 0; i < 4; ++i)
        if (i < 2 || is_narrow(type))
            total.word[i] = __float_as_uint(combine_floats(op, __uint_as_float(total.word[i]), __uint_as_float(next.word[i])));
    return total;
}

inline GPUNETIO_OUTLINED Total divide(unsigned type, Total total, unsigned by) {
    if (type == GPUNETIO_TEAM_TYPE_FLOAT64) return Total::of(__double_as_longlong(__longlong_as_double(total.bits()) / by));
    if (type < GPUNETIO_TEAM_TYPE_FLOAT64)
        return Total::of(each_integer(type, total.bits(), 0, [by](uint64_t sum, uint64_t, bool is_signed) {
            const bool is_negative = is_signed && int64_t(sum) < 0;
            const uint64_t size = (is_negative ? 0 - sum : sum) / by;
            return is_negative ? 0 - size : size;
        }));
#pragma unroll
    for (uint32_t& word : total.word) word = __float_as_uint(platform::divide(__uint_as_float(word), float(by)));
    return total;
}

// Processors differ in which NaN they make, so each type has one.
GPUNETIO_DEVICE uint64_t narrow(unsigned type, Total total) {
    if (type < GPUNETIO_TEAM_TYPE_FLOAT64) return total.bits();
    if (type == GPUNETIO_TEAM_TYPE_FLOAT64) return total.bits() << 1 > uint64_t(0x7ff) << 53 ? uint64_t(0x7ff8) << 48 : total.bits();
    uint64_t unit = 0;
#pragma unroll
    for (unsigned i = 0; i < 4; ++i) {
        const float value = __uint_as_float(total.word[i]);
        if (is_narrow(type)) unit |= uint64_t(type == GPUNETIO_TEAM_TYPE_FLOAT16 ? Float16(value).bits : BFloat16(value).bits) << 16 * i;
        else if (i < 2) unit |= uint64_t(value == value ? total.word[i] : 0x7fc00000) << 32 * i;
    }
    return unit;
}

}  // namespace arithmetic

// The sums that programs spend their time in, as straight code.
template <unsigned type>
struct FloatSum {
    static constexpr bool kIsInline = true;

    GPUNETIO_DEVICE Total fold(Total total, uint64_t unit, bool is_first) const {
        const Total next = arithmetic::widen(type, unit);
        return is_first ? next : arithmetic::combine(type, Reduce::sum, total, next);
    }
    GPUNETIO_DEVICE uint64_t finish(Total total, unsigned divisor) const {
        return arithmetic::narrow(type, divisor > 1 ? arithmetic::divide(type, total, divisor) : total);
    }
};

// All the rest, as one copy that chooses at run time.
struct AnyReduction {
    static constexpr bool kIsInline = false;
    unsigned type;
    Reduce op;

    GPUNETIO_DEVICE Total fold(Total total, uint64_t unit, bool is_first) const { return fold(type, op, total, unit, is_first); }
    GPUNETIO_DEVICE uint64_t finish(Total total, unsigned divisor) const { return finish(type, total, divisor); }

private:
    static GPUNETIO_OUTLINED Total fold(unsigned type, Reduce op, Total total, uint64_t unit, bool is_first) {
        const Total next = arithmetic::widen(type, unit);
        return is_first ? next : arithmetic::combine(type, op, total, next);
    }
    static GPUNETIO_OUTLINED uint64_t finish(unsigned type, Total total, unsigned divisor) {
        return arithmetic::narrow(type, divisor > 1 ? arithmetic::divide(type, total, divisor) : total);
    }
};

// The same for 16 bytes.
struct WideTotal {
    Total low, high;

    template <class Reduction>
    GPUNETIO_DEVICE void fold(Reduction reduction, platform::Words4 next, bool is_first) {
        low = reduction.fold(low, uint64_t(next.word[1]) << 32 | next.word[0], is_first);
        high = reduction.fold(high, uint64_t(next.word[3]) << 32 | next.word[2], is_first);
    }
    template <class Reduction>
    GPUNETIO_DEVICE platform::Words4 finish(Reduction reduction, unsigned divisor) const {
        const uint64_t first = reduction.finish(low, divisor), second = reduction.finish(high, divisor);
        return {{uint32_t(first), uint32_t(first >> 32), uint32_t(second), uint32_t(second >> 32)}};
    }
};

template <class Act>
GPUNETIO_DEVICE void with_float_sum(unsigned type, Act act) {
    if (type == GPUNETIO_TEAM_TYPE_FLOAT32) act(FloatSum<GPUNETIO_TEAM_TYPE_FLOAT32>{});
    else if (type == GPUNETIO_TEAM_TYPE_BFLOAT16) act(FloatSum<GPUNETIO_TEAM_TYPE_BFLOAT16>{});
    else act(FloatSum<GPUNETIO_TEAM_TYPE_FLOAT16>{});
}

template <class Act>
GPUNETIO_DEVICE void with_reduction(unsigned type, Reduce op, Act act) {
    if (arithmetic::adds(op) && type >= GPUNETIO_TEAM_TYPE_FLOAT32) with_float_sum(type, act);
    else act(AnyReduction{type, op});
}

}  // namespace teams
}  // namespace gpunetio
