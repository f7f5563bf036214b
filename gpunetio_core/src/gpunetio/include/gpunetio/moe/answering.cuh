// The sending half of a combine. Each of the experts' rows goes to a cell in the inbox of its token's rank, or of that
// rank's gateway. Where that rank can load the row from where it lies, only the row's number goes.
#pragma once

#include <gpunetio/moe/rounds.cuh>
#include <gpunetio/moe/rows.cuh>

namespace gpunetio::moe {

// Both halves list a batch of rows here, one after the other.
struct RowList {
    static constexpr unsigned kLength = 1024;
    const Vector* from[kLength];
    uint64_t cell[kLength];
    uint32_t word[kLength];
    uint32_t length;
};

GPUNETIO_DEVICE RowList& row_list() {
    __shared__ RowList shared;
    return shared;
}

GPUNETIO_DEVICE bool sums_by_host() { return call().has_gateways() && call().plan.sums_by_host; }
// Not if the call is split, since the caller may then reuse them. For few tokens, a copy is quicker than a look at its number.
GPUNETIO_DEVICE bool keeps_own_rows() {
    constexpr unsigned kFewTokens = 4, kWhole = GPUNETIO_MOE_SEND | GPUNETIO_MOE_WAIT | GPUNETIO_MOE_TAKE;
    return call().plan.outputs_at || (call().plan.phases == kWhole && call().plan.tokens > kFewTokens && !call().plan.sums_by_rank);
}

// With masks, each owner has an inbox of its own, so a masked rank that wakes overwrites no other's rows.
GPUNETIO_DEVICE uint64_t cell_at(unsigned area, unsigned token, Cell cell) {
    const Call& c = call();
    return c.may_mask() ? c.cell_in(cell.owner(), token, cell.ordinal()) : c.cell_in(area, token, cell.first());
}

struct Answer {
    const Vector* y;
    const float* weights;  // of this rank's tokens; or in sums by rank, of its arrivals
    const float* extras;
    Routing routing;
    Arrivals arrivals;

    // By the whole block.
    GPUNETIO_DEVICE void send(gpunetio_moe_routing dispatch) const {
        const Plan& plan = call().plan;
        const unsigned total = dispatch.arrivals, batches = divide_up(total, even_share(total, RowList::kLength / (plan.top_k + 1)));
        const unsigned items = least(max(batches, 1u), kMostItems);
        run_round(kSent, items, plan.outputs_at, false, [&](unsigned item) {
            if (!item) write_headers(dispatch);
            for (unsigned first = item; first < batches; first += items) {
                const Batch batch{first, batches, divide_up(total - first, batches)};
                if (!plan.sums_by_rank || plan.has_extras) send_rows(batch);
                if (plan.sums_by_rank && plan.has_rows) plan.is_float16 ? send_sums<Float16>(batch) : send_sums<BFloat16>(batch);
            }
        });
    }

private:
    // Its arrivals are spread over the source ranks, so that batches take equally long, and keep every link busy.
    struct Batch {
        unsigned first, step, count;

        GPUNETIO_DEVICE unsigned operator[](unsigned index) const { return first + index * step; }
    };

    GPUNETIO_DEVICE void write_headers(gpunetio_moe_routing dispatch) const {
        const Call& c = call();
        const unsigned choices = c.plan.tokens * c.plan.top_k;
        const auto sums_for_this_rank = [&](unsigned rank) { return sums_by_host() && !c.is_near(rank) && c.link(rank).gateway == rank; };
        if (sums_by_host()) {
            for (unsigned rank = 0; rank < c.ranks(); ++rank) {
                int32_t* const words = reinterpret_cast<int32_t*>(c.header_to(rank) + 1);
                if (sums_for_this_rank(rank))
                    each(choices, [&](unsigned i) { words[i] = routing.cells()[i], words[choices + i] = c.plan.has_weights ? __float_as_int(weights[i]) : 0; });
            }
            __syncthreads();
        }
        teams::each_index(c.ranks(), [&](unsigned rank) {
            const unsigned fault = dispatch.has_failed ? GPUNETIO_MOE_FAULT_FAILED_DISPATCH : 0;
            *c.header_to(rank) = {c.number, c.plan.signature, dispatch.call, c.plan.outputs_at, fault, c.plan.tokens, 0};
            send_manifest(rank, sizeof(gpunetio_moe_header) + (sums_for_this_rank(rank) ? choices * (1 + c.plan.has_weights) * sizeof(int32_t) : 0));
        });
    }

