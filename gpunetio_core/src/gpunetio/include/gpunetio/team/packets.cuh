// Short all-reduces among few members. Data travels in packets, in which each 8-byte word holds the call's number
// beside 4 bytes of data. So a receiver polls the data itself, and nobody waits for a fence.
//
// In one shot, every member gets every operand. In two, each gets one slice's, and then all get every slice's result.
// Either way a thread serves a column: the packets at one index, from or to all members.
#pragma once

#include <gpunetio/team/arithmetic.cuh>
#include <gpunetio/team/turns.cuh>

namespace gpunetio::teams::packets {

using few::kRanks;

constexpr unsigned kUnit = sizeof(uint64_t);

GPUNETIO_DEVICE bool can_carry(uint64_t bytes) { return bytes - 1 < context().layout.two_shot_bytes; }

inline GPUNETIO_OUTLINED uint64_t load_bytes(uint64_t tensor, unsigned index, unsigned bytes) {
    uint64_t unit = 0;
#pragma unroll 1
    for (unsigned at = index * kUnit; at < least((index + 1) * kUnit, bytes); ++at) unit |= uint64_t(platform::pointer<uint8_t>(tensor)[at]) << at % kUnit * 8;
    return unit;
}

inline GPUNETIO_OUTLINED void store_bytes(uint64_t tensor, unsigned index, unsigned bytes, uint64_t unit) {
#pragma unroll 1
    for (unsigned at = index * kUnit; at < least((index + 1) * kUnit, bytes); ++at) platform::pointer<uint8_t>(tensor)[at] = uint8_t(unit >> at % kUnit * 8);
}

// The shot, and the block's first column in it, whose packets did not come at once.
struct Stall {
    static constexpr unsigned kNone = 2;
    unsigned shot, first;
};

// One thread's part. It is made from the context before the call has its turn.
class AllReduce {
public:
    GPUNETIO_DEVICE AllReduce() : source_(call().source), target_(call().target), bytes_(unsigned(call().request.bytes)) {
        const gpunetio_team_layout& layout = context().layout;
        const unsigned units = (bytes_ + kUnit - 1) / kUnit;
        count_ = layout.count, stride_ = layout.columns, is_one_shot_ = bytes_ <= layout.one_shot_bytes;
        columns_ = is_one_shot_ ? units : (units + count_ - 1) / count_;
        const unsigned each = call().own_lanes == call().lanes ? columns_ : (columns_ + call().lanes - 1) / call().lanes;
        begin_ = call().first_lane * each, end_ = least(begin_ + each, columns_);
        inbox_ = platform::pointer<const platform::Pair>(layout.staging);
#pragma unroll
        for (unsigned place = 0; place < kRanks; ++place)
            outboxes_[place] = platform::pointer<platform::Pair>(layout.routes[place].staging) + packet_index(0, layout.place, 0);
    }

    // Of this thread's first column, so that their trip overlaps that for the call's turn.
    GPUNETIO_DEVICE void load_first() { load_operands(begin_ + block_share().rank); }

    GPUNETIO_DEVICE void begin(uint64_t number) { flag_ = uint32_t(number | kFlagPeriod); }

    GPUNETIO_DEVICE void send_operands() {
#pragma unroll 1
        for (unsigned column = begin_ + block_share().rank; column < end_; load_operands(column += block_share().members)) {
            uint64_t unit = units_[0];
#pragma unroll
            for (unsigned place = 0; place < kRanks; ++place) {
                const uint64_t slice = units_[place];
                unit = is_one_shot_ ? unit : slice;
                if (place < count_) send(place, column, unit);
            }
        }
    }

    GPUNETIO_DEVICE Stall first_stall() const { return {0, begin_}; }

    // By the whole block, until it has voted or stalls. `type` and `op` may be known to the compiler.
    template <class Vote>
    GPUNETIO_DEVICE Stall go_on(Stall from, bool agrees, unsigned type, Reduce op, Vote vote) {
        const Share share = block_share();
#pragma unroll 1
        for (auto [shot, first] = from;;) {
            const unsigned column = first + share.rank;
            if (!__syncthreads_and((column >= end_ || receive_soon(shot, column)) && agrees)) return {shot, first};
            first += share.members;
            const bool is_last = first >= end_ && (shot || is_one_shot_);
            if (is_last) vote();
            admit_next();
            if (column < end_ && shot) store_slices(column);
            if (column < end_ && !shot) deliver(column, fold(type, op));
            if (is_last) return {Stall::kNone, 0};
            if (first >= end_) shot = 1, first = begin_;
        }
    }

private:
    // Whether plain accesses reach all of a column's units.
    GPUNETIO_DEVICE bool is_plain(uint64_t tensor, unsigned column) const {
        return tensor % kUnit == 0 && (is_one_shot_ ? 0 : (count_ - 1) * columns_) + column < bytes_ / kUnit;
    }

    GPUNETIO_DEVICE void load_operands(unsigned column) {
        if (column >= end_) return;
        const uint64_t* const source = platform::pointer<const uint64_t>(source_);
        const unsigned slices = is_one_shot_ ? 1 : count_;
        const bool is_whole = is_plain(source_, column);
#pragma unroll
        for (unsigned slice = 0; slice < kRanks; ++slice)
            if (is_whole && slice < slices) units_[slice] = platform::load_word(source + (slice * columns_ + column));
        if (is_whole) return;
#pragma unroll 1
        for (unsigned slice = kRanks; slice--;) {
#pragma unroll
            for (unsigned later = kRanks - 1; later; --later) units_[later] = units_[later - 1];  // registers take no index
            units_[0] = load_bytes(source_, slice * columns_ + column, slice < slices ? bytes_ : 0);
        }
    }

