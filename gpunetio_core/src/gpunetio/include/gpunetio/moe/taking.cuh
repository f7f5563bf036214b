// The receiving half of a dispatch. A rank loads each token once from where it lies, and stores it in a row for each
// of its experts that the token chose. Only that rank writes its results.
#pragma once

#include <gpunetio/moe/offering.cuh>

namespace gpunetio::moe {

// Each block adds up the manifests for itself.
class Tally {
public:
    // By the whole block. In a repeat of an `earlier` dispatch, a rank that has been masked since keeps its rows.
    GPUNETIO_DEVICE static void read_manifests(Routing earlier) {
        Call& c = call();
        const unsigned local = c.plan.local_experts, ranks = c.ranks();
        teams::each_index(ranks, [&](unsigned rank) { platform::prefetch(reinterpret_cast<const uint32_t*>(c.header_from(rank) + 1) + local); });
        each(ranks * (local + 1), [&](unsigned i) {
            if (i < ranks * local) {
                const unsigned rank = i / local, expert = i % local;
                const unsigned kept = earlier.start && c.is_masked(rank) ? earlier.ranges()[2 * (expert * ranks + rank)] : 0;
                tables().large[i] = c.is_masked(rank) ? kept : least(reinterpret_cast<const uint32_t*>(c.header_from(rank) + 1)[expert], c.plan.max_tokens);
            } else if (const unsigned rank = i - ranks * local; c.is_masked(rank)) {
                arrivals_before()[rank] = earlier.start ? earlier.from_ranks()[rank] : 0;
            } else {
                const gpunetio_moe_header header = *c.header_from(rank);
                check_header(rank, header, earlier.start ? earlier.start->call : 0);
                arrivals_before()[rank] = header.count;
            }
        });
        __syncthreads();
    }

    // By the whole block. A call that has failed has no rows.
    GPUNETIO_DEVICE static void add_up() {
        Call& c = call();
        const unsigned local = c.plan.local_experts, ranks = c.ranks();
        const bool has_failed = bool(c.fault);
        each(local + 1, [&](unsigned expert) {
            if (expert == local) arrivals_before()[ranks] = to_starts(arrivals_before(), ranks, 1, has_failed);
            else tables().by_expert[expert] = to_starts(tables().large + expert, ranks, local, has_failed);
        });
        __syncthreads();
        if (c.plan.layout == GPUNETIO_MOE_LAYOUT_FIXED) return;
        if (leads_block()) tables().by_expert[local] = to_starts(tables().by_expert, local, 1, false);
        __syncthreads();
    }

    GPUNETIO_DEVICE static uint32_t* arrivals_before() {
        __shared__ uint32_t shared[GPUNETIO_MOE_MOST_RANKS + 1];
        return shared;
    }
    GPUNETIO_DEVICE static unsigned arrivals() { return arrivals_before()[call().ranks()]; }
    GPUNETIO_DEVICE static unsigned rows() { return is(GPUNETIO_MOE_LAYOUT_BY_RANK) ? arrivals() : first_row(call().plan.local_experts); }
    GPUNETIO_DEVICE static unsigned count(unsigned expert) {
        return is(GPUNETIO_MOE_LAYOUT_FIXED) ? tables().by_expert[expert] : first_row(expert + 1) - first_row(expert);
    }
    GPUNETIO_DEVICE static unsigned first_row(unsigned expert) {
        return is(GPUNETIO_MOE_LAYOUT_FIXED) ? expert * call().ranks() * call().plan.max_tokens : tables().by_expert[expert];
    }
    // Of that expert's rows.
    GPUNETIO_DEVICE static unsigned rows_before(unsigned rank, unsigned expert) {
        return rank < call().ranks() ? tables().large[rank * call().plan.local_experts + expert] : count(expert);
    }
    GPUNETIO_DEVICE static bool is(gpunetio_moe_layout layout) { return call().plan.layout == layout; }

private:
    // Replaces counts by the sums of those before them, and gives the total.
    GPUNETIO_DEVICE static unsigned to_starts(uint32_t* counts, unsigned length, unsigned stride, bool clears) {
        unsigned total = 0;
#pragma unroll 8
        for (unsigned i = 0; i < length; ++i) {
            const unsigned count = clears ? 0 : counts[i * stride];
            counts[i * stride] = total, total += count;
        }
        return total;
    }
};

struct Results {
    Vector* tokens;
    void* scales;
    Routing routing;
    Arrivals arrivals;

