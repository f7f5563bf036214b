// The receiving half of a combine: each token's rows, weighted and added in float32 in the order of its choices.
#pragma once

#include <gpunetio/moe/answering.cuh>

namespace gpunetio::moe {

// Where each rank's rows lie, if this one was sent only their numbers; or 0.
GPUNETIO_DEVICE uint64_t* lent_rows() {
    __shared__ uint64_t shared[GPUNETIO_MOE_MOST_RANKS];
    return shared;
}

// One source's tokens, on that rank or on its gateway.
struct Sum {
    const int32_t* cells;
    const float* weights;
    unsigned area;                   // 0 on the rank itself
    const Vector *first, *second;    // or null: terms that come before all others

    GPUNETIO_DEVICE static unsigned terms() { return call().plan.top_k + 2; }
    GPUNETIO_DEVICE static unsigned most_tokens() { return RowList::kLength / terms(); }

    // By the whole block. `row_of` and `extras_of` give where a token's sums go, or null.
    template <class RowOf, class ExtrasOf>
    GPUNETIO_DEVICE void run(unsigned start, unsigned count, RowOf row_of, ExtrasOf extras_of) const {
        const Call& c = call();
        each(count * terms(), [&](unsigned i) { list_term(i, start + i / terms(), i % terms()); });
        __syncthreads();
        if (c.plan.has_rows) c.plan.is_float16 ? add_rows<Float16>(start, count, row_of) : add_rows<BFloat16>(start, count, row_of);
        if (c.plan.has_extras)
            each(count * c.plan.top_k, [&](unsigned i) {
                const unsigned token = i / c.plan.top_k, column = i % c.plan.top_k;
                float sum = 0;
                for (unsigned term = token * terms(); term < (token + 1) * terms(); ++term)
                    if (const uint64_t extras = row_list().cell[term]) sum = platform::add(sum, pointer<float>(extras)[column]);
                if (float* const sums = extras_of(start + token)) sums[column] = sum;
            });
        __syncthreads();
    }

    // The first of a token's choices on that host, or top_k. Its cell takes that host's sum.
    GPUNETIO_DEVICE unsigned first_on(unsigned host, unsigned token) const {
        const Call& c = call();
        unsigned k = 0;
        for (; k < c.plan.top_k; ++k)
            if (const Cell cell = cell_of(token, k); cell && c.link(cell.owner()).host == host) break;
        return k;
    }

private:
    // A gateway has them from a peer, so nothing is trusted to be in range.
    GPUNETIO_DEVICE Cell cell_of(unsigned token, unsigned k) const {
        const Cell cell{cells[token * call().plan.top_k + k]};
        return cell && cell.owner() < call().ranks() && cell.first() <= k ? cell : Cell{-1};
    }

    // The terms are the choices, and then the two that come first.
    GPUNETIO_DEVICE void list_term(unsigned at, unsigned token, unsigned k) const {
        const Call& c = call();
        const unsigned top_k = c.plan.top_k, vectors = c.plan.hidden / kChannels;
        RowList& list = row_list();
        list.from[at] = nullptr, list.cell[at] = 0, list.word[at] = __float_as_uint(1);
        if (k >= top_k) {
            if (const Vector* const rows = k == top_k ? first : second) list.from[at] = rows + uint64_t(token) * vectors;
            return;
        }
        const Cell cell = cell_of(token, k);
        const float weight = c.plan.has_weights ? weights[token * top_k + k] : 1;
        if (!cell || c.is_masked(cell.owner()) || (!c.plan.has_weights && cell.first() != k)) return;
        if (c.plan.sums_by_rank && cell.ordinal()) return;
        const unsigned owner = cell.owner();
        if (sums_by_host() && !c.is_near(owner)) {
            if (area || first_on(c.link(owner).host, token) != k) return;
        } else {
            list.word[at] = __float_as_uint(weight);
        }
        const Vector* const row = c.own<Vector>(cell_at(area, token, cell));
        if (cell.first() == k && !cell.ordinal()) list.cell[at] = reinterpret_cast<uint64_t>(row + vectors);
        list.from[at] = row;
        if (!lent_rows()[owner] || !c.plan.has_rows) return;
        const uint64_t offset = uint64_t(*reinterpret_cast<const uint32_t*>(row)) * vectors * sizeof(Vector);
        const bool is_in_range = owner == c.rank() || lent_rows()[owner] - c.memories[owner] + offset + vectors * sizeof(Vector) <= c.memory.size();
        list.from[at] = is_in_range ? pointer<Vector>(lent_rows()[owner] + offset) : nullptr;
    }

