// Reads CQEs. Where every WQE has one, as receives do, WQE i's is in slot i and any of them can be read directly.
#pragma once

#include <gpunetio/ring.cuh>
#include <gpunetio_verbs_open/mlx5/layout.h>

namespace gpunetio::mlx5 {

class Cq {
public:
    GPUNETIO_DEVICE Cq(uint64_t ring, uint32_t depth, gpunetio_mlx5_cqe_kind success)
        : ring_(ring), depth_(depth), success_(success) {}

    struct Tail {
        Entry entry;
        uint32_t counter;  // its WQE's index, modulo 2^16
    };

    GPUNETIO_DEVICE uint32_t depth() const { return depth_; }

    // Of the CQ's `index`th CQE, or of one that came an even number of laps later.
    GPUNETIO_DEVICE Tail tail(uint64_t index) const { return decode(index, load(index, kLastWord)); }
    GPUNETIO_DEVICE Entry probe(uint64_t index) const { return entry_of(index, tail(index)); }

    // The same two for several CQEs, each so far `ahead` of the `first`, in one trip.
    template <int count>
    GPUNETIO_DEVICE void tails(uint64_t first, const uint32_t (&ahead)[count], Tail (&found)[count]) const {
        uint32_t words[count];
#pragma unroll
        for (int i = 0; i < count; ++i) words[i] = load(first + ahead[i], kLastWord);
        platform::await_together(words);
#pragma unroll
        for (int i = 0; i < count; ++i) found[i] = decode(first + ahead[i], words[i]);
    }
    template <int count>
    GPUNETIO_DEVICE void probes(uint64_t first, const uint32_t (&ahead)[count], Entry (&entries)[count]) const {
        Tail found[count];
        tails(first, ahead, found);
#pragma unroll
        for (int i = 0; i < count; ++i) entries[i] = entry_of(first + ahead[i], found[i]);
    }

    // These three need an acquire after the probe. A stamp is a plain load, which costs nothing if it goes unused.
    GPUNETIO_DEVICE uint64_t stamp(uint64_t index) const {
        return platform::swap_bytes(*reinterpret_cast<const uint64_t*>(word(index, GPUNETIO_MLX5_CQE_STAMP)));
    }
    GPUNETIO_DEVICE uint32_t length(uint64_t index) const { return field(index, GPUNETIO_MLX5_CQE_LENGTH); }
    GPUNETIO_DEVICE uint32_t code(uint64_t index) const {
        uint32_t kind = field(index, kLastWord) >> 4 & 15;
        bool is_error = kind == GPUNETIO_MLX5_REQUESTER_ERROR || kind == GPUNETIO_MLX5_RESPONDER_ERROR;
        return is_error ? field(index, GPUNETIO_MLX5_CQE_SYNDROMES) & 0xffff
                        : uint32_t(GPUNETIO_MLX5_UNEXPECTED_CQE);
    }

    // All that follows an error is flushed, so the cause is in the first failed WQE, from `oldest` on.
    static GPUNETIO_OUTLINED uint32_t first_code(Cq cqes, uint64_t oldest, uint64_t failed) {
        while (oldest < failed) {
            uint64_t middle = oldest + (failed - oldest) / 2;
            if (cqes.probe(middle) == Entry::failed) failed = middle;
            else oldest = middle + 1;
        }
        platform::fence_acquire<platform::system>();  // the syndrome, written before the kind that was probed
        return cqes.code(failed);
    }

    // Ring::reap on these CQEs.
    template <class Doorbell>
    GPUNETIO_DEVICE bool reap(Ring& ring, Control control, Ticket ticket, const Doorbell& doorbell) const {
        struct Probe {
            Cq cq;
            GPUNETIO_DEVICE Entry operator()(uint64_t index) const { return cq.probe(index); }
            GPUNETIO_DEVICE void several(uint64_t first, const uint32_t (&ahead)[Ring::kProbes], Entry (&entries)[Ring::kProbes]) const {
                cq.probes(first, ahead, entries);
            }
        };
        return ring.reap(
            ticket, doorbell, Probe{*this},
            [self = *this, control](uint64_t failed, uint64_t oldest) { control.fail(first_code(self, oldest, failed)); });
    }

private:
    static constexpr unsigned kLastWord = GPUNETIO_MLX5_CQE_BYTES - 4;

    // With no branch: each level of them, down to a poller's, takes one of a warp's few convergence barriers.
    GPUNETIO_DEVICE Tail decode(uint64_t index, uint32_t loaded) const {
        const uint32_t last_word = platform::swap_bytes(loaded), kind = last_word >> 4 & 15, format = last_word & 0x0c;
        const bool is_written = (kind != GPUNETIO_MLX5_INVALID) & (bool(last_word & 1) == bool(index & depth_));
        const Entry written = (kind == success_) & !format ? Entry::done : Entry::failed;
        return {is_written ? written : Entry::pending, last_word >> 16};
    }
    static GPUNETIO_DEVICE Entry entry_of(uint64_t index, Tail tail) {
        return tail.counter == (index & 0xffff) ? tail.entry : Entry::pending;
    }

    GPUNETIO_DEVICE const uint32_t* word(uint64_t index, unsigned offset) const {
        return platform::pointer<const uint32_t>(ring_ + (uint32_t(index) & (depth_ - 1)) * GPUNETIO_MLX5_CQE_BYTES + offset);
    }
    GPUNETIO_DEVICE uint32_t load(uint64_t index, unsigned offset) const { return platform::load<platform::system>(word(index, offset)); }
    GPUNETIO_DEVICE uint32_t field(uint64_t index, unsigned offset) const { return platform::swap_bytes(load(index, offset)); }

    uint64_t ring_;
    uint32_t depth_;
    uint32_t success_;
};

}  // namespace gpunetio::mlx5
