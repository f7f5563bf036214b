// The barrier. A rank tells the others that it has arrived only once its own puts have landed, so whoever leaves can
// read any of them anywhere.
//
// In a small team each rank tells every other. In a large one, news spreads eight times as far in each round.
#pragma once

#include <gpunetio/check/barrier.cuh>
#include <gpunetio/team/few.cuh>

namespace gpunetio::teams::barrier {

constexpr unsigned kMostInOneRound = 32, kRadix = 8;

GPUNETIO_DEVICE uint64_t number() { return (context().layout.barriers + 1) / 2; }
GPUNETIO_DEVICE bool is_told() { return context().layout.barriers % 2 == 0; }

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

// By one thread for each queue.
GPUNETIO_DEVICE void take_last_ticket(unsigned place, unsigned index, uint64_t& ticket) {
    const uint64_t last = network::last(place, index).value;
    if (const unsigned nic = nic_of_lane(place, index); nic && last != ticket) platform::fetch_or(&context().link(place).unflushed, uint64_t(1) << nic);
    ticket = last;
}

// Likewise, once those tickets are done. That says only that the member's NIC has the bytes. The barrier's word pushes
// the first NIC's on to memory, and an add does so for each other, since its read cannot pass that NIC's writes.
GPUNETIO_DEVICE void push_to_memory(unsigned place, unsigned index, uint64_t& ticket) {
    uint64_t* const unflushed = &context().link(place).unflushed;
    if (!(platform::load<platform::gpu>(unflushed) >> index & 1)) return;
    platform::keep_bits(unflushed, ~(uint64_t(1) << index));
    ticket = network::add(place, index, nic_word(index, GPUNETIO_TEAM_NIC_SENT), 0).value;
}

// Flushes every queue, and then tells the first round.
inline GPUNETIO_OUTLINED Fault flush_and_tell() {
    const Context& c = context();
    if (const Fault fault = standing_fault(true)) return fault;
    const unsigned queues = c.team.queues_per_peer;
    uint64_t* const tickets = platform::pointer<uint64_t>(c.state().flushes);
    if (c.must_flush()) each_index(c.layout.count * queues, [&](unsigned each) { take_last_ticket(each / queues, each % queues, tickets[each]); });
#pragma unroll 1
    for (bool is_pushed = !c.has_further_nics();; is_pushed = true) {
        const Fault fault = await_each({GPUNETIO_CALL_BARRIER, number()}, c.layout.count * queues, [&](unsigned each) {
            if (c.must_flush() && !network::is_done(each / queues, each % queues, tickets[each])) return await_link(each / queues);
            return Seen{false, check_link(each / queues)};  // a queue that has failed may have dropped puts
        });
        if (fault) return fault;
        if (is_pushed) break;
        each_index(c.layout.count * queues, [&](unsigned each) { push_to_memory(each / queues, each % queues, tickets[each]); });
    }
    Round{1}.tell();
    // So that a later wait() can take the quick way, which looks at every member alike.
    if (leads_block()) write_word(c.layout.place, GPUNETIO_TEAM_WORD_BARRIER + number() % 2, number() << 16 | c.state().withdrawal, kBarrierTicket);
    set_count(2 * number());
    return {};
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
        const Fault fault = await_each({GPUNETIO_CALL_BARRIER, number()}, 2 * round.partners(), [&](unsigned index) {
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

inline GPUNETIO_OUTLINED Status conclude(Fault fault) {
    if (!fault) return Status::ok;
    if (fault.halts()) halt(next_call(), fault), await_delivery();
    if (leads_block()) report(GPUNETIO_TEAM_BARRIER, {GPUNETIO_CALL_BARRIER, number()}, fault);
    __syncthreads();
    return fault.status();
}

// By the whole block.
GPUNETIO_DEVICE void enter(const gpunetio_team& team, Timeout timeout, Site site) {
    __syncthreads();  // the leader's count comes first
    load_context(team, timeout, site);
    __syncthreads();
}

// A barrier of at most 16 members that need only p2p, with a thread for each. It keeps all that it needs in registers.
class Quick {
public:
    GPUNETIO_DEVICE explicit Quick(const gpunetio_team& team) : state_(platform::pointer<gpunetio_team_state>(team.state)) {
        __syncthreads();  // every thread has made its puts, and has left the last call
        const gpunetio_team_layout& layout = state_->layout;
        const unsigned place = Lanes::thread_in_block();
        const auto [halted, barriers] = platform::load_pair(&layout.halted);
        route_ = layout.routes[place % GPUNETIO_TEAM_CACHED_ROUTES], barriers_ = barriers;
        serves_ = place < layout.count, is_own_ = place == layout.place, on_one_gpu_ = layout.on_one_gpu;
        traces_ = recorder::kIsOn && layout.is_traced && leads_block(), start_ = recorder::kIsOn ? platform::now_ns() : 0;
        from_ = platform::pointer<const uint64_t>(layout.words) + (place * layout.stride + GPUNETIO_TEAM_WORD_BARRIER);
        applies_ = !halted & !layout.must_flush & (team.user_queues == 1) &
                   (layout.count <= least<unsigned>(GPUNETIO_TEAM_CACHED_ROUTES, block_share().members));
    }

    // Counts the arrival. False if the members have yet to be told of it.
    GPUNETIO_DEVICE bool arrive(uint64_t withdrawal) {
        const uint64_t next = (barriers_ + 1) / 2 + 1;
        bool is_sound = applies_;
        if (applies_ && serves_) {
            is_sound = few::is_up(route_.queue, is_own_);  // a queue that has failed may have dropped puts
            if (on_one_gpu_) platform::fence<platform::gpu>();  // the block's puts come before the word below
            else platform::fence<platform::system>();
        }
        is_sound = __syncthreads_and(is_sound);
        if (is_sound && serves_)
            platform::store<platform::system>(platform::pointer<uint64_t>(route_.words) + GPUNETIO_TEAM_WORD_BARRIER + next % 2, next << 16 | withdrawal);
        barriers_ = 2 * next - !is_sound;
        if (leads_block()) platform::store<platform::gpu>(&state_->layout.barriers, barriers_), platform::store<platform::gpu>(&state_->withdrawal, withdrawal);
        return is_sound;
    }

    // After the arrival, whose fence would wait for it, and before the polls, which share its trip.
    GPUNETIO_DEVICE void prepare_trace(const gpunetio_team& team) {
        if (traces_) traced_.prepare(team.state);
    }

    GPUNETIO_DEVICE bool ends_soon() const {
        const uint64_t latest = barriers_ / 2;
        bool has_come = applies_ && barriers_ % 2 == 0;
        if (has_come && serves_) {
            has_come = false;
#pragma unroll 1
            for (unsigned polls = 0; !has_come && polls < kQuickPolls; ++polls) has_come = platform::load<platform::system>(from_ + latest % 2) == latest << 16;
            platform::fence_acquire<platform::system>();  // that member's puts
            // Waits for its signals get their whole deadline again.
            if (has_come) platform::store<platform::gpu>(&platform::pointer<gpunetio_state>(route_.queue)->expired_launch, 0u);
        }
        return __syncthreads_and(has_come);
    }

    GPUNETIO_DEVICE Status traced(Status status, const gpunetio_team& team, Site site) const {
        if (traces_) traced_.end(detail::restamped(GPUNETIO_CALL_BARRIER, team.queues.stamp), site.line, start_, (barriers_ + 1) / 2, 0, status);
        return status;
    }

private:
    gpunetio_team_state* state_;
    gpunetio_team_route route_;
    const uint64_t* from_;
    uint64_t barriers_, start_;
    bool applies_, serves_, is_own_, on_one_gpu_, traces_;
    recorder::TracedCall traced_;
};

GPUNETIO_DEVICE void arrive(const gpunetio_team& team, Site site) {
    GPUNETIO_CHECKED(arrive(team, [&] { arrive(team, site); }))
    if (!Quick(team).arrive(0)) enter(team, {}, site), conclude(flush_and_tell());
}

// For the latest arrival.
GPUNETIO_DEVICE Status wait(const gpunetio_team& team, Timeout timeout, Site site) {
    GPUNETIO_CHECKED(await_members(team, [&] { return wait(team, timeout, site); }))
    Quick quick(team);
    quick.prepare_trace(team);
    return quick.traced(quick.ends_soon() ? Status::ok : (enter(team, timeout, site), conclude(await_rounds())), team, site);
}

// `withdraws` makes the barrier fail on every rank.
GPUNETIO_DEVICE Status arrive_and_wait(const gpunetio_team& team, Timeout timeout, Site site, bool withdraws = false) {
    GPUNETIO_CHECKED(arrive_and_wait(team, [&] { return arrive_and_wait(team, timeout, site, withdraws); }))
    Quick quick(team);
    const bool has_told = quick.arrive(withdraws ? team.rank + 1 : 0);
    quick.prepare_trace(team);
    const bool is_over = has_told && quick.ends_soon();
    return quick.traced(is_over ? Status::ok : (enter(team, timeout, site), conclude(await_rounds())), team, site);
}

}  // namespace gpunetio::teams::barrier
