// Decides, packet by packet, which block each belongs to and when a block closes. One thread runs all of this.
//
// At most kWindow blocks are open. A packet is in the window if its block is within kWindow of the newest, on either
// side. Any other stays in the ring until those behind it show whether it is a stray or the first of a run.
#pragma once

#include <gpunetio/eth/place.cuh>
#include <gpunetio/stream/intake.cuh>

namespace gpunetio::stream {

// What became of a packet. Those below kLate name an open block's entry.
enum Fate : uint8_t { kLate = GPUNETIO_STREAM_WIDEST_WINDOW, kSettled, kUndecided, kIgnored, kMalformed };

// The packets that a block is looking at, in shared memory.
struct Round {
    uint64_t numbers[kRound];  // as the packets give them, and unwrapped once each is decided
    uint8_t fates[kRound];
    Backlog backlog;
    uint32_t count, decided, longest;
    bool is_quiet, is_final;  // the stream has paused; it has ended, or paused for `linger`
};

struct Closing {
    uint64_t tag;
    uint32_t slot, present;
};

template <uint32_t kPackets, uint32_t kWindow>
struct Window : gpunetio_stream_window {
    static constexpr uint32_t kUnopened = 0, kDropped = 1, kFirstSlot = 2;
    static constexpr uint32_t kHistory = 2 * kWindow;
    enum Stop { kNone, kNeedsClosing, kOutside, kStalled };

    Closing closings[kWindow];
    uint32_t closing_count, ready;
    gpunetio_stream_block* blocks;

    GPUNETIO_DEVICE uint64_t tag_of(uint64_t block) const { return block + tag_offset; }

    // Goes on until a packet needs a block to close, or cannot be placed yet.
    GPUNETIO_DEVICE Stop scan(Round& round, bool may_drop) {
        uint64_t highest = newest, first = 0;  // the latter of the last packet's block
        uint32_t entry = kLate, i = round.decided;
        const uint32_t count = round.count, shift = 64 - bits;
        Stop stop = kNone;
        for (; i < count; ++i) {
            if (const uint8_t fate = round.fates[i]; fate != kUndecided) {
                ++(fate == kIgnored ? counts.ignored : counts.malformed);
                continue;
            }
            const uint64_t number = unwrap(round.numbers[i], highest, shift);
            if (entry == kLate || number - first >= kPackets || number < first) {
                newest = highest;
                if ((stop = admit(number, may_drop, entry)) != kNone) break;
                first = number / kPackets * kPackets;
            }
            round.numbers[i] = number, round.fates[i] = entry;
            if (entry != kLate && number > highest) highest = number;
        }
        newest = highest, round.decided = i;
        if (count) is_stalled = stop == kStalled;
        return stop;
    }

    // After the scanned packets were counted. False if the round can go no further.
    GPUNETIO_DEVICE bool settle(Round& round, Stop stop, bool may_pause) {
        // A file's first block waits for any that it overtook, so that the result does not depend on timing.
        if (has_closed || may_pause) close_complete(round.is_quiet && stop == kNone);
        if (stop == kNeedsClosing) close_before(unwrap(round.numbers[round.decided]) / kPackets - (kWindow - 1));
        return stop == kNeedsClosing || (stop == kOutside && judge(round));
    }

    GPUNETIO_DEVICE void close_all() {
        if (has_started) close_before(newest / kPackets + 1);
    }

private:
    static constexpr uint64_t kReach = 16 * kPackets > 64 ? 16 * uint64_t(kPackets) : 64;  // of one run's numbers
    static constexpr uint64_t kLongestGap = kReach > 65536 ? kReach : 65536;  // beyond which nothing counts as lost
    // A run that starts just behind the window must be longer, since a path can delay or repeat a burst.
    static constexpr uint32_t kRun = 4, kRunJustBehind = 32;
    // The smallest ring, and a file's smallest arena, hold this much.
    static constexpr uint32_t kMostHeld = 48, kMostHeldBytes = 256 << 10;

    static GPUNETIO_DEVICE uint64_t unwrap(uint64_t counter, uint64_t near, uint32_t shift) {
        return near + uint64_t(int64_t((counter - near) << shift) >> shift);
    }
    GPUNETIO_DEVICE uint64_t unwrap(uint64_t counter) const { return unwrap(counter, newest, 64 - bits); }
    GPUNETIO_DEVICE uint64_t narrow(uint64_t counter) const { return counter << (64 - bits) >> (64 - bits); }
    static GPUNETIO_DEVICE uint64_t distance(uint64_t one, uint64_t other) { return one - other < other - one ? one - other : other - one; }

