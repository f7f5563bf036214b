// A many-producer ring that knows nothing of entry formats: reserve, fill, publish, ring, reap.
//
// No producer waits for another. A producer that is first in line rings for itself. Any other marks its
// slots in a bitmap and requests the doorbell; the first to request it rings for every marked slot in sequence.
#pragma once

#include <gpunetio/core/dispatch.cuh>
#include <gpunetio/core/lanes.cuh>
#include <gpunetio/doorbell.cuh>

namespace gpunetio {

// The slots that some lanes reserved together: `count` from `first`.
struct Claim {
    Lanes lanes;
    uint64_t first;
    uint32_t count;
    uint32_t rank;  // how many of them belong to earlier lanes
    uint32_t publish_state;  // its flags, as the leader saw them; kContended unless the claim is first in line
    Post when;

    // False if the queue failed while its ring was full. Such a claim is simply dropped.
    GPUNETIO_DEVICE explicit operator bool() const { return first != ~uint64_t(0); }
    GPUNETIO_DEVICE uint64_t mine() const { return first + rank; }
    GPUNETIO_DEVICE uint32_t end() const { return uint32_t(first) + count; }
};

// What a backend's probe says of one published entry.
enum class Entry { pending, done, failed };

namespace detail {
GPUNETIO_DETECT(ring_released)
GPUNETIO_DETECT(several)
}

class Ring {
public:
    GPUNETIO_DEVICE uint32_t depth() const { return raw_.depth; }
    GPUNETIO_DEVICE uint32_t slot(uint64_t index) const { return uint32_t(index) & (raw_.depth - 1); }
    GPUNETIO_DEVICE Ticket last() { return {platform::load<platform::gpu>(&raw_.reserved)}; }

    // A backend's `progress`.
    GPUNETIO_DEVICE uint64_t completed() const { return platform::load<platform::gpu>(&raw_.completed); }

    // Takes `each` consecutive slots (1 or 2) for every calling lane, and waits until they are free.
    // `test` is the backend's own, for a Ticket. Like reap's callables, it is copied into a call. Lanes that differ in
    // `apart` get separate claims.
    template <unsigned each = 1, class Test>
    GPUNETIO_DEVICE Claim reserve(Control control, Post when, Test test, bool apart = false) {
        static_assert(each == 1 || each == 2, "a warp's claim must fit the smallest ring, of 64 slots");
        const uint32_t depth = raw_.depth;
        Lanes lanes = Lanes::sharing(reinterpret_cast<uint64_t>(this) | apart << 1 | (when == Post::defer));
        Claim claim{lanes, 0, each * lanes.count(), each * lanes.rank(), 0, when};
        if (lanes.is_leader()) {
            claim.first = platform::fetch_add(&raw_.reserved, claim.count);
            uint64_t publish_state = platform::load<platform::gpu>(&raw_.publish_state);
            // The drainer has read those slots, and a store cannot pass the branch that this decides.
            uint64_t completed = platform::load<platform::gpu>(&raw_.completed);
            claim.publish_state = position(publish_state) == uint32_t(claim.first) ? uint32_t(publish_state) : kContended;
            uint64_t end = claim.first + claim.count;
            if (end - completed > depth && !await_room(control, Ticket{end - depth}, test)) claim.first = ~uint64_t(0);
        }
        claim.first = lanes.from_leader(claim.first);
        return claim;
    }

    // Hands over the claim's filled slots.
    template <class Doorbell>
    GPUNETIO_DEVICE void publish(const Claim& claim, const Doorbell& doorbell) {
        claim.lanes.sync();  // the leader's fences must cover every lane's entry and source
        if (claim.lanes.is_leader() && !publish_first_in_line(claim, doorbell)) {
            const Marks marks = this->marks();  // read during the fence
            platform::fence_release<platform::gpu>();  // whoever sees the marks rings for these entries
            marks.set(uint32_t(claim.first), claim.count);
            request_doorbell(doorbell);
        }
        claim.lanes.sync();  // keeps the lanes together, so that they reserve together next time too
    }

