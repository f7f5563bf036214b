// The sending half of a dispatch. A rank lays its tokens in its own memory, puts each once to each far host that needs
// it, and gives every rank a manifest of those that it should take.
#pragma once

#include <gpunetio/moe/fp8.cuh>
#include <gpunetio/moe/rounds.cuh>

namespace gpunetio::moe {

constexpr unsigned kPlaceBits = 16;  // of a manifest's choice, below its expert

// Both halves use these, one after the other.
struct Tables {
    uint32_t large[GPUNETIO_MOE_MOST_EXPERTS];
    uint32_t by_expert[GPUNETIO_MOE_MOST_LOCAL_EXPERTS + 1];
};

GPUNETIO_DEVICE Tables& tables() {
    __shared__ Tables shared;
    return shared;
}

GPUNETIO_DEVICE unsigned entry_words() { return 2 + call().plan.top_k * (1 + call().plan.has_weights); }

// In a build with no network, each rank has one area; with masks, the one that has its own number.
GPUNETIO_DEVICE unsigned area_of(unsigned rank) { return kHasNetwork ? call().link(rank).area : call().plan.arena.may_mask * rank; }

struct Offer {
    const Vector* x;
    const void* ids;
    const float *weights, *scales;
    Routing routing;
    gpunetio_moe_routing repeated;  // of the dispatch that this one repeats, or zeros

    GPUNETIO_DEVICE int64_t id(unsigned choice) const {
        return call().plan.has_wide_ids ? static_cast<const int64_t*>(ids)[choice] : static_cast<const int32_t*>(ids)[choice];
    }

    // By the whole block. The manifests come first, since they take longest when the tokens are few.
    GPUNETIO_DEVICE void send() const {
        constexpr unsigned kLeastVectors = 1536;  // for an item: about one load for each thread
        const Call& c = call();
        const unsigned tokens = c.plan.tokens, blocks = gridDim.x > c.ranks() ? gridDim.x - c.ranks() : gridDim.x;
        const unsigned share = max(divide_up(tokens, tokens < 512 ? blocks : 4 * gridDim.x), divide_up(kLeastVectors, c.plan.hidden / kChannels));
        const bool is_last = share_out(kSent, c.ranks() + divide_up(tokens, share), [&](unsigned item) {
            if (item < c.ranks()) return write_manifest(item);
            const unsigned first = (item - c.ranks()) * share, count = least(share, tokens - first);
            lay(first, count);
            if (kHasNetwork) put(first, count);
        });
        if (is_last) announce(kSent, true);
    }

private:
    GPUNETIO_DEVICE void lay(unsigned first, unsigned count) const {
        const Call& c = call();
        const unsigned hidden = c.plan.hidden, cast = c.plan.cast, token_bytes = c.plan.token_bytes, groups = hidden / GPUNETIO_MOE_GROUP;
        const unsigned vectors = hidden / (cast == GPUNETIO_MOE_CAST_GIVEN ? 2 * kChannels : kChannels);
        char* const laid = c.own<char>(c.token_in(area_of(c.rank()), first));
        each_piece(count, divide_up(vectors, kPiece), [&](unsigned token, unsigned piece) {
            const Vector* const from = x + uint64_t(first + token) * vectors;
            char* const to = laid + uint64_t(token) * token_bytes;
            if (cast <= GPUNETIO_MOE_CAST_GIVEN) return load_piece(from, vectors, piece, [&](const Loaded& loaded) { loaded.store(reinterpret_cast<Vector*>(to)); });
            const auto cast_piece = [&](auto half) {
                fp8::cast_piece<decltype(half)>(from, vectors, piece, cast != GPUNETIO_MOE_CAST_FLOAT32, reinterpret_cast<uint2*>(to), reinterpret_cast<float*>(to + hidden));
            };
            c.plan.is_float16 ? cast_piece(Float16()) : cast_piece(BFloat16());
        });
        if (cast == GPUNETIO_MOE_CAST_GIVEN)
            each(count * groups, [&](unsigned i) { reinterpret_cast<float*>(laid + uint64_t(i / groups) * token_bytes + hidden)[i % groups] = scales[first * groups + i]; });
    }

    GPUNETIO_DEVICE void put(unsigned first, unsigned count) const {
        const Call& c = call();
        const unsigned top_k = c.plan.top_k, local = c.plan.local_experts;
        const auto far_owner = [&](unsigned choice) -> int {
            const uint64_t owner = uint64_t(id(choice)) / local;
            return owner < c.ranks() && !c.is_near(owner) && !c.is_masked[owner] ? int(owner) : -1;
        };
        __syncthreads();  // a post releases what the block has laid
        each(count * top_k, [&](unsigned i) {
            const unsigned token = first + i / top_k, choice = first * top_k + i;
            const int owner = far_owner(choice);
            if (owner < 0) return;
            const gpunetio_moe_link& link = c.link(owner);
            for (unsigned earlier = token * top_k; earlier < choice; ++earlier)
                if (const int other = far_owner(earlier); other >= 0 && c.link(other).gateway == link.gateway) return;
            const unsigned bytes = c.plan.cast ? c.plan.hidden + c.plan.hidden / GPUNETIO_MOE_GROUP * sizeof(float) : 2 * c.plan.hidden;
            network::put(link.gateway, c.token_in(link.area_there, token), c.token_in(area_of(c.rank()), token), bytes);
        });
    }

