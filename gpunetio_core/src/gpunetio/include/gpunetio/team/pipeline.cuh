// Collectives of any length, through staging memory of a fixed size.
//
// A tensor is cut into chunks, which the lanes take in turn, and a chunk has a piece for each member. Each chunk
// passes through some of these stages, one between every two steps, so several chunks are under way at once:
//
//   scatter   each piece of the source goes to a slot for its member
//   partial   with sums by host, one member of each host reduces that host's operands of a piece
//   combine   a member makes its own piece's result, and puts it to one relay on each other host
//   relay     nothing moves: the relays' step tells their hosts that the results are there
//   gather    every member's result goes into the target
//
// A rank writes only its own memory, and the members on its host load from that. Puts go only to staging memory.
#pragma once

#include <gpunetio/team/moving.cuh>
#include <gpunetio/team/steps.cuh>

namespace gpunetio::teams::pipeline {

// Up to this many bytes from all members together, an all-reduce skips the scatter, and each member reduces it all.
constexpr uint64_t kOneShotBytes = 128 << 10;

struct Piece {
    uint64_t offset, bytes;
};

// What a counted all-to-all moves between this rank and one member.
struct Rows {
    Piece sent, received;
};

// Each lane makes so many rounds, with pieces of this size.
struct Cut {
    uint64_t piece_bytes, rounds;

    // `longest` is the most that any member's pieces add up to.
    static GPUNETIO_DEVICE Cut of(uint64_t longest) {
        const uint64_t for_lane = divide_up<uint64_t>(longest, call().lanes), slot = context().layout.slot_bytes;
        const uint64_t rounds = for_lane <= slot ? 1 : divide_up(for_lane, slot);
        return {divide_up<uint64_t>(rounds == 1 ? for_lane : divide_up(for_lane, rounds), kGrain) * kGrain, rounds};
    }
};

struct Plan {
    Cut cut;
    unsigned root;                  // its place
    int partial, combine, gather;   // how many steps after a chunk's first stage, or -1; scatter is 0 if it is there
    unsigned depth;
    bool scatters, is_one_shot;
    bool loads_in_place;            // the operands lie in shared memory that every member can load from
    uint64_t sources[GPUNETIO_TEAM_CACHED_ROUTES];
};

GPUNETIO_DEVICE Plan& plan() {
    __shared__ Plan shared;
    return shared;
}

GPUNETIO_DEVICE unsigned kind() { return call().request.kind; }

// The block's own words in the executor's memory: an operand's address for each member, and then its Rows.
GPUNETIO_DEVICE uint64_t* scratch() {
    return platform::pointer<uint64_t>(context().state().scratch) + call().first_lane * context().layout.count * GPUNETIO_TEAM_SCRATCH_WORDS;
}
GPUNETIO_DEVICE Rows& rows_of(unsigned place) { return reinterpret_cast<Rows*>(scratch() + context().layout.count)[place]; }

struct Host {
    const uint32_t* places;
    unsigned count;

    static GPUNETIO_DEVICE Host at(unsigned host) {
        const uint32_t* const starts = platform::pointer<const uint32_t>(context().state().hosts);
        return {starts + context().layout.hosts + 1 + starts[host], starts[host + 1] - starts[host]};
    }
};

GPUNETIO_DEVICE unsigned own_host() { return context().route(context().layout.place).host; }

// The member of a host that deals with that place's piece.
GPUNETIO_DEVICE unsigned relay_for(unsigned place, unsigned host) {
    if (context().route(place).host == host) return place;
    const Host members = Host::at(host);
    return members.places[place % members.count];
}

// One lane's chunk of one round. Offsets are the same in every member's staging memory. A slot is read for the last
// time one step after it was written, or two if it has a relay, so two or three of each serve.
struct Chunk {
    unsigned lane;
    uint64_t round;

