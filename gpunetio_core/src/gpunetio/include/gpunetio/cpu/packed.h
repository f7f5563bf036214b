// Intrinsics on a word as four bytes or two 16-bit parts, such as __dp4a and __vsubss4.
#pragma once

#include <gpunetio/cpu/vectors.h>

namespace gpunetio::cpu {

template <class Part>
int part(unsigned word, unsigned index) {
    return Part(word >> 8 * sizeof(Part) * index);
}

template <class Part, class Combine>
unsigned each_part(unsigned a, unsigned b, Combine combine) {
    constexpr unsigned bits = 8 * sizeof(Part);
    unsigned word = 0;
    for (unsigned i = 0; i < 32 / bits; ++i) word |= (combine(part<Part>(a, i), part<Part>(b, i)) & ((1u << bits) - 1)) << bits * i;
    return word;
}

template <class Part>
int saturate(int value) {
    constexpr int span = 1 << 8 * sizeof(Part), lowest = Part(-1) < 0 ? -span / 2 : 0;
    return value < lowest ? lowest : value >= lowest + span ? lowest + span - 1 : value;
}

template <class Part, class Byte>
unsigned dot(unsigned parts, unsigned bytes, unsigned sum) {
    for (unsigned i = 0; i < 4 / sizeof(Part); ++i) sum += part<Part>(parts, i) * part<Byte>(bytes, i);
    return sum;
}

template <class Part>
unsigned sum_of_differences(unsigned a, unsigned b) {
    unsigned sum = 0;
    for (unsigned i = 0; i < 4 / sizeof(Part); ++i) sum += __builtin_abs(part<Part>(a, i) - part<Part>(b, i));
    return sum;
}

template <class Vector>
unsigned word_of(Vector vector) {
    unsigned word;
    __builtin_memcpy(&word, &vector, sizeof word);
    return word;
}

}  // namespace gpunetio::cpu

#define GPUNETIO_DOT(name, Integer, Part, Byte, Parts, Bytes, shift)                 \
    GPUNETIO_BUILT_IN Integer name(Integer a, Integer b, Integer sum) {              \
        return gpunetio::cpu::dot<Part, Byte>(a, unsigned(b) >> shift, sum);         \
    }                                                                                \
    GPUNETIO_BUILT_IN Integer name(Parts a, Bytes b, Integer sum) {                  \
        return name(Integer(gpunetio::cpu::word_of(a)), Integer(gpunetio::cpu::word_of(b)), sum); \
    }
GPUNETIO_DOT(__dp4a, int, int8_t, int8_t, char4, char4, 0)
GPUNETIO_DOT(__dp4a, unsigned, uint8_t, uint8_t, uchar4, uchar4, 0)
GPUNETIO_DOT(__dp2a_lo, int, int16_t, int8_t, short2, char4, 0)
GPUNETIO_DOT(__dp2a_lo, unsigned, uint16_t, uint8_t, ushort2, uchar4, 0)
GPUNETIO_DOT(__dp2a_hi, int, int16_t, int8_t, short2, char4, 16)
GPUNETIO_DOT(__dp2a_hi, unsigned, uint16_t, uint8_t, ushort2, uchar4, 16)
#undef GPUNETIO_DOT

#define GPUNETIO_EACH(name, Part, result)                                                  \
    GPUNETIO_BUILT_IN unsigned __v##name(unsigned first, unsigned second) {                \
        return gpunetio::cpu::each_part<Part>(first, second, [](int a, int b) -> int { return result; }); \
    }
#define GPUNETIO_COMPARE(name, Part, holds) GPUNETIO_EACH(cmp##name, Part, -(holds)) GPUNETIO_EACH(set##name, Part, holds)
#define GPUNETIO_BY_SIGN(sign, count, Part)                                        \
    GPUNETIO_EACH(add##sign##s##count, Part, gpunetio::cpu::saturate<Part>(a + b)) \
    GPUNETIO_EACH(sub##sign##s##count, Part, gpunetio::cpu::saturate<Part>(a - b)) \
    GPUNETIO_EACH(absdiff##sign##count, Part, __builtin_abs(a - b))                \
    GPUNETIO_EACH(avg##sign##count, Part, (a + b + (a + b >= 0)) >> 1)             \
    GPUNETIO_EACH(min##sign##count, Part, a < b ? a : b)                           \
    GPUNETIO_EACH(max##sign##count, Part, a > b ? a : b)                           \
    GPUNETIO_COMPARE(lt##sign##count, Part, a < b)                                 \
    GPUNETIO_COMPARE(le##sign##count, Part, a <= b)                                \
    GPUNETIO_COMPARE(gt##sign##count, Part, a > b)                                 \
    GPUNETIO_COMPARE(ge##sign##count, Part, a >= b)                                \
    GPUNETIO_BUILT_IN unsigned __vsad##sign##count(unsigned a, unsigned b) { return gpunetio::cpu::sum_of_differences<Part>(a, b); }
#define GPUNETIO_PACKED(count, Signed, Unsigned)                                                   \
    GPUNETIO_BY_SIGN(s, count, Signed)                                                             \
    GPUNETIO_BY_SIGN(u, count, Unsigned)                                                           \
    GPUNETIO_EACH(add##count, Unsigned, a + b)                                                     \
    GPUNETIO_EACH(sub##count, Unsigned, a - b)                                                     \
    GPUNETIO_EACH(haddu##count, Unsigned, (a + b) >> 1)                                            \
    GPUNETIO_COMPARE(eq##count, Unsigned, a == b)                                                  \
    GPUNETIO_COMPARE(ne##count, Unsigned, a != b)                                                  \
    GPUNETIO_BUILT_IN unsigned __vneg##count(unsigned a) { return __vsub##count(0, a); }           \
    GPUNETIO_BUILT_IN unsigned __vnegss##count(unsigned a) { return __vsubss##count(0, a); }       \
    GPUNETIO_BUILT_IN unsigned __vabs##count(unsigned a) { return __vabsdiffs##count(a, 0); }      \
    GPUNETIO_BUILT_IN unsigned __vabsss##count(unsigned a) { return __vmaxs##count(a, __vnegss##count(a)); }
GPUNETIO_PACKED(2, int16_t, uint16_t)
GPUNETIO_PACKED(4, int8_t, uint8_t)
#undef GPUNETIO_PACKED
#undef GPUNETIO_BY_SIGN
#undef GPUNETIO_COMPARE
#undef GPUNETIO_EACH
