// How a rank reaches a member: by stores if it is on this host, and else through the queue on one of the NICs
// that both have. A lane keeps to one NIC, so its control words follow its puts. All else takes the first.
#pragma once

#include <gpunetio/rdma.cuh>
#include <gpunetio/team/context.cuh>

namespace gpunetio::p2p {
struct Queue;
}

namespace gpunetio::teams {

// A team's queue, with what only the team does to it.
struct PeerQueue : rdma::Queue {
    GPUNETIO_DEVICE gpunetio_state& header() const { return *state(); }
    GPUNETIO_DEVICE Control control() const { return Control(state(), GPUNETIO_CALL_NONE); }

    GPUNETIO_DEVICE rdma::Target target(const gpunetio_remote& remote, uint64_t offset) const {
        const gpunetio_route& route = remote.routes[raw.stamp];
        return rdma::Target{route.base, route.key, platform::pointer<char>(remote.mapped)} + offset;
    }
    GPUNETIO_DEVICE Local local(const gpunetio_buffer& buffer, uint64_t offset) const { return {buffer.base + offset, buffer.keys[raw.stamp]}; }

    // Gives what `act` makes of the backend. The team's own posts are in range, so they skip the checks, and it reaches
    // p2p's peers by its own stores. Both spare each kernel much code. A failed queue gives a refused ticket.
    template <class Act>
    GPUNETIO_DEVICE uint64_t ask(gpunetio_call call, Act act) const {
        uint64_t result = Ticket::refused().value;
        visit(call, [&](auto* backend, Control control) {
            if constexpr (!is_p2p(decltype(backend){})) {
                if (control.has_failed()) return;
                if constexpr (rdma::detail::offers<detail::has_snapshot, decltype(backend)>) {
                    auto snapshot = backend->snapshot();  // as a post expects
                    result = call == GPUNETIO_CALL_NONE ? act(backend, control) : act(&snapshot, control);
                } else {
                    result = act(backend, control);
                }
            }
        });
        return result;
    }

private:
    static GPUNETIO_DEVICE constexpr bool is_p2p(const p2p::Queue*) { return true; }
    static GPUNETIO_DEVICE constexpr bool is_p2p(const void*) { return false; }
};

// Unstamped: the team's own posts to a dead peer fail no launch, its verdicts do.
GPUNETIO_DEVICE PeerQueue queue_to(const gpunetio_team& team, unsigned rank, unsigned index) {
    return Span<PeerQueue>{{team.queues.items, team.queues.count, 0}}[rank * team.queues_per_peer + index];
}
GPUNETIO_DEVICE PeerQueue queue_to(unsigned place, unsigned index = 0) {
    return queue_to(context().team, context().route(place).rank, index);
}

GPUNETIO_DEVICE Control first_control(unsigned place) {
    return Control(platform::pointer<gpunetio_state>(context().route(place).queue), GPUNETIO_CALL_NONE);
}

// Which of a link's tickets stands for a control word. A lane's is its number.
constexpr unsigned kBarrierTicket = GPUNETIO_TEAM_MOST_LANES, kTransferTicket = kBarrierTicket + 1;

// Which is also the index of its queue.
GPUNETIO_DEVICE unsigned nic_of_lane(unsigned place, unsigned lane) { return context().has_further_nics() ? lane % context().link(place).nics : 0; }
GPUNETIO_DEVICE unsigned nic_of_ticket(unsigned place, unsigned ticket) { return ticket < kBarrierTicket ? nic_of_lane(place, ticket) : 0; }

// `nic` is 1 or more.
GPUNETIO_DEVICE unsigned nic_word(unsigned nic, unsigned word) { return GPUNETIO_TEAM_WORD_NICS + (nic - 1) * GPUNETIO_TEAM_NIC_WORDS + word; }
static_assert(GPUNETIO_TEAM_WORD_NICS + (GPUNETIO_MAX_BACKENDS - 1) * GPUNETIO_TEAM_NIC_WORDS <= GPUNETIO_TEAM_WORD_LANES, "room for each NIC's words");

// The one copy of each backend call that a kernel holds.
namespace network {
#if GPUNETIO_TEAM_NETWORK

using rdma::detail::offers;

// Only a signal is sure to follow the puts before it, so a word is set by adding the difference.
inline GPUNETIO_OUTLINED Ticket add(unsigned place, unsigned index, unsigned word, uint64_t amount) {
    const Context& c = context();
    const gpunetio_team_link& link = c.link(place);
    const PeerQueue queue = queue_to(place, index);
    const rdma::Target target = queue.target(link.words, (c.layout.place * c.layout.stride + word) * sizeof(uint64_t));
#ifdef GPUNETIO_CHECK
    gpunetio_check_publish(link.words.alias + (c.layout.place * c.layout.stride + word) * sizeof(uint64_t), true);
#endif
    recorder::count_posts(queue.raw.state, 1, 0);
    if (!link.is_p2p) return {queue.ask(GPUNETIO_CALL_SIGNAL, [&](auto* backend, Control control) { return backend->signal(control, target, amount, Post::now).value; })};
    platform::fence<platform::system>();  // the block's puts come first
    return platform::add_system(reinterpret_cast<uint64_t*>(target.mapped), amount), Ticket{};
}

// Between slots of staging memory. That lane's next control word starts it.
inline GPUNETIO_OUTLINED void put(unsigned place, unsigned lane, uint64_t to, uint64_t from, uint64_t bytes) {
    const Context& c = context();
    const PeerQueue queue = queue_to(place, nic_of_lane(place, lane));
    const rdma::Target target = queue.target(c.link(place).staging, to);
    const Local source = queue.local(c.state().staging, from);
    if (bytes) recorder::count_posts(queue.raw.state, 1, bytes);
    if (!c.link(place).is_p2p) {
        if (bytes) queue.ask(GPUNETIO_CALL_PUT, [&](auto* backend, Control control) { return backend->put(control, target, source, bytes, Post::defer).value; });
        return;
    }
#pragma unroll 1
    for (uint64_t at = 0; at < bytes; at += sizeof(platform::Words4))
        platform::store_words(reinterpret_cast<platform::Words4*>(target.mapped + at), platform::load_words(platform::pointer<platform::Words4>(source.address + at)));
}

inline GPUNETIO_OUTLINED Ticket read_heartbeat(unsigned place) {
    const Context& c = context();
    const PeerQueue queue = queue_to(place);
    const Local reading = queue.local(c.state().readings, place * sizeof(uint64_t));
    return {queue.ask(GPUNETIO_CALL_GET, [&](auto* backend, Control control) -> uint64_t {
        if constexpr (offers<rdma::detail::has_get, decltype(backend)>)
            return backend->get(control, reading, queue.target(c.link(place).heartbeat, 0), sizeof(uint64_t), Post::now).value;
        else
            return 0;
    })};
}

// Also true once the queue has failed.
inline GPUNETIO_OUTLINED bool is_done(unsigned place, unsigned index, uint64_t ticket) {
    return Ticket{ticket}.was_refused() ||
           queue_to(place, index).ask(GPUNETIO_CALL_NONE, [&](auto* backend, Control control) -> uint64_t { return backend->test(control, {ticket}); });
}

GPUNETIO_DEVICE Ticket last(unsigned place, unsigned index) {
    return {queue_to(place, index).ask(GPUNETIO_CALL_NONE, [](auto* backend, Control control) { return backend->last(control).value; })};
}

GPUNETIO_DEVICE void lend_thread(unsigned place, unsigned index) {
    queue_to(place, index).ask(GPUNETIO_CALL_NONE, [](auto* backend, Control control) -> uint64_t {
        if constexpr (offers<detail::has_assist, decltype(backend)>) backend->assist(control);
        return 0;
    });
}

// By one thread, after control words have been seen. Any one working queue on each NIC serves.
inline GPUNETIO_OUTLINED void acquire() {
    const Context& c = context();
    const auto acquire_incoming = [](auto* backend, Control control) -> uint64_t {
        if constexpr (offers<rdma::detail::has_acquire_incoming, decltype(backend)>) return backend->acquire_incoming(control) != Status::ok;
        else return 0;
    };
#pragma unroll 1
    for (unsigned nic = 0; nic < c.layout.nics; ++nic)
#pragma unroll 1
        for (unsigned step = 1; step < c.layout.count; ++step) {
            const unsigned place = (c.layout.place + c.layout.count - step) % c.layout.count;
            if (nic < c.nics_to(place) && !queue_to(place, nic).ask(GPUNETIO_CALL_NONE, acquire_incoming)) break;
        }
}

#else

GPUNETIO_DEVICE Ticket add(unsigned, unsigned, unsigned, uint64_t) { return Ticket::refused(); }
GPUNETIO_DEVICE void put(unsigned, unsigned, uint64_t, uint64_t, uint64_t) {}
GPUNETIO_DEVICE Ticket read_heartbeat(unsigned) { return Ticket::refused(); }
GPUNETIO_DEVICE bool is_done(unsigned, unsigned, uint64_t) { return true; }
GPUNETIO_DEVICE Ticket last(unsigned, unsigned) { return {}; }
GPUNETIO_DEVICE void lend_thread(unsigned, unsigned) {}
GPUNETIO_DEVICE void acquire() {}

#endif

GPUNETIO_DEVICE uint64_t* shadow_of(unsigned place, unsigned word) {
    return platform::pointer<uint64_t>(context().state().shadow) + place * context().layout.stride + word;
}

inline GPUNETIO_OUTLINED void set(unsigned place, unsigned word, uint64_t value, unsigned ticket) {
    if (const uint64_t old = platform::exchange(shadow_of(place, word), value); old != value)
        platform::store<platform::gpu>(&context().link(place).tickets[ticket], add(place, nic_of_ticket(place, ticket), word, value - old).value);
}

// `word` is a gpunetio_team_nic_word. Nobody waits for its delivery.
inline GPUNETIO_OUTLINED void set_copy(unsigned place, unsigned nic, unsigned word, uint64_t value) {
    if (const uint64_t old = platform::exchange(shadow_of(place, nic_word(nic, word)), value); old != value) add(place, nic, nic_word(nic, word), value - old);
}
}  // namespace network

GPUNETIO_DEVICE const uint64_t* word_from(unsigned place, unsigned word) {
    return platform::pointer<const uint64_t>(context().layout.words) + (place * context().layout.stride + word);
}
GPUNETIO_DEVICE uint64_t read_word(unsigned place, unsigned word) { return platform::load<platform::system>(word_from(place, word)); }

GPUNETIO_DEVICE void write_word(unsigned place, unsigned word, uint64_t value, unsigned ticket) {
    if (!context().is_near(place)) return network::set(place, word, value, ticket);
    platform::store<platform::system>(platform::pointer<uint64_t>(context().route(place).words) + word, value);
}

// A word that is ordered with this rank's puts on every NIC. `copy` is its gpunetio_team_nic_word.
GPUNETIO_DEVICE void write_with_copies(unsigned place, unsigned word, unsigned copy, uint64_t value) {
    write_word(place, word, value, 0);
#pragma unroll 1
    for (unsigned nic = 1; nic < context().nics_to(place); ++nic) network::set_copy(place, nic, copy, value);
}

// The latest that the member has said of a failed call of this one's parity, through any NIC.
GPUNETIO_DEVICE uint64_t read_failed(unsigned place, uint64_t call) {
    uint64_t latest = read_word(place, GPUNETIO_TEAM_WORD_FAILED + call % 2);
#pragma unroll 1
    for (unsigned nic = 1; nic < context().nics_to(place); ++nic)
        if (const uint64_t copy = read_word(place, nic_word(nic, GPUNETIO_TEAM_NIC_FAILED + call % 2)); copy > latest) latest = copy;
    return latest;
}

// Whether the last word written under that ticket will arrive even if this rank now exits.
GPUNETIO_DEVICE bool is_delivered(unsigned place, unsigned ticket) {
    return context().is_near(place) || network::is_done(place, nic_of_ticket(place, ticket), platform::load<platform::gpu>(&context().link(place).tickets[ticket]));
}

// Two words and their hash, so that a reader knows a whole one without any order among the three.
struct Note {
    uint64_t first, second;
    bool is_whole;

