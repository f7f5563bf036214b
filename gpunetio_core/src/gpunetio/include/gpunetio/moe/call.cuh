// One call as a block sees it. It lies in shared memory, so that outlined functions need no arguments.
#pragma once

#include <gpunetio/moe/abi.h>

#include <gpunetio/team.cuh>

namespace gpunetio::moe {

using platform::pointer;
using teams::divide_up;
using teams::leads_block;
using teams::least;

// With no rank on another host, a build leaves out the backends' code.
constexpr bool kHasNetwork = GPUNETIO_TEAM_NETWORK;

// A gpunetio_moe_fault above the rank to blame, in 16 bits.
struct Fault {
    uint32_t packed;

    static GPUNETIO_DEVICE Fault of(unsigned code, unsigned rank) { return {code << GPUNETIO_TEAM_RANK_BITS | rank}; }
    GPUNETIO_DEVICE explicit operator bool() const { return packed; }
    GPUNETIO_DEVICE unsigned code() const { return packed >> GPUNETIO_TEAM_RANK_BITS; }
    GPUNETIO_DEVICE unsigned rank() const { return packed & ((1 << GPUNETIO_TEAM_RANK_BITS) - 1); }
};

// A build for one exchange's sizes has them as constants, which hide the fields. A short call's time is mostly its
// instructions, and that takes away every division.
struct Plan : gpunetio_moe_plan {
#ifdef GPUNETIO_MOE_RANKS
    static constexpr uint32_t local_experts = GPUNETIO_MOE_LOCAL_EXPERTS, hidden = GPUNETIO_MOE_HIDDEN, top_k = GPUNETIO_MOE_TOP_K;
    static constexpr bool is_float16 = GPUNETIO_MOE_IS_FLOAT16;
#endif
};

struct Call {
    Plan plan;
    gpunetio_team team;
    Shared memory, words;
    int64_t* waits;  // or null: the nanoseconds for which each rank was waited for
    uint64_t number;
    uint64_t item;  // that the block has claimed; after the rounds, a fault's detail
    Fault fault;
    uint64_t memories[GPUNETIO_MOE_MOST_RANKS];  // each rank's; 0 unless this one loads and stores there
    uint64_t* control_words[GPUNETIO_MOE_MOST_RANKS];  // likewise
    uint8_t masks[GPUNETIO_MOE_MOST_RANKS];  // a gpunetio_moe_mask

    GPUNETIO_DEVICE unsigned rank() const { return team.rank; }
#ifdef GPUNETIO_MOE_RANKS
    GPUNETIO_DEVICE unsigned ranks() const { return GPUNETIO_MOE_RANKS; }
    GPUNETIO_DEVICE bool may_mask() const { return GPUNETIO_MOE_MAY_MASK; }
#else
    GPUNETIO_DEVICE unsigned ranks() const { return team.size; }
    GPUNETIO_DEVICE bool may_mask() const { return plan.arena.may_mask; }
#endif
    GPUNETIO_DEVICE bool is_masked(unsigned rank) const { return may_mask() && masks[rank]; }
    GPUNETIO_DEVICE uint64_t round_over() const { return number << GPUNETIO_MOE_SHARE_BITS; }  // a control word's value
    GPUNETIO_DEVICE uint64_t epoch() const { return number >> GPUNETIO_MOE_EPOCH_SHIFT; }
    GPUNETIO_DEVICE gpunetio_moe_state& state() const { return *pointer<gpunetio_moe_state>(plan.arena.state); }
    GPUNETIO_DEVICE gpunetio_moe_link& link(unsigned rank) const { return pointer<gpunetio_moe_link>(plan.arena.links)[rank]; }
    GPUNETIO_DEVICE uint32_t* mask(unsigned rank) const { return pointer<uint32_t>(plan.arena.masks) + rank; }
    GPUNETIO_DEVICE bool is_near(unsigned rank) const { return memories[rank]; }
    GPUNETIO_DEVICE bool has_gateways() const { return kHasNetwork && plan.arena.has_gateways; }
    // Each block can then see for itself that a round is over.
    GPUNETIO_DEVICE bool needs_no_leader() const { return !kHasNetwork && !may_mask() && !waits; }

    // Offsets into any rank's memory. A rank that sends this call has taken the last, so the other slot's is in use.
    GPUNETIO_DEVICE uint64_t slot() const { return number % 2 * plan.arena.slot_bytes; }
    GPUNETIO_DEVICE uint64_t manifest_from(unsigned rank) const { return slot() + rank * plan.manifest_stride; }
    GPUNETIO_DEVICE uint64_t token_in(unsigned area, unsigned token) const {
        return slot() + plan.rows_at + area * plan.area_stride + uint64_t(token) * plan.token_bytes;
    }
    GPUNETIO_DEVICE uint64_t cell_in(unsigned inbox, unsigned token, unsigned cell) const {
        return slot() + plan.rows_at + inbox * plan.inbox_stride + (uint64_t(token) * plan.cells_per_token + cell) * plan.cell_bytes;
    }

