// What the recorder keeps of a team's waits: which call, and for which ranks.
#pragma once

#include <gpunetio/team/faults.cuh>

namespace gpunetio::teams {

// Of the block's one wait. Only `add` is for other threads than the leader.
class WaitRecord {
public:
    GPUNETIO_DEVICE void begin(Awaited awaited, uint64_t now) {
        if constexpr (recorder::kIsOn) awaited_ = awaited, start_ = now_ = now, shown_ = {};
    }
    GPUNETIO_DEVICE bool is_for_members() const { return recorder::kIsOn && awaited_.call; }

    // Between two rounds of looks. Those that are due, about one in a millisecond, list the ranks.
    GPUNETIO_DEVICE void go_on(uint64_t now, bool was_due, bool is_due) {
        if (!is_for_members() || now < start_ + recorder::kShortestCountedNs) return;
        gpunetio_recorder* const own = recorder::of(context().team.state);
        now_ = now;
        if (!was_due) recorder::count_waiting(own, start_, now);
        else shown_ = recorder::show(own, shown_, stamped(awaited_.call), awaited_.about(), start_, now);
#pragma unroll 1
        for (unsigned word = 0; word < words() && (was_due || is_due); ++word) {
            if (was_due && shown_.has_place()) list(word, uint64_t(ranks_[2 * word + 1]) << 32 | ranks_[2 * word]);
            ranks_[2 * word] = ranks_[2 * word + 1] = 0;
        }
    }

    GPUNETIO_DEVICE void add(unsigned place, bool is_due) {
        if (!is_for_members() || now_ == start_ || place == context().layout.place) return;
        const gpunetio_team_route route = context().route(place);
        recorder::count_waiting(recorder::of(route.queue), start_, now_);
        if (is_due) atomicOr(ranks_ + route.rank / 32, 1u << route.rank % 32);
    }

    GPUNETIO_DEVICE void end() {
        if (!recorder::kIsOn || !shown_.has_place()) return;
        // The next wait in this place shows before it has listed its own ranks.
#pragma unroll 1
        for (unsigned word = 0; word < words(); ++word) list(word, 0);
        recorder::withdraw(recorder::of(context().team.state), shown_);
    }

private:
    static GPUNETIO_DEVICE unsigned words() { return divide_up(context().team.size, 64u); }

    GPUNETIO_DEVICE void list(unsigned word, uint64_t ranks) const {
        uint64_t* const listed = reinterpret_cast<uint64_t*>(&recorder::log_of(recorder::of(context().team.state)) + 1);
        platform::store<platform::system>(listed + shown_.place() * words() + word, ranks);
    }

    Awaited awaited_;
    uint64_t start_, now_;
    recorder::Shown shown_;
    unsigned ranks_[(1 << GPUNETIO_TEAM_RANK_BITS) / 32];
};

GPUNETIO_DEVICE WaitRecord& wait_record() {
    __shared__ WaitRecord shared;
    return shared;
}

}  // namespace gpunetio::teams
