// A call's rounds. In each, the blocks share out some work, they tell the ranks, and all wait for theirs.
//
// Blocks claim the work as they go, so they wait only for blocks that are running, and a grid of any size finishes.
#pragma once

#include <gpunetio/moe/losses.cuh>

namespace gpunetio::moe {

// A round's number is that of its control word.
enum Round : unsigned { kSent = GPUNETIO_MOE_WORD_SENT, kRelayed = GPUNETIO_MOE_WORD_RELAYED };

// What a rank sets another's READING word to. Each block of that one takes its share away.
constexpr uint64_t kReading = 1 << 16;

// By the whole block, once all of a round's work is done. `lends` says that near ranks go on to load from this one.
GPUNETIO_DEVICE void announce(Round round, bool lends, bool only_near) {
    using namespace platform;
    const Call& c = call();
    each(c.ranks(), [&](unsigned rank) {
        if (c.is_masked(rank) || (!c.is_near(rank) && only_near)) return;
        if (!c.is_near(rank)) return fence<gpu>(), network::set(rank, round, c.round_over());  // after every block's posts
        if (lends) store<platform::system>(own_word(GPUNETIO_MOE_WORD_READING + c.number % 2, rank), kReading);
        if (rank == c.rank()) return;
        fence<platform::system>();  // every block's stores, before the word
        store<platform::system>(word_on(rank, round), c.round_over());
    });
    __syncthreads();  // the leader starts at this rank's own word, and needs the tickets of the others
    if (leads_block()) fence<gpu>(), store<platform::system>(own_word(round, c.rank()), c.round_over());
}

// By the whole block. On one host, each item adds its share to the ranks' words, so none waits to learn if it is the last.
GPUNETIO_DEVICE void announce_item(unsigned item, unsigned items, bool lends) {
    constexpr unsigned kShares = 1 << GPUNETIO_MOE_SHARE_BITS;
    const Call& c = call();
    each(c.ranks(), [&](unsigned rank) {
        if (c.is_masked(rank)) return;
        if (lends && !item) platform::store<platform::system>(own_word(GPUNETIO_MOE_WORD_READING + c.number % 2, rank), kReading);
        platform::fence_release<platform::system>();  // the block's stores, before its share
        platform::add_system(word_on(rank, kSent), item ? 1 : kShares - (items - 1));
    });
}

constexpr unsigned kMostItems = 1 << GPUNETIO_MOE_SHARE_BITS;  // of the first round

// By the whole block: calls `work` for the items that it claims, and tells the ranks.
template <class Work>
GPUNETIO_DEVICE void run_round(Round round, unsigned items, bool lends, bool only_near, Work work) {
    using namespace platform;
    Call& c = call();
    if (round == kRelayed) {  // the first round's claim was made on entry
        if (leads_block()) c.item = fetch_add(c.state().claimed + round, 1);
        __syncthreads();
    }
    for (unsigned item; (item = unsigned(c.item)) < items;) {
        work(item);
        __syncthreads();
        bool is_last = false;
        if (threadIdx.x == blockDim.x - 1) {
            if (kHasNetwork) fence<gpu>(), is_last = fetch_add(c.state().finished + round, 1) + 1 == items;  // the block's stores and posts come first
            c.item = fetch_add(c.state().claimed + round, 1);
        }
        if (!kHasNetwork) announce_item(item, items, lends);
        if (__syncthreads_or(is_last) && kHasNetwork) return announce(round, lends, only_near);
    }
}

// By the whole block, before a barrier. It leaves the call's fault and masks as they are for the whole grid.
GPUNETIO_DEVICE void await_round(Round round, bool only_near = false) {
    using namespace platform;
    constexpr uint64_t kDecided = uint64_t(1) << 32;
    Call& c = call();
    gpunetio_moe_state& state = c.state();
    const bool needs_no_leader = c.needs_no_leader();
    const auto all_have_come = [&] {
        bool have_come = true;
        each(c.ranks(), [&](unsigned rank) { have_come &= read_word(round, rank) >= c.round_over(); });
        return have_come;
    };
    bool has_stood = false;
    uint64_t verdict = 0;
    for (unsigned polls = 0;; ++polls) {
        if (leads_block()) verdict = load<gpu>(state.verdicts + round);
        const bool is_over = needs_no_leader && all_have_come();
        if (__syncthreads_and(is_over && verdict <= kDecided)) {
            if (threadIdx.x < c.ranks()) fence_acquire<platform::system>();  // what the ranks wrote before their words
            return;
        }
        if (needs_no_leader && polls < teams::kQuickPolls) continue;
        bool leads = false;
        if (leads_block() && !verdict && !has_stood && load_acquire<gpu>(own_word(round, c.rank())) >= c.round_over())
            has_stood = true, leads = !fetch_add(state.leaders + round, 1);
        if (__syncthreads_or(leads)) {
            const Fault fault = lead_wait(round, only_near);
            fence<platform::system>();  // what the ranks wrote before their words, and the masks, before the verdict
            __syncthreads();
            if (leads_block()) store<gpu>(state.verdicts + round, verdict = kDecided | fault.packed), fence<gpu>();  // before it is cleared
        }
        if (__syncthreads_or(verdict != 0)) break;
        if (leads_block() && polls >= teams::kQuickPolls) teams::pause_at(uint64_t(polls) << 10);
    }
    if (leads_block()) fence_acquire<platform::system>(), c.fault = {uint32_t(verdict)};  // all that the leader has seen
    __syncthreads();
    if (c.may_mask()) each(c.ranks(), [&](unsigned rank) { c.masks[rank] = load<gpu>(c.mask(rank)); });
    __syncthreads();
}

// By the thread that takes that rank, after the first round. Every rank finds the same faults.
GPUNETIO_DEVICE void check_header(unsigned rank, const gpunetio_moe_header& header, uint64_t dispatch) {
    Call& c = call();
    unsigned code = header.call != c.number ? GPUNETIO_MOE_FAULT_DIFFERS : least<unsigned>(header.fault, GPUNETIO_MOE_FAULT_TOO_MANY);
    if (!code && (header.signature != c.plan.signature || header.count > c.plan.max_tokens)) code = GPUNETIO_MOE_FAULT_DIFFERS;
    if (!code && header.dispatch != dispatch) code = GPUNETIO_MOE_FAULT_OTHER_DISPATCH;
    if (!code) return;
    if (!blockIdx.x) blame(Fault::of(code, rank));
    atomicMax(&c.fault.packed, Fault::of(code, rank).packed);
}

// By the whole block, once it is past its last round. Its leader gets how many blocks were before it, and should use
// that last of all, so that nothing waits for the trip.
GPUNETIO_DEVICE uint64_t depart() { return leads_block() ? platform::fetch_add(&call().state().departed, 1) : 0; }

// By the whole block. The first reports the call's fault, and the last to depart makes all ready for the next call.
GPUNETIO_DEVICE void end_call(uint64_t departed, int64_t detail) {
    const Call& c = call();
    gpunetio_moe_state& state = c.state();
    if (!leads_block()) return;
    if (c.fault && !blockIdx.x) {
        const bool is_in_header = c.fault.code() >= GPUNETIO_MOE_FAULT_BAD_ID && c.fault.code() <= GPUNETIO_MOE_FAULT_TOO_MANY;
        fail_launch(c.fault, is_in_header ? c.header_from(c.fault.rank())->detail : detail);
    }
    if (departed + 1 < gridDim.x) return;
    state.calls = c.number, state.departed = 0;
    for (unsigned round = 0; round < 2; ++round) state.claimed[round] = state.finished[round] = state.leaders[round] = state.verdicts[round] = 0;
}

// By the whole block, after its last load from other ranks. False if one may have overwritten what was loaded.
template <class HasLent>
GPUNETIO_DEVICE bool end_reading(HasLent has_lent) {
    const Call& c = call();
    const uint64_t share = kReading / gridDim.x + (blockIdx.x ? 0 : kReading % gridDim.x);
    bool is_cut_off = false;
    __syncthreads();
    each(c.ranks(), [&](unsigned rank) {
        if (!c.is_near(rank) || c.is_masked(rank) || !has_lent(rank)) return;
        platform::add_system(word_on(rank, GPUNETIO_MOE_WORD_READING + c.number % 2), 0 - share);
        if (!c.may_mask() || c.fault) return;
        platform::fence<platform::system>();  // the block's loads, before this one
        if (has_masked_this_rank(rank)) is_cut_off = true, fail_launch(Fault::of(GPUNETIO_MOE_FAULT_CUT_OFF, rank), 0);
    });
    return !c.may_mask() || !__syncthreads_or(is_cut_off);
}

}  // namespace gpunetio::moe