    static GPUNETIO_DEVICE uint64_t hash(uint64_t seed, uint64_t first, uint64_t second) { return ~seed * kOdd + (first ^ (second * kOdd >> 32 | second * kOdd << 32)); }
};

GPUNETIO_DEVICE Note read_note(unsigned place, unsigned word, uint64_t seed) {
    const auto [first, second] = platform::load_pair_system(word_from(place, word));
    return {first, second, read_word(place, word + 2) == Note::hash(seed, first, second)};
}

GPUNETIO_DEVICE void write_note(unsigned place, unsigned word, uint64_t seed, uint64_t first, uint64_t second, unsigned ticket) {
    write_word(place, word, first, ticket);
    write_word(place, word + 1, second, ticket);
    write_word(place, word + 2, Note::hash(seed, first, second), ticket);
}

// What two ends of a call must share, above 24 bits for its shape. 0 stands for a call that its own rank refused.
GPUNETIO_DEVICE uint64_t sign(uint64_t bytes, uint64_t choices, uint32_t shape) {
    return ((bytes * kOdd + choices) * kOdd >> 24 | 1) << 24 | shape;
}
GPUNETIO_DEVICE bool agree(uint64_t own, uint64_t theirs) {
    return own && (own == theirs || ((own ^ theirs) >> 24 == 0 && !(own << 40 && theirs << 40)));
}

}  // namespace gpunetio::teams