    GPUNETIO_DEVICE uint64_t slot(unsigned index) const {
        const gpunetio_team_layout& layout = context().layout;
        return layout.first_slot + uint64_t(lane * layout.lane_slots + index) * layout.slot_bytes;
    }
    GPUNETIO_DEVICE uint64_t result() const { return slot(unsigned(round % 3)); }
    GPUNETIO_DEVICE uint64_t outbox(unsigned place) const { return slot(3 + 2 * place + unsigned(round % 2)); }
    // Only teams that span hosts have these.
    GPUNETIO_DEVICE uint64_t inbox(unsigned place) const { return outbox(context().layout.count + place); }
    GPUNETIO_DEVICE uint64_t relayed(unsigned place) const { return slot(3 + 4 * context().layout.count + 3 * place + unsigned(round % 3)); }
    // And only those that sum by host have this.
    GPUNETIO_DEVICE uint64_t partial(unsigned place) const { return slot(3 + 7 * context().layout.count + 2 * place + unsigned(round % 2)); }

    // Of a range that every chunk takes the next bytes of.
    GPUNETIO_DEVICE Piece part_of(Piece whole) const {
        const uint64_t begin = (round * call().lanes + lane) * plan().cut.piece_bytes;
        return {whole.offset + begin, least(plan().cut.piece_bytes, detail::remaining(begin, whole.bytes))};
    }

    // Within the tensor that has something for every member.
    GPUNETIO_DEVICE Piece piece(unsigned place) const {
        const uint64_t bytes = call().request.bytes;
        if (plan().is_one_shot) return {0, lane ? 0 : bytes};
        if (kind() != GPUNETIO_TEAM_ALL_REDUCE && kind() != GPUNETIO_TEAM_BROADCAST) return part_of({context().route(place).rank * bytes, bytes});
        const uint64_t begin = ((round * call().lanes + lane) * context().layout.count + place) * plan().cut.piece_bytes;
        return {begin, least(plan().cut.piece_bytes, detail::remaining(begin, bytes))};
    }

    // Where this rank finds what that member has scattered for it.
    GPUNETIO_DEVICE uint64_t scattered_by(unsigned place) const {
        const Context& c = context();
        return c.is_near(place) ? c.route(place).staging + outbox(c.layout.place) : c.layout.staging + inbox(place);
    }

