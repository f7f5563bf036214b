// The slow side of a wait. One block of a launch, its leader, decides which ranks are lost or late, and what follows.
#pragma once

#include <gpunetio/moe/links.cuh>

namespace gpunetio::moe {

GPUNETIO_DEVICE gpunetio_moe_report& report() { return *pointer<gpunetio_moe_report>(call().plan.arena.report); }

// A fault names one rank. This lets the host name all.
GPUNETIO_DEVICE void blame(Fault fault) {
    platform::store<platform::system>(reinterpret_cast<uint64_t*>(&report() + 1) + fault.rank(), call().number << 8 | fault.code());
}

inline GPUNETIO_OUTLINED void fail_launch(Fault fault, int64_t value) {
    const Call& c = call();
    const auto& team = *pointer<const gpunetio_team_state>(c.team.state);
    const uint32_t stamp = c.team.queues.stamp;
    auto* const teams_report = pointer<gpunetio_team_report>(team.report);
    detail::fail_launch(teams::outcome_for(team, stamp), c.plan.arena.serial, fault.packed, c.number, value);
    platform::store<platform::system>(&teams_report->failures, platform::now_ns());
}

GPUNETIO_DEVICE void give_up_on(unsigned rank, Fault fault) { set_word(rank, GPUNETIO_MOE_WORD_GAVE_UP, (call().epoch() + 1) << 16 | fault.packed); }

// Why that rank has masked this one, or has halted.
GPUNETIO_DEVICE Fault given_up_by(unsigned rank) {
    const uint64_t word = read_word(GPUNETIO_MOE_WORD_GAVE_UP, rank);
    return {word >> 16 > call().epoch() ? uint32_t(word & 0xffff) : 0};
}
GPUNETIO_DEVICE bool has_masked_this_rank(unsigned rank) {
    const Fault fault = given_up_by(rank);
    return fault && fault.rank() == call().rank() && rank != call().rank();
}

// This rank goes on to overwrite what it has sent, so the other must hear of it first, or get no more of it.
inline GPUNETIO_OUTLINED void mask_rank(unsigned rank) {
    Call& c = call();
    const bool is_answer = has_masked_this_rank(rank);
    c.masks[rank] = is_answer ? GPUNETIO_MOE_MASK_IN_ANSWER : GPUNETIO_MOE_MASK_OWN;
    platform::store<platform::gpu>(c.mask(rank), uint32_t(c.masks[rank]));
    if (is_answer) return;
    give_up_on(rank, Fault::of(GPUNETIO_MOE_FAULT_LATE, rank));
    platform::fence<platform::system>();  // that word, before the next calls' stores
}

// A rank whose word has not come. The team's context is loaded.
GPUNETIO_DEVICE Fault why_missing(unsigned rank) {
    using namespace platform;
    const teams::Context& team = teams::context();
    const unsigned place = team.place_of(rank);
    if (place == team.layout.count) return Fault::of(GPUNETIO_MOE_FAULT_LOST, rank);
    if (const teams::Fault fault = teams::check_link(place))
        return fault.code() == GPUNETIO_TEAM_FAULT_ABORTED ? Fault::of(GPUNETIO_MOE_FAULT_ABORTED, call().rank()) : Fault::of(GPUNETIO_MOE_FAULT_LOST, rank);
    if (rank == call().rank()) return {};
    teams::note_awaited(place);
    if (const Fault theirs = given_up_by(rank)) {
        if (theirs.rank() == call().rank()) return Fault::of(GPUNETIO_MOE_FAULT_MISSED, rank);
        if (theirs.code() == GPUNETIO_MOE_FAULT_MISSED) return Fault::of(GPUNETIO_MOE_FAULT_LATE, rank);
        return theirs.code() == GPUNETIO_MOE_FAULT_ABORTED ? Fault::of(GPUNETIO_MOE_FAULT_LOST, rank) : theirs;
    }
    if (kHasNetwork && !call().is_near(rank)) {
        teams::network::lend_thread(place, 0);
        if (teams::wait_state().is_due) {  // its word may be behind long puts
            const uint64_t incoming = load<gpu>(&teams::queue_to(place).header().incoming);
            if (exchange(&team.link(place).incoming, incoming) != incoming) teams::wait_state().has_moved = true;
        }
    }
    return teams::wait_state().has_expired ? Fault::of(GPUNETIO_MOE_FAULT_LATE, rank) : Fault{};
}

// By the whole block. Masks are mutual. But where most ranks have masked this one, it is the one at fault.
GPUNETIO_DEVICE Fault answer_masks() {
    __shared__ unsigned against, others, witness;
    const Call& c = call();
    if (leads_block()) against = others = 0;
    __syncthreads();
    each(c.ranks(), [&](unsigned rank) {
        const bool is_against = c.masks[rank] != GPUNETIO_MOE_MASK_OWN && has_masked_this_rank(rank);
        if (is_against) atomicAdd(&against, 1), atomicExch(&witness, rank), blame(Fault::of(GPUNETIO_MOE_FAULT_MISSED, rank));
        if (is_against || (rank != c.rank() && !c.is_masked(rank))) atomicAdd(&others, 1);
    });
    __syncthreads();
    if (2 * against > others) return Fault::of(GPUNETIO_MOE_FAULT_MISSED, witness);
    each(c.ranks(), [&](unsigned rank) {
        if (!c.is_masked(rank) && has_masked_this_rank(rank)) mask_rank(rank);
    });
    __syncthreads();
    return {};
}

// By the whole block: waits for that word of each rank that is not masked, or of only the near ones.
inline GPUNETIO_OUTLINED Fault lead_wait(unsigned word, bool only_near) {
    __shared__ bool has_come[GPUNETIO_MOE_MOST_RANKS];
    Call& c = call();
    const uint64_t start = platform::now_ns();
    const auto is_awaited = [&](unsigned rank) {
        if (has_come[rank] || c.is_masked(rank)) return false;
        if (read_word(word, rank) < c.round_over() || !is_delivered(rank)) return true;
        if (c.waits) c.waits[rank] += platform::now_ns() - start;
        has_come[rank] = teams::wait_state().has_moved = true;
        return false;
    };
    teams::load_context(c.team, {});
    each(c.ranks(), [&](unsigned rank) { has_come[rank] = only_near && !c.is_near(rank); });
    bool is_waiting = true;
    for (unsigned polls = 0; polls < teams::kQuickPolls / 4 && is_waiting; ++polls) {
        is_waiting = false;
        each(c.ranks(), [&](unsigned rank) { is_waiting |= is_awaited(rank); });
        is_waiting = __syncthreads_or(is_waiting);
    }
    Fault fault{};
    if (is_waiting) {
        fault.packed = teams::await_each({GPUNETIO_CALL_MOE, c.number}, c.ranks(), [&](unsigned rank) -> teams::Seen {
            if (!is_awaited(rank)) return {};
            const Fault missing = why_missing(rank);
            if (!missing || !is_awaited(rank)) return {!missing};  // it may have sent just before it left
            if (!is_delivered(rank) && missing.code() == GPUNETIO_MOE_FAULT_LATE) network::lose(rank);
            if (!c.may_mask() || missing.code() == GPUNETIO_MOE_FAULT_ABORTED) return blame(missing), teams::Seen{false, {missing.packed}};
            teams::wait_state().has_moved = true;  // the others may be stuck in posts to that rank, for up to a deadline
            return mask_rank(rank), teams::Seen{};
        }).packed;
    }
    __syncthreads();
    if (!fault && c.may_mask()) fault = answer_masks();
    if (fault) {
        if (leads_block()) platform::store<platform::gpu>(&c.state().halted, uint64_t(fault.packed));
        // With masks, a fault that names its reader says that it was masked.
        const Fault told = c.may_mask() ? Fault::of(fault.code(), c.rank()) : fault;
        each(c.ranks(), [&](unsigned rank) {
            if (rank != c.rank() && !c.is_masked(rank)) give_up_on(rank, told);
        });
    } else if (kHasNetwork && leads_block()) {
        teams::network::acquire();
    }
    return fault;
}

}  // namespace gpunetio::moe
