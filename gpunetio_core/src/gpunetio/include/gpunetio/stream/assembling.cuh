// An assembler's launch: one block reads packets' headers together, has one thread decide, and then copies together.
#pragma once

#include <gpunetio/stream/window.cuh>

namespace gpunetio::stream {

template <uint32_t kPackets, uint32_t kPayloadBytes, uint32_t kWindow>
class Assembly {
    using State = Window<kPackets, kWindow>;

public:
    struct Shared {
        Round round;
        State window;
        uint64_t started_at;
        uint32_t heard, consumed, placed, repeated, late, dropped;
        typename State::Stop stop;
        bool goes_on, is_looking, has_ended;
    };

    GPUNETIO_DEVICE Assembly(Shared& shared, eth::Receiver rx, const gpunetio_stream_blocks& blocks, uint32_t flags)
        : shared_(shared), round_(shared.round), window_(shared.window), intake_(rx, blocks.copies), blocks_(blocks), flags_(flags) {}

    template <class Placement>
    GPUNETIO_DEVICE void run(uint64_t freed, Placement place) {
        auto& kept = *platform::pointer<gpunetio_stream_window>(blocks_.window);
        auto& report = *platform::pointer<gpunetio_stream_block_report>(blocks_.report);
        copy_together<gpunetio_stream_window>(window_, kept);
        if (leads()) {
            window_.free_slots |= freed, window_.ready = window_.closing_count = 0, window_.blocks = report.blocks;
            shared_.started_at = platform::now_ns(), shared_.consumed = 0, shared_.has_ended = false;
        }
        bool has_copied = true;
        do {
            if (leads()) look();
            __syncthreads();
            parse(place);
            decide();
            const uint32_t count = round_.decided;
            has_copied = intake_.copy_by_block(round_.backlog.first, count, kPayloadBytes, uint64_t(shared_.placed) * kPayloadBytes);
            __syncthreads();
            if (leads()) shared_.is_looking = end_round() && has_copied;
            __syncthreads();
        } while (shared_.is_looking);
        copy_together(kept, static_cast<gpunetio_stream_window&>(window_));
        copy_together(report.counts, window_.counts);
        if (leads()) report.outcome = {shared_.has_ended, !has_copied, shared_.consumed, window_.ready};
    }

private:
    static constexpr uint64_t kQuietNs = 20000000;
    static constexpr unsigned kOrderBits = 11;  // of a word of `seen`, below the tag
    static_assert(kRound <= 1 << kOrderBits);
    using Word = uint64_t;

    static GPUNETIO_DEVICE bool leads() { return threadIdx.x == 0; }
    GPUNETIO_DEVICE bool waits() const { return flags_ & GPUNETIO_STREAM_WAITS; }
    GPUNETIO_DEVICE bool is_overdue() const { return platform::now_ns() - shared_.started_at > kSliceNs; }

    template <class Words>
    static GPUNETIO_DEVICE void copy_together(Words& to, const Words& from) {
        __syncthreads();
        for (unsigned at = threadIdx.x; at < sizeof to / 8; at += blockDim.x)
            reinterpret_cast<Word*>(&to)[at] = reinterpret_cast<const Word*>(&from)[at];
        __syncthreads();
    }

    // Whole blocks are given up shortly before the ring would drop packets of any block.
    GPUNETIO_DEVICE bool may_drop() const {
        const bool is_about_to_deliver = waits() && window_.ready;
        return !blocks_.never_drops && !is_about_to_deliver && !round_.backlog.has_ended &&
               round_.backlog.count - round_.decided > blocks_.depth / 4 * 3;
    }

    GPUNETIO_DEVICE void look() {
        round_.backlog = intake_.look(flags_);
        for (; waits() && !round_.backlog.count && !round_.backlog.has_ended && !is_overdue(); round_.backlog = intake_.look(flags_))
            platform::pause(kIdleNs);
        round_.decided = round_.longest = 0;
        round_.count = round_.backlog.count < kRound ? round_.backlog.count : kRound;
        if (window_.is_stalled && !window_.free_slots && !may_drop()) round_.count = 0;
        shared_.heard = shared_.placed = shared_.repeated = shared_.late = shared_.dropped = 0;
    }

    template <class Placement>
    GPUNETIO_DEVICE void parse(Placement place) {
        uint32_t heard = 0, longest = 0;
        for (uint32_t i = threadIdx.x; i < round_.count; i += blockDim.x) {
            const eth::Packet packet = intake_.packet(round_.backlog.first + i);
            // A protocol's own header then comes in the same trip over the bus as Ethernet's.
            for (size_t at = 64; at < 128 && at < packet.frame().size(); at += 32) platform::prefetch(packet.frame().data() + at);
            const eth::Place found = place(packet);
            const bool is_numbered = found.kind == eth::Place::kNumbered, fits = found.payload.size() == kPayloadBytes;
            round_.numbers[i] = found.number;
            round_.fates[i] = found.kind == eth::Place::kIgnored ? kIgnored : is_numbered && fits ? kUndecided : kMalformed;
            intake_.transfer(i) = {0, reinterpret_cast<uint64_t>(found.payload.data()), 0};
            if (is_numbered && fits) heard = i + 1, window_.bits = found.bits;
            if (is_numbered && !fits) window_.counts.wrong_bytes = found.payload.size() + 1;
            if (packet.frame().size() > longest) longest = uint32_t(packet.frame().size());
        }
        if (longest) atomicMax(&shared_.heard, heard), atomicMax(&round_.longest, longest);
        __syncthreads();
    }