    // Takes the slot of one given index, and waits until it is free. The caller sees to it that each is taken once.
    template <class Test>
    GPUNETIO_DEVICE bool reserve_index(Control control, uint64_t index, Test test) {
        uint64_t completed = platform::load<platform::gpu>(&raw_.completed);
        uint64_t published = completed + uint32_t(position(platform::load<platform::gpu>(&raw_.publish_state)) - completed);
        // `published` means nothing if `completed` overtook our look at publish_state.
        if (index < completed || (index < published && published - completed <= raw_.depth)) {
            control.refuse(GPUNETIO_CAUSE_TURN_TAKEN, index);
            return false;
        }
        if (index - completed >= raw_.depth && !await_room(control, Ticket{index - raw_.depth + 1}, test)) return false;
        platform::raise_to(&raw_.reserved, index + 1);
        return true;
    }

    // Takes the next `count` indices, for a caller who knows that their slots are its to use.
    GPUNETIO_DEVICE uint64_t take(uint32_t count) { return platform::fetch_add(&raw_.reserved, count); }

    // Hands over one slot from each lane that `has` one. The indices need not be neighbours.
    template <class Doorbell>
    GPUNETIO_DEVICE void publish_each(Lanes lanes, bool has, uint64_t index, const Doorbell& doorbell) {
        platform::fence<platform::gpu>();  // whoever sees the mark rings: all use of the slot comes before that
        if (has) marks().set(uint32_t(index), 1);
        lanes.sync();  // the leader's request releases every lane's mark
        if (lanes.is_leader()) request_doorbell(doorbell);
    }

    // Hands over a run of slots, for the one thread that has taken them.
    template <class Doorbell>
    GPUNETIO_DEVICE void publish_run(uint64_t first, uint32_t count, const Doorbell& doorbell) {
        platform::fence<platform::gpu>();  // whoever sees the marks rings: all use of the slots comes before that
        for (uint32_t done = 0; done < count; done += 64) marks().set(uint32_t(first) + done, count - done < 64 ? count - done : 64);
        request_doorbell(doorbell);
    }

    // Has the caller alone fill and ring the slots, from the index that this gives, until it hands the ring back. Other
    // claims meanwhile fail the queue.
    static constexpr uint64_t kNotTaken = ~uint64_t(0);
    template <class Doorbell>
    GPUNETIO_OUTLINED uint64_t take_over(Control control, Doorbell doorbell) {
        using namespace platform;
        const uint64_t next = fetch_add(&raw_.reserved, kOwned);
        if (refuse_if_owned(control, next)) return kNotTaken;
        auto holds_publish_state = [&] {
            ring(doorbell);
            const uint64_t seen = load<gpu>(&raw_.publish_state);
            return (seen & ~uint64_t(kContended)) == state_at(next) && compare_exchange(&raw_.publish_state, seen, state_at(next) | 1) == seen;
        };
        auto progress = [&] { return completed(); };
        const Status status = control.during(GPUNETIO_CALL_WAIT_ROOM).wait_until(holds_publish_state, {}, {}, progress);
        return status == Status::ok ? next : kNotTaken;
    }

    // After it has rung for them.
    GPUNETIO_DEVICE void publish_as_owner(uint64_t end) { platform::store<platform::gpu>(&raw_.publish_state, state_at(end) | 1); }

    // Waits until the slots before `end` are free. Gives the end of the free ones, or 0 if the queue failed.
    template <class Test>
    GPUNETIO_DEVICE uint64_t room_until(Control control, uint64_t end, Test test) {
        if (end - completed() > raw_.depth && !await_room(control, Ticket{end - raw_.depth}, test)) return 0;
        const uint64_t room = completed() + raw_.depth;
        return room < end ? end : room;
    }

