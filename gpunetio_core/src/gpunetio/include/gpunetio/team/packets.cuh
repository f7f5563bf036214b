// Short all-reduces on one host. Data travels in packets, in which each 8-byte word holds the call's number beside 4
// bytes of data. So a receiver polls the data itself, and nobody waits for a fence.
//
// In one shot, every member gets every operand. In two, each gets one slice's, and then all get every slice's result.
// Either way a thread serves a column: the packets at one index, from or to all members.
#pragma once

#include <gpunetio/team/arithmetic.cuh>
#include <gpunetio/team/steps.cuh>

namespace gpunetio::teams::packets {

constexpr unsigned kRanks = GPUNETIO_TEAM_PACKET_RANKS, kUnit = sizeof(uint64_t), kPacket = 2 * kUnit;
constexpr uint64_t kFlagPeriod = uint64_t(1) << 31;

GPUNETIO_DEVICE bool can_carry(const gpunetio_team_request& request) {
    return request.kind == GPUNETIO_TEAM_ALL_REDUCE && request.bytes - 1 < context().layout.two_shot_bytes;
}

GPUNETIO_DEVICE uint64_t offset_of(unsigned shot, unsigned sender, unsigned column) {
    const gpunetio_team_layout& layout = context().layout;
    return uint64_t((shot * layout.count + sender) * layout.columns + column) * kPacket;
}

// By the whole block, once in each period of the flags, so that no old packet is taken for a new one.
inline GPUNETIO_OUTLINED void erase_own() {
    const gpunetio_team_layout& layout = context().layout;
    each_index(2 * layout.count * layout.columns, [&](unsigned index) {
        const unsigned column = index % layout.columns, place = index / layout.columns / 2, shot = index / layout.columns % 2;
        platform::store_pair_system(platform::pointer<uint64_t>(layout.routes[place].staging + offset_of(shot, layout.place, column)), {0, 0});
    });
    platform::fence<platform::system>();  // before any thread's packets of the next call
}

inline GPUNETIO_OUTLINED uint64_t load_bytes(uint64_t address, unsigned count) {
    uint64_t unit = 0;
#pragma unroll 1
    for (unsigned i = 0; i < count; ++i) unit |= uint64_t(platform::pointer<uint8_t>(address)[i]) << 8 * i;
    return unit;
}

inline GPUNETIO_OUTLINED void store_bytes(uint64_t address, uint64_t unit, unsigned count) {
#pragma unroll 1
    for (unsigned i = 0; i < count; ++i) platform::pointer<uint8_t>(address)[i] = uint8_t(unit >> 8 * i);
}

class AllReduce {
public:
    GPUNETIO_DEVICE AllReduce()
        : count_(context().layout.count), bytes_(unsigned(call().request.bytes)), flag_(uint32_t(call().number | kFlagPeriod)),
          is_one_shot_(bytes_ <= context().layout.one_shot_bytes) {
        const unsigned units = (bytes_ + kUnit - 1) / kUnit;
        columns_ = is_one_shot_ ? units : (units + count_ - 1) / count_;
        const unsigned each = (columns_ + call().lanes - 1) / call().lanes;
        begin_ = call().first_lane * each;
        end_ = least(begin_ + call().own_lanes * each, columns_);
    }

    // By the whole block. `type` and `op` are the request's, but may be known to the compiler.
    GPUNETIO_DEVICE bool run(unsigned type, Reduce op) {
        const Share share = block_share();
        bool is_sound = links_are_up();
#pragma unroll 1
        for (unsigned column = begin_ + share.rank; column < end_; column += share.members) send_operands(column);
#pragma unroll 1
        for (unsigned shot = 0; shot < 2u - is_one_shot_; ++shot) {
            const unsigned step = shot ? 1 : kHello;
            const bool is_last_shot = shot || is_one_shot_;
            __syncthreads();  // whoever sees the step knows that every packet is on its way
            post(step, false);
            if (!shot) is_sound &= reach_soon(kHello);
            unsigned first = begin_;
#pragma unroll 1
            do {
                const unsigned column = first + share.rank;
                uint64_t units[kRanks];
                while (!__syncthreads_and((column >= end_ || receive_soon(shot, column, units)) && is_sound)) {
                    if (!await_slowly(step)) return false;
                    is_sound = true;
                }
                first += share.members;
                if (is_last_shot && first >= end_) post(kVote, false);
                if (column < end_ && shot) store_slices(column, units);
                if (column < end_ && !shot) deliver(column, fold(type, op, units));
            } while (first < end_);
        }
        return await_votes();
    }

private:
    GPUNETIO_DEVICE uint64_t load(unsigned index) const {
        const uint64_t address = call().source + index * kUnit;
        if (address % kUnit == 0 && (index + 1) * kUnit <= bytes_) return *platform::pointer<uint64_t>(address);
        return load_bytes(address, least(kUnit, unsigned(detail::remaining(index * kUnit, bytes_))));
    }

