// A long all-reduce among few members, of whole and aligned 16-byte words. It takes the steps of pipeline.cuh and uses
// its slots, so a member that runs that code meets this one. But it keeps its addresses in registers.
#pragma once

#include <gpunetio/team/pipeline.cuh>
#include <gpunetio/team/turns.cuh>

namespace gpunetio::teams::direct {

using few::kRanks;
using pipeline::Chunk;

template <unsigned pieces>
struct Room {
    static constexpr unsigned kPieces = pieces;
};

// Each thread of the block makes its own, from the context.
class AllReduce {
public:
    GPUNETIO_DEVICE AllReduce()
        : count_(context().layout.count), own_(context().layout.place), bytes_(call().request.bytes),
          cut_(pipeline::Cut::of(divide_up<uint64_t>(bytes_, count_))) {}

    // By the whole block, after the call has its turn, with the members' sources in `plan()` if it has an identity.
    GPUNETIO_DEVICE bool run(const few::Steps& steps) const {
        bool loads_in_place = call().identity;
        unsigned step = kHello;
        if (!loads_in_place) scatter(0), __syncthreads();
        // The end of the kernel that wrote the source has released it.
        if (!arrive(steps, steps.greet(!loads_in_place), kHello)) return false;
        admit_next();
        if (call().identities_differ) {
            if (loads_in_place) scatter(0);
            loads_in_place = false;
            if (!sync(steps, step = step_after(step))) return false;
        }
#pragma unroll 1
        for (uint64_t turn = 1;; ++turn) {
            if (turn < cut_.rounds && !loads_in_place) scatter(turn);
            if (turn >= 2) gather(turn - 2);
            if (turn > cut_.rounds) break;
            combine(turn - 1, loads_in_place);
            if (!sync(steps, step = step_after(step))) return false;
        }
        if (!reads_were_sound(step)) return false;
        vote_among_few(steps);
        return true;
    }

private:
    static GPUNETIO_DEVICE bool arrive(const few::Steps& steps, bool is_quick, unsigned step) {
        steps.acquire();
        if (__syncthreads_and(is_quick)) return true;
        if (!await_slowly(step)) return false;
        return context().acquire(), __syncthreads(), true;
    }

    static GPUNETIO_DEVICE bool sync(const few::Steps& steps, unsigned step) {
        __syncthreads();
        steps.post(step, true);
        if (leads_block()) platform::store<platform::gpu>(&context().state().steps, platform::now_ns());
        return arrive(steps, steps.reach_soon(step), step);
    }

    // Of the chunk's first piece. The others follow it.
    GPUNETIO_DEVICE uint64_t offset_of(uint64_t round) const { return (round * call().lanes + call().first_lane) * count_ * cut_.piece_bytes; }

    // Each thread has eight loads in flight, or memory's latency would set the pace. So where fewer than eight
    // pieces take part, it takes several positions in each.
    template <class Act>
    static GPUNETIO_DEVICE void with_room_for(unsigned pieces, Act act) {
        if (pieces <= 2) act(Room<2>{});
        else if (pieces <= 4) act(Room<4>{});
        else act(Room<8>{});
    }

