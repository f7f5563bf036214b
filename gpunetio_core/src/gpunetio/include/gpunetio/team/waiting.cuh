// Waiting for members' kernels, while watching whether their processes are still there.
//
// A member is dead exactly when a queue to it has failed. Deadlines and silence are measured by this rank's own
// heartbeat, which stands still while its process does, so a job that is suspended whole loses nobody.
#pragma once

#include <gpunetio/team/recording.cuh>

namespace gpunetio::teams {

// Polls of a word before a wait starts to look at anything else.
#ifdef GPUNETIO_CPU
constexpr unsigned kQuickPolls = 2;
#else
constexpr unsigned kQuickPolls = 256;
#endif

constexpr uint64_t kLeft = uint64_t(1) << GPUNETIO_TEAM_LEFT_BIT;

// The state of the block's one wait. Its leader alone keeps time.
struct Wait {
    uint64_t start_ns, looked_ns;
    uint64_t clock, moved;  // by the heartbeat
    uint32_t fault;         // the greatest that any thread has found
    bool is_due;            // to look at heartbeats, which takes a trip over the bus
    bool has_moved, has_expired;
};

GPUNETIO_DEVICE Wait& wait_state() {
    __shared__ Wait shared;
    return shared;
}

GPUNETIO_DEVICE void begin_wait(Awaited awaited) {
    __syncthreads();  // everyone has read the last one's fault
    if (leads_block()) {
        const uint64_t now = platform::now_ns();
        wait_state() = {now, now, 0, 0, 0, false, true, false};
        wait_record().begin(awaited, now);
    }
    __syncthreads();
}

GPUNETIO_DEVICE void end_wait() {
    if (leads_block()) wait_record().end();
    recorder::set_blocked(false);
}

// For a member that the block is still waiting for.
GPUNETIO_DEVICE void note_awaited(unsigned place) { wait_record().add(place, wait_state().is_due); }

GPUNETIO_DEVICE void pause_at(uint64_t age_ns) {
    constexpr uint64_t kSpinNs = 30000, kLongestNs = Control::kLongestPauseNs;
    if (age_ns < kSpinNs) return;
#ifdef GPUNETIO_CPU
    // A shorter pause only yields, and on a busy host that gives a whole time slice away.
    constexpr uint64_t kShortestSleepNs = 20000;
    platform::pause(unsigned(least(kShortestSleepNs + age_ns / 32, kLongestNs)));
#else
    platform::pause(unsigned(least(age_ns / 32, kLongestNs)));
#endif
}

// By the whole block, between two rounds of looks.
inline GPUNETIO_OUTLINED void pass_time() {
    recorder::set_blocked(wait_record().is_for_members() && (!context().has_explicit_timeout || context().timeout_ns == Timeout::kNever));
    if (leads_block()) {
        const Context& c = context();
        Wait& wait = wait_state();
        const uint64_t now = platform::now_ns(), age = detail::remaining(wait.start_ns, now);
        const bool has_looked = wait.is_due;
        wait.is_due = now - wait.looked_ns >= detail::kRelayIntervalNs;
        wait_record().go_on(now, has_looked, wait.is_due);
        if (wait.is_due) {
            wait.looked_ns = now;
            wait.clock = platform::load<platform::system>(platform::pointer<uint64_t>(c.state().heartbeat)) & ~kLeft;
            if (wait.has_moved) wait.has_moved = false, wait.moved = wait.clock;
            wait.has_expired = wait.clock - wait.moved > c.state().timeout_ns + GPUNETIO_TEAM_HEARTBEAT_NS;
        }
        if (c.has_explicit_timeout) wait.has_expired = age >= c.timeout_ns;
        pause_at(age);
    }
    __syncthreads();
}

// Fails all of its queues, so that no wait on any of them goes on.
inline GPUNETIO_OUTLINED void lose(unsigned place, gpunetio_cause cause) {
#pragma unroll 1
    for (unsigned index = 0; index < context().team.queues_per_peer; ++index) queue_to(place, index).control().refuse(cause);
}

// Each look collects what the one before it asked for.
GPUNETIO_DEVICE uint64_t far_heartbeat(unsigned place) {
    using namespace platform;
    const Context& c = context();
    gpunetio_team_link& link = c.link(place);
    const uint64_t beat = load<gpu>(&link.beat), ask = load<gpu>(&link.ask);
    const uint64_t posted = load<gpu>(&queue_to(place).header().progress);
    const bool has_posted = exchange(&link.posted, posted) != posted;
#pragma unroll 1
    for (unsigned nic = 1; nic < c.nics_to(place); ++nic) network::is_done(place, nic, network::last(place, nic).value);  // reaps an error
    if (!network::is_done(place, 0, ask)) return beat + has_posted;  // the read may be behind a long put
    const bool can_read = link.heartbeat.device;  // with no `get`, a completion is the only sign
    const uint64_t read = can_read ? load<platform::system>(Buffer{c.state().readings}.ptr<uint64_t>() + place) : beat + 1;
    store<gpu>(&link.ask, (can_read ? network::read_heartbeat(place) : network::add(place, 0, 0, 0)).value);
    return read;
}

// Of all the blocks that wait for a member, one looks for each beat of this rank's own.
GPUNETIO_DEVICE void watch_heartbeat(unsigned place) {
    using namespace platform;
    constexpr uint64_t kShortestSilenceNs = 500000000;
    const Context& c = context();
    gpunetio_team_link& link = c.link(place);
    const uint64_t clock = wait_state().clock, looked = load<gpu>(&link.looked);
    if (looked >= clock || compare_exchange(&link.looked, looked, clock) != looked) return;
    const uint64_t beat = c.is_near(place) || link.is_p2p ? load<platform::system>(pointer<uint64_t>(link.heartbeat.mapped)) : far_heartbeat(place);
    if (beat & kLeft) return lose(place, GPUNETIO_CAUSE_PEER_LOST);
    const bool has_changed = exchange(&link.beat, beat) != beat;
    if (has_changed) fetch_add(&link.beats, 1);
    if (has_changed || clock - looked >= kShortestSilenceNs) return store<gpu>(&link.heard, clock);  // or nobody was watching
    const uint64_t silence = detail::remaining(load<gpu>(&link.heard), clock);
    if (silence >= kShortestSilenceNs && silence >= c.state().timeout_ns / 2) lose(place, GPUNETIO_CAUSE_PEER_SILENT);
}

// ABORTED, LOST, CLOSED or none. A member that has left the team, or has given this rank up, is lost too.
inline GPUNETIO_OUTLINED Fault check_link(unsigned place) {
    const Context& c = context();
    const bool is_own = place == c.layout.place;
    const Fault halted = Fault::in_word(read_word(place, GPUNETIO_TEAM_WORD_HALTED));
    if (!is_own && (halted.code() >= GPUNETIO_TEAM_FAULT_EVICTED || halted.packed == Fault::own(GPUNETIO_TEAM_FAULT_LOST).packed))
        lose(place, GPUNETIO_CAUSE_PEER_LOST);
    const bool has_closed = read_word(place, GPUNETIO_TEAM_WORD_CLOSED);
    if (!is_own && !has_closed && wait_state().is_due) watch_heartbeat(place);
#pragma unroll 1
    for (unsigned index = 0; index < c.team.queues_per_peer; ++index) {
        const Status status = queue_to(place, index).control().status();
        if (status == Status::aborted) return Fault::own(GPUNETIO_TEAM_FAULT_ABORTED);
        if (status == Status::ok || is_own) continue;
        lose(place, GPUNETIO_CAUSE_PEER_LOST);
        return Fault::at(GPUNETIO_TEAM_FAULT_LOST, place);
    }
    return has_closed ? Fault::at(GPUNETIO_TEAM_FAULT_CLOSED, place) : Fault{};
}

// Why a member takes part in no collective from `call` on. One that has left is dead, and check_link says so.
GPUNETIO_DEVICE Fault halted_by(unsigned place, uint64_t call) {
    const uint64_t word = read_word(place, GPUNETIO_TEAM_WORD_HALTED);
    const Fault fault = Fault::in_word(word);
    if (word >> 16 > call || fault.code() >= GPUNETIO_TEAM_FAULT_EVICTED) return {};
    if (fault.code() != GPUNETIO_TEAM_FAULT_LOST) return fault;
    if (fault.rank() != context().team.rank) return Fault::of(GPUNETIO_TEAM_FAULT_LOST_BY_PEER, fault.rank());
    lose(place, GPUNETIO_CAUSE_PEER_LOST);
    return Fault::at(GPUNETIO_TEAM_FAULT_LOST, place);
}

// For a member that the block is still waiting for. A launch's loop of calls takes one deadline in all: until that
// member shows up again, its further waits end at once.
inline GPUNETIO_OUTLINED bool is_late(unsigned place) {
    using namespace platform;
    const Context& c = context();
    Wait& wait = wait_state();
    gpunetio_team_link& link = c.link(place);
    note_awaited(place);
    const unsigned nics = c.must_flush() ? c.nics_to(place) : 0;
#pragma unroll 1
    for (unsigned nic = 0; nic < nics; ++nic) network::lend_thread(place, nic);
    if (c.has_explicit_timeout) return wait.has_expired;
    if (wait.is_due && c.must_flush()) {  // its word may be behind a long put
        uint64_t incoming = 0;
#pragma unroll 1
        for (unsigned nic = 0; nic < nics; ++nic) incoming += load<gpu>(&queue_to(place, nic).header().incoming);
        if (exchange(&link.incoming, incoming) != incoming) wait.has_moved = true;
    }
    const uint64_t given_up = load<gpu>(&link.given_up);
    if (!given_up && !wait.has_expired) return false;
    uint64_t mark = mix(1, c.team.queues.stamp);
    const unsigned words[] = {GPUNETIO_TEAM_WORD_BARRIER, GPUNETIO_TEAM_WORD_BARRIER + 1, GPUNETIO_TEAM_WORD_LANES + 2,
                              GPUNETIO_TEAM_WORD_LANES + 6, GPUNETIO_TEAM_WORD_SENT, GPUNETIO_TEAM_WORD_TAKEN};
#pragma unroll
    for (const unsigned word : words) mark = mix(mark, read_word(place, word));
    if (wait.has_expired) store<gpu>(&link.given_up, mark);
    return wait.has_expired || given_up == mark;
}

// What one look at a member found.
struct Seen {
    bool is_waiting;
    Fault fault;
};

// By the whole block: looks at each index until none is waiting, or one has a fault, which it gives.
template <class Look>
GPUNETIO_DEVICE Fault await_each(Awaited awaited, unsigned count, Look look) {
    for (begin_wait(awaited);; pass_time()) {
        bool is_waiting = false, has_failed = false;
        each_index(count, [&](unsigned index) {
            const Seen seen = look(index);
            is_waiting |= seen.is_waiting;
            if (seen.fault) atomicMax(&wait_state().fault, seen.fault.packed), has_failed = true;
        });
        if (__syncthreads_or(has_failed) || !__syncthreads_or(is_waiting)) return end_wait(), Fault{wait_state().fault};
    }
}

// Before a failed call returns, so that what it told the members arrives.
inline GPUNETIO_OUTLINED void await_delivery() {
    if (!context().spans_hosts()) return;
    await_each({}, context().layout.count, [](unsigned place) {
        return Seen{!is_delivered(place, 0) && !check_link(place) && !wait_state().has_expired};
    });
}

// By the whole block, for the host: finds out which members are dead, and gives the others a new deadline.
GPUNETIO_DEVICE void probe(const gpunetio_team& team, uint64_t* first_beats) {
    using namespace platform;
    load_context(team, Timeout::never());
    __syncthreads();
    const Context& c = context();
    each_index(c.layout.count, [&](unsigned place) {
        first_beats[place] = load<gpu>(&c.link(place).beats);
        store<gpu>(&c.link(place).given_up, uint64_t(0));
        for (unsigned index = 0; index < team.queues_per_peer; ++index) store<gpu>(&queue_to(place, index).header().expired_launch, 0u);
    });
    await_each({}, c.layout.count, [&](unsigned place) {
        // The first change proves nothing, nor does the first reading over a network: either may be of any age.
        const bool lives = place == c.layout.place || load<gpu>(&c.link(place).beats) - first_beats[place] > 1 + !c.is_near(place);
        return Seen{!check_link(place) && !lives};
    });
}

// By the whole block, for shrink(): releases the members that are waiting for this rank in a barrier or collective.
GPUNETIO_DEVICE void halt_if_any_is_dead() {
    const Fault fault = await_each({}, context().layout.count, [](unsigned place) { return Seen{false, check_link(place)}; });
    if (!fault) return;
    halt(next_call(), fault);
    await_delivery();
    each_index(context().layout.count, [](unsigned place) {  // nothing more goes to a member that has closed a subteam
        if (read_word(place, GPUNETIO_TEAM_WORD_CLOSED)) write_with_copies(place, GPUNETIO_TEAM_WORD_CLOSED, GPUNETIO_TEAM_NIC_CLOSED, 1);
    });
}

// By the whole block, for the host: awaits all posts on each queue whose word of `pending` is set, and clears that word.
GPUNETIO_DEVICE void drain(const gpunetio_team& team, uint64_t* pending, Timeout timeout) {
    load_context(team, timeout);
    __syncthreads();
    const unsigned queues = team.queues_per_peer, count = context().layout.count * queues;
    each_index(count, [&](unsigned each) {
        if (pending[each]) pending[each] = network::last(each / queues, each % queues).value;
    });
    await_each({}, count, [&](unsigned each) {
        if (pending[each] && network::is_done(each / queues, each % queues, pending[each])) pending[each] = 0;
        return Seen{pending[each] && !wait_state().has_expired};
    });
}

// By the whole block, as a subteam closes: the members may then free the memory that this rank posts to.
GPUNETIO_DEVICE void announce_closing() {
    each_index(context().layout.count, [](unsigned place) { write_with_copies(place, GPUNETIO_TEAM_WORD_CLOSED, GPUNETIO_TEAM_NIC_CLOSED, 1); });
}

}  // namespace gpunetio::teams
