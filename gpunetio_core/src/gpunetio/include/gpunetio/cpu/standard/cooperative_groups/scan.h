#pragma once
#pragma GCC system_header

#include <cooperative_groups.h>

namespace cooperative_groups {

#define GPUNETIO_OPERATOR(name, result)                                    \
    template <class Value>                                                 \
    struct name {                                                          \
        Value operator()(Value left, Value right) const { return result; } \
    };
GPUNETIO_OPERATOR(plus, left + right)
GPUNETIO_OPERATOR(less, right < left ? right : left)
GPUNETIO_OPERATOR(greater, left < right ? right : left)
GPUNETIO_OPERATOR(bit_and, left & right)
GPUNETIO_OPERATOR(bit_or, left | right)
GPUNETIO_OPERATOR(bit_xor, left ^ right)
#undef GPUNETIO_OPERATOR

// In a GPU's order, so that floats round alike.
template <class Value, class Combine = plus<Value>>
Value inclusive_scan(const coalesced_group& group, Value value, Combine combine = {}) {
    for (unsigned by = 1; by < group.size(); by *= 2) {
        const Value earlier = group.shfl_up(value, by);
        if (by <= group.thread_rank()) value = combine(value, earlier);
    }
    return value;
}

template <class Value, class Combine = plus<Value>>
Value exclusive_scan(const coalesced_group& group, Value value, Combine combine = {}) {
    const Value earlier = group.shfl_up(inclusive_scan(group, value, combine), 1);
    return group.thread_rank() ? earlier : Value{};
}

}  // namespace cooperative_groups
