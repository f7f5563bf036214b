// The barrier. A rank tells the others that it has arrived only once its own puts have landed, so whoever leaves can
// read any of them anywhere.
//
// In a small team each rank tells every other. In a large one, news spreads eight times as far in each round.
#pragma once

#include <gpunetio/team/waiting.cuh>

namespace gpunetio::teams::barrier {

constexpr unsigned kMostInOneRound = 32, kRadix = 8;

GPUNETIO_DEVICE uint64_t number() { return (context().layout.barriers + 1) / 2; }
GPUNETIO_DEVICE bool is_told() { return context().layout.barriers % 2 == 0; }
GPUNETIO_DEVICE bool is_simple() {
    const Context& c = context();
    return !c.layout.must_flush && !c.layout.halted && c.layout.count <= kMostInOneRound && c.team.queues_per_peer == 1;
}

// By the whole block.
GPUNETIO_DEVICE void set_count(uint64_t barriers) {
    __syncthreads();  // everyone has read the old one
    if (leads_block()) platform::store<platform::gpu>(&context().state().layout.barriers, context().layout.barriers = barriers);
    __syncthreads();
}

// The members at 1, 2, ... times `distance` from this one.
struct Round {
    unsigned distance;

    GPUNETIO_DEVICE unsigned radix() const { return context().layout.count <= kMostInOneRound ? kMostInOneRound : kRadix; }
    GPUNETIO_DEVICE unsigned partners() const { return least(radix() - 1, (context().layout.count - 1) / distance); }
    GPUNETIO_DEVICE unsigned ahead(unsigned index) const { return (context().layout.place + (index + 1) * distance) % context().layout.count; }
    GPUNETIO_DEVICE unsigned behind(unsigned index) const {
        return (context().layout.place + context().layout.count - (index + 1) * distance) % context().layout.count;
    }

