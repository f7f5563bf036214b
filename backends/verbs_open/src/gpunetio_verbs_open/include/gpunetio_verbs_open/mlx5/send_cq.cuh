// Reads a send queue's CQEs. Only some WQEs ask for one, and it stands for those before it too.
#pragma once

#include <gpunetio_verbs_open/mlx5/cqes.cuh>

namespace gpunetio::mlx5 {

// How far a CQ has been read. It is one word, so that a reader, however late, holds a pair that belongs together.
struct Cursor {
    uint64_t word;

    GPUNETIO_DEVICE uint32_t wqes() const { return uint32_t(word >> 32); }  // that are done, modulo 2^32
    GPUNETIO_DEVICE uint32_t cqes() const { return uint32_t(word) & 0xffffff; }
    // About log2 of the WQEs that each CQE stood for last time. It only guides where to look.
    GPUNETIO_DEVICE uint32_t sparseness() const { return uint32_t(word) >> 24; }

    GPUNETIO_DEVICE Cursor after(uint32_t more_wqes, uint32_t more_cqes) const {
        const uint32_t sparseness = __clz(more_cqes) - __clz(more_wqes);
        return {uint64_t(wqes() + more_wqes) << 32 | sparseness << 24 | ((cqes() + more_cqes) & 0xffffff)};
    }
};

class SendCq {
public:
    GPUNETIO_DEVICE SendCq(uint64_t ring, uint32_t depth, uint64_t* cursor)
        : cqes_(ring, depth, GPUNETIO_MLX5_REQUESTER), cursor_(cursor) {}

    // As Ring::reap. It reads the CQE of a lone post up to `looks` times.
    template <class Doorbell>
    GPUNETIO_DEVICE bool reap(Ring& ring, Control control, Ticket ticket, const Doorbell& doorbell, int looks) const {
        const Cursor cursor = this->cursor();
        return ring.reap(ticket, doorbell, [&](uint64_t completed, uint32_t outstanding, Ring::Poller poller) {
            // The cursor moves first, so it may be ahead of `completed`, and our older look at it may be behind.
            const uint64_t first = completed + int32_t(cursor.wqes() - uint32_t(completed));
            const Window window{cursor, first, uint32_t(completed + outstanding - first)};
            if (window.wqes - 1 >= cqes_.depth()) return false;
            if (window.wqes <= 1u << cursor.sparseness()) {  // it has few waiters, so they read its CQE themselves
                Seen next = look(window, 0);
                while (!next.wqes && --looks > 0) next = look(window, 0);
                if (!next.wqes) return false;
                if (!next.failed) {
                    // Whoever makes this fail has passed that CQE too, so nothing waits to learn how it went.
                    platform::compare_exchange(cursor_, cursor.word, cursor.after(next.wqes, 1).word);
                    ring.note_completed(first + next.wqes);
                    return ticket.value <= first + next.wqes;
                }
            }
            return ticket.value <= poller.run([&] { return reap_many(*this, &ring, control, window, ticket); });
        });
    }

    GPUNETIO_DEVICE Cursor cursor() const { return {platform::load<platform::gpu>(cursor_)}; }

    // For a caller who knows where the cursor will be once all that was posted, up to `end`, is done. It is true if
    // that happened within a few looks.
    GPUNETIO_DEVICE bool reap_all(Ring& ring, Cursor after, uint64_t end) const {
        for (int looks = 0; looks < platform::kSpinLooks; ++looks) {
            const Cq::Tail tail = cqes_.tail(after.cqes() - 1);
            if (tail.entry != Entry::done || tail.counter != uint16_t(end - 1)) continue;
            platform::store<platform::gpu>(cursor_, after.word);  // no reader can have gone further
            ring.note_completed(end);
            return true;
        }
        return false;
    }

private:
    // The WQEs that are published and not known to be done.
    struct Window {
        Cursor cursor;
        uint64_t first;
        uint32_t wqes;
    };

    struct Seen {
        uint32_t wqes;  // of the window, up to the CQE's own; 0 if it has not come
        bool failed;
    };

    // The owner bit repeats every second lap, which a slow reader can be behind by. Such a CQE is outside its window.
    static GPUNETIO_DEVICE Seen within(const Window& window, Cq::Tail tail) {
        const uint32_t wqes = uint16_t(tail.counter - window.first) + 1;
        return {(tail.entry != Entry::pending) & (wqes <= window.wqes) ? wqes : 0, tail.entry == Entry::failed};
    }
    GPUNETIO_DEVICE Seen look(const Window& window, uint32_t ahead) const {
        return within(window, cqes_.tail(window.cursor.cqes() + ahead));
    }

    // Reads a few CQEs in one trip: the oldest, the ticket's, and each quarter mark. Gives the count known to be done.
    static GPUNETIO_OUTLINED uint64_t reap_many(SendCq self, Ring* ring, Control control, Window window, Ticket ticket) {
        constexpr int kLooks = 6;
        const uint64_t to_ticket = ticket.value - window.first - 1;
        const uint32_t sparseness = window.cursor.sparseness(), last = (window.wqes - 1) >> sparseness;
        const uint32_t wanted = to_ticket < window.wqes ? uint32_t(to_ticket) >> sparseness : last;
        const uint32_t places[kLooks] = {0, wanted, last / 4, last / 2, last - (last + 1) / 4, last};
        Cq::Tail tails[kLooks];
        self.cqes_.tails(window.cursor.cqes(), places, tails);

        uint32_t wqes = 0, cqes = 0, broken = 0;
#pragma unroll
        for (int i = 0; i < kLooks; ++i) {
            const Seen seen = within(window, tails[i]);
            if (seen.failed && seen.wqes) broken = places[i] + 1;
            else if (seen.wqes > wqes) wqes = seen.wqes, cqes = places[i] + 1;
        }
        if (broken) return self.fail(ring, control, window, broken - 1);
        const Cursor cursor = window.cursor;
        // A slot is free only once the cursor has passed its CQE.
        if (!wqes || platform::compare_exchange(self.cursor_, cursor.word, cursor.after(wqes, cqes).word) != cursor.word)
            return 0;
        ring->note_completed(window.first + wqes);
        return window.first + wqes;
    }

    // All that follows an error is flushed, so the cause is in the first CQE that failed. The WQEs before its own are done.
    GPUNETIO_DEVICE uint64_t fail(Ring* ring, Control control, const Window& window, uint32_t failed) const {
        platform::fence_acquire<platform::system>();  // the CQEs before the one that was seen, and their syndromes
        uint32_t oldest = 0;
        while (oldest < failed) {
            const uint32_t middle = (oldest + failed) / 2;
            const Seen seen = look(window, middle);
            if (seen.wqes && seen.failed) failed = middle;
            else oldest = middle + 1;
        }
        const uint32_t code = cqes_.code(window.cursor.cqes() + failed);
        const Seen cause = look(window, failed), before = failed ? look(window, failed - 1) : Seen{1, false};
        const uint64_t done = cause.wqes && before.wqes && !before.failed ? window.first + cause.wqes - 1 : 0;
        ring->note_completed(done);
        platform::fence<platform::gpu>();  // a waiter that sees the failure must find its own ticket done, if it is
        control.fail(code);
        return done;
    }

    Cq cqes_;
    uint64_t* cursor_;
};

}  // namespace gpunetio::mlx5