    GPUNETIO_DEVICE void send(unsigned place, unsigned index, uint64_t unit) const {
        const uint64_t flag = uint64_t(flag_) << 32;
        platform::store_pair_system(&outboxes_[place][index].first, {flag | uint32_t(unit), flag | unit >> 32});
    }

    GPUNETIO_DEVICE bool receive_soon(unsigned shot, unsigned column) {
        const platform::Pair* const first = inbox_ + (shot * count_ * stride_ + column);
        const auto is_stale = [&](platform::Pair packet) { return ((uint32_t(packet.first >> 32) ^ flag_) | (uint32_t(packet.second >> 32) ^ flag_)) != 0; };
        platform::Pair packets[kRanks];
        bool is_missing[kRanks], lacks_any = true;
#pragma unroll
        for (unsigned place = 0; place < kRanks; ++place) packets[place] = {}, is_missing[place] = place < count_;
#pragma unroll 1
        for (unsigned polls = 0; lacks_any && polls < kQuickPolls; ++polls) {
#pragma unroll
            for (unsigned place = 0; place < kRanks; ++place)
                if (is_missing[place]) packets[place] = platform::load_pair_system(&first[place * stride_].first);
            lacks_any = false;
#pragma unroll
            for (unsigned place = 0; place < kRanks; ++place) lacks_any |= is_missing[place] &= is_stale(packets[place]);
        }
#pragma unroll
        for (unsigned place = 0; place < kRanks; ++place) units_[place] = packets[place].second << 32 | uint32_t(packets[place].first);
        return !lacks_any;
    }

    GPUNETIO_DEVICE uint64_t fold(unsigned type, Reduce op) const {
        uint64_t result = 0;
        with_reduction(type, op, [&](auto reduction) {
            Total total = {};
#pragma unroll
            for (unsigned place = 0; place < kRanks; ++place)
                if (!place || place < count_) total = reduction.fold(total, units_[place], !place);
            result = reduction.finish(total, op == Reduce::avg ? count_ : 1);
        });
        return result;
    }

    GPUNETIO_DEVICE void deliver(unsigned column, uint64_t result) const {
        if (is_one_shot_ && is_plain(target_, column)) return platform::store_word(platform::pointer<uint64_t>(target_) + column, result);
        if (is_one_shot_) return store_bytes(target_, column, bytes_, result);
#pragma unroll
        for (unsigned place = 0; place < kRanks; ++place)
            if (place < count_) send(place, count_ * stride_ + column, result);
    }

    GPUNETIO_DEVICE void store_slices(unsigned column) {
        const bool is_whole = is_plain(target_, column);
#pragma unroll
        for (unsigned slice = 0; slice < kRanks; ++slice)
            if (is_whole && slice < count_) platform::store_word(platform::pointer<uint64_t>(target_) + (slice * columns_ + column), units_[slice]);
#pragma unroll 1
        for (unsigned slice = 0; !is_whole && slice < count_; ++slice) {
            store_bytes(target_, slice * columns_ + column, bytes_, units_[0]);
#pragma unroll
            for (unsigned later = 1; later < kRanks; ++later) units_[later - 1] = units_[later];
        }
    }

    const uint64_t source_, target_;
    const unsigned bytes_;
    unsigned count_, stride_, columns_, begin_, end_;
    bool is_one_shot_;
    uint32_t flag_ = 0;
    const platform::Pair* inbox_;
    platform::Pair* outboxes_[kRanks];
    uint64_t units_[kRanks] = {};
};

// By the whole block. A stalled block says how far it has sent, and waits for the others to have sent as far. That
// wait can tell the late from the dead, which a poll of the packets cannot.
inline GPUNETIO_OUTLINED bool finish_patiently(Stall stall) {
    if (!few::block_suffices()) post(kHello, false);
    if (!await_slowly(kHello)) return false;
    for (;;) {
        AllReduce all_reduce;
        all_reduce.begin(call().number);
        stall = all_reduce.go_on(stall, true, call().request.type, Reduce(call().request.op), [] {});
        if (stall.shot == Stall::kNone) return post(kVote, false), true;
        post(1 + stall.shot, false);
        if (!await_slowly(1 + stall.shot)) return false;
    }
}

// By the whole block, with the context loaded. A block of a launch has yet to take its turn.
template <bool is_launch>
GPUNETIO_DEVICE Status run(unsigned type, Reduce op) {
    AllReduce all_reduce;
    few::Steps steps;
    const bool is_quick = few::block_suffices(), has_operands = !call().request.fault;
    if (is_launch) platform::await_previous_kernel();
    if (has_operands) all_reduce.load_first();
    if (is_launch) enter_launch([&] { steps.check_link(); });
    else steps.check_link();
    if (!may_start()) return leave(refuse());
    const uint64_t number = call().number;
    all_reduce.begin(number), steps.begin(number);
    all_reduce.send_operands();
    record_entry();
    Stall stall = all_reduce.first_stall();
    if (is_quick) stall = all_reduce.go_on(stall, steps.greet(false), type, op, [&] { vote_among_few(steps); });
    return stall.shot == Stall::kNone ? leave_among_few(steps) : leave(finish_patiently(stall));
}

}  // namespace gpunetio::teams::packets
