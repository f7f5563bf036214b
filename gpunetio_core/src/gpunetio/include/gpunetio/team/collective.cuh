// One collective, from taking its turn to its verdict. No block waits for another of its grid: the last to leave
// ends the call.
#pragma once

#include <gpunetio/team/counts.cuh>
#include <gpunetio/team/packets.cuh>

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

// As team/_geometry.py chooses a launch's blocks.
GPUNETIO_DEVICE unsigned lanes_for(const gpunetio_team_request& request) {
    const gpunetio_team_layout& layout = context().layout;
    if (request.kind == GPUNETIO_TEAM_ALL_TO_ALL_COUNTED) return layout.lanes;
    const unsigned bytes = unsigned(least<uint64_t>(request.bytes, layout.lanes * layout.lane_bytes));
    return bytes ? (bytes + layout.lane_bytes - 1) / layout.lane_bytes : 1;
}

// By the whole block: the only one if `is_in_kernel`, and else one of a grid that has a block for each lane.
GPUNETIO_DEVICE void enter(const gpunetio_team& team, const Arguments& given, Timeout timeout, bool is_in_kernel) {
    constexpr uint64_t kLineBytes = 128, kPrefetchedBytes = 16 << 10;
    const gpunetio_team_request& request = given.request;
    Call& own = call();
    if (is_in_kernel) __syncthreads();  // every thread has written its operands, and has left the last call
    if (const uint64_t at = Lanes::thread_in_block() * kLineBytes; request.bytes <= kPrefetchedBytes && at < request.bytes && !request.fault)
        platform::prefetch(platform::pointer<char>(given.source + at));  // its trip overlaps those below
    if (leads_block()) {
        const unsigned block = is_in_kernel ? 0 : blockIdx.x;
        const uint64_t turn = platform::fetch_or(&platform::pointer<gpunetio_team_state>(team.state)->turn, uint64_t(1) << block);
        own.request = request, own.source = given.source, own.target = given.target;
        own.sent_counts = given.sent_counts, own.received_counts = given.received_counts;
        if (!request.fault && overlaps(given, team)) own.request.fault = GPUNETIO_TEAM_FAULT_OVERLAP;
        own.signature = sign(request.bytes, request.root << 12 | request.kind << 8 | request.type << 4 | request.op, request.shape);
        own.identity = 0, own.identities_differ = false, own.is_in_kernel = is_in_kernel;
        own.lanes = gridDim.x, own.first_lane = block, own.own_lanes = 1;
        own.number = (turn >> GPUNETIO_TEAM_MOST_LANES) + 1, own.is_busy = turn >> block & 1;
    }
    load_context(team, timeout);
    __syncthreads();
    if (!is_in_kernel) return;
    if (leads_block()) own.lanes = own.own_lanes = lanes_for(request);
    __syncthreads();
}

GPUNETIO_DEVICE bool may_start() { return !call().request.fault && !call().is_busy && !standing_fault(); }

// For a call that cannot start. With bad arguments it still takes its turn, so that it fails on every rank.
inline GPUNETIO_OUTLINED bool refuse() {
    Call& own = call();
    const Fault standing = standing_fault();
    const unsigned code = own.request.fault;
    const Fault fault = !code ? standing : code == GPUNETIO_TEAM_FAULT_NOT_MEMBER ? Fault::of(code, own.request.root) : Fault::own(code);
    if (own.is_busy) return false;
    if (leads_block()) platform::raise_to(&context().state().fault, fault.packed), own.signature = 0;
    __syncthreads();
    if (!standing) post(kHello, false);
    return false;
}