    // Rows are in the order of their tokens, so results never depend on timing. For a batch of tokens, each of that
    // rank's experts has a bit for each token that chose it, and a token's place is the number of bits before its own.
    // One more such bitmap, after the experts', is for the rank as a whole.
    GPUNETIO_DEVICE void write_manifest(unsigned to) const {
        __shared__ uint32_t first_bad;
        const Call& c = call();
        const unsigned tokens = c.plan.tokens, top_k = c.plan.top_k, local = c.plan.local_experts;
        const unsigned words = least(least(GPUNETIO_MOE_MOST_EXPERTS / (local + 1), 32u), divide_up(tokens, 32u));
        uint32_t *const bits = tables().large, *const before = tables().by_expert;
        gpunetio_moe_header* const header = c.header_to(to);
        uint32_t* const counts = reinterpret_cast<uint32_t*>(header + 1);
        const auto place_of = [&](unsigned expert, unsigned token) {
            unsigned place = before[expert] + __popc(bits[expert * words + token / 32] & ((1u << token % 32) - 1));
            for (unsigned word = 0; word < token / 32; ++word) place += __popc(bits[expert * words + word]);
            return place;
        };

        if (leads_block()) first_bad = ~0u;
        each(local + 1, [&](unsigned expert) { before[expert] = 0; });
        for (unsigned first = 0; first < tokens; first += 32 * words) {
            const unsigned count = least(32 * words, tokens - first);
            each((local + 1) * words, [&](unsigned word) { bits[word] = 0; });
            __syncthreads();
            each(count * top_k, [&](unsigned i) {
                const unsigned token = i / top_k, choice = first * top_k + i;
                const int64_t chosen = id(choice);
                const bool is_expert = uint64_t(chosen) < local * c.ranks();
                if (!is_expert && chosen != -1) atomicMin(&first_bad, choice);
                if (to == c.rank()) {
                    routing.ids()[choice] = is_expert ? int32_t(chosen) : -1;
                    if (!is_expert) routing.cells()[choice] = -1;
                }
                if (const uint64_t expert = chosen - to * local; expert < local)
                    atomicOr(bits + expert * words + token / 32, 1u << token % 32), atomicOr(bits + local * words + token / 32, 1u << token % 32);
            });
            __syncthreads();
            each(count, [&](unsigned token) {
                if (bits[local * words + token / 32] >> token % 32 & 1)
                    write_entry(to, first + token, counts + local + place_of(local, token) * entry_words(), [&](unsigned expert) { return place_of(expert, token); });
            });
            __syncthreads();
            each(local + 1, [&](unsigned expert) {
                for (unsigned word = 0; word < words; ++word) before[expert] += __popc(bits[expert * words + word]);
            });
            __syncthreads();
        }
        if (!tokens) __syncthreads();
        each(local, [&](unsigned expert) { counts[expert] = before[expert]; });
        if (leads_block()) {
            const bool has_bad_id = first_bad != ~0u;
            const unsigned fault = has_bad_id ? GPUNETIO_MOE_FAULT_BAD_ID : repeated.has_failed ? GPUNETIO_MOE_FAULT_FAILED_DISPATCH : 0;
            *header = {c.number, c.plan.signature, repeated.call, 0, fault, before[local], has_bad_id ? id(first_bad) : 0};
        }
        if (!kHasNetwork) return;
        __syncthreads();
        if (leads_block()) send_manifest(to, sizeof *header + (local + before[local] * entry_words()) * sizeof(uint32_t));
    }

    template <class PlaceOf>
    GPUNETIO_DEVICE void write_entry(unsigned to, unsigned token, uint32_t* entry, PlaceOf place_of) const {
        const Call& c = call();
        const unsigned top_k = c.plan.top_k, local = c.plan.local_experts, choices = token * top_k;
        const bool has_one_row = c.plan.layout == GPUNETIO_MOE_LAYOUT_BY_RANK;
        int32_t* const cells = routing.cells() + choices;
        uint32_t firsts = 0;
        for (unsigned k = 0; k < top_k; ++k) {
            const int64_t chosen = id(choices + k);
            const uint64_t expert = chosen - to * local;
            entry[2 + k] = expert < local ? unsigned(expert) << kPlaceBits | place_of(unsigned(expert)) : ~0u;
            if (expert >= local) continue;
            if (c.plan.has_weights) entry[2 + top_k + k] = __float_as_uint(weights[choices + k]);
            unsigned first = k;
            for (uint32_t rest = firsts; rest && first == k; rest &= rest - 1)
                if (has_one_row || id(choices + __ffs(rest) - 1) == chosen) first = __ffs(rest) - 1;
            firsts |= 1u << first;
            cells[k] = Cell::of(to, first, __popc(firsts & ((1u << first) - 1))).packed;
        }
        entry[0] = token, entry[1] = firsts;
    }
};

}  // namespace gpunetio::moe