    GPUNETIO_DEVICE void hand_back(uint64_t end) {
        using namespace platform;
        fence_release<gpu>();  // the owner's last doorbell, before the next ringer's
        store<gpu>(&raw_.publish_state, state_at(end));
        fence_release<gpu>();  // a producer that gets a slot finds publish_state free
        store<gpu>(&raw_.reserved, end);
    }

    // Whether an index or ticket was taken from a ring that has an owner.
    GPUNETIO_DEVICE bool refuse_if_owned(Control control, uint64_t index) const {
        const bool is_owned = int64_t(index - completed()) > int64_t(kOwned / 2);
        if (is_owned) control.refuse(GPUNETIO_CAUSE_EXCLUSIVE);
        return is_owned;
    }

    // Starts deferred entries.
    template <class Doorbell>
    GPUNETIO_DEVICE void ring(const Doorbell& doorbell) {
        if (is_pending(platform::load<platform::gpu>(&raw_.publish_state))) request_doorbell(doorbell);
    }

    static constexpr int kProbes = 6;  // that a poller makes at once

    // Whether every entry before `ticket` is done; never blocks, and starts deferred entries.
    // `probe(index)` reads one entry's completion with a relaxed load; entries complete in order.
    // If it has `several(first, ahead, entries)`, that makes a poller's probes, each so far ahead of the first.
    // `failed(index, completed)` is called with an entry that failed and the count known to be done.
    // All three are copied into calls, so they should hold values: a reference would need a stack.
    template <class Doorbell, class Probe, class Failed>
    GPUNETIO_DEVICE bool reap(Ticket ticket, const Doorbell& doorbell, Probe probe, Failed failed) {
        return reap(ticket, doorbell, [&](uint64_t completed, uint32_t outstanding, Poller poller) {
            if (outstanding == 1 && ticket.value == completed + 1) return reap_next(completed, probe, failed);
            return ticket.value <= poller.run([&] { return reap_many(completed, outstanding, ticket, probe, failed); });
        });
    }

    // Many readers of host memory starve the bus, so one thread polls for all the others.
    struct Poller {
        uint32_t* lock;
        uint32_t was_taken;

        // Gives what `poll` does, or 0 if another thread is polling.
        template <class Poll>
        GPUNETIO_DEVICE uint64_t run(Poll poll) const {
            if (was_taken || platform::compare_exchange(lock, 0u, 1u)) return 0;
            const uint64_t completed = poll();
            platform::store<platform::gpu>(lock, 0u);
            return completed;
        }
    };

    // The same, for completions that cannot be found by their entry's index. If entries are outstanding,
    // `read(completed, outstanding, poller)` gives the answer, and calls note_completed for what it finds.
    template <class Doorbell, class Read>
    GPUNETIO_DEVICE bool reap(Ticket ticket, const Doorbell& doorbell, Read read) {
        using namespace platform;
        uint64_t publish_state, completed;
        uint32_t polling;
        // Loading again after a request leaves fewer registers to keep across that call.
        for (bool requested = false;; requested = true) {
            publish_state = load<gpu>(&raw_.publish_state);
            polling = load<gpu>(&raw_.polling);
            completed = load<gpu>(&raw_.completed);
            if (requested || !is_pending(publish_state)) break;
            request_doorbell(doorbell);
        }
        if (ticket.value <= completed) {
            fence_acquire<platform::system>();  // what the drainer wrote for those entries, such as fetched data
            return true;
        }

        // Negative if `completed` overtook our older look at publish_state.
        int32_t outstanding = int32_t(position(publish_state) - uint32_t(completed));
        return outstanding > 0 && read(completed, uint32_t(outstanding), Poller{&raw_.polling, polling});
    }