    template <class T>
    GPUNETIO_DEVICE T* at(unsigned rank, uint64_t offset) const { return pointer<T>(memories[rank] + offset); }
    template <class T>
    GPUNETIO_DEVICE T* own(uint64_t offset) const { return at<T>(rank(), offset); }
    GPUNETIO_DEVICE const gpunetio_moe_header* header_from(unsigned rank) const { return own<gpunetio_moe_header>(manifest_from(rank)); }
    // Unless it can be written in place, it lies here until it is put.
    GPUNETIO_DEVICE gpunetio_moe_header* header_to(unsigned to) const {
        if (is_near(to) && !is_masked(to)) return at<gpunetio_moe_header>(to, manifest_from(rank()));
        return own<gpunetio_moe_header>(manifest_from(to) + plan.manifest_bytes);
    }
};

GPUNETIO_DEVICE Call& call() {
    __shared__ Call shared;
    return shared;
}

// The block's threads divide the indices.
template <class Act>
GPUNETIO_DEVICE void each(unsigned count, Act act) {
#pragma unroll 1
    for (unsigned index = threadIdx.x; index < count; index += blockDim.x) act(index);
}

// By the whole block. The trip for the first bytes of an array then overlaps one that the block is about to make.
GPUNETIO_DEVICE void prefetch_start(const void* array, uint64_t bytes) {
    constexpr unsigned kLine = 128, kMostLines = 64;
    if (const unsigned line = blockDim.x - 1 - threadIdx.x; line < kMostLines && line * kLine < bytes)
        platform::prefetch(static_cast<const char*>(array) + line * kLine);
}

// By the whole block, first of all. A launch that sends has then claimed an item of its work.
GPUNETIO_DEVICE void enter(const Team& team, const Shared& memory, const Shared& words, const gpunetio_moe_plan& plan, int64_t* waits) {
    using namespace platform;
    Call& c = call();
    if (threadIdx.x == blockDim.x - 1) static_cast<gpunetio_moe_plan&>(c.plan) = plan, c.team = team.raw, c.memory = memory, c.words = words, c.waits = waits;
    each(team.size(), [&](unsigned rank) {
        const bool is_near = !kHasNetwork || pointer<gpunetio_moe_link>(plan.arena.links)[rank].is_near;
        const char* const mapped = rank == team.rank() ? memory.local().ptr<char>() : memory.on(rank).ptr<char>();
        c.control_words[rank] = rank == team.rank() ? words.local().ptr<uint64_t>() : words.on(rank).ptr<uint64_t>();
        c.memories[rank] = is_near ? reinterpret_cast<uint64_t>(mapped) : 0;
    });
    await_previous_kernel();
    auto& state = *pointer<gpunetio_moe_state>(plan.arena.state);
    uint64_t item = 0;
    Pair start{};
    if (leads_block()) start = load_pair(&state.calls), item = plan.phases & GPUNETIO_MOE_SEND ? fetch_add(state.claimed, 1) : 0;
    if (plan.arena.may_mask) each(team.size(), [&](unsigned rank) { c.masks[rank] = load<gpu>(pointer<uint32_t>(plan.arena.masks) + rank); });
    if (leads_block()) c.number = start.first + 1, c.fault = {uint32_t(start.second)}, c.item = item;
}

// The arrays of a dispatch's two records, as abi.h lists them.
struct Routing {
    gpunetio_moe_routing* start;

    GPUNETIO_DEVICE int32_t* ranges() const { return reinterpret_cast<int32_t*>(start + 1); }
    GPUNETIO_DEVICE int32_t* counts() const { return ranges() + 2 * call().plan.local_experts * call().ranks(); }
    GPUNETIO_DEVICE int32_t* from_ranks() const { return counts() + call().plan.local_experts; }
    GPUNETIO_DEVICE int32_t* ids() const { return from_ranks() + call().ranks(); }
    GPUNETIO_DEVICE int32_t* cells() const { return ids() + call().plan.tokens * call().plan.top_k; }
};

struct Arrivals {
    int32_t* origins;  // the source rank above 16 bits for the token

    GPUNETIO_DEVICE uint64_t choices() const { return uint64_t(call().plan.most_arrivals) * call().plan.top_k; }
    GPUNETIO_DEVICE int32_t* ids() const { return origins + call().plan.most_arrivals; }
    GPUNETIO_DEVICE int32_t* rows() const { return ids() + choices(); }
    GPUNETIO_DEVICE int32_t* weights() const { return rows() + choices(); }
    GPUNETIO_DEVICE int32_t* ordinals() const { return weights() + choices(); }  // as a cell's; -1 unless it starts a row
    GPUNETIO_DEVICE int32_t* sources() const { return ordinals() + choices(); }
};

// Where the answer to one of a rank's own choices comes back. Choices that share a row share it.
struct Cell {
    int32_t packed;  // -1 for no choice

    static GPUNETIO_DEVICE Cell of(unsigned owner, unsigned first, unsigned ordinal) { return {int32_t(owner << 16 | first << 8 | ordinal)}; }
    GPUNETIO_DEVICE explicit operator bool() const { return packed >= 0; }
    GPUNETIO_DEVICE unsigned owner() const { return packed >> 16; }
    GPUNETIO_DEVICE unsigned first() const { return packed >> 8 & 0xff; }  // the choice that starts its row
    GPUNETIO_DEVICE unsigned ordinal() const { return packed & 0xff; }     // of that row, among the token's on its owner
};

}  // namespace gpunetio::moe
