// TensorRT-LLM's one-sided MoE kernels, from the flashinfer wheel, for ranks in one process.
//
// They leave a row for each token and source rank, and take one back. Two kernels here give the layout of an exchange:
// `group` copies the rows to their experts, and `ungroup` weights and adds those, straight into the workspace from
// which the combine loads. Unlike ours, they leave an expert's rows in no fixed order.
#include "tensorrt_llm/kernels/moe/communication/moeAlltoAllKernels.cu"

namespace theirs = tensorrt_llm::kernels::moe_comm;
using tensorrt_llm::common::launchWithPdlWhenEnabled;

constexpr int kTopK = 8, kThreads = 256, kLoads = 4;

// As tensorrt_llm.py fills it. Pointers are to zeroed memory.
struct Rank {
    const void* x;
    const int* ids;
    const float* weights;
    void* out;
    uint4 *received, *answers, *grouped;
    int* received_ids;
    float* received_weights;
    int *rows, *counts;
    int *target_ranks, *target_indices, *send_counters, *recv_counters, *token_counter;
    uint32_t *flags, *round;
};

struct Sizes {
    int ranks, tokens, hidden, experts;
    int blocks;  // for the two kernels here: a rank's share of the GPU
};

// Calls `act` with each slot that holds a token, after waiting for the kernel before.
template <class Act>
__device__ void each_slot(const Rank& own, Sizes sizes, Act act) {
    cudaGridDependencySynchronize();
    const int* const counts = own.recv_counters + theirs::round_parity(*own.round) * sizes.ranks;
    for (int turn = blockIdx.x; turn < sizes.ranks * sizes.tokens; turn += gridDim.x)
        if (const int source = turn % sizes.ranks, index = turn / sizes.ranks; index < counts[source]) act(source * sizes.tokens + index);
}

__global__ void __launch_bounds__(kThreads) group(Rank own, Sizes sizes, int rank) {
    __shared__ int rows[kTopK];
    const int local = sizes.experts / sizes.ranks, vectors = sizes.hidden / 8;
    each_slot(own, sizes, [&](int slot) {
        for (int first = 0; first < vectors; first += kLoads * kThreads) {
            uint4 loaded[kLoads];
#pragma unroll
            for (int i = 0; i < kLoads; ++i)
                if (const int at = first + i * kThreads + threadIdx.x; at < vectors) loaded[i] = own.received[size_t(slot) * vectors + at];
            if (!first && threadIdx.x < kTopK) {
                const unsigned expert = own.received_ids[slot * kTopK + threadIdx.x] - rank * local;
                const int row = expert < local ? expert * sizes.ranks * sizes.tokens + atomicAdd(own.counts + expert, 1) : -1;
                own.rows[slot * kTopK + threadIdx.x] = rows[threadIdx.x] = row;
            }
            __syncthreads();
            for (const int row : rows)
#pragma unroll
                for (int i = 0; i < kLoads; ++i)
                    if (const int at = first + i * kThreads + threadIdx.x; row >= 0 && at < vectors) own.grouped[size_t(row) * vectors + at] = loaded[i];
            __syncthreads();
        }
    });
    cudaTriggerProgrammaticLaunchCompletion();
}

__global__ void __launch_bounds__(kThreads, 4) ungroup(Rank own, Sizes sizes) {
    const int vectors = sizes.hidden / 8;
    each_slot(own, sizes, [&](int slot) {
        const int lane = threadIdx.x % 32, row = lane < kTopK ? own.rows[slot * kTopK + lane] : -1;
        const float weight = lane < kTopK ? own.received_weights[slot * kTopK + lane] : 0;
        const unsigned present = __ballot_sync(~0u, row >= 0);
        for (int first = 0; first < vectors; first += kLoads * kThreads) {
            float sums[kLoads][8] = {};
            for (unsigned rest = present; rest; rest &= rest - 1) {
                const uint4* const from = own.grouped + size_t(__shfl_sync(~0u, row, __ffs(rest) - 1)) * vectors;
                const float factor = __shfl_sync(~0u, weight, __ffs(rest) - 1);
                uint4 loaded[kLoads] = {};
#pragma unroll
                for (int i = 0; i < kLoads; ++i)
                    if (const int at = first + i * kThreads + threadIdx.x; at < vectors) loaded[i] = from[at];
#pragma unroll
                for (int i = 0; i < kLoads * 8; ++i) sums[i / 8][i % 8] += factor * float(reinterpret_cast<const __nv_bfloat16*>(loaded)[i]);
            }
#pragma unroll
            for (int i = 0; i < kLoads; ++i) {
                uint4 rounded;
#pragma unroll
                for (int pair = 0; pair < 4; ++pair) reinterpret_cast<__nv_bfloat162*>(&rounded)[pair] = __floats2bfloat162_rn(sums[i][2 * pair], sums[i][2 * pair + 1]);
                if (const int at = first + i * kThreads + threadIdx.x; at < vectors) own.answers[size_t(slot) * vectors + at] = rounded;
            }
        }
    });
    if (!blockIdx.x)
        for (int expert = threadIdx.x; expert < sizes.experts / sizes.ranks; expert += kThreads) own.counts[expert] = 0;
    cudaTriggerProgrammaticLaunchCompletion();
}