    GPUNETIO_DEVICE void tell() const {
        const uint64_t word = number() << 16 | platform::load<platform::gpu>(&context().state().withdrawal);
        each_index(partners(), [&](unsigned index) {
            platform::fence<platform::system>();  // the puts of this rank, and of those that it has heard from
            write_word(ahead(index), GPUNETIO_TEAM_WORD_BARRIER + number() % 2, word, kBarrierTicket);
        });
    }
};

GPUNETIO_DEVICE Seen await_link(unsigned place) {
    Fault fault = halted_by(place, ~uint64_t(0));
    if (!fault) fault = check_link(place);
    if (!fault) fault = check_link(context().layout.place);  // this rank may have closed a subteam
    if (!fault && is_late(place)) blame(GPUNETIO_TEAM_BARRIER, number(), fault = Fault::at(GPUNETIO_TEAM_FAULT_LATE, place));
    return {true, fault};
}

// Flushes every queue, and then tells the first round.
inline GPUNETIO_OUTLINED Fault flush_and_tell() {
    const Context& c = context();
    if (const Fault fault = standing_fault(true)) return fault;
    const unsigned queues = c.team.queues_per_peer;
    uint64_t* const tickets = platform::pointer<uint64_t>(c.state().flushes);
    if (c.must_flush())
        each_index(c.layout.count * queues, [&](unsigned each) { tickets[each] = network::last(each / queues, each % queues).value; });
    const Fault fault = await_each(c.layout.count * queues, [&](unsigned each) {
        if (c.must_flush() && !network::is_done(each / queues, each % queues, tickets[each])) return await_link(each / queues);
        return Seen{false, check_link(each / queues)};  // a queue that has failed may have dropped puts
    });
    if (fault) return fault;
    Round{1}.tell();
    set_count(2 * number());
    return {};
}

// With the context loaded. `withdraws` makes the barrier fail on every rank.
GPUNETIO_DEVICE Fault arrive(bool withdraws) {
    Context& c = context();
    const uint64_t next = number() + 1, withdrawal = withdraws ? c.team.rank + 1 : 0;
    bool is_sound = is_simple();
    if (is_sound)
        each_index(c.layout.count, [&](unsigned place) {
            is_sound &= !first_control(place).has_failed();
            c.release();  // the block's puts come before the words below
        });
    is_sound = __syncthreads_and(is_sound);
    if (is_sound)
        each_index(c.layout.count, [&](unsigned place) {
            write_word(place, GPUNETIO_TEAM_WORD_BARRIER + next % 2, next << 16 | withdrawal, kBarrierTicket);
        });
    if (leads_block()) {
        platform::store<platform::gpu>(&c.state().layout.barriers, c.layout.barriers = 2 * next - !is_sound);
        platform::store<platform::gpu>(&c.state().withdrawal, withdrawal);
    }
    __syncthreads();
    return is_sound ? Fault{} : flush_and_tell();
}

GPUNETIO_DEVICE Seen look_at(unsigned place) {
    const auto [even, odd] = platform::load_pair_system(word_from(place, GPUNETIO_TEAM_WORD_BARRIER));
    if ((even > odd ? even : odd) >> 16 < number()) return await_link(place);  // a later barrier stands for this one
    if (const uint64_t word = number() % 2 ? odd : even; word >> 16 == number())
        platform::raise_to(&context().state().withdrawal, word & 0xffff);
    return {};
}

inline GPUNETIO_OUTLINED Fault await_rounds() {
    const Context& c = context();
    if (const Fault fault = is_told() ? standing_fault(true) : flush_and_tell()) return fault;
    for (Round round{1}; round.distance < c.layout.count; round.distance *= round.radix()) {
        if (round.distance > 1) round.tell();
        const Fault fault = await_each(2 * round.partners(), [&](unsigned index) {
            if (index % 2 == 0) return look_at(round.behind(index / 2));
            // A member that has left the barrier may have closed its queues, which spoils nothing.
            const unsigned place = round.ahead(index / 2);
            const Seen seen = is_delivered(place, kBarrierTicket) ? Seen{} : await_link(place);
            return seen.fault.is_departure() ? Seen{} : seen;
        });
        if (fault) return fault;
        platform::fence<platform::system>();  // acquires the puts that those words stand for
        __syncthreads();
    }
    if (c.must_flush() && leads_block()) network::acquire();
    each_index(c.layout.count * c.team.queues_per_peer, [&](unsigned each) {
        platform::store<platform::gpu>(&queue_to(each / c.team.queues_per_peer, each % c.team.queues_per_peer).header().expired_launch, 0u);
    });
    const unsigned withdrawal = unsigned(platform::load<platform::gpu>(&c.state().withdrawal));
    __syncthreads();
    if (withdrawal == c.team.rank + 1) return Fault::own(GPUNETIO_TEAM_FAULT_WITHDRAWN);
    return withdrawal ? Fault::of(GPUNETIO_TEAM_FAULT_REFUSED, withdrawal - 1) : Fault{};
}

inline GPUNETIO_OUTLINED Status fail(Fault fault) {
    if (fault.halts()) halt(next_call(), fault), await_delivery();
    if (leads_block()) report(GPUNETIO_TEAM_BARRIER, number(), fault);
    __syncthreads();
    return fault.status();
}

// For the latest arrival, with the context loaded.
GPUNETIO_DEVICE Status wait() {
    const Context& c = context();
    const uint64_t latest = number();
    bool is_over = is_simple() && is_told();
    if (is_over)
        each_index(c.layout.count, [&](unsigned place) {
            bool has_come = false;
#pragma unroll 1
            for (unsigned polls = 0; is_over && !has_come && polls < kQuickPolls; ++polls)
                has_come = read_word(place, GPUNETIO_TEAM_WORD_BARRIER + latest % 2) == latest << 16;
            is_over = has_come;
            c.acquire();
            // Waits for that member's signals get their whole deadline again.
            if (has_come) platform::store<platform::gpu>(&platform::pointer<gpunetio_state>(c.route(place).queue)->expired_launch, 0u);
        });
    if (__syncthreads_and(is_over)) return Status::ok;
    const Fault fault = await_rounds();
    return fault ? fail(fault) : Status::ok;
}

GPUNETIO_DEVICE void enter(const gpunetio_team& team, Timeout timeout) {
    __syncthreads();  // every thread has made its puts, and has left the last call
    load_context(team, timeout);
    __syncthreads();
}

GPUNETIO_DEVICE Status arrive_and_wait(const gpunetio_team& team, Timeout timeout, bool withdraws = false) {
    enter(team, timeout);
    const Fault fault = arrive(withdraws);
    return fault ? fail(fault) : wait();
}

}  // namespace gpunetio::teams::barrier
