// An all-to-all with counts that only kernels know. Two steps come before its pipeline: the members tell each other
// their counts, and then the longest of their messages, which says how many rounds all must make.
#pragma once

#include <gpunetio/team/pipeline.cuh>

namespace gpunetio::teams::counts {

// A negative count comes out huge, and is refused as such.
GPUNETIO_DEVICE uint64_t sent_to(unsigned rank) {
    const Call& own = call();
    if (own.request.sent_width == 4) return int64_t(platform::pointer<const int32_t>(own.sent_counts)[rank]);
    return platform::pointer<const int64_t>(own.sent_counts)[rank];
}

// One word from each member to each, in every lane.
template <class Word>
GPUNETIO_DEVICE bool tell_each(uint64_t round, unsigned step, Word word_for) {
    const Context& c = context();
    each_counterpart([&](unsigned place, unsigned lane) {
        const pipeline::Chunk chunk{lane, round};
        *platform::pointer<uint64_t>(c.layout.staging + chunk.outbox(place)) = word_for(place);
        if (!c.is_near(place)) network::put(place, lane, chunk.inbox(c.layout.place), chunk.outbox(place), sizeof(uint64_t));
    });
    return sync(step);
}

GPUNETIO_DEVICE uint64_t told_by(unsigned place, uint64_t round) {
    return platform::load<platform::system>(platform::pointer<uint64_t>(pipeline::Chunk{call().first_lane, round}.scattered_by(place)));
}

// By the whole block. False, with the fault recorded, unless `holds` does for the leader.
GPUNETIO_DEVICE bool require(bool holds, gpunetio_team_fault fault) {
    if (leads_block() && !holds) platform::raise_to(&context().state().fault, Fault::own(fault).packed);
    return !__syncthreads_or(leads_block() && !holds);
}

// By one thread. The rows for a rank that is no member are skipped.
GPUNETIO_DEVICE bool place_sent_rows() {
    const Context& c = context();
    const uint64_t row_bytes = call().request.bytes;
    uint64_t first = 0;
#pragma unroll 1
    for (unsigned rank = 0, place = 0; rank < c.team.size; ++rank) {
        const uint64_t rows = sent_to(rank);
        if (!detail::fits(first, rows, call().request.source_rows)) return false;
        if (place < c.layout.count && c.route(place).rank == rank) pipeline::rows_of(place++).sent = {first * row_bytes, rows * row_bytes};
        first += rows;
    }
    return true;
}

// By one thread.
GPUNETIO_DEVICE bool place_received_rows(uint64_t& longest) {
    const uint64_t room = call().request.target_rows * call().request.bytes;
    uint64_t first = 0;
#pragma unroll 1
    for (unsigned place = 0; place < context().layout.count; ++place) {
        pipeline::Piece& piece = pipeline::rows_of(place).received;
        if (!detail::fits(first, piece.bytes, room)) return false;
        piece.offset = first, first += piece.bytes;
        if (piece.bytes > longest) longest = piece.bytes;
    }
    return true;
}

// By the whole block. False, with the fault recorded, if a member sends another number of rows than this rank expects.
GPUNETIO_DEVICE bool rows_are_as_expected() {
    const Context& c = context();
    const Call& own = call();
    bool differs = false;
    each_index(own.request.expects_counts ? c.layout.count : 0, [&](unsigned place) {
        const uint64_t rows = platform::pointer<const uint64_t>(own.received_counts)[c.route(place).rank];
        if (pipeline::rows_of(place).received.bytes / own.request.bytes == rows) return;
        platform::raise_to(&c.state().fault, Fault::at(GPUNETIO_TEAM_FAULT_UNEXPECTED_COUNT, place).packed), differs = true;
    });
    return !__syncthreads_or(differs);
}

inline GPUNETIO_OUTLINED bool run() {
    __shared__ unsigned long long longest;
    const unsigned count = context().layout.count;
    if (!require(!leads_block() || place_sent_rows(), GPUNETIO_TEAM_FAULT_COUNTS)) {
        if (leads_block()) call().signature = 0;
        __syncthreads();
        return post(kHello, false), false;
    }
    if (!tell_each(0, kHello, [](unsigned place) { return pipeline::rows_of(place).sent.bytes; })) return false;
    each_index(count, [](unsigned place) { pipeline::rows_of(place).received.bytes = told_by(place, 0); });
    // A member that gave this rank up may have reused those words, and that is no fault of the counts.
    if (!reads_were_sound(kHello) || !rows_are_as_expected()) return false;
    uint64_t own_longest = 0;
    const bool fits = !leads_block() || place_received_rows(own_longest);
    if (leads_block()) longest = own_longest;
    if (!require(fits, GPUNETIO_TEAM_FAULT_OVERFLOW) || !tell_each(1, 1, [](unsigned) { return longest; })) return false;
    each_index(count, [](unsigned place) { atomicMax(&longest, (unsigned long long)told_by(place, 1)); });
    return reads_were_sound(1) && pipeline::run<false>(longest, 2);
}

// By the last block to leave, since the counts received may overwrite the counts sent.
inline GPUNETIO_OUTLINED void report_received() {
    const Call& own = call();
    each_index(own.request.expects_counts ? 0 : context().team.size, [&](unsigned rank) {
        const unsigned place = context().place_of(rank);
        const uint64_t rows = place < context().layout.count ? pipeline::rows_of(place).received.bytes / own.request.bytes : 0;
        if (own.request.received_width == 4) platform::pointer<int32_t>(own.received_counts)[rank] = int32_t(rows);
        else platform::pointer<int64_t>(own.received_counts)[rank] = rows;
    });
}

}  // namespace gpunetio::teams::counts