    // By one whole block, for a host that makes the results to measure.
    GPUNETIO_DEVICE static void report_sizes() {
        uint32_t* const counts = reinterpret_cast<uint32_t*>(reinterpret_cast<uint64_t*>(&report() + 1) + call().ranks());
        each(call().plan.local_experts, [&](unsigned expert) { counts[expert] = Tally::count(expert); });
        if (leads_block()) report().has_failed = bool(call().fault), report().arrivals = Tally::arrivals(), report().rows = Tally::rows();
    }

    // By the whole block. Blocks take batches in turn, so the ranks of one GPU load a token at about the same time.
    GPUNETIO_DEVICE void take() const {
        const Call& c = call();
        const unsigned total = Tally::arrivals(), top_k = c.plan.top_k, share = even_share(total, least(kBatch, kChoices / top_k));
        if (blockIdx.x == gridDim.x - 1) record_counts();
        for (unsigned first = blockIdx.x * share; first < total; first += gridDim.x * share) {
            const unsigned count = least(share, total - first);
            each(count, [&](unsigned token) { batch().counts[token] = 0; });
            __syncthreads();
            each(count * top_k, [&](unsigned i) { place(first + i / top_k, i / top_k, i % top_k); });
            __syncthreads();
            move(count);
            __syncthreads();
        }
        if (Tally::is(GPUNETIO_MOE_LAYOUT_FIXED)) return;
        for (uint64_t i = uint64_t(total) * top_k + blockIdx.x * blockDim.x + threadIdx.x; i < arrivals.choices(); i += gridDim.x * blockDim.x)
            arrivals.ids()[i] = arrivals.rows()[i] = -1, arrivals.weights()[i] = 0;
    }

private:
    static constexpr unsigned kBatch = 64, kChoices = 1024;

    struct Batch {
        const char* from[kBatch];
        uint32_t counts[kBatch];  // of each token's rows
        uint32_t rows[kChoices];
    };

    GPUNETIO_DEVICE static Batch& batch() {
        __shared__ Batch shared;
        return shared;
    }

    GPUNETIO_DEVICE void record_counts() const {
        const Call& c = call();
        const unsigned local = c.plan.local_experts, ranks = c.ranks();
        each(local * ranks, [&](unsigned i) {
            const unsigned first = Tally::rows_before(i % ranks, i / ranks);
            reinterpret_cast<int2*>(routing.ranges())[i] = {int(Tally::rows_before(i % ranks + 1, i / ranks) - first), int(first)};
        });
        each(local, [&](unsigned expert) { routing.counts()[expert] = Tally::count(expert); });
        each(ranks, [&](unsigned rank) { routing.from_ranks()[rank] = Tally::arrivals_before()[rank + 1] - Tally::arrivals_before()[rank]; });
        if (leads_block()) *routing.start = {c.number, bool(c.fault), Tally::arrivals()};
    }