    GPUNETIO_DEVICE void send_rows(Batch batch) const {
        const Call& c = call();
        const unsigned top_k = c.plan.top_k, vectors = c.plan.hidden / kChannels;
        RowList& list = row_list();
        __syncthreads();  // everyone has used the last list
        if (leads_block()) list.length = 0;
        __syncthreads();
        each(batch.count * top_k, [&](unsigned i) { list_row(batch[i / top_k], i % top_k); });
        __syncthreads();
        each_piece(list.length, divide_up(vectors, kPiece), [&](unsigned row, unsigned piece) {
            if (!kHasNetwork || c.is_near(list.word[row] % kExtras))
                load_piece(list.from[row], vectors, piece, [&](const Loaded& loaded) { loaded.store(c.at<Vector>(list.word[row], list.cell[row])); }, true);
        });
        if (kHasNetwork) put_through_ring(vectors);
    }

    // Where one of an arrival's rows goes.
    struct Target {
        unsigned rank;
        uint64_t cell;

        GPUNETIO_DEVICE static Target of(uint32_t origin, unsigned k, unsigned ordinal) {
            const Call& c = call();
            const unsigned source = origin >> 16, rank = sums_by_host() ? c.link(source).relay : source;
            return {rank, cell_at(rank == source ? 0 : c.link(source).area, origin & 0xffff, Cell::of(c.rank(), k, ordinal))};
        }
    };

    GPUNETIO_DEVICE void list_row(unsigned arrival, unsigned k) const {
        const Call& c = call();
        const unsigned top_k = c.plan.top_k, row_bytes = 2 * c.plan.hidden;
        const uint64_t at = uint64_t(arrival) * top_k + k;
        const uint32_t origin = arrivals.origins[arrival];
        const int32_t row = arrivals.rows()[at], ordinal = arrivals.ordinals()[at];
        if (ordinal < 0 || c.is_masked(origin >> 16)) return;
        const auto [to, cell] = Target::of(origin, k, ordinal);

        if (extras && !ordinal) {  // they follow the token's first row
            const float* const given = extras + uint64_t(arrival) * top_k;
            if (c.is_near(to))
                for (unsigned i = 0; i < top_k; ++i) c.at<float>(to, cell + row_bytes)[i] = given[i];
            else
                append(given, to | kExtras, cell + row_bytes);
        }
        if (!c.plan.has_rows || c.plan.sums_by_rank) return;
        if (to == c.rank() ? keeps_own_rows() : c.is_near(to) && c.plan.outputs_at) *c.at<int32_t>(to, cell) = row;
        else if (!c.is_near(to) && c.plan.outputs_at) network::put(to, cell, c.plan.outputs_at + uint64_t(row) * row_bytes, row_bytes);
        else append(y + uint64_t(row) * (row_bytes / sizeof(Vector)), to, cell);
    }

    GPUNETIO_DEVICE static void append(const void* from, unsigned to, uint64_t cell) {
        RowList& list = row_list();
        const unsigned at = atomicAdd(&list.length, 1);
        list.from[at] = static_cast<const Vector*>(from), list.word[at] = to, list.cell[at] = cell;
    }

    GPUNETIO_DEVICE static void put_through_ring(unsigned vectors) {
        const Call& c = call();
        const RowList& list = row_list();
        each_piece(list.length, divide_up(vectors, kPieces * kPiece), [&](unsigned row, unsigned part) {
            const unsigned to = list.word[row] % kExtras, skipped = part * kPieces * kPiece, length = least(vectors - skipped, kPieces * kPiece);
            const bool is_extras = list.word[row] & kExtras;
            if (c.is_near(to) || (is_extras && part)) return;
            const RingEntry entry;
            if (is_extras) {
                for (unsigned i = lane(); i < c.plan.top_k; i += lanes()) c.own<float>(entry.offset())[i] = reinterpret_cast<const float*>(list.from[row])[i];
                return entry.put(to, list.cell[row], c.plan.top_k * sizeof(float));
            }
            for (unsigned piece = 0; piece * kPiece < length; ++piece)
                load_piece(list.from[row] + skipped, length, piece, [&](const Loaded& loaded) { loaded.store(c.own<Vector>(entry.offset())); });
            entry.put(to, list.cell[row] + skipped * sizeof(Vector), length * sizeof(Vector));
        });
    }

