// The kernels behind an exchange. A call is one launch, or one for each of its halves.
#include <gpunetio/moe/summing.cuh>
#include <gpunetio/moe/taking.cuh>

#ifndef GPUNETIO_MOE_THREADS
#define GPUNETIO_MOE_THREADS 512
#endif

namespace gpunetio::moe {

__global__ void __launch_bounds__(GPUNETIO_MOE_THREADS, 1)
    dispatch(Team team, Shared memory, Shared words, gpunetio_moe_plan plan, const Vector* x, const void* ids, const float* weights,
             const float* given_scales, Vector* tokens, void* scales, gpunetio_moe_routing* routing, int32_t* arrivals,
             gpunetio_moe_routing* earlier, int64_t* waits) {
    enter(team, memory, words, plan, waits);
    if (plan.phases & GPUNETIO_MOE_SEND) prefetch_start(ids, plan.tokens * plan.top_k * (plan.has_wide_ids ? 8 : 4));
    const gpunetio_moe_routing repeated = earlier ? *earlier : gpunetio_moe_routing{};
    __syncthreads();
    Call& c = call();
    if (plan.phases & GPUNETIO_MOE_SEND && !c.fault) Offer{x, ids, weights, given_scales, {routing}, repeated}.send();
    if (!(plan.phases & GPUNETIO_MOE_WAIT)) return;

    if (!c.fault) await_round(kSent);
    const bool has_borrowed = !c.fault;
    __syncthreads();  // everyone has read the fault
    if (has_borrowed) Tally::read_manifests({earlier});
    if (c.has_gateways() && !c.fault) {  // only a GPU that has seen a NIC's signal can vouch for its writes
        run_round(kRelayed, 1, false, true, [](unsigned) {});
        await_round(kRelayed, true);
    }
    Tally::add_up();
    if (!(plan.phases & GPUNETIO_MOE_TAKE)) return blockIdx.x ? void() : Results::report_sizes();
    if (Tally::rows() > plan.most_rows || Tally::arrivals() > plan.most_arrivals) {
        __syncthreads();  // everyone has read the tally
        if (leads_block()) c.fault = Fault::of(GPUNETIO_MOE_FAULT_CAPACITY, c.rank()), c.item = Tally::rows();
        __syncthreads();
        Tally::add_up();
    }

    platform::admit_next_kernel();
    const uint64_t departed = depart();
    Results{tokens, scales, {routing}, {arrivals}}.take();
    end_reading([&](unsigned) { return has_borrowed; });
    end_call(departed, c.fault.code() == GPUNETIO_MOE_FAULT_CAPACITY ? c.item : repeated.call);
}

__global__ void __launch_bounds__(GPUNETIO_MOE_THREADS, 1)
    combine(Team team, Shared memory, Shared words, gpunetio_moe_plan plan, gpunetio_moe_routing* routing, int32_t* arrivals,
            const Vector* y, const float* weights, const float* extras, const Vector* first, const Vector* second, Vector* out,
            float* summed_extras, int64_t* waits) {
    enter(team, memory, words, plan, waits);
    const gpunetio_moe_routing dispatch = *routing;
    __syncthreads();
    Call& c = call();
    if (plan.phases & GPUNETIO_MOE_SEND && !c.fault) Answer{y, weights, extras, {routing}, {arrivals}}.send(dispatch);
    if (!(plan.phases & GPUNETIO_MOE_WAIT)) return;

    if (!c.fault) await_round(kSent);
    const bool has_headers = !c.fault;
    __syncthreads();  // everyone has read the fault
    prefetch_start(Routing{routing}.cells(), 4 * plan.tokens * plan.top_k);
    if (plan.has_weights) prefetch_start(weights, 4 * plan.tokens * plan.top_k);
    each(c.ranks(), [&](unsigned rank) {
        lent_rows()[rank] = 0;
        if (!has_headers || c.is_masked(rank)) return;
        const gpunetio_moe_header header = *c.header_from(rank);
        check_header(rank, header, dispatch.call);
        if (rank == c.rank()) lent_rows()[rank] = keeps_own_rows() ? reinterpret_cast<uint64_t>(y) : 0;
        else if (c.is_near(rank) && header.outputs_at) lent_rows()[rank] = c.memories[rank] + least<uint64_t>(header.outputs_at, memory.size());
    });
    __syncthreads();
    if (sums_by_host() && !c.fault) relay_sums(), await_round(kRelayed);

    platform::admit_next_kernel();
    const uint64_t departed = depart();
    const unsigned tokens = plan.tokens, vectors = c.plan.hidden / kChannels, share = even_share(tokens, Sum::most_tokens());
    const auto each_batch = [&](auto act) {
        for (unsigned start = blockIdx.x * share; start < tokens; start += gridDim.x * share) act(start, least(share, tokens - start));
    };
    const Sum sum{Routing{routing}.cells(), weights, 0, first, second};
    if (!c.fault)
        each_batch([&](unsigned start, unsigned count) {
            sum.run(start, count, [&](unsigned token) { return out + uint64_t(token) * vectors; }, [&](unsigned token) { return summed_extras + token * plan.top_k; });
        });
    const bool is_whole = end_reading([&](unsigned rank) { return lent_rows()[rank] && (rank != c.rank() || plan.outputs_at); });
    end_call(departed, dispatch.call);
    if (is_whole && !c.fault) return;
    each_batch([&](unsigned start, unsigned count) {
        if (out) teams::fill_with_nan(reinterpret_cast<uint64_t>(out + uint64_t(start) * vectors), uint64_t(count) * vectors * sizeof(Vector), 0xff);
        if (summed_extras) teams::fill_with_nan(reinterpret_cast<uint64_t>(summed_extras + start * plan.top_k), count * plan.top_k * sizeof(float), 0xff);
    });
}

// A call that moves nothing: a barrier, or the turn of a call that Python refused. With `unmasks`, which is a rank or the
// number of ranks for all, it starts an epoch. One block runs it.
__global__ void __launch_bounds__(GPUNETIO_MOE_THREADS, 1) meet(Team team, Shared memory, Shared words, gpunetio_moe_plan plan, int unmasks, int64_t value) {
    __shared__ uint32_t epoch;
    enter(team, memory, words, plan, nullptr);
    __syncthreads();
    Call& c = call();
    if (unmasks >= 0) {
        // A rank that was masked for several epochs learns the present one from those that masked it.
        if (leads_block()) epoch = c.epoch() + 1;
        __syncthreads();
        each(c.ranks(), [&](unsigned rank) { atomicMax(&epoch, uint32_t(read_word(GPUNETIO_MOE_WORD_GAVE_UP, rank) >> 16)); });
        __syncthreads();
        if (leads_block()) c.number = uint64_t(epoch) << GPUNETIO_MOE_EPOCH_SHIFT, c.fault = {}, c.state().halted = 0;
        __syncthreads();
        each(c.ranks(), [&](unsigned rank) {
            if (unmasks == rank || unmasks == c.ranks()) *c.mask(rank) = c.masks[rank] = 0;
            else if (c.may_mask() && c.masks[rank] == GPUNETIO_MOE_MASK_OWN) mask_rank(rank);
        });
        __syncthreads();
    }
    if (!c.fault) {
        if (plan.fault)
            each(c.ranks(), [&](unsigned rank) {
                *c.header_to(rank) = {c.number, 0, 0, 0, plan.fault, 0, value};
                send_manifest(rank, sizeof(gpunetio_moe_header));
            });
        __syncthreads();
        announce(kSent, false, false);
        await_round(kSent);
        each(c.ranks(), [&](unsigned rank) {  // it takes nothing that they have laid out
            if (c.is_near(rank) && !c.is_masked(rank)) platform::store<platform::system>(word_on(rank, GPUNETIO_MOE_WORD_READING + c.number % 2), uint64_t(0));
        });
    }
    __syncthreads();
    end_call(depart(), 0);
}

__global__ void __launch_bounds__(GPUNETIO_MOE_THREADS, 1) mask(Team team, Shared memory, Shared words, gpunetio_moe_plan plan, int rank) {
    enter(team, memory, words, plan, nullptr);
    __syncthreads();
    if (leads_block()) mask_rank(rank);
}

}  // namespace gpunetio::moe