    // A manifest is a peer's, so nothing in it is trusted to be in range.
    GPUNETIO_DEVICE void place(unsigned arrival, unsigned in_batch, unsigned k) const {
        const Call& c = call();
        const unsigned top_k = c.plan.top_k, local = c.plan.local_experts;
        unsigned source = 0;
        for (unsigned step = 1u << (31 - __clz(c.ranks())); step; step /= 2)
            if (source + step < c.ranks() && Tally::arrivals_before()[source + step] <= arrival) source += step;
        const uint32_t* const entry = reinterpret_cast<const uint32_t*>(c.header_from(source) + 1) + local + (arrival - Tally::arrivals_before()[source]) * entry_words();
        const uint32_t token = least(entry[0], c.plan.max_tokens - 1), weight = c.plan.has_weights ? entry[2 + top_k + k] : 0;
        const Choice choice{entry[2 + k]};
        const unsigned expert = choice.expert();
        int32_t row = -1;
        if (entry[1] >> k & 1 && expert < local && !c.is_masked(source)) {
            const unsigned in_expert = Tally::rows_before(source, expert) + choice.place();
            if (in_expert < Tally::count(expert)) row = Tally::is(GPUNETIO_MOE_LAYOUT_BY_RANK) ? arrival : Tally::first_row(expert) + in_expert;
        }
        const bool starts_row = row >= 0 && choice.starts_row();
        const uint64_t at = uint64_t(arrival) * top_k + k;
        arrivals.rows()[at] = row, arrivals.ids()[at] = row < 0 ? -1 : expert, arrivals.weights()[at] = row < 0 ? 0 : weight;
        arrivals.ordinals()[at] = starts_row ? least(choice.ordinal(), c.plan.cells_per_token - 1) : -1;
        if (starts_row) arrivals.sources()[row] = token, batch().rows[in_batch * top_k + atomicAdd(batch().counts + in_batch, 1)] = row;
        if (k) return;
        batch().from[in_batch] = c.at<char>(kHasNetwork ? c.link(source).relay : source, c.token_in(area_of(source), token));
        arrivals.origins[arrival] = source << 16 | token;
    }

    GPUNETIO_DEVICE void move(unsigned count) const {
        const Call& c = call();
        const unsigned hidden = c.plan.hidden, top_k = c.plan.top_k, vectors = hidden / (c.plan.cast ? 2 * kChannels : kChannels);
        const unsigned pieces = divide_up(vectors, kPiece);
        each_piece(count, pieces + bool(c.plan.cast), [&](unsigned token, unsigned piece) {
            const unsigned rows = batch().counts[token];
            if (!rows) return;
            const auto each_row = [&](auto act) {
#pragma unroll 1
                for (unsigned i = 0; i < rows; ++i) act(batch().rows[token * top_k + i]);
            };
            if (piece < pieces)
                return load_piece(reinterpret_cast<const Vector*>(batch().from[token]), vectors, piece, [&](const Loaded& loaded) {
                    each_row([&](unsigned row) { loaded.store(tokens + uint64_t(row) * vectors, true); });
                });
            for (unsigned group = lane(); group < hidden / GPUNETIO_MOE_GROUP; group += lanes()) {
                const float scale = reinterpret_cast<const float*>(batch().from[token] + hidden)[group];
                each_row([&](unsigned row) { store_scale(row, group, scale); });
            }
        });
    }

    // In columns, an expert's scales for one group are neighbours, as some grouped matrix products read them.
    GPUNETIO_DEVICE void store_scale(unsigned row, unsigned group, float scale) const {
        const Call& c = call();
        const bool is_packed = c.plan.cast == GPUNETIO_MOE_CAST_UE8M0;
        const unsigned columns = c.plan.hidden / GPUNETIO_MOE_GROUP / (is_packed ? 4 : 1), column = is_packed ? group / 4 : group;
        const unsigned capacity = c.ranks() * c.plan.max_tokens;
        uint64_t at = uint64_t(row) * columns + column;
        if (c.plan.has_scales_in_columns) at = (uint64_t(row / capacity) * columns + column) * capacity + row % capacity;
        if (is_packed) static_cast<uint8_t*>(scales)[4 * at + group % 4] = uint8_t(__float_as_uint(scale) >> 23);
        else static_cast<float*>(scales)[at] = scale;
    }
};

}  // namespace gpunetio::moe