    // One row for each arrival goes, to the cell of its first: its rows, weighted and added in the order of its choices.
    template <class Half>
    GPUNETIO_DEVICE void send_sums(Batch batch) const {
        const Call& c = call();
        const unsigned top_k = c.plan.top_k, vectors = c.plan.hidden / kChannels, stride = top_k + 1;
        RowList& list = row_list();  // an arrival's choices, and then its target
        __syncthreads();             // everyone has used the last list
        each(batch.count * top_k, [&](unsigned i) {
            const uint64_t at = uint64_t(batch[i / top_k]) * top_k + i % top_k;
            const uint32_t origin = arrivals.origins[batch[i / top_k]];
            const int32_t row = arrivals.rows()[at], ordinal = arrivals.ordinals()[at];
            const unsigned k = i % top_k, terms = i / top_k * stride;
            list.word[terms + k] = __float_as_uint(weights ? weights[at] : 1);
            list.from[terms + k] = (weights ? row : ordinal) >= 0 && !c.is_masked(origin >> 16) ? y + uint64_t(row) * vectors : nullptr;
            if (ordinal) return;
            const Target target = Target::of(origin, k, 0);
            list.word[terms + top_k] = target.rank, list.cell[terms + top_k] = target.cell;
        });
        __syncthreads();
        const auto terms_of = [&](unsigned arrival) {
            uint32_t terms = 0;
            for (unsigned k = 0; k < top_k; ++k) terms |= uint32_t(list.from[arrival * stride + k] != nullptr) << k;
            return terms;
        };
        const auto add_piece = [&](unsigned arrival, uint32_t terms, unsigned piece, Vector* to) {
            const unsigned end = least(vectors, (piece + 1) * kPiece);
            for (unsigned start = piece * kPiece + lane(); start < end; start += kLoads * lanes()) {
                Floats sums[kLoads] = {};
#pragma unroll 1
                for (uint32_t rest = terms; rest; rest &= rest - 1) {
                    const unsigned term = arrival * stride + __ffs(rest) - 1;
                    const Loaded loaded = Loaded::from(list.from[term], start, end, true);
#pragma unroll
                    for (unsigned i = 0; i < kLoads; ++i) add_weighted<Half>(sums[i], loaded.vectors[i], __uint_as_float(list.word[term]));
                }
                Loaded rounded{{}, start, end};
#pragma unroll
                for (unsigned i = 0; i < kLoads; ++i) rounded.vectors[i] = narrow<Half>(sums[i]);
                rounded.store(to);
            }
        };
        each_piece(batch.count, divide_up(vectors, kPiece), [&](unsigned arrival, unsigned piece) {
            const unsigned terms = terms_of(arrival), target = arrival * stride + top_k, rank = list.word[target];
            if (!terms) return;
            if (!kHasNetwork || c.is_near(rank)) return add_piece(arrival, terms, piece, c.at<Vector>(rank, list.cell[target]));
            if (piece % kPieces) return;
            const unsigned skipped = piece * kPiece, length = least(vectors - skipped, kPieces * kPiece);
            const RingEntry entry;
            for (unsigned part = 0; part * kPiece < length; ++part) add_piece(arrival, terms, piece + part, c.own<Vector>(entry.offset()) - skipped);
            entry.put(rank, list.cell[target] + skipped * sizeof(Vector), length * sizeof(Vector));
        });
    }

    static constexpr unsigned kPieces = GPUNETIO_MOE_RING_BYTES / sizeof(Vector) / kPiece;  // in an entry of the ring
    static constexpr unsigned kExtras = 1 << 16;  // marks a listed rank
};

}  // namespace gpunetio::moe