    // No release: the drainer's writes reached memory before its completion did, we have added none, and
    // each reader of `completed` drops its own stale cache lines.
    GPUNETIO_DEVICE void note_completed(uint64_t count) {
        platform::fence_acquire<platform::system>();  // what the drainer wrote for those entries
        platform::raise_to(&raw_.completed, count);
    }

private:
    static constexpr uint64_t kOwned = 1ull << 40;  // added to `reserved`, so that no claim finds room

    // publish_state holds the published position (modulo 2^32) above two flags and a count of requests.
    static constexpr uint32_t kDoorbellPending = 1u << 31;     // published entries await a doorbell
    static constexpr uint32_t kContended = 1u << 30;  // later slots may be marked: the next producer must look
    static constexpr uint32_t kRequests = kContended - 1;
    static GPUNETIO_DEVICE uint64_t state_at(uint64_t index) { return index << 32; }
    static GPUNETIO_DEVICE uint32_t position(uint64_t publish_state) { return uint32_t(publish_state >> 32); }
    static GPUNETIO_DEVICE bool is_pending(uint64_t publish_state) { return (publish_state & (kDoorbellPending | kRequests)) == kDoorbellPending; }

    template <class Test>
    GPUNETIO_OUTLINED bool await_room(Control control, Ticket oldest, Test test) const {
        if (refuse_if_owned(control, oldest.value)) return false;
        const Status status = control.during(GPUNETIO_CALL_WAIT_ROOM).wait_until(
            [&] { return test(oldest); }, {}, [] { return Control::kLongestPauseNs; }, [&] { return completed(); });
        return status == Status::ok;
    }

    // The uncontended path. Nobody can pass unmarked slots, so their owner rings without a lock. If
    // anyone requested the doorbell meanwhile, the swap fails and the claim is marked like any other.
    template <class Doorbell>
    GPUNETIO_DEVICE bool publish_first_in_line(const Claim& claim, const Doorbell& doorbell) {
        bool defer = claim.when == Post::defer;
        // A pending doorbell may be rung by any thread at any time, so only a deferred post can follow it.
        if (defer ? claim.publish_state & ~kDoorbellPending : claim.publish_state) return false;
        // A ringer can see one word's marks without the next's, and would then ring for less than we already had.
        if (!defer && Marks::take_two_words(uint32_t(claim.first), claim.count)) return false;
        if (defer) platform::fence_release<platform::gpu>();  // whoever sees kDoorbellPending rings for these entries
        else doorbell.ring(claim.end());
        uint64_t seen = state_at(claim.first) | claim.publish_state;
        return platform::compare_exchange(&raw_.publish_state, seen, state_at(claim.end()) | (defer ? kDoorbellPending : 0)) == seen;
    }

    // The first to request holds publish_state. It lets go after each doorbell and requests again if others came
    // meanwhile, so under load the job moves on and no thread is kept ringing for the rest.
    template <class Doorbell>
    GPUNETIO_OUTLINED void request_doorbell(Doorbell doorbell) {
        using namespace platform;
        const Marks marks = this->marks();  // before the acquire empties the cache
        for (;;) {
            fence_release<gpu>();  // our marks, to the holder
            uint64_t publish_state = fetch_add(&raw_.publish_state, 1);
            if (publish_state & kRequests) return;
            fence_acquire<gpu>();  // earlier requesters' marks
            uint32_t reserved = uint32_t(load<gpu>(&raw_.reserved));
            uint32_t end = take_marked(marks, position(publish_state));
            if (end != position(publish_state) || publish_state & kDoorbellPending) {
                fence_acquire<gpu>();  // the marked entries, which a doorbell may read
                if constexpr (detail::has_ring_released<Doorbell>::value) doorbell.ring_released(end);
                else doorbell.ring(end);
            }
            uint64_t open = state_at(end) | (int32_t(reserved - end) > 0 ? kContended : 0);
            if ((exchange(&raw_.publish_state, open) & kRequests) == 1) return;
        }
    }

    static GPUNETIO_DEVICE uint64_t low_bits(uint32_t count) { return count < 64 ? (1ull << count) - 1 : ~0ull; }

