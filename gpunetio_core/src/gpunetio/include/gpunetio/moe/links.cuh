// How a rank reaches another: by loads and stores on its host, and else by posts to the team's first queue.
#pragma once

#include <gpunetio/moe/call.cuh>

namespace gpunetio::moe {

namespace network {
#if GPUNETIO_TEAM_NETWORK

GPUNETIO_DEVICE teams::PeerQueue queue_to(unsigned rank) { return teams::queue_to(call().team, rank, 0); }

// No signal may follow a put that was not made, so the queue fails, and the rank counts as dead.
GPUNETIO_DEVICE void lose(unsigned rank) {
    if (const teams::PeerQueue queue = queue_to(rank)) queue.control().refuse(GPUNETIO_CAUSE_PEER_LOST);
}

// Between offsets into the two ranks' memories.
inline GPUNETIO_OUTLINED uint64_t put(unsigned rank, uint64_t to, uint64_t from, uint64_t bytes) {
    const Shared& memory = call().memory;
    const Ticket ticket = queue_to(rank).put(memory.on(rank) + to, memory.local() + from, bytes);
    if (ticket.was_refused()) lose(rank);
    return ticket.value;
}

// Only a signal is sure to follow the puts before it, so a word is set by adding the difference.
inline GPUNETIO_OUTLINED void set(unsigned rank, unsigned word, uint64_t value) {
    const Call& c = call();
    const uint64_t old = platform::exchange(c.link(rank).words + word, value);
    const Ticket ticket = queue_to(rank).signal(rdma::RemoteSignal{c.words.on(rank)}[word * c.ranks() + c.rank()], value - old);
    if (ticket.was_refused()) lose(rank);
    platform::store<platform::gpu>(&c.link(rank).ticket, ticket.value);
}

// Also true once the queue has failed.
inline GPUNETIO_OUTLINED bool is_done(unsigned rank, uint64_t ticket) { return queue_to(rank).test({ticket}); }

// Half a deadline, so that the ranks which wait for this one meanwhile do not find it late.
inline GPUNETIO_OUTLINED void await_or_lose(unsigned rank, uint64_t ticket) {
    const uint64_t deadline = pointer<gpunetio_team_state>(call().team.state)->timeout_ns;
    if (!is_done(rank, ticket) && queue_to(rank).wait(Ticket{ticket}, Timeout::ns(deadline / 2)) != Status::ok) lose(rank);
}

#else

GPUNETIO_DEVICE void lose(unsigned) {}
GPUNETIO_DEVICE uint64_t put(unsigned, uint64_t, uint64_t, uint64_t) { return 0; }
GPUNETIO_DEVICE void set(unsigned, unsigned, uint64_t) {}
GPUNETIO_DEVICE bool is_done(unsigned, uint64_t) { return true; }
GPUNETIO_DEVICE void await_or_lose(unsigned, uint64_t) {}

#endif
}  // namespace network

GPUNETIO_DEVICE uint64_t* own_word(unsigned word, unsigned rank) { return call().control_words[call().rank()] + word * call().ranks() + rank; }
GPUNETIO_DEVICE uint64_t read_word(unsigned word, unsigned rank) { return platform::load<platform::system>(own_word(word, rank)); }

// This rank's word in a near rank's memory.
GPUNETIO_DEVICE uint64_t* word_on(unsigned rank, unsigned word) { return call().control_words[rank] + word * call().ranks() + call().rank(); }

GPUNETIO_DEVICE void set_word(unsigned rank, unsigned word, uint64_t value) {
    if (call().is_near(rank)) platform::store<platform::system>(word_on(rank, word), value);
    else network::set(rank, word, value);
}

// Whether what was sent to that rank will arrive even if this one now exits.
GPUNETIO_DEVICE bool is_delivered(unsigned rank) {
    return !kHasNetwork || call().is_near(rank) || network::is_done(rank, platform::load<platform::gpu>(&call().link(rank).ticket));
}

// By one thread, after a barrier of those that wrote it.
GPUNETIO_DEVICE void send_manifest(unsigned to, uint64_t bytes) {
    const Call& c = call();
    if (!c.is_near(to) && !c.is_masked(to)) network::put(to, c.manifest_from(c.rank()), c.manifest_from(to) + c.plan.manifest_bytes, bytes);
}

// A NIC reads only registered memory, so a row of the caller's leaves through a ring. Its entries go to warps in the
// order in which they ask, and one is free once the put of its last lap is done.
class RingEntry {
public:
    GPUNETIO_DEVICE RingEntry() {
        using namespace platform;
        number_ = Group(Scope::warp).led([&] {
            number_ = fetch_add(&call().state().ring_taken, 1);
            while (load_acquire<gpu>(&entry().lap) != lap()) pause(200);  // its last holder is running
            if (lap()) network::await_or_lose(unsigned(load<gpu>(&entry().rank)), load<gpu>(&entry().ticket));
            return number_;
        });
    }

    GPUNETIO_DEVICE uint64_t offset() const { return call().plan.arena.ring_at + place() * GPUNETIO_MOE_RING_BYTES; }

    GPUNETIO_DEVICE void put(unsigned rank, uint64_t to, uint64_t bytes) const {
        using namespace platform;
        const Group warp(Scope::warp);
        warp.sync();  // every lane has filled its part
        if (!warp.is_leader()) return;
        store<gpu>(&entry().ticket, network::put(rank, to, offset(), bytes));
        store<gpu>(&entry().rank, uint64_t(rank));
        fence<gpu>();  // the next holder sees the ticket once it sees its lap
        store<gpu>(&entry().lap, lap() + 1);
    }

private:
    GPUNETIO_DEVICE uint64_t place() const { return number_ % call().plan.arena.ring_entries; }
    GPUNETIO_DEVICE uint64_t lap() const { return number_ / call().plan.arena.ring_entries; }
    GPUNETIO_DEVICE gpunetio_moe_ring_entry& entry() const { return pointer<gpunetio_moe_ring_entry>(call().plan.arena.ring)[place()]; }

    uint64_t number_;
};

}  // namespace gpunetio::moe