    GPUNETIO_DEVICE void store(unsigned index, uint64_t unit) const {
        const uint64_t address = call().target + index * kUnit;
        if (address % kUnit == 0 && (index + 1) * kUnit <= bytes_) *platform::pointer<uint64_t>(address) = unit;
        else store_bytes(address, unit, least(kUnit, unsigned(detail::remaining(index * kUnit, bytes_))));
    }

    // Whether a column's units in all slices are whole and aligned.
    GPUNETIO_DEVICE bool is_plain(uint64_t tensor, unsigned column) const {
        return tensor % kUnit == 0 && ((count_ - 1) * columns_ + column + 1) * kUnit <= bytes_;
    }

    GPUNETIO_DEVICE void send(unsigned place, uint64_t offset, uint64_t unit) const {
        const uint64_t flag = uint64_t(flag_) << 32;
        platform::store_pair_system(platform::pointer<uint64_t>(context().layout.routes[place].staging + offset),
                                    {flag | uint32_t(unit), flag | unit >> 32});
    }

    GPUNETIO_DEVICE void send_to_all(unsigned shot, unsigned column, uint64_t unit) const {
        const uint64_t offset = offset_of(shot, context().layout.place, column);
#pragma unroll
        for (unsigned place = 0; place < kRanks; ++place)
            if (place < count_) send(place, offset, unit);
    }

    GPUNETIO_DEVICE void send_operands(unsigned column) const {
        if (is_one_shot_) return send_to_all(0, column, load(column));
        const uint64_t offset = offset_of(0, context().layout.place, column);
        if (!is_plain(call().source, column)) {
#pragma unroll 1
            for (unsigned place = 0; place < count_; ++place) send(place, offset, load(place * columns_ + column));
            return;
        }
        uint64_t units[kRanks] = {};
#pragma unroll
        for (unsigned place = 0; place < kRanks; ++place)
            if (place < count_) units[place] = platform::pointer<const uint64_t>(call().source)[place * columns_ + column];
#pragma unroll
        for (unsigned place = 0; place < kRanks; ++place)
            if (place < count_) send(place, offset, units[place]);
    }

    GPUNETIO_DEVICE bool receive_soon(unsigned shot, unsigned column, uint64_t (&units)[kRanks]) const {
        const uint64_t* const first = platform::pointer<const uint64_t>(context().layout.staging + offset_of(shot, 0, column));
        const unsigned stride = 2 * context().layout.columns;
        uint32_t missing = 1;
#pragma unroll 1
        for (unsigned polls = 0; missing && polls < kQuickPolls; ++polls) {
            platform::Pair packets[kRanks];
#pragma unroll
            for (unsigned place = 0; place < kRanks; ++place) packets[place] = platform::load_pair_system(first + (place < count_ ? place : 0) * stride);
            missing = 0;
#pragma unroll
            for (unsigned place = 0; place < kRanks; ++place) {
                missing |= (uint32_t(packets[place].first >> 32) ^ flag_) | (uint32_t(packets[place].second >> 32) ^ flag_);
                units[place] = packets[place].second << 32 | uint32_t(packets[place].first);
            }
        }
        return !missing;
    }

    GPUNETIO_DEVICE uint64_t fold(unsigned type, Reduce op, const uint64_t (&units)[kRanks]) const {
        uint64_t result = 0;
        with_reduction(type, op, [&](auto reduction) {
            Total total = {};
#pragma unroll
            for (unsigned place = 0; place < kRanks; ++place)
                if (!place || place < count_) total = reduction.fold(total, units[place], !place);
            result = reduction.finish(total, op == Reduce::avg ? count_ : 1);
        });
        return result;
    }

    GPUNETIO_DEVICE void deliver(unsigned column, uint64_t result) const {
        if (is_one_shot_) store(column, result);
        else send_to_all(1, column, result);
    }

    GPUNETIO_DEVICE void store_slices(unsigned column, const uint64_t (&units)[kRanks]) const {
#pragma unroll
        for (unsigned place = 0; place < kRanks; ++place)
            if (place < count_) store(place * columns_ + column, units[place]);
    }

    const unsigned count_, bytes_;
    const uint32_t flag_;
    const bool is_one_shot_;
    unsigned columns_, begin_, end_;
};

}  // namespace gpunetio::teams::packets