inline GPUNETIO_OUTLINED bool run_pipeline() {
    const Context& c = context();
    Call& own = call();
    const gpunetio_team_request& request = own.request;
    if (request.kind == GPUNETIO_TEAM_ALL_TO_ALL_COUNTED) return counts::run();
    if (leads_block()) {
        if (request.kind == GPUNETIO_TEAM_BROADCAST && c.place_of(request.root) == c.layout.count) own.request.fault = GPUNETIO_TEAM_FAULT_NOT_MEMBER;
        if (c.layout.hosts == 1 && c.layout.count <= GPUNETIO_TEAM_CACHED_ROUTES && (own.source | request.bytes) % kWide == 0)
            own.identity = request.identity;
    }
    __syncthreads();
    if (request.fault) return refuse();
    const bool is_sliced = request.kind == GPUNETIO_TEAM_ALL_REDUCE || request.kind == GPUNETIO_TEAM_BROADCAST;
    return pipeline::run(is_sliced ? divide_up<uint64_t>(request.bytes, c.layout.count) : request.bytes, kHello);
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
    await_each(context().layout.count, [&](unsigned place) {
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

inline GPUNETIO_OUTLINED Status fail(Fault fault) {
    const Context& c = context();
    const uint64_t number = call().number;
    if (fault.halts()) {
        halt(number, fault);
    } else if (!standing_fault()) {
        each_index(c.layout.count, [&](unsigned place) {
            write_word(place, GPUNETIO_TEAM_WORD_FAILED + number % 2, fault.word(number), 0);
            c.release();  // a member that sees this rank's memory change also sees why
        });
        if (!fault.is_timeout()) fault = await_entries(fault);
    }
    await_delivery();
    __syncthreads();
    if (fault.spoils_result()) spoil_result();
    if (leads_block()) report(GPUNETIO_TEAM_COLLECTIVE, number, fault);
    return fault.status();
}

GPUNETIO_DEVICE void end_turn() {
    gpunetio_team_state& state = context().state();
    if (call().own_lanes < call().lanes) platform::store<platform::gpu>(&state.departures, uint64_t(0));
    platform::store<platform::gpu>(&state.turn, call().number << GPUNETIO_TEAM_MOST_LANES);
}

// By the last block to leave, if the call has failed or needs more than its turn ended.
inline GPUNETIO_OUTLINED Status finish() {
    gpunetio_team_state& state = context().state();
    platform::fence<platform::gpu>();  // the other blocks' faults, and their writes to the result
    const Fault fault{uint32_t(platform::load<platform::gpu>(&state.fault))};
    const Status status = fault ? fail(fault) : Status::ok;
    if (!fault && call().request.kind == GPUNETIO_TEAM_ALL_TO_ALL_COUNTED) counts::report_received();
    if (call().number % packets::kFlagPeriod == 0) packets::erase_own();
    __syncthreads();
    if (leads_block()) platform::store<platform::gpu>(&state.fault, uint64_t(0)), end_turn();
    __syncthreads();
    return status;
}

// By the whole block. The status is the call's only for the last block to leave.
GPUNETIO_DEVICE Status leave(bool has_result) {
    constexpr uint64_t kFailed = 1 << 8;
    const Call& own = call();
    if (own.is_busy) {
        const Status status = fail(Fault::own(GPUNETIO_TEAM_FAULT_BUSY));
        return __syncthreads(), status;
    }
    if (!has_result) {
        platform::fence<platform::gpu>();  // the block's fault and writes come before its departure
        __syncthreads();
    }
    bool must_finish = false;
    if (leads_block()) {
        const uint64_t mine = 1 + !has_result * kFailed;
        const bool is_alone = own.own_lanes == own.lanes;
        const uint64_t departures = mine + (is_alone ? 0 : platform::fetch_add(&context().state().departures, mine));
        if (is_alone || departures % kFailed == own.lanes) {
            must_finish = departures >= kFailed || own.request.kind == GPUNETIO_TEAM_ALL_TO_ALL_COUNTED || own.number % packets::kFlagPeriod == 0;
            if (!must_finish) end_turn();
        }
    }
    return __syncthreads_or(must_finish) ? finish() : Status::ok;
}

}  // namespace gpunetio::teams