    // Copies every other member's piece between the tensor and a slot.
    template <bool is_scatter, class Slot>
    GPUNETIO_DEVICE void copy_pieces(uint64_t tensor, uint64_t round, Slot slot_of) const {
        const unsigned piece = unsigned(cut_.piece_bytes), stride = block_share().members * kWide;
        const unsigned chunk = unsigned(least<uint64_t>(count_ * piece, detail::remaining(offset_of(round), bytes_)));
        const unsigned others = count_ - 1, bits = others <= 1 ? 0 : others <= 2 ? 1 : others <= 4 ? 2 : 3;
        tensor += offset_of(round);
        uint64_t slots[kRanks];
        unsigned starts[kRanks], lengths[kRanks];
#pragma unroll
        for (unsigned load = 0; load < kRanks; ++load) {
            const unsigned other = load & ((1u << bits) - 1), place = (other + (other >= own_)) % kRanks, ahead = (load >> bits) * stride;
            const unsigned end = other < others ? least((place + 1) * piece, chunk) : 0;
            slots[load] = slot_of(place) + ahead, starts[load] = place * piece + ahead, lengths[load] = end > starts[load] ? end - starts[load] : 0;
        }
#pragma unroll 1
        for (unsigned at = block_share().rank * kWide; at < piece; at += stride * (kRanks >> bits)) {
            Words4 words[kRanks] = {};
#pragma unroll
            for (unsigned load = 0; load < kRanks; ++load)
                if (at < lengths[load]) words[load] = platform::load_words(platform::pointer<const Words4>(is_scatter ? tensor + (starts[load] + at) : slots[load] + at));
#pragma unroll
            for (unsigned load = 0; load < kRanks; ++load)
                if (at < lengths[load]) platform::store_words(platform::pointer<Words4>(is_scatter ? slots[load] + at : tensor + (starts[load] + at)), words[load]);
        }
    }

    GPUNETIO_DEVICE void scatter(uint64_t round) const {
        copy_pieces<true>(call().source, round, [&](unsigned place) { return context().layout.staging + Chunk{call().first_lane, round}.outbox(place); });
    }

    GPUNETIO_DEVICE void gather(uint64_t round) const {
        const uint64_t result = Chunk{call().first_lane, round}.result();
        copy_pieces<false>(call().target, round, [&](unsigned place) { return context().layout.routes[place].staging + result; });
    }

    GPUNETIO_DEVICE void combine(uint64_t round, bool loads_in_place) const {
        const Chunk chunk{call().first_lane, round};
        const uint64_t offset = offset_of(round) + own_ * cut_.piece_bytes, outbox = chunk.outbox(own_);
        const unsigned bytes = unsigned(least(cut_.piece_bytes, detail::remaining(offset, bytes_)));
        const uint64_t result = context().layout.staging + chunk.result(), target = call().target + offset;
        const unsigned divisor = Reduce(call().request.op) == Reduce::avg ? count_ : 1;
        uint64_t operands[kRanks];
#pragma unroll
        for (unsigned place = 0; place < kRanks; ++place)
            operands[place] = place == own_     ? call().source + offset
                              : loads_in_place ? pipeline::plan().sources[place] + offset
                                               : context().layout.routes[place].staging + outbox;
        const unsigned stride = block_share().members * kWide;
        const auto add_up = [&](auto sum, auto room) {
            constexpr unsigned kPlaces = decltype(room)::kPieces, kPositions = kRanks / kPlaces;
#pragma unroll 1
            for (unsigned first = block_share().rank * kWide; first < bytes; first += kPositions * stride) {
                Words4 loaded[kPositions][kPlaces] = {};
#pragma unroll
                for (unsigned load = 0; load < kRanks; ++load)
                    if (const unsigned place = load % kPlaces, at = first + load / kPlaces * stride; place < count_ && at < bytes)
                        loaded[load / kPlaces][place] = platform::load_words(platform::pointer<const Words4>(operands[place] + at));
#pragma unroll
                for (unsigned position = 0; position < kPositions; ++position) {
                    const unsigned at = first + position * stride;
                    if (at >= bytes) break;
                    WideTotal total = {};
#pragma unroll
                    for (unsigned place = 0; place < kPlaces; ++place)
                        if (!place || place < count_) total.fold(sum, loaded[position][place], !place);
                    const Words4 words = total.finish(sum, divisor);
                    platform::store_words(platform::pointer<Words4>(result + at), words);
                    platform::store_words(platform::pointer<Words4>(target + at), words);
                }
            }
        };
        with_float_sum(call().request.type, [&](auto sum) { with_room_for(count_, [&](auto room) { add_up(sum, room); }); });
    }

    const unsigned count_, own_;
    const uint64_t bytes_;
    const pipeline::Cut cut_;
};

}  // namespace gpunetio::teams::direct
