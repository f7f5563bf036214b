// The sending half of a dispatch. A rank lays its tokens in its own memory, puts each once to each far host that needs
// it, and gives every rank a manifest of those that it should take.
#pragma once

#include <gpunetio/moe/fp8.cuh>
#include <gpunetio/moe/rounds.cuh>

namespace gpunetio::moe {

// A manifest's word for one choice.
struct Choice {
    uint32_t packed;

    static GPUNETIO_DEVICE Choice of(unsigned expert, unsigned place, bool starts_row, unsigned ordinal) { return {expert << 22 | starts_row << 21 | ordinal << 16 | place}; }
    GPUNETIO_DEVICE unsigned expert() const { return packed >> 22; }  // among its owner's
    GPUNETIO_DEVICE bool starts_row() const { return packed >> 21 & 1; }
    GPUNETIO_DEVICE unsigned ordinal() const { return packed >> 16 & 31; }  // as a cell's
    GPUNETIO_DEVICE unsigned place() const { return packed & 0xffff; }      // among this source's rows for that expert
};

// Both halves use these, one after the other.
struct Tables {
    static constexpr unsigned kLarge = 4096;
    uint32_t large[kLarge];
    uint32_t by_expert[GPUNETIO_MOE_MOST_EXPERTS + GPUNETIO_MOE_MOST_RANKS];
};

GPUNETIO_DEVICE Tables& tables() {
    __shared__ Tables shared;
    return shared;
}

GPUNETIO_DEVICE unsigned entry_words() { return 2 + call().plan.top_k * (1 + call().plan.has_weights); }

// In a build with no network, each rank has one area; with masks, the one that has its own number.
GPUNETIO_DEVICE unsigned area_of(unsigned rank) { return kHasNetwork ? call().link(rank).area : call().may_mask() * rank; }

struct Offer {
    const Vector* x;
    const void* ids;
    const float *weights, *scales;
    Routing routing;
    gpunetio_moe_routing repeated;  // of the dispatch that this one repeats, or zeros

    GPUNETIO_DEVICE int64_t id(unsigned choice) const {
        return call().plan.has_wide_ids ? static_cast<const int64_t*>(ids)[choice] : static_cast<const int32_t*>(ids)[choice];
    }