    // A bit for each slot.
    struct Marks {
        uint64_t* bitmap;
        uint32_t depth;

        static GPUNETIO_DEVICE bool take_two_words(uint32_t first, uint32_t count) { return first % 64 + count > 64; }
        GPUNETIO_DEVICE uint64_t* word(uint32_t index) const { return bitmap + (index & (depth - 1)) / 64; }
        GPUNETIO_DEVICE void set(uint32_t first, uint32_t count) const {
            uint32_t bit = first % 64;
            platform::set_bits(word(first), low_bits(count) << bit);
            if (take_two_words(first, count)) platform::set_bits(word(first + 64), low_bits(bit + count - 64));
        }
    };
    GPUNETIO_DEVICE Marks marks() const { return {platform::pointer<uint64_t>(raw_.ready), raw_.depth}; }

    // Clears the unbroken run of marks that starts at `from`, and returns its end.
    static GPUNETIO_DEVICE uint32_t take_marked(Marks marks, uint32_t from) {
        constexpr int kWordsAtOnce = 4;  // their loads overlap
        uint32_t end = from;
        for (;;) {
            uint64_t words[kWordsAtOnce];
#pragma unroll
            for (int i = 0; i < kWordsAtOnce; ++i)
                words[i] = platform::load<platform::gpu>(marks.word(end + 64 * i));
#pragma unroll
            for (int i = 0; i < kWordsAtOnce; ++i) {
                uint64_t* word = marks.word(end);
                // In a small ring the loads above come round to words whose marks have just been taken.
                uint32_t bit = end % 64, left = marks.depth - (end - from);
                if (words[i] == ~0ull && !bit && left >= 64) {
                    platform::store<platform::gpu>(word, uint64_t(0));  // nobody marks a full word
                    end += 64;
                    continue;
                }
                uint64_t unmarked = ~(words[i] >> bit);
                uint32_t run = unmarked ? __ffsll(unmarked) - 1 : 64;
                if (run > left) run = left;
                if (run) platform::keep_bits(word, ~(low_bits(run) << bit));
                end += run;
                if (bit + run < 64) return end;
            }
        }
    }

    // A lone entry has few waiters, so they read its completion themselves.
    template <class Probe, class Failed>
    GPUNETIO_DEVICE bool reap_next(uint64_t completed, Probe probe, Failed failed) {
        Entry entry = probe(completed);
        if (entry == Entry::failed) failed(completed, completed);
        if (entry == Entry::done) note_completed(completed + 1);
        return entry == Entry::done;
    }

    // Reads a few completions in one trip over the bus: the oldest, the ticket's, and each quarter mark.
    template <class Probe, class Failed>
    GPUNETIO_OUTLINED uint64_t reap_many(uint64_t completed, uint32_t outstanding, Ticket ticket, Probe probe,
                                         Failed failed) {
        uint32_t wanted = ticket.value - completed < outstanding ? uint32_t(ticket.value - completed) : outstanding;
        uint32_t counts[kProbes] = {
            1, wanted, (outstanding + 3) / 4, (outstanding + 1) / 2, outstanding - outstanding / 4, outstanding};
        Entry entries[kProbes];
        if constexpr (detail::has_several<Probe>::value) {
            probe.several(completed - 1, counts, entries);
        } else {
#pragma unroll
            for (int i = 0; i < kProbes; ++i) entries[i] = probe(completed + counts[i] - 1);
        }

        uint32_t done = 0, broken = 0;
#pragma unroll
        for (int i = 0; i < kProbes; ++i) {
            if (entries[i] == Entry::done && counts[i] > done) done = counts[i];
            if (entries[i] == Entry::failed) broken = counts[i];
        }
        if (done) note_completed(completed + done);
        if (broken) failed(completed + broken - 1, completed + done);
        return completed + done;
    }

    gpunetio_ring raw_;
};

}  // namespace gpunetio
