// The team as a block sees it during one call. It lies in shared memory, so that outlined functions need no arguments.
#pragma once

#include <gpunetio/core/group.cuh>
#include <gpunetio/recorder/trace.cuh>
#include <gpunetio/team/abi.h>

// 0 leaves out the backends' code, which is most of the time that a build takes. Only the team's own kernels do so.
#ifndef GPUNETIO_TEAM_NETWORK
#define GPUNETIO_TEAM_NETWORK 1
#endif

namespace gpunetio::teams {

GPUNETIO_DEVICE Share block_share() { return Group(Scope::block).share(); }
GPUNETIO_DEVICE bool leads_block() { return Lanes::thread_in_block() == 0; }

// The block's threads divide the indices. The last go first, since they are the likeliest to have no data to move.
template <class Act>
GPUNETIO_DEVICE void each_index(unsigned count, Act act) {
    const Share share = block_share();
#pragma unroll 1
    for (unsigned index = share.members - 1 - share.rank; index < count; index += share.members) act(index);
}

template <class T>
GPUNETIO_DEVICE T least(T a, T b) { return a < b ? a : b; }
template <class T>
GPUNETIO_DEVICE T divide_up(T a, T b) { return a / b + (a % b != 0); }

constexpr uint64_t kOdd = 0x9e3779b97f4a7c15;  // a product with it spreads each bit over those above

GPUNETIO_DEVICE uint64_t mix(uint64_t digest, uint64_t value) {
    digest = (digest ^ value) * kOdd;
    return digest ^ digest >> 29;
}

struct alignas(16) Context {
    gpunetio_team_layout layout;
    gpunetio_team team;
    uint64_t timeout_ns;
    const char* file;  // of a Site; shared memory takes no initialisers
    unsigned line;
    bool has_explicit_timeout;

    GPUNETIO_DEVICE gpunetio_team_state& state() const { return *platform::pointer<gpunetio_team_state>(team.state); }
    GPUNETIO_DEVICE Site site() const { return {file, line}; }
    GPUNETIO_DEVICE gpunetio_team_link& link(unsigned place) const {
        return platform::pointer<gpunetio_team_link>(team.links)[place];
    }
    GPUNETIO_DEVICE gpunetio_team_route route(unsigned place) const {
        if (place < GPUNETIO_TEAM_CACHED_ROUTES) return layout.routes[place];
        return link(place).route;
    }
    GPUNETIO_DEVICE bool is_near(unsigned place) const { return !GPUNETIO_TEAM_NETWORK || route(place).words; }
    GPUNETIO_DEVICE bool spans_hosts() const { return GPUNETIO_TEAM_NETWORK && layout.hosts > 1; }
    GPUNETIO_DEVICE bool must_flush() const { return GPUNETIO_TEAM_NETWORK && layout.must_flush; }
    GPUNETIO_DEVICE bool has_further_nics() const { return GPUNETIO_TEAM_NETWORK && layout.nics > 1; }
    GPUNETIO_DEVICE unsigned nics_to(unsigned place) const { return has_further_nics() ? link(place).nics : 1; }

    // The number of members, for a rank that is none.
    GPUNETIO_DEVICE unsigned place_of(unsigned rank) const {
        unsigned place = least(rank, layout.count - 1);
        while (place && route(place).rank > rank) --place;
        return route(place).rank == rank ? place : layout.count;
    }

    // Orders the block's accesses before its last barrier, before this thread's next store to a member.
    GPUNETIO_DEVICE void release() const {
        if (layout.on_one_gpu) platform::fence<platform::gpu>();
        else platform::fence<platform::system>();
    }
    // Orders this thread's loads of control words before the block's accesses after its next barrier.
    GPUNETIO_DEVICE void acquire() const {
        if (layout.on_one_gpu) platform::fence_acquire<platform::gpu>();
        else platform::fence_acquire<platform::system>();
    }
};

GPUNETIO_DEVICE Context& context() {
    __shared__ Context shared;
    return shared;
}

// By the whole block, between two of its barriers.
GPUNETIO_DEVICE void load_context(const gpunetio_team& team, Timeout timeout, Site site = {}) {
    Context& c = context();
    each_index(sizeof c.layout / sizeof(platform::Pair), [&](unsigned index) {
        reinterpret_cast<platform::Pair*>(&c.layout)[index] = platform::load_pair(platform::pointer<uint64_t>(team.state) + 2 * index);
    });
    if (leads_block()) c.team = team, c.timeout_ns = timeout.nanoseconds, c.has_explicit_timeout = timeout.is_explicit;
    if (recorder::kIsOn && leads_block()) c.file = site.file, c.line = site.line;
}

}  // namespace gpunetio::teams