// Its combine has a block for each token, which waits for every rank.
extern "C" int resident_combine_blocks() {
    int blocks = 0, multiprocessors = 0, gpu = 0;
    cudaGetDevice(&gpu);
    cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, gpu);
    cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, theirs::moeA2ACombineKernel<__nv_bfloat16, kTopK, false, false>, kThreads, 0);
    return blocks * multiprocessors;
}

// Loading a kernel waits for those that run, and those wait for the ranks that come later.
extern "C" void load_kernels() {
    cudaFuncAttributes attributes;
    const auto load = [&](auto... kernels) { (cudaFuncGetAttributes(&attributes, kernels), ...); };
    load(group, ungroup, theirs::moeA2APrepareDispatchKernel, theirs::moeA2ADispatchKernel<kTopK, false, false, false>,
         theirs::moeA2ADispatchKernel<kTopK, false, false, true>, theirs::moeA2APrepareCombineKernel<false, __nv_bfloat16>,
         theirs::moeA2ACombineKernel<__nv_bfloat16, kTopK, false, false>);
}

// Queues one rank's dispatch and combine. 0 if all started.
extern "C" int exchange(const Rank* ranks, const Sizes* given, int rank, int starts_early, cudaStream_t stream) try {
    constexpr int64_t kTimeoutCycles = 10 * theirs::kAssumedClockHz;
    const Sizes sizes = *given;
    const Rank& own = ranks[rank];
    theirs::MoeA2ADispatchParams there{};
    theirs::MoeA2ACombineParams back{};
    const auto describe = [&](auto& params) {
        params.ep_size = sizes.ranks, params.ep_rank = rank, params.top_k = kTopK;
        params.local_num_tokens = params.max_tokens_per_rank = sizes.tokens;
        params.flag_val = own.round, params.topk_target_ranks = own.target_ranks, params.topk_target_indices = own.target_indices;
        params.timeout_cycles = kTimeoutCycles, params.enable_pdl = starts_early, params.stream = stream;
    };
    describe(there), describe(back);
    there.num_experts = sizes.experts, there.token_selected_experts = own.ids, there.num_payloads = 3;
    there.payloads[0] = {own.x, 2, sizes.hidden}, there.payloads[1] = {own.ids, 4, kTopK}, there.payloads[2] = {own.weights, 4, kTopK};
    there.local_token_counter = own.token_counter, there.send_counters = own.send_counters;
    back.source_payload = own.answers, back.output_data = own.out, back.recv_counters = own.recv_counters;
    back.source_stride_per_token = back.workspace_stride_per_token = back.wire_bytes_per_token = back.reduce_stride_per_token = 2 * sizes.hidden;
    back.elements_per_token = sizes.hidden, back.dtype = tensorrt_llm::DataType::kBF16;
    for (int peer = 0; peer < sizes.ranks; ++peer) {
        there.recv_counters[peer] = ranks[peer].recv_counters;
        there.completion_flags[peer] = ranks[peer].flags, back.completion_flags[peer] = ranks[peer].flags + sizes.ranks;
        there.recv_buffers[peer][0] = ranks[peer].received, there.recv_buffers[peer][1] = ranks[peer].received_ids;
        there.recv_buffers[peer][2] = ranks[peer].received_weights;
        back.combine_input_buffers[peer] = reinterpret_cast<uint8_t*>(ranks[peer].answers);
    }

    theirs::moe_a2a_prepare_dispatch_launch(there);
    theirs::moe_a2a_dispatch_launch(there);
    const int blocks = std::min(sizes.blocks, sizes.ranks * sizes.tokens);
    launchWithPdlWhenEnabled("group", bool(starts_early), group, blocks, kThreads, 0, stream, own, sizes, rank);
    launchWithPdlWhenEnabled("ungroup", bool(starts_early), ungroup, blocks, kThreads, 0, stream, own, sizes);
    theirs::moe_a2a_prepare_combine_launch(back);
    theirs::moe_a2a_combine_launch(back);
    return cudaGetLastError();
} catch (const std::exception&) {
    return -1;
}
