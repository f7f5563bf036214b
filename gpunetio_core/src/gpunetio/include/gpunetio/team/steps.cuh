// How the members keep step within one collective.
//
// A call is divided into lanes. A block serves one lane, or all if it is the only block, and waits only for those
// lanes of the other members. The first step compares the calls, so ranks that disagree change no byte. The last is a
// vote, which a lane casts once it holds all of its result. A lane that lacks something never votes, and a majority
// overlooks a dead member's missing vote. So one death fails the call on every survivor, or on none.
#pragma once

#include <gpunetio/team/waiting.cuh>

namespace gpunetio::teams {

// The collective that the block is in.
struct Call {
    gpunetio_team_request request;
    uint64_t source, target;
    uint64_t sent_counts, received_counts;
    uint64_t number, signature, identity;
    uint64_t entered_ns;
    uint64_t departures;             // as this block left them
    unsigned lanes;                  // of the whole call
    unsigned first_lane, own_lanes;  // this block's
    bool is_launch;                  // from Python
    bool has_overlooked;             // a member's vote
    bool is_busy;                    // another call holds the turn
    bool identities_differ;
};

GPUNETIO_DEVICE Call& call() {
    __shared__ Call shared;
    return shared;
}

GPUNETIO_DEVICE Awaited awaited_call() { return {GPUNETIO_CALL_COLLECTIVE, call().number, call().request.kind, call().request.bytes}; }

// By the whole block, once in a call that has its turn, where that delays no member.
GPUNETIO_DEVICE void record_entry() {
    using namespace platform;
    if (!recorder::kIsOn || !leads_block()) return;
    Call& own = call();
    own.entered_ns = now_ns();
    if (own.first_lane || own.is_busy) return;
    const Context& c = context();
    const gpunetio_team_request& request = own.request;
    auto* const entry = reinterpret_cast<Words4*>(c.state().history + own.number % GPUNETIO_TEAM_HISTORY);
    store_words(entry + 2, {{uint32_t((c.layout.barriers + 1) / 2), uint32_t(request.root | request.kind << 16 | request.type << 24), uint32_t(request.op | request.fault << 8), 0}});
    store_words(entry + 1, words_of(own.entered_ns, uint64_t(c.line) << 32 | request.shape));
    store_words(entry, words_of(own.number, request.bytes));
    increase(&c.state().collective_bytes, request.bytes);
}

constexpr uint64_t kFailedDeparture = 1 << 8;  // which a block with no result adds to the departures, beside 1

// Members are at most one step apart, so the steps between these two may wrap.
constexpr unsigned kHello = 0x8000, kVote = 0xffff;
GPUNETIO_DEVICE unsigned step_after(unsigned step) { return (step + 1) % kHello; }

GPUNETIO_DEVICE unsigned lane_word(unsigned lane) { return GPUNETIO_TEAM_WORD_LANES + 8 * lane + 4 * unsigned(call().number % 2); }

// For each member and each of the block's lanes.
template <class Act>
GPUNETIO_DEVICE void each_counterpart(Act act) {
    const unsigned bits = context().layout.place_bits;
    each_index(call().own_lanes << bits, [&](unsigned index) {
        if (const unsigned place = index & ((1u << bits) - 1); place < context().layout.count) act(place, call().first_lane + (index >> bits));
    });
}

// After a barrier of the block. With `releases`, the members can then read what it has written.
GPUNETIO_DEVICE void post(unsigned step, bool releases) {
    const Call& own = call();
    each_counterpart([&](unsigned place, unsigned lane) {
        if (releases) context().release();
        if (step == kHello) write_note(place, lane_word(lane), own.number, own.signature, own.identity, lane);
        else write_word(place, lane_word(lane) + 3, own.number << 16 | step, lane);
    });
}

GPUNETIO_DEVICE bool has_reached(unsigned place, unsigned lane, unsigned step) {
    Call& own = call();
    if (step == kHello) {
        const Note hello = read_note(place, lane_word(lane), own.number);
        if (hello.is_whole && hello.second != own.identity) own.identities_differ = true;
        return hello.is_whole && agree(own.signature, hello.first);
    }
    const uint64_t theirs = read_word(place, lane_word(lane) + 3) ^ own.number << 16;
    return theirs == kVote || (step != kVote && (theirs == step || theirs == step_after(step)));
}

// Whether this thread's counterparts get there soon. It looks at nothing else.
GPUNETIO_DEVICE bool reach_soon(unsigned step) {
    bool all_have = true;
    each_counterpart([&](unsigned place, unsigned lane) {
        bool has = false;
#pragma unroll 1
        for (unsigned polls = 0; all_have && !has && polls < kQuickPolls; ++polls) has = has_reached(place, lane, step);
        all_have = has && (step != kVote || is_delivered(place, lane));
    });
    return all_have;
}

// Whether this thread's members are known to be up. Their own words would not tell of a queue that failed here.
GPUNETIO_DEVICE bool links_are_up() {
    bool are_up = true;
    each_index(context().layout.count, [&](unsigned place) { are_up &= !first_control(place).has_failed(); });
    return are_up;
}

// Why a member has failed this call. It says so before it reuses any memory that others read.
GPUNETIO_DEVICE Fault failure_of(unsigned place) {
    const uint64_t number = call().number, word = read_failed(place, number);
    if (const Fault halted = halted_by(place, number)) return halted;
    if (word >> 16 < number) return {};
    const Fault fault = Fault::in_word(word);
    if (fault.code() == GPUNETIO_TEAM_FAULT_EVICTED) return lose(place, GPUNETIO_CAUSE_PEER_LOST), Fault::at(fault.code(), place);
    if (word >> 16 == number && !fault.is_timeout()) return Fault::of(GPUNETIO_TEAM_FAULT_REFUSED, fault.rank());
    if (word >> 16 == number && fault.code() == GPUNETIO_TEAM_FAULT_LATE && fault.rank() != context().team.rank) return fault;
    const Fault missed = Fault::at(GPUNETIO_TEAM_FAULT_MISSED, place);
    return blame(GPUNETIO_TEAM_COLLECTIVE, number, missed), missed;
}

// A member that was only stopped may wake, and read memory that has been reused. It must then not vote.
GPUNETIO_DEVICE void overlook(unsigned place) {
    const uint64_t number = call().number;
    call().has_overlooked = true;
    if (!context().is_near(place)) return;
    write_word(place, GPUNETIO_TEAM_WORD_FAILED + number % 2, Fault::own(GPUNETIO_TEAM_FAULT_EVICTED).word(number), 0);
    context().release();  // before the caller's next writes to that memory
}

GPUNETIO_DEVICE Fault lateness_of(unsigned place) {
    const Context& c = context();
    if (!is_late(place)) return {};
    const auto [even, odd] = platform::load_pair_system(word_from(place, GPUNETIO_TEAM_WORD_BARRIER));
    const bool is_in_barrier = (even > odd ? even : odd) >> 16 > (platform::load<platform::gpu>(&c.state().layout.barriers) + 1) / 2;
    const Fault fault = Fault::at(is_in_barrier && !c.has_explicit_timeout ? GPUNETIO_TEAM_FAULT_OUT_OF_STEP : GPUNETIO_TEAM_FAULT_LATE, place);
    return blame(GPUNETIO_TEAM_COLLECTIVE, call().number, fault), fault;
}

GPUNETIO_DEVICE Seen look_at(unsigned place, unsigned step) {
    const Call& own = call();
    bool has = true;
    Fault fault = {};
#pragma unroll 1
    for (unsigned lane = own.first_lane; lane < own.first_lane + own.own_lanes; ++lane) {
        has &= has_reached(place, lane, step) && (step != kVote || is_delivered(place, lane));
        if (step != kHello) continue;
        if (const Note hello = read_note(place, lane_word(lane), own.number); hello.is_whole && !agree(own.signature, hello.first))
            fault = Fault::at(GPUNETIO_TEAM_FAULT_DIFFERS, place);
    }
    if (has && step == kVote) return {false, place == context().layout.place && wait_state().is_due ? check_link(place) : Fault{}};
    if (!fault) fault = failure_of(place);
    if (!fault) {
        fault = check_link(place);
        if (step == kVote && fault.is_departure()) return overlook(place), Seen{};
    }
    return {!has, fault || has ? fault : lateness_of(place)};
}

// By the whole block. False if the call has failed, here or anywhere.
inline GPUNETIO_OUTLINED bool await_slowly(unsigned step) {
    using namespace platform;
    gpunetio_team_state& state = context().state();
    const unsigned count = context().layout.count;
    uint64_t steps = 0;
    const Fault fault = await_each(awaited_call(), count + 1, [&](unsigned place) {
        if (place < count) return look_at(place, step);
        // The counterpart may only be waiting for a free multiprocessor, while other lanes move.
        if (const uint64_t now = load<gpu>(&state.steps); now != steps) steps = now, wait_state().has_moved = true;
        return Seen{false, {uint32_t(load<gpu>(&state.fault))}};
    });
    if (fault && leads_block()) raise_to(&state.fault, fault.packed);
    return !fault;
}

// By the whole block. A rank that the others have given up finds them all dead, and must not end the call alone.
GPUNETIO_DEVICE bool await_votes_slowly() {
    Call& own = call();
    if (leads_block()) own.has_overlooked = false;
    if (!await_slowly(kVote)) return false;
    bool is_minority = false;
    if (leads_block() && own.has_overlooked) {
        unsigned missing = 0, last = 0;
#pragma unroll 1
        for (unsigned place = 0; place < context().layout.count; ++place)
            if (!has_reached(place, 0, kVote)) ++missing, last = place;
        is_minority = 2 * missing >= context().layout.count;
        if (is_minority) platform::raise_to(&context().state().fault, check_link(last).packed);
    }
    return !__syncthreads_or(is_minority);
}

// Posts a step and awaits it, by the whole block: each member can then read what the others wrote before.
inline GPUNETIO_OUTLINED bool sync(unsigned step) {
    const Context& c = context();
    __syncthreads();
    post(step, true);
    const bool is_quick = (step != kHello || links_are_up()) && reach_soon(step);
    each_counterpart([&](unsigned, unsigned) { c.acquire(); });
    if (!__syncthreads_and(is_quick)) {
        if (!await_slowly(step)) return false;
        c.acquire();
        __syncthreads();
    }
    if (leads_block()) {
        platform::store<platform::gpu>(&c.state().steps, platform::now_ns());
        if (c.spans_hosts()) network::acquire();
    }
    if (c.spans_hosts()) __syncthreads();
    return true;
}

// By the whole block, after its last read of a member's memory: whether none has reused it meanwhile.
GPUNETIO_DEVICE bool reads_were_sound(unsigned step) {
    const uint64_t number = call().number;
    bool is_quiet = true;
    __syncthreads();
    each_index(context().layout.count, [&](unsigned place) {
        context().acquire();  // those reads come before these
        is_quiet &= (read_failed(place, number) >> 16 < number) & !read_word(place, GPUNETIO_TEAM_WORD_HALTED);
    });
    return __syncthreads_and(is_quiet) || await_slowly(step);
}

}  // namespace gpunetio::teams