    // By the whole block. The manifests are the first item, since they take longest when the tokens are few.
    GPUNETIO_DEVICE void send() const {
        constexpr unsigned kManyTokens = 512;  // from which on each block has several items, so that all end together
        const Call& c = call();
        const unsigned tokens = c.plan.tokens, parts = least(tokens < kManyTokens ? max(gridDim.x - 1, 1u) : 4 * gridDim.x, kMostItems - 1);
        const unsigned share = max(divide_up(tokens, parts), 1u);
        run_round(kSent, 1 + divide_up(tokens, share), true, false, [&](unsigned item) {
            if (!item) return write_manifests();
            const unsigned first = (item - 1) * share, count = least(share, tokens - first);
            lay(first, count);
            if (kHasNetwork) put(first, count);
        });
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
            return owner < c.ranks() && !c.is_near(owner) && !c.is_masked(owner) ? int(owner) : -1;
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

    // Rows are in the order of their tokens, so results never depend on timing. For a batch of tokens, each expert has
    // a bit for each token that chose it, and a token's place is the number of bits before its own. After the experts'
    // bitmaps, each rank has one too.
    struct Bitmaps {
        unsigned words;  // of each

        GPUNETIO_DEVICE uint32_t* of(unsigned index) const { return tables().large + index * words; }
        GPUNETIO_DEVICE void set(unsigned index, unsigned token) const { atomicOr(of(index) + token / 32, 1u << token % 32); }
        // With the earlier batches' tokens.
        GPUNETIO_DEVICE unsigned before(unsigned index, unsigned token) const {
            unsigned count = tables().by_expert[index];
#pragma unroll 1
            for (unsigned word = 0; word < token / 32; ++word) count += __popc(of(index)[word]);
            return count + (token % 32 ? __popc(of(index)[token / 32] << (32 - token % 32)) : 0);
        }
    };

    static constexpr unsigned kBatchChoices = 2048;
    static constexpr uint16_t kNoExpert = 0xffff;

    GPUNETIO_DEVICE void write_manifests() const {
        __shared__ uint16_t experts_of_batch[kBatchChoices];
        __shared__ uint32_t first_bad;
        const Call& c = call();
        const unsigned tokens = c.plan.tokens, top_k = c.plan.top_k, local = c.plan.local_experts, experts = local * c.ranks(), count = experts + c.ranks();
        const Bitmaps bitmaps{least(least(Tables::kLarge / count, kBatchChoices / 32 / top_k), divide_up(tokens, 32u))};
        if (leads_block()) first_bad = ~0u;
        each(count, [&](unsigned index) { tables().by_expert[index] = 0; });
        unsigned first = 0, batch;
        for (;; first += batch) {
            batch = least(32 * bitmaps.words, tokens - first);
            each(count * bitmaps.words, [&](unsigned word) { tables().large[word] = 0; });
            __syncthreads();
            each(batch * top_k, [&](unsigned i) {
                const int64_t chosen = id(first * top_k + i);
                const bool is_expert = uint64_t(chosen) < experts;
                experts_of_batch[i] = is_expert ? uint16_t(chosen) : kNoExpert;
                if (is_expert) bitmaps.set(unsigned(chosen), i / top_k), bitmaps.set(experts + unsigned(chosen) / local, i / top_k);
                else if (chosen != -1) atomicMin(&first_bad, first * top_k + i);
            });
            __syncthreads();
            each(batch * top_k, [&](unsigned i) { write_choice(bitmaps, experts_of_batch + i / top_k * top_k, first, i / top_k, i % top_k); });
            if (first + batch == tokens) break;
            __syncthreads();
            each(count, [&](unsigned index) { tables().by_expert[index] = bitmaps.before(index, batch); });
            __syncthreads();
        }
        teams::each_index(count, [&](unsigned index) {
            const unsigned total = bitmaps.before(index, batch);
            if (index < experts) return void(reinterpret_cast<uint32_t*>(c.header_to(index / local) + 1)[index % local] = total);
            const bool has_bad_id = first_bad != ~0u;
            const unsigned fault = has_bad_id ? GPUNETIO_MOE_FAULT_BAD_ID : repeated.has_failed ? GPUNETIO_MOE_FAULT_FAILED_DISPATCH : 0;
            *c.header_to(index - experts) = {c.number, c.plan.signature, repeated.call, 0, fault, total, has_bad_id ? id(first_bad) : 0};
        });
        if (!kHasNetwork) return;
        __syncthreads();
        each(c.ranks(), [&](unsigned rank) {
            send_manifest(rank, sizeof(gpunetio_moe_header) + (local + bitmaps.before(experts + rank, batch) * entry_words()) * sizeof(uint32_t));
        });
    }

    // `chosen` has the token's experts.
    GPUNETIO_DEVICE void write_choice(Bitmaps bitmaps, const uint16_t* chosen, unsigned first_token, unsigned token, unsigned k) const {
        const Call& c = call();
        const unsigned top_k = c.plan.top_k, local = c.plan.local_experts, expert = chosen[k], at = (first_token + token) * top_k + k;
        if (expert == kNoExpert) return void(routing.ids()[at] = routing.cells()[at] = -1);
        const unsigned owner = expert / local;
        const auto choices_among = [&](unsigned lowest, unsigned count) {
            uint32_t found = 0;
            for (unsigned other = 0; other < top_k; ++other) found |= uint32_t(chosen[other] - lowest < count) << other;
            return found;
        };
        const uint32_t owned = choices_among(owner * local, local);
        const unsigned first = __ffs(c.plan.layout == GPUNETIO_MOE_LAYOUT_BY_RANK ? owned : choices_among(expert, 1)) - 1;
        const uint32_t earlier = owned & ((1u << first) - 1);
        unsigned ordinal = __popc(earlier);
        if (c.may_mask()) {  // its inboxes have no room for repeated ids
            ordinal = 0;
            for (uint32_t rest = earlier; rest; rest &= ~choices_among(chosen[__ffs(rest) - 1], 1)) ++ordinal;
        }
        routing.ids()[at] = expert, routing.cells()[at] = Cell::of(owner, first, ordinal).packed;

        uint32_t* const entry = reinterpret_cast<uint32_t*>(c.header_to(owner) + 1) + local + bitmaps.before(local * c.ranks() + owner, token) * entry_words();
        entry[2 + k] = Choice::of(expert % local, bitmaps.before(expert, token), first == k, ordinal).packed;
        if (c.plan.has_weights) entry[2 + top_k + k] = __float_as_uint(weights[at]);
        if (k == __ffs(owned) - 1) entry[0] = first_token + token, entry[1] = owned;
    }
};

}  // namespace gpunetio::moe
