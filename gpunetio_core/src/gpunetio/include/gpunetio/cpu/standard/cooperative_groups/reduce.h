// Each combines in a GPU's order, so that floats round alike.
#pragma once
#pragma GCC system_header

#include <cooperative_groups/scan.h>

namespace cooperative_groups {

template <unsigned kThreads, class Parent, class Value, class Combine>
Value reduce(const thread_block_tile<kThreads, Parent>& tile, Value value, Combine combine) {
    for (unsigned flip = kThreads / 2; flip; flip /= 2) value = combine(value, tile.shfl_xor(value, flip));
    return value;
}

template <class Value, class Combine>
Value reduce(const coalesced_group& group, Value value, Combine combine) {
    if (group.size() == 32) return reduce(thread_block_tile<32>(0, 32), value, combine);
    return group.shfl(inclusive_scan(group, value, combine), group.size() - 1);
}

}  // namespace cooperative_groups