    GPUNETIO_DEVICE uint64_t result_of(unsigned place) const {
        const Context& c = context();
        return c.is_near(place) ? c.route(place).staging + result() : c.route(relay_for(place, own_host())).staging + relayed(place);
    }
};

// By the whole block, into this rank's staging memory.
template <class Address>
GPUNETIO_DEVICE void reduce(uint64_t offset, uint64_t bytes, unsigned count, bool is_final, Address address_of) {
    const gpunetio_team_request& request = call().request;
    uint64_t* const operands = count <= GPUNETIO_TEAM_CACHED_ROUTES ? ranges().operands : scratch();
    each_index(count, [&](unsigned index) { operands[index] = address_of(index); });
    __syncthreads();
    const unsigned divisor = is_final && Reduce(request.op) == Reduce::avg ? context().layout.count : 1;
    reduce_listed(context().layout.staging + offset, operands, count, unsigned(bytes), request.type, Reduce(request.op), divisor);
    __syncthreads();  // any thread may now read or put the result, and list other operands
}

inline GPUNETIO_OUTLINED void copy_one(uint64_t dst, uint64_t src, uint64_t bytes) {
    copy_ranges(1, [&](unsigned) { return Transfer{dst, src, bytes}; });
}

// Nobody else reads a rank's operand of its own piece, so it needs no slot if wide loads can reach it.
GPUNETIO_DEVICE bool keeps_own_operand(Piece own) {
    return kind() <= GPUNETIO_TEAM_REDUCE_SCATTER && plan().partial < 0 && ((call().source + own.offset) | own.bytes) % kWide == 0;
}

inline GPUNETIO_OUTLINED void scatter(Chunk chunk) {
    const Context& c = context();
    const auto piece = [&](unsigned place) {
        return kind() == GPUNETIO_TEAM_ALL_TO_ALL_COUNTED ? chunk.part_of(rows_of(place).sent) : chunk.piece(place);
    };
    if (kind() == GPUNETIO_TEAM_BROADCAST && c.layout.place != plan().root) return;
    copy_ranges(c.layout.count, [&](unsigned place) {
        const auto [offset, bytes] = piece(place);
        const bool stays = place == c.layout.place && keeps_own_operand({offset, bytes});
        return Transfer{c.layout.staging + chunk.outbox(place), call().source + offset, stays ? 0 : bytes};
    });
    if (c.spans_hosts() && plan().partial < 0)
        each_index(c.layout.count, [&](unsigned place) {
            if (!c.is_near(place)) network::put(place, chunk.lane, chunk.inbox(c.layout.place), chunk.outbox(place), piece(place).bytes);
        });
}

inline GPUNETIO_OUTLINED void reduce_within_host(Chunk chunk) {
    const Context& c = context();
    const Host host = Host::at(own_host());
#pragma unroll 1
    for (unsigned place = 0; place < c.layout.count; ++place) {
        if (relay_for(place, own_host()) != c.layout.place) continue;
        const uint64_t bytes = chunk.piece(place).bytes;
        reduce(chunk.partial(place), bytes, host.count, false, [&](unsigned index) { return c.route(host.places[index]).staging + chunk.outbox(place); });
        if (place != c.layout.place && leads_block()) network::put(place, chunk.lane, chunk.inbox(c.layout.place), chunk.partial(place), bytes);
    }
}

// A broadcast's pieces never go back to the root's host: the relays there take them from the root.
GPUNETIO_DEVICE void put_to_relays(Chunk chunk, uint64_t bytes) {
    const Context& c = context();
    const unsigned own = own_host(), origin = kind() == GPUNETIO_TEAM_BROADCAST ? c.route(plan().root).host : own;
    each_index(c.layout.hosts, [&](unsigned host) {
        if (host != own && host != origin) network::put(relay_for(c.layout.place, host), chunk.lane, chunk.relayed(c.layout.place), chunk.result(), bytes);
    });
    if (kind() == GPUNETIO_TEAM_BROADCAST && origin == own)
        copy_ranges(c.layout.count, [&](unsigned place) {
            const bool is_mine = !c.is_near(place) && relay_for(place, own) == c.layout.place;
            return Transfer{c.layout.staging + chunk.relayed(place), c.route(plan().root).staging + chunk.outbox(place), is_mine ? chunk.piece(place).bytes : 0};
        });
}

template <bool reduces>
inline GPUNETIO_OUTLINED void combine(Chunk chunk) {
    const Context& c = context();
    const unsigned own = c.layout.place;
    const Piece piece = chunk.piece(own);
    const uint64_t result = c.layout.staging + chunk.result();
    const uint64_t in_part = piece.offset - c.team.rank * call().request.bytes;
    if (!reduces || plan().is_one_shot) {
        copy_one(result, plan().scatters ? chunk.scattered_by(plan().root) : call().source + (plan().is_one_shot ? 0 : in_part), piece.bytes);
    } else if constexpr (reduces) {
        const bool is_by_host = c.spans_hosts() && plan().partial >= 0;
        reduce(chunk.result(), piece.bytes, is_by_host ? c.layout.hosts : c.layout.count, true, [&](unsigned index) {
            if (is_by_host) return c.layout.staging + (index == own_host() ? chunk.partial(own) : chunk.inbox(relay_for(own, index)));
            if (index == own && keeps_own_operand(piece)) return call().source + piece.offset;
            return plan().loads_in_place ? plan().sources[index] + piece.offset : chunk.scattered_by(index);
        });
    }
    if (kind() == GPUNETIO_TEAM_REDUCE_SCATTER) copy_one(call().target + in_part, result, piece.bytes);
    else if (c.spans_hosts()) put_to_relays(chunk, piece.bytes);
}

template <bool reduces>
inline GPUNETIO_OUTLINED void gather(Chunk chunk) {
    const Context& c = context();
    const unsigned own = c.layout.place;
    if (reduces && plan().is_one_shot) {
        reduce(chunk.outbox(own), chunk.piece(own).bytes, c.layout.count, true, [&](unsigned place) { return chunk.result_of(place); });
        return copy_one(call().target, c.layout.staging + chunk.outbox(own), chunk.piece(own).bytes);
    }
    if (kind() == GPUNETIO_TEAM_BROADCAST && own == plan().root) return;
    copy_ranges(c.layout.count, [&](unsigned place) {
        const auto [offset, bytes] = kind() == GPUNETIO_TEAM_ALL_TO_ALL_COUNTED ? chunk.part_of(rows_of(place).received) : chunk.piece(place);
        return Transfer{call().target + offset, plan().combine < 0 ? chunk.scattered_by(place) : chunk.result_of(place), bytes};
    });
}

// By one thread.
GPUNETIO_DEVICE void make_plan(uint64_t longest) {
    const Context& c = context();
    const uint64_t bytes = call().request.bytes;
    const bool reduces = kind() <= GPUNETIO_TEAM_REDUCE_SCATTER, by_host = reduces && c.spans_hosts() && c.layout.sums_by_host;
    Plan& made = plan();
    made.is_one_shot = kind() == GPUNETIO_TEAM_ALL_REDUCE && !by_host && bytes <= c.layout.slot_bytes && bytes * c.layout.count <= kOneShotBytes;
    made.scatters = kind() != GPUNETIO_TEAM_ALL_GATHER && !made.is_one_shot;
    made.root = kind() == GPUNETIO_TEAM_BROADCAST ? c.place_of(call().request.root) : 0;
    int depth = made.scatters;
    made.partial = by_host ? depth++ : -1;
    made.combine = kind() < GPUNETIO_TEAM_ALL_TO_ALL ? depth++ : -1;
    const bool gathers = kind() != GPUNETIO_TEAM_REDUCE_SCATTER;
    depth += gathers && made.combine >= 0 && c.spans_hosts() && c.layout.hosts < c.layout.count;
    made.gather = gathers ? depth++ : -1;
    made.depth = depth;
    made.loads_in_place = made.scatters && call().identity;
    made.cut = Cut::of(longest);
}

template <bool reduces>
inline GPUNETIO_OUTLINED void run_stages(uint64_t turn) {
    const Plan& made = plan();
    const auto has = [&](int lag) { return lag >= 0 && turn - lag < made.cut.rounds; };
#pragma unroll 1
    for (unsigned lane = call().first_lane; lane < call().first_lane + call().own_lanes; ++lane) {
        if (made.scatters && !made.loads_in_place && has(0)) scatter({lane, turn});
        if (reduces && context().spans_hosts() && has(made.partial)) reduce_within_host({lane, turn - made.partial});
        if (has(made.gather)) gather<reduces>({lane, turn - made.gather});  // first, while the results are still in the cache
        if (has(made.combine)) combine<reduces>({lane, turn - made.combine});
    }
}

// By the whole block, for a call with an identity.
GPUNETIO_DEVICE void find_sources() {
    const auto* const remotes = platform::pointer<const gpunetio_remote>(call().request.remotes);
    each_index(context().layout.count, [&](unsigned place) { plan().sources[place] = remotes[context().layout.routes[place].rank].mapped + call().request.offset; });
}

// By the whole block, from `step` on, which has not been posted. A kernel that only moves data holds no arithmetic.
template <bool reduces>
inline GPUNETIO_OUTLINED bool run(uint64_t longest, unsigned step) {
    Plan& made = plan();
    if (leads_block()) make_plan(longest);
    if (reduces && call().identity) find_sources();
    __syncthreads();
    run_stages<reduces>(0);
    for (uint64_t turn = 1;; ++turn, step = step_after(step)) {
        if (!sync(step)) return false;
        if (reduces && step == kHello && made.scatters && call().identities_differ) {
            // The operands are not all in the same shared memory, so every rank scatters after all.
            const bool has_scattered = !made.loads_in_place;
            __syncthreads();
            if (leads_block()) made.loads_in_place = false;
            __syncthreads();
            if (!has_scattered) run_stages<reduces>(0);
            if (!sync(step = step_after(step))) return false;
        }
        run_stages<reduces>(turn);
        if (turn + 2 == made.cut.rounds + made.depth) break;
    }
    if (!reads_were_sound(step)) return false;
    post(kVote, false);
    return true;
}

}  // namespace gpunetio::teams::pipeline
