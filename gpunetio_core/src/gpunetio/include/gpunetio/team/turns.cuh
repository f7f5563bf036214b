// How a collective takes its turn, and comes to its verdict. No block waits for another of its grid: the last to leave
// ends the call.
#pragma once

#include <gpunetio/team/counts.cuh>
#include <gpunetio/team/few.cuh>

namespace gpunetio::teams {

struct Arguments {
    gpunetio_team_request request;
    uint64_t source, target;
    uint64_t sent_counts, received_counts;
};

// A rank's own part may be the same memory in both, as in NCCL. Nothing else may be.
GPUNETIO_DEVICE bool overlaps(const Arguments& given, const gpunetio_team& team) {
    const uint64_t bytes = given.request.bytes, all = bytes * team.size, own = bytes * team.rank;
    const auto meet = [&](uint64_t read, uint64_t written) {
        return read && written && given.source < given.target + written && given.target < given.source + read;
    };
    switch (given.request.kind) {
        case GPUNETIO_TEAM_ALL_REDUCE: return given.source != given.target && meet(bytes, bytes);
        case GPUNETIO_TEAM_REDUCE_SCATTER: return given.source + own != given.target && meet(all, bytes);
        case GPUNETIO_TEAM_ALL_GATHER: return given.source != given.target + own && meet(bytes, all);
        case GPUNETIO_TEAM_ALL_TO_ALL: return meet(all, all);
        case GPUNETIO_TEAM_ALL_TO_ALL_COUNTED: return meet(given.request.source_rows * bytes, given.request.target_rows * bytes);
        default: return false;
    }
}

// As _geometry.py chooses a launch's blocks.
GPUNETIO_DEVICE unsigned lanes_for(const gpunetio_team_request& request, unsigned most, unsigned lane_bytes) {
    if (request.kind == GPUNETIO_TEAM_ALL_TO_ALL_COUNTED || request.bytes >= most * lane_bytes) return most;
    return request.bytes <= lane_bytes ? 1 : (unsigned(request.bytes) + lane_bytes - 1) / lane_bytes;
}

// By one thread, with `lanes` for a grid that has a block for each, or 0 in a kernel of the user's.
GPUNETIO_DEVICE void describe_call(const gpunetio_team& team, const Arguments& given, unsigned lanes) {
    const gpunetio_team_request& request = given.request;
    Call& own = call();
    own.request = request, own.source = given.source, own.target = given.target;
    own.sent_counts = given.sent_counts, own.received_counts = given.received_counts;
    if (!request.fault && overlaps(given, team)) own.request.fault = GPUNETIO_TEAM_FAULT_OVERLAP;
    own.signature = sign(request.bytes, request.root << 12 | request.kind << 8 | request.type << 4 | request.op, request.shape);
    own.identity = 0, own.identities_differ = false, own.is_launch = lanes;
    own.lanes = lanes, own.first_lane = lanes ? blockIdx.x : 0, own.own_lanes = 1;
}

struct Turn {
    uint64_t word, halted;

