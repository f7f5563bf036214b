// TensorRT-LLM's all-reduce kernels, from flashinfer's headers, with nothing fused. They are launched directly, so that
// any shape can be tried: a block takes one "token" at a time.
#include <algorithm>
#include <array>
#include <flashinfer/comm/trtllm_allreduce_fusion.cuh>
#include <vector>

#include "native.cuh"

namespace baseline {

namespace trt = flashinfer::trtllm_allreduce_fusion;

constexpr size_t kMostFloats = kMostBytes / sizeof(float);
constexpr int kPack = trt::details::kBytesPerAccess / sizeof(float);
constexpr auto kPlainSum = trt::AllReduceFusionPattern::kAllReduce;

struct Memory {
    float two_shot[2 * kMostFloats];  // the operand, then the sums
    int flags[trt::details::kBarrierFlagCount * kRanks];
    float one_shot[3][kRanks * kMostFloats];  // used in rotation; negative zero marks an empty slot
};

struct Counters {
    int blocks, two_shot_flag, one_shot_flag;
    int one_shot_bytes = sizeof Memory::one_shot[0];
    int to_clear;
};

struct Workspace {
    void *two_shot[kRanks], *flags[kRanks], *one_shot[kRanks];
    Counters* counters;
};

template <bool releases_next_at_end>
static const void* one_shot() {
    return reinterpret_cast<const void*>(
        trt::allreduce_fusion_kernel_oneshot_lamport<kPlainSum, float, kRanks, false, releases_next_at_end>);
}

static const void* two_shot() {
    return reinterpret_cast<const void*>(trt::allreduce_fusion_kernel_twoshot_sync<kPlainSum, float, kRanks, false>);
}

static const std::map<std::string, const void*> kKernels = {
    {"one-shot", one_shot<true>()},
    {"one-shot with PDL", one_shot<false>()},
    {"two-shot", two_shot()},
    {"two-shot with PDL", two_shot()},
};

static Mapped<Memory> memory;
static Workspace* workspace;

void offer(void* handle) {
    const std::vector<float> empty(sizeof Memory::one_shot / sizeof(float), -0.0f);
    check(cudaMemcpy(memory.offer(handle)->one_shot, empty.data(), sizeof Memory::one_shot, cudaMemcpyHostToDevice));
    operand = allocate<float>(kMostBytes);
    result = allocate<float>(kMostBytes);
}

void join(const char* handles) {
    memory.join(handles);
    Workspace table;
    for (int peer = 0; peer < kRanks; ++peer) {
        Memory* theirs = memory.on[peer];
        table.two_shot[peer] = theirs->two_shot, table.flags[peer] = theirs->flags, table.one_shot[peer] = theirs->one_shot;
    }
    table.counters = upload(Counters{});
    workspace = upload(table);
}

const void* kernel(const Launch& launch) {
    const bool whole_tokens = launch.count % (launch.threads * kPack) == 0;
    return whole_tokens && launch.blocks <= trt::details::kBarrierFlagCount ? kKernels.at(launch.kernel) : nullptr;
}

void enqueue(const Launch& launch) {
    trt::AllReduceFusionParams<float> params{};
    params.nranks = kRanks, params.rank = rank, params.pattern = kPlainSum;
    params.size = launch.count, params.hidden_dim = launch.threads * kPack;
    params.workspace = reinterpret_cast<void**>(workspace);
    params.allreduce_in = operand, params.allreduce_out = result;

    const int tokens = params.size / params.hidden_dim;
    std::array<int, kRanks> first_token, token_count;
    for (int peer = 0; peer < kRanks; ++peer) {
        first_token[peer] = tokens * peer / kRanks;
        token_count[peer] = tokens * (peer + 1) / kRanks - first_token[peer];
    }
    void* arguments[] = {&params, &first_token, &token_count};  // the one-shot kernel takes only the first

    cudaLaunchAttribute overlap{};
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
    cudaLaunchConfig_t config{};
    config.gridDim = launch.blocks, config.blockDim = launch.threads, config.stream = stream;
    config.attrs = &overlap, config.numAttrs = std::strstr(launch.kernel, "PDL") != nullptr;
    for (int i = 0; i < launch.calls; ++i) check(cudaLaunchKernelExC(&config, kernel(launch), arguments));
}

void reset() { check(cudaMemsetAsync(memory.on[rank]->two_shot, 0xff, sizeof Memory::two_shot, stream)); }

}  // namespace baseline
