// Cooperative groups. NVIDIA's header builds only for a GPU.
#pragma once
#pragma GCC system_header

#include <type_traits>

namespace cooperative_groups {

class thread_block {
public:
    static void sync() { __syncthreads(); }
    static unsigned thread_rank() { return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z); }
    static unsigned num_threads() { return blockDim.x * blockDim.y * blockDim.z; }
    static unsigned size() { return num_threads(); }
    static dim3 group_index() { return blockIdx; }
    static dim3 thread_index() { return threadIdx; }
    static dim3 dim_threads() { return blockDim; }
    static dim3 group_dim() { return blockDim; }
};

class grid_group {
public:
    static unsigned long long block_rank() { return blockIdx.x + gridDim.x * (blockIdx.y + 1ull * gridDim.y * blockIdx.z); }
    static unsigned long long num_blocks() { return 1ull * gridDim.x * gridDim.y * gridDim.z; }
    static unsigned long long thread_rank() { return block_rank() * thread_block::size() + thread_block::thread_rank(); }
    static unsigned long long num_threads() { return num_blocks() * thread_block::size(); }
    static unsigned long long size() { return num_threads(); }
    static dim3 block_index() { return blockIdx; }
    static dim3 dim_blocks() { return gridDim; }
    static dim3 group_dim() { return gridDim; }
    static bool is_valid() { return gpunetio_cpu_grid_is_resident(); }
    static void sync() { gpunetio_cpu_grid_barrier(); }
};

// Any lanes of one warp. Its masks have a bit for each rank.
class coalesced_group {
public:
    explicit coalesced_group(unsigned lanes, unsigned place = 0, unsigned places = 1)
        : lanes_(lanes), place_(place), places_(places) {}

    void sync() const { __syncwarp(lanes_); }
    unsigned thread_rank() const { return __popc(lanes_ & ((1u << gpunetio::cpu::lane()) - 1)); }
    unsigned num_threads() const { return __popc(lanes_); }
    unsigned size() const { return num_threads(); }
    unsigned meta_group_rank() const { return place_; }
    unsigned meta_group_size() const { return places_; }

    template <class Value>
    Value shfl(Value value, unsigned rank) const {
        unsigned long long words[(sizeof(Value) + 7) / 8] = {};
        __builtin_memcpy(words, &value, sizeof value);
        for (auto& word : words) word = __shfl_sync(lanes_, word, __fns(lanes_, 0, rank % size() + 1));
        __builtin_memcpy(static_cast<void*>(&value), words, sizeof value);
        return value;
    }
    template <class Value>
    Value shfl_up(Value value, unsigned by) const {
        return shfl(value, thread_rank() - (by <= thread_rank() ? by : 0));
    }
    template <class Value>
    Value shfl_down(Value value, unsigned by) const {
        return shfl(value, thread_rank() + (by < size() - thread_rank() ? by : 0));
    }

    int any(int vote) const { return __any_sync(lanes_, vote); }
    int all(int vote) const { return __all_sync(lanes_, vote); }
    unsigned ballot(int vote) const { return ranks_of(__ballot_sync(lanes_, vote)); }
    template <class Value>
    unsigned match_any(Value value) const {
        return ranks_of(__match_any_sync(lanes_, value));
    }
    template <class Value>
    unsigned match_all(Value value, int& all_equal) const {
        return ranks_of(__match_all_sync(lanes_, value, &all_equal));
    }

    unsigned get_mask() const { return lanes_; }

private:
    unsigned ranks_of(unsigned lanes) const {
        unsigned ranks = 0;
        for (unsigned rest = lanes_, rank = 0; rest; rest &= rest - 1, ++rank) ranks |= unsigned(!!(lanes & rest & -rest)) << rank;
        return ranks;
    }

    unsigned lanes_, place_, places_;
};