    GPUNETIO_DEVICE void decide() {
        if (leads()) note_silence();
        for (uint32_t first = 0;;) {
            if (leads()) shared_.stop = window_.scan(round_, may_drop());
            __syncthreads();
            const uint32_t end = round_.decided;
            mark(first, end);
            if (leads()) {
                shared_.goes_on = window_.settle(round_, shared_.stop, blocks_.may_pause);
                if (!shared_.goes_on && round_.is_final && round_.decided == round_.backlog.count) window_.close_all();
            }
            __syncthreads();
            const bool goes_on = shared_.goes_on;
            first = round_.decided;
            finish_closed_blocks();
            if (!goes_on) return;
        }
    }

    GPUNETIO_DEVICE void note_silence() {
        const uint64_t now = platform::now_ns(), heard_until = round_.backlog.first + shared_.heard;
        const bool has_seen_all = round_.count == round_.backlog.count;
        if ((shared_.heard && heard_until > window_.heard_until) || !has_seen_all || now < window_.heard_at)
            window_.heard_at = now;
        if (shared_.heard) window_.heard_until = heard_until;
        const uint64_t silence = blocks_.may_pause ? now - window_.heard_at : 0;
        round_.is_quiet = silence >= kQuietNs;
        round_.is_final = has_seen_all && (round_.backlog.has_ended || (blocks_.linger_ns && silence >= blocks_.linger_ns));
    }

    GPUNETIO_DEVICE uint64_t* seen(uint64_t tag, uint32_t row) const {
        return platform::pointer<uint64_t>(blocks_.seen) + tag % State::kHistory * kPackets + row;
    }
    GPUNETIO_DEVICE bool was_seen(uint64_t tag, uint32_t row) const {
        return platform::load<platform::gpu>(seen(tag, row)) >> kOrderBits == tag;
    }

    // Gives each packet its row, unless an earlier one has it.
    GPUNETIO_DEVICE void mark(uint32_t first, uint32_t end) {
        auto each = [&](auto act) {
            for (uint32_t i = first + threadIdx.x; i < end; i += blockDim.x) {
                if (round_.fates[i] > kLate) continue;
                const uint64_t tag = window_.tag_of(round_.numbers[i] / kPackets);
                act(i, tag, uint32_t(round_.numbers[i] % kPackets), tag << kOrderBits | (kRound - 1 - i));
            }
            __syncthreads();
        };
        each([&](uint32_t i, uint64_t tag, uint32_t row, uint64_t) {
            const bool is_repeated = was_seen(tag, row);
            if (!is_repeated && round_.fates[i] != kLate) return;
            atomicAdd(is_repeated ? &shared_.repeated : &shared_.late, 1u);
            round_.fates[i] = kSettled;
        });
        each([&](uint32_t, uint64_t tag, uint32_t row, uint64_t claim) { platform::raise_to(seen(tag, row), claim); });
        each([&](uint32_t i, uint64_t tag, uint32_t row, uint64_t claim) {
            if (platform::load<platform::gpu>(seen(tag, row)) != claim) return void(atomicAdd(&shared_.repeated, 1u));
            const uint32_t entry = round_.fates[i], slot = window_.slots[entry];
            atomicAdd(&window_.present[entry], 1u);
            atomicAdd(slot == State::kDropped ? &shared_.dropped : &shared_.placed, 1u);
            if (slot == State::kDropped) return;
            intake_.transfer(i).dst = row_address(slot - State::kFirstSlot, row), intake_.transfer(i).bytes = kPayloadBytes;
        });
    }

    GPUNETIO_DEVICE uint64_t row_address(uint32_t slot, uint32_t row) const {
        return blocks_.data + slot * blocks_.stride + uint64_t(row) * kPayloadBytes;
    }

    // Says which rows are present, and zeroes the others.
    GPUNETIO_DEVICE void finish_closed_blocks() {
        for (uint32_t n = 0; n < window_.closing_count; ++n) {
            const Closing closed = window_.closings[n];
            bool* const present = platform::pointer<bool>(blocks_.present) + uint64_t(closed.slot) * kPackets;
            for (uint32_t row = threadIdx.x; row < kPackets; row += blockDim.x)
                present[row] = closed.present == kPackets || was_seen(closed.tag, row);
            if (closed.present == kPackets) continue;
            __syncthreads();
            const Share warp = warp_in_block();
            for (uint32_t row = warp.rank; row < kPackets; row += warp.members)
                if (!present[row]) clear(row_address(closed.slot, row), kPayloadBytes);
        }
        __syncthreads();
        if (leads()) window_.closing_count = 0;
    }

    // Whether to look again.
    GPUNETIO_DEVICE bool end_round() {
        gpunetio_stream_counts& counts = window_.counts;
        counts.placed += shared_.placed, counts.repeated += shared_.repeated;
        counts.late += shared_.late, counts.dropped += shared_.dropped;
        shared_.consumed += round_.decided;
        shared_.has_ended = round_.backlog.has_ended && !round_.backlog.count;
        if (shared_.has_ended) intake_.note_end();
        const bool is_idle = !round_.decided;
        if (shared_.has_ended || (window_.is_stalled && is_idle) || is_overdue()) return false;
        if (is_idle && waits()) platform::pause(kIdleNs);
        return waits() ? !window_.ready : !is_idle && round_.count < round_.backlog.count;
    }

    Shared& shared_;
    Round& round_;
    State& window_;
    const Intake intake_;
    const gpunetio_stream_blocks& blocks_;
    const uint32_t flags_;
};

}  // namespace gpunetio::stream