    GPUNETIO_DEVICE void note(unsigned block) const { call().number = (word >> GPUNETIO_TEAM_MOST_LANES) + 1, call().is_busy = word >> block & 1; }
};

// By one thread.
GPUNETIO_DEVICE Turn take_turn(const gpunetio_team& team, unsigned block) {
    gpunetio_team_state& state = *platform::pointer<gpunetio_team_state>(team.state);
    return {platform::fetch_or(&state.turn, uint64_t(1) << block), platform::load<platform::gpu>(&state.layout.halted)};
}

// The two halves of entering, for a block of a launch. The first may run before the kernel ahead of it has ended, so
// it reads only what the host writes.
GPUNETIO_DEVICE void prepare_launch(const gpunetio_team& team, const Arguments& given) {
    load_context(team, {});
    if (leads_block()) describe_call(team, given, gridDim.x);
    __syncthreads();
}
template <class Meanwhile>
GPUNETIO_DEVICE void enter_launch(Meanwhile meanwhile) {
    Context& c = context();
    if (c.layout.has_own_sms) platform::admit_next_kernel();
    const bool is_last = block_share().rank == block_share().members - 1;  // the least likely to have data to load
    const Turn turn = is_last ? take_turn(c.team, blockIdx.x) : Turn{};
    meanwhile();
    if (is_last) turn.note(blockIdx.x), c.layout.halted = turn.halted;
    __syncthreads();
}

// For the one block of a user's kernel, which serves every lane.
GPUNETIO_DEVICE void enter(const gpunetio_team& team, const Arguments& given, Timeout timeout, Site site) {
    __syncthreads();  // every thread has written its operands, and has left the last call
    if (leads_block()) {
        const gpunetio_team_layout& layout = platform::pointer<const gpunetio_team_state>(team.state)->layout;
        const unsigned most = layout.lanes, lane_bytes = layout.lane_bytes;
        const Turn turn = take_turn(team, 0);
        describe_call(team, given, 0);
        turn.note(0);
        call().lanes = call().own_lanes = lanes_for(given.request, most, lane_bytes);
    }
    load_context(team, timeout, site);
    __syncthreads();
}

// Where ranks share multiprocessors, only once every counterpart is running: the next kernel's blocks could keep one
// from starting.
GPUNETIO_DEVICE void admit_next() {
    if (call().is_launch && !context().layout.has_own_sms) platform::admit_next_kernel();
}

GPUNETIO_DEVICE bool may_start() { return !call().request.fault && !call().is_busy && !standing_fault(); }

// For a call that cannot start. With bad arguments it still takes its turn, so that it fails on every rank.
inline GPUNETIO_OUTLINED bool refuse() {
    Call& own = call();
    const Fault standing = standing_fault();
    const unsigned code = own.request.fault;
    const Fault fault = !code ? standing : code == GPUNETIO_TEAM_FAULT_NOT_MEMBER ? Fault::of(code, own.request.root) : Fault::own(code);
    record_entry();
    if (own.is_busy) return false;
    if (leads_block()) platform::raise_to(&context().state().fault, fault.packed), own.signature = 0;
    __syncthreads();
    if (!standing) post(kHello, false);
    return false;
}

// Never a broadcast's source, this rank's own part of an all-gather, or the part of a rank that is no member.
GPUNETIO_DEVICE void spoil_result() {
    const Context& c = context();
    const gpunetio_team_request& request = call().request;
    if (request.fault || (request.kind == GPUNETIO_TEAM_BROADCAST && request.root == c.team.rank)) return;
    const bool has_parts = request.kind == GPUNETIO_TEAM_ALL_GATHER || request.kind == GPUNETIO_TEAM_ALL_TO_ALL;
    const uint64_t bytes = request.bytes * (request.kind == GPUNETIO_TEAM_ALL_TO_ALL_COUNTED ? request.target_rows : 1);
#pragma unroll 1
    for (unsigned place = 0; place < (has_parts ? c.layout.count : 1); ++place)
        if (request.kind != GPUNETIO_TEAM_ALL_GATHER || place != c.layout.place)
            fill_with_nan(call().target + (has_parts ? c.route(place).rank * bytes : 0), bytes, request.nan);
}

// After a disagreement, waits until every member has entered the call, so that none is left in the one before when
// this rank reuses its words. Gives the fault, now that it can compare all of the calls.
GPUNETIO_DEVICE Fault await_entries(Fault fault) {
    __shared__ uint32_t found;
    const Call& own = call();
    if (leads_block()) found = 0;
    await_each(awaited_call(), context().layout.count, [&](unsigned place) {
        const Note hello = read_note(place, lane_word(0), own.number);
        if (!hello.is_whole) {
            const bool has_passed = read_word(place, GPUNETIO_TEAM_WORD_FAILED + own.number % 2) >> 16 > own.number;
            return Seen{!has_passed && !halted_by(place, own.number) && !check_link(place) && !is_late(place)};
        }
        if (!agree(own.signature, hello.first)) {
            const Fault theirs = Fault::at(hello.first ? GPUNETIO_TEAM_FAULT_DIFFERS : GPUNETIO_TEAM_FAULT_REFUSED, place);
            blame(GPUNETIO_TEAM_COLLECTIVE, own.number, theirs), atomicMax(&found, theirs.packed);
        }
        return Seen{};
    });
    return found && !fault.is_in_arguments() ? Fault{found} : fault;
}

// The other blocks have all departed, and wait for nothing more, but some may be at their last stores.
GPUNETIO_DEVICE void await_last_writes() {
    const Call& own = call();
    each_index(own.is_launch && !own.is_busy ? own.lanes : 0, [&](unsigned lane) {
        const uint64_t end = platform::now_ns() + context().state().timeout_ns;  // two calls at once may have mixed their blocks
        while (lane != blockIdx.x && platform::load_acquire<platform::gpu>(&context().state().written[lane]) < own.number && platform::now_ns() < end)
            platform::pause(0);
    });
    __syncthreads();
}

inline GPUNETIO_OUTLINED Status fail(Fault fault) {
    const Context& c = context();
    const uint64_t number = call().number;
    if (fault.halts()) {
        halt(number, fault);
    } else if (!standing_fault()) {
        each_index(c.layout.count, [&](unsigned place) {
            write_with_copies(place, GPUNETIO_TEAM_WORD_FAILED + number % 2, GPUNETIO_TEAM_NIC_FAILED + number % 2, fault.word(number));
            c.release();  // a member that sees this rank's memory change also sees why
        });
        if (!fault.is_timeout()) fault = await_entries(fault);
    }
    await_delivery();
    __syncthreads();
    if (fault.spoils_result()) await_last_writes(), spoil_result();
    if (leads_block()) report(GPUNETIO_TEAM_COLLECTIVE, awaited_call(), fault);
    return fault.status();
}

GPUNETIO_DEVICE void end_turn(Status status) {
    const Context& c = context();
    const Call& own = call();
    gpunetio_team_state& state = c.state();
    platform::store<platform::gpu>(&state.departures, uint64_t(0));
    platform::store<platform::gpu>(&state.turn, own.number << GPUNETIO_TEAM_MOST_LANES);
    if (recorder::kIsOn && c.layout.is_traced)
        recorder::trace_call(c.team.state, stamped(GPUNETIO_CALL_COLLECTIVE), c.line, own.entered_ns,
                             uint64_t(own.request.kind) << 56 | own.number, own.request.bytes, status);
}

constexpr uint64_t kFlagPeriod = uint64_t(1) << 31;  // of the calls' numbers in packets

GPUNETIO_DEVICE unsigned packet_index(unsigned shot, unsigned sender, unsigned column) {
    return (shot * context().layout.count + sender) * context().layout.columns + column;
}

// By the whole block, once in each such period, so that no old packet is taken for a new one.
GPUNETIO_DEVICE void erase_packets() {
    const gpunetio_team_layout& layout = context().layout;
    each_index(2 * layout.count * layout.columns, [&](unsigned index) {
        const unsigned column = index % layout.columns, place = index / layout.columns / 2, shot = index / layout.columns % 2;
        platform::store_pair_system(platform::pointer<uint64_t>(layout.routes[place].staging) + 2 * packet_index(shot, layout.place, column), {0, 0});
    });
    platform::fence<platform::system>();  // before any thread's packets of the next call
}

// By the last block to leave, which awaits the votes of all lanes.
inline GPUNETIO_OUTLINED Status finish() {
    gpunetio_team_state& state = context().state();
    Call& own = call();
    __syncthreads();
    if (leads_block()) own.first_lane = 0, own.own_lanes = own.lanes;
    platform::fence<platform::gpu>();  // the other blocks' faults, tickets and writes
    __syncthreads();
    const bool has_result = own.departures < kFailedDeparture && (__syncthreads_and(reach_soon(kVote)) || await_votes_slowly());
    __syncthreads();  // the leader has recorded any fault
    const Status status = has_result ? Status::ok : fail({uint32_t(platform::load<platform::gpu>(&state.fault))});
    if (has_result && own.request.kind == GPUNETIO_TEAM_ALL_TO_ALL_COUNTED) counts::report_received();
    if (own.number % kFlagPeriod == 0) erase_packets();
    __syncthreads();
    if (leads_block()) platform::store<platform::gpu>(&state.fault, uint64_t(0)), end_turn(status);
    __syncthreads();
    return status;
}

// By one thread.
GPUNETIO_DEVICE void depart(bool has_result) {
    Call& own = call();
    const uint64_t mine = 1 + !has_result * kFailedDeparture;
    const uint64_t others = own.own_lanes == own.lanes ? own.lanes - 1 : platform::fetch_add(&context().state().departures, mine);
    own.departures = mine + others;
}

// By one thread, after a barrier that follows the block's last write to the result.
GPUNETIO_DEVICE void release_result() {
    if (call().own_lanes == call().lanes) return;
    platform::fence<platform::gpu>();  // those writes come before the last block's NaN
    platform::store<platform::gpu>(&context().state().written[call().first_lane], call().number);
}

GPUNETIO_DEVICE bool leaves_last() { return call().departures % kFailedDeparture == call().lanes; }

// The status is the call's only for the last block to leave.
inline GPUNETIO_OUTLINED Status leave(bool has_result) {
    if (call().is_busy) {
        const Status status = fail(Fault::own(GPUNETIO_TEAM_FAULT_BUSY));
        return __syncthreads(), status;
    }
    __syncthreads();
    if (leads_block()) {
        const Fault fault{has_result ? 0 : uint32_t(platform::load<platform::gpu>(&context().state().fault))};
        // The last block to leave may then be the other call's.
        if (fault.code() == GPUNETIO_TEAM_FAULT_BUSY) report(GPUNETIO_TEAM_COLLECTIVE, awaited_call(), fault);
        release_result(), depart(has_result);
    }
    __syncthreads();
    return leaves_last() ? finish() : Status::ok;
}

// By the whole block, which may still be writing its result. The trip for its departure hides behind those of the votes.
GPUNETIO_DEVICE void vote_among_few(const few::Steps& steps) {
    steps.post(kVote, false);
    if (block_share().rank == block_share().members - 1) depart(true);
}

// After that vote, and the block's last write.
GPUNETIO_DEVICE Status leave_among_few(const few::Steps& steps) {
    __syncthreads();
    if (!leaves_last()) {
        if (leads_block()) release_result();
        return Status::ok;
    }
    const bool has_votes = __syncthreads_and(steps.votes_come_soon());
    if (!has_votes || call().departures >= kFailedDeparture || call().number % kFlagPeriod == 0) return finish();
    if (leads_block()) end_turn(Status::ok);
    return Status::ok;
}

}  // namespace gpunetio::teams