    GPUNETIO_DEVICE bool is_placeable(uint64_t number) const {
        const uint64_t block = number / kPackets, last = newest / kPackets;
        return has_started && (block > last ? block - last < kWindow : block >= oldest || (!has_closed && last - block < kWindow));
    }

    GPUNETIO_DEVICE Stop admit(uint64_t number, bool may_drop, uint32_t& entry) {
        const uint64_t block = number / kPackets;
        if (!is_placeable(number)) {
            entry = kLate;
            return has_started && newest / kPackets - block <= kWindow ? kNone : kOutside;
        }
        if (block >= oldest && block - oldest >= kWindow) return kNeedsClosing;
        uint32_t& slot = slots[entry = block % kWindow];
        if (slot == kUnopened) {
            if (!free_slots && !may_drop) return kStalled;
            slot = free_slots ? kFirstSlot + __ffsll(free_slots) - 1 : kDropped;
            free_slots &= free_slots - 1;
        }
        if (block < oldest) oldest = block;
        return kNone;
    }

    // Of a packet that is outside the window. False if more must come first.
    GPUNETIO_DEVICE bool judge(Round& round) {
        const uint32_t at = round.decided;
        const uint64_t number = has_started ? unwrap(round.numbers[at]) : narrow(round.numbers[at]);
        const bool is_ahead = has_started && number > newest && int64_t(number - newest) > 0;
        const bool is_near = has_started && distance(number, newest) <= kReach, is_just_behind = is_near && !is_ahead;
        const uint32_t needed = is_just_behind ? kRunJustBehind : kRun;
        uint32_t run = 1, others = 0, i = at + 1;
        bool is_broken = false;
        for (; i < round.count && i - at < kMostHeld && run < needed && others < kRun && !is_broken; ++i) {
            if (round.fates[i] != kUndecided) continue;
            const uint64_t next = unwrap(round.numbers[i]);
            if (is_placeable(next)) is_broken = true;
            else if (is_ahead && int64_t(next - newest) <= 0) continue;  // a straggler says nothing of a jump
            else ++(distance(unwrap(round.numbers[i], number, 64 - bits), number) <= kReach ? run : others);
        }
        const bool is_over = round.is_final || others == kRun;
        const bool is_full = i - at >= kMostHeld || uint64_t(i - at) * round.longest >= kMostHeldBytes;
        const bool has_paused = round.is_quiet && (run >= kRun || !has_started);
        if (run < needed && !is_broken && !is_over && !is_full && !has_paused) return false;

        const uint32_t fewest = !has_started ? others : is_just_behind ? kRun : is_near && is_over ? 1 : 2;
        if (is_broken || run < (fewest < needed ? fewest : needed)) {
            ++(is_just_behind ? counts.late : counts.stray);
            round.fates[round.decided++] = kSettled;
        } else if (is_ahead && number - newest <= kLongestGap) {
            close_before(number / kPackets - (kWindow - 1));
            newest = number;
        } else {
            restart(narrow(round.numbers[at]));
        }
        return true;
    }

    GPUNETIO_DEVICE void restart(uint64_t number) {
        close_all();
        counts.restarts += has_started;
        tag_offset = tag_of(newest / kPackets) + 2 * kHistory - number / kPackets;
        oldest = number / kPackets, newest = number;
        has_started = 1, has_closed = 0;
    }

    // In a pause, blocks that nothing has come for do not hold back a complete one.
    GPUNETIO_DEVICE void close_complete(bool is_quiet) {
        for (uint64_t block = oldest; has_started && block <= newest / kPackets; ++block) {
            if (present[block % kWindow] == kPackets) close_before(block + 1);
            else if (!is_quiet || slots[block % kWindow] != kUnopened) return;
        }
    }

    GPUNETIO_DEVICE void close_before(uint64_t end) {
        if (end <= oldest) return;
        uint64_t lost = (end - oldest) * kPackets;
        for (uint64_t block = oldest; block != end && block - oldest < kWindow; ++block) {
            const uint32_t entry = block % kWindow, slot = slots[entry] - kFirstSlot;
            if (slots[entry] >= kFirstSlot) {
                closings[closing_count++] = {tag_of(block), slot, present[entry]};
                blocks[ready++] = {block, counts.restarts, slot, present[entry]};
            }
            lost -= present[entry];
            slots[entry] = kUnopened, present[entry] = 0;
        }
        counts.lost += lost;
        oldest = end, has_closed = 1;
    }
};

}  // namespace gpunetio::stream
