// Why a call failed, and how the host and the other members hear of it.
#pragma once

#include <gpunetio/team/links.cuh>

namespace gpunetio::teams {

// A gpunetio_team_fault above the rank to blame. Those that peers hear fit the low 16 bits of a control word.
struct Fault {
    uint32_t packed;

    static GPUNETIO_DEVICE Fault of(unsigned code, unsigned rank) { return {code << GPUNETIO_TEAM_RANK_BITS | rank}; }
    static GPUNETIO_DEVICE Fault own(unsigned code) { return of(code, context().team.rank); }
    static GPUNETIO_DEVICE Fault at(unsigned code, unsigned place) { return of(code, context().route(place).rank); }
    static GPUNETIO_DEVICE Fault in_word(uint64_t word) { return {uint32_t(word & 0xffff)}; }

    GPUNETIO_DEVICE explicit operator bool() const { return packed; }
    GPUNETIO_DEVICE unsigned code() const { return packed >> GPUNETIO_TEAM_RANK_BITS; }
    GPUNETIO_DEVICE unsigned rank() const { return packed & ((1 << GPUNETIO_TEAM_RANK_BITS) - 1); }

    GPUNETIO_DEVICE bool is_in_arguments() const { return code() > GPUNETIO_TEAM_FAULT_ABORTED; }
    GPUNETIO_DEVICE bool halts() const { return code() >= GPUNETIO_TEAM_FAULT_OUT_OF_STEP && !is_in_arguments(); }
    GPUNETIO_DEVICE bool is_departure() const { return code() == GPUNETIO_TEAM_FAULT_LOST || code() == GPUNETIO_TEAM_FAULT_CLOSED; }
    GPUNETIO_DEVICE bool is_timeout() const { return code() == GPUNETIO_TEAM_FAULT_LATE || code() == GPUNETIO_TEAM_FAULT_MISSED; }
    // Else the ranks disagreed, which they find out before any byte changes.
    GPUNETIO_DEVICE bool spoils_result() const { return is_timeout() || (halts() && code() != GPUNETIO_TEAM_FAULT_OUT_OF_STEP); }

    GPUNETIO_DEVICE uint64_t word(uint64_t call) const {
        return call << 16 | (is_in_arguments() ? own(GPUNETIO_TEAM_FAULT_REFUSED).packed : packed);
    }
    GPUNETIO_DEVICE Status status() const {
        if (!packed) return Status::ok;
        return code() == GPUNETIO_TEAM_FAULT_LATE ? Status::timeout : code() == GPUNETIO_TEAM_FAULT_ABORTED ? Status::aborted : Status::error;
    }
};

// A call, as in a gpunetio_call_record. A wait with no call is the team's own, and is not recorded.
struct Awaited {
    gpunetio_call call;
    uint64_t subject, wanted, seen;

    GPUNETIO_DEVICE recorder::About about() const { return {context().site(), subject, wanted, seen}; }
};

GPUNETIO_DEVICE uint32_t stamped(gpunetio_call call) { return detail::restamped(call, context().team.queues.stamp); }

GPUNETIO_DEVICE gpunetio_outcome* outcome_for(const gpunetio_team_state& team, uint32_t stamp) {
    return stamp ? detail::outcome_of(team.outcomes, stamp) : &platform::pointer<gpunetio_team_report>(team.report)->unstamped;
}

inline GPUNETIO_OUTLINED void fail_launch(uint64_t state, uint32_t stamp, gpunetio_team_subject subject, uint64_t number, Fault fault) {
    const auto& team = *platform::pointer<const gpunetio_team_state>(state);
    auto* const report = platform::pointer<gpunetio_team_report>(team.report);
    detail::fail_launch(outcome_for(team, stamp), uint32_t(team.serial), fault.code(), subject, number << 20 | fault.packed);
    platform::store<platform::system>(&report->failures, platform::now_ns());
}

// An explicit timeout that expires is no failure of the launch.
GPUNETIO_DEVICE void report(gpunetio_team_subject subject, Awaited awaited, Fault fault) {
    const Context& c = context();
    if (fault.code() == GPUNETIO_TEAM_FAULT_LATE && c.has_explicit_timeout) return;
    const uint32_t stamp = c.team.queues.stamp;
    if (recorder::kIsOn && !platform::load<platform::system>(&outcome_for(c.state(), stamp)->source))
        recorder::fill(&recorder::log_of(recorder::of(c.team.state)).failed, stamped(awaited.call), awaited.about(), platform::now_ns());
    fail_launch(c.team.state, stamp, subject, awaited.subject, fault);
}

// A fault names one rank. This lets the host name all.
GPUNETIO_DEVICE void blame(gpunetio_team_subject subject, uint64_t number, Fault fault) {
    const Context& c = context();
    auto* const words = reinterpret_cast<uint64_t*>(platform::pointer<gpunetio_team_report>(c.state().report) + 1);
    platform::store<platform::system>(words + subject * c.team.size + fault.rank(), number << 8 | fault.code());
}

// By the whole block. Collectives from `call` on fail on every member, and so do barriers.
inline GPUNETIO_OUTLINED void halt(uint64_t call, Fault fault) {
    const Context& c = context();
    const bool is_first = leads_block() && !platform::compare_exchange(&c.state().layout.halted, uint64_t(0), uint64_t(fault.packed));
    if (!__syncthreads_or(is_first)) return;
    each_index(c.layout.count, [&](unsigned place) {
        // A kernel that was built with no backend has no way to the others, who then time out.
        if (c.route(place).words || GPUNETIO_TEAM_NETWORK) write_word(place, GPUNETIO_TEAM_WORD_HALTED, fault.word(call), 0);
        c.release();  // a member that sees this rank's memory change also sees why
    });
    __syncthreads();
}

GPUNETIO_DEVICE uint64_t next_call() { return (platform::load<platform::gpu>(&context().state().turn) >> GPUNETIO_TEAM_MOST_LANES) + 1; }

// What fails a call before it starts.
GPUNETIO_DEVICE Fault standing_fault(bool is_barrier = false) {
    const Context& c = context();
    if (!GPUNETIO_TEAM_NETWORK && (is_barrier ? c.layout.must_flush : c.layout.hosts > 1)) return Fault::own(GPUNETIO_TEAM_FAULT_STALE_KERNEL);
    return {uint32_t(c.layout.halted)};
}

// By the whole block.
inline GPUNETIO_OUTLINED void fill_with_nan(uint64_t address, uint64_t bytes, uint8_t nan) {
    if (!nan) return;
    const Share share = block_share();
    const uint32_t word = nan * 0x01010101u;
    const uint64_t head = least<uint64_t>((0 - address) % 16, bytes), wide = (bytes - head) / 16;
#pragma unroll 1
    for (uint64_t at = share.rank; at < wide; at += share.members)
        platform::store_words(platform::pointer<platform::Words4>(address + head) + at, {{word, word, word, word}});
#pragma unroll 1
    for (uint64_t at = share.rank; at < bytes - 16 * wide; at += share.members)
        platform::pointer<uint8_t>(address)[at < head ? at : at + 16 * wide] = nan;
}

}  // namespace gpunetio::teams
