// vLLM's all-reduce kernels, from flashinfer's headers. They are launched directly, so that any shape can be tried.
#include <flashinfer/comm/vllm_custom_all_reduce.cuh>

#include "native.cuh"

namespace baseline {

struct Memory {
    vllm::Signal signal;
    float partial_sums[kMostBytes / sizeof(float)];  // the two-stage kernel takes what follows the signal
    float operand[kMostBytes / sizeof(float)];
};

static const std::map<std::string, decltype(&vllm::cross_device_reduce_1stage<float, kRanks>)> kKernels = {
    {"one-stage", vllm::cross_device_reduce_1stage<float, kRanks>},
    {"two-stage", vllm::cross_device_reduce_2stage<float, kRanks>},
};

static Mapped<Memory> memory;
static vllm::RankSignals signals;
static vllm::RankData* operands;

void offer(void* handle) {
    operand = memory.offer(handle)->operand;
    result = allocate<float>(kMostBytes);
}

void join(const char* handles) {
    memory.join(handles);
    vllm::RankData table{};
    for (int peer = 0; peer < kRanks; ++peer) {
        signals.signals[peer] = &memory.on[peer]->signal;
        table.ptrs[peer] = memory.on[peer]->operand;
    }
    operands = upload(table);
}

const void* kernel(const Launch& launch) {
    return launch.blocks > vllm::kMaxBlocks ? nullptr : reinterpret_cast<const void*>(kKernels.at(launch.kernel));
}

void enqueue(const Launch& launch) {
    const auto function = kKernels.at(launch.kernel);
    const int packs = launch.count / vllm::packed_t<float>::P::size;
    for (int i = 0; i < launch.calls; ++i)
        function<<<launch.blocks, launch.threads, 0, stream>>>(operands, signals, signals.signals[rank], result, rank, packs);
    check(cudaGetLastError());
}

void reset() {
    check(cudaMemsetAsync(memory.on[rank]->partial_sums, 0xff, kMostBytes, stream));
}

}  // namespace baseline