    template <class Half, class RowOf>
    GPUNETIO_DEVICE void add_rows(unsigned start, unsigned count, RowOf row_of) const {
        const unsigned top_k = call().plan.top_k, vectors = call().plan.hidden / kChannels;
        const bool has_others = first || second;
        const RowList& list = row_list();
        each_piece(count, divide_up(vectors, 32u), [&](unsigned token, unsigned piece) {
            Vector* const sums = row_of(start + token);
            const unsigned terms = token * (top_k + 2);
#pragma unroll 1
            for (unsigned index = piece * 32 + lane(); sums && index < least(vectors, (piece + 1) * 32); index += lanes()) {
                Floats sum{};
                if (has_others) add_terms<Half, 2>(sum, list.from + terms + top_k, list.word + terms + top_k, 2, index);
#pragma unroll 1
                for (unsigned k = 0; k < top_k; k += 8) add_terms<Half, 8>(sum, list.from + terms + k, list.word + terms + k, top_k - k, index);
                sums[index] = narrow<Half>(sum);
            }
        });
    }

    // All the loads start before the first addition.
    template <class Half, unsigned kMost>
    GPUNETIO_DEVICE static void add_terms(Floats& sum, const Vector* const* rows, const uint32_t* weights, unsigned count, unsigned index) {
        Vector loaded[kMost];
        unsigned present = 0;
#pragma unroll
        for (unsigned i = 0; i < kMost; ++i)
            if (const Vector* const row = i < count ? rows[i] : nullptr) loaded[i] = __ldcs(row + index), present |= 1 << i;
#pragma unroll
        for (unsigned i = 0; i < kMost; ++i)
            if (present >> i & 1) add_weighted<Half>(sum, loaded[i], __uint_as_float(weights[i]));
    }
};

// By the whole block, as a gateway: adds this host's rows for each far token, in place in the first one's cell, and
// puts that cell to the token's rank.
GPUNETIO_DEVICE void relay_sums() {
    const Call& c = call();
    const unsigned top_k = c.plan.top_k, row_bytes = 2 * c.plan.hidden, sources = c.plan.arena.relayed_sources, host = c.link(c.rank()).host;
    run_round(kRelayed, sources ? sources * gridDim.x : 1, false, false, [&](unsigned item) {
        if (!sources) return;
        const unsigned area = 1 + item % sources, source = c.link(area).relayed_source, tokens = c.header_from(source)->count;
        const int32_t* const cells = reinterpret_cast<const int32_t*>(c.header_from(source) + 1);
        const Sum sum{cells, reinterpret_cast<const float*>(cells + tokens * top_k), area};
        const auto cell_of = [&](unsigned token) {
            const unsigned k = sum.first_on(host, token);
            return k < top_k ? c.own<char>(c.cell_in(area, token, k)) : nullptr;
        };
        const unsigned share = even_share(tokens, Sum::most_tokens());
        for (unsigned start = item / sources * share; start < tokens; start += gridDim.x * share) {
            const unsigned count = least(share, tokens - start);
            sum.run(start, count, [&](unsigned token) { return reinterpret_cast<Vector*>(cell_of(token)); },
                    [&](unsigned token) { return cell_of(token) ? reinterpret_cast<float*>(cell_of(token) + row_bytes) : nullptr; });
            each(count, [&](unsigned i) {
                const unsigned k = sum.first_on(host, start + i), from = c.plan.has_rows ? 0 : row_bytes, to = row_bytes + c.plan.has_extras * top_k * sizeof(float);
                if (k < top_k) network::put(source, c.cell_in(0, start + i, k) + from, c.cell_in(area, start + i, k) + from, to - from);
            });
        }
    });
}

}  // namespace gpunetio::moe