template <unsigned kThreads, class Parent = void>
class thread_block_tile : public coalesced_group {
    static_assert(kThreads <= 32, "tiles of several warps");
    static_assert(kThreads && !(kThreads & (kThreads - 1)), "A tile's size must be a power of two.");

public:
    thread_block_tile(unsigned parent_rank, unsigned parent_size)
        : coalesced_group(~0u >> (32 - kThreads) << (gpunetio::cpu::lane() & -kThreads), parent_rank / kThreads,
                          (parent_size + kThreads - 1) / kThreads) {}
    template <class OtherParent>
    thread_block_tile(const thread_block_tile<kThreads, OtherParent>& other) : coalesced_group(other) {}

    static constexpr unsigned num_threads() { return kThreads; }
    static constexpr unsigned size() { return kThreads; }
    static unsigned thread_rank() { return gpunetio::cpu::lane() % kThreads; }

    template <class Value>
    Value shfl_xor(Value value, unsigned flip) const {
        return shfl(value, thread_rank() ^ flip);
    }
};

// A block or some lanes, for a function that takes either.
class thread_group {
public:
    thread_group(thread_block) : lanes_(0) {}
    thread_group(coalesced_group lanes) : lanes_(lanes) {}

    void sync() const { lanes_.get_mask() ? lanes_.sync() : thread_block::sync(); }
    unsigned long long thread_rank() const { return lanes_.get_mask() ? lanes_.thread_rank() : thread_block::thread_rank(); }
    unsigned long long num_threads() const { return lanes_.get_mask() ? lanes_.size() : thread_block::size(); }
    unsigned long long size() const { return num_threads(); }

    // The caller's part, when the group is cut every `threads` ranks.
    coalesced_group part(unsigned threads) const {
        const unsigned rank = thread_rank(), first = rank - rank % threads;
        const unsigned count = size() - first < threads ? size() - first : threads;
        unsigned lanes = 0;
        for (unsigned other = first; other < first + count; ++other)
            lanes |= 1u << (lanes_.get_mask() ? __fns(lanes_.get_mask(), 0, other + 1) : other % 32);
        return coalesced_group(lanes, rank / threads, (size() + threads - 1) / threads);
    }

private:
    coalesced_group lanes_;  // none for a block
};

inline thread_block this_thread_block() { return {}; }
inline grid_group this_grid() { return {}; }
inline thread_block_tile<1> this_thread() { return {0, 1}; }
// Inlined, because the runtime groups lanes by the address that they call from.
__attribute__((__always_inline__)) inline coalesced_group coalesced_threads() { return coalesced_group(__activemask()); }

template <unsigned kThreads, class Parent>
thread_block_tile<kThreads, Parent> tiled_partition(const Parent& parent) {
    return {unsigned(parent.thread_rank()), unsigned(parent.size())};
}
inline coalesced_group tiled_partition(const thread_group& parent, unsigned threads) {
    if (!threads || threads > 32 || threads & (threads - 1))
        gpunetio_cpu_trap("a tiled_partition whose size is not a power of two up to 32", nullptr, 0);
    return parent.part(threads);
}
template <class Label>
coalesced_group labeled_partition(const coalesced_group& parent, Label label) {
    return coalesced_group(__match_any_sync(parent.get_mask(), label));
}
inline coalesced_group binary_partition(const coalesced_group& parent, bool side) { return labeled_partition(parent, side); }

template <class Group>
void sync(const Group& group) {
    group.sync();
}
template <class Group>
auto thread_rank(const Group& group) {
    return group.thread_rank();
}
template <class Group>
auto group_size(const Group& group) {
    return group.size();
}

template <class Group, class Function, class... Arguments>
void invoke_one(const Group& group, Function&& function, Arguments&&... arguments) {
    if (group.thread_rank() == 0) function(static_cast<Arguments&&>(arguments)...);
}
template <class Function, class... Arguments>
auto invoke_one_broadcast(const coalesced_group& group, Function&& function, Arguments&&... arguments) {
    std::decay_t<decltype(function(static_cast<Arguments&&>(arguments)...))> result{};
    if (group.thread_rank() == 0) result = function(static_cast<Arguments&&>(arguments)...);
    return group.shfl(result, 0);
}

}  // namespace cooperative_groups
