// NVSHMEM's side of the races in a kernel. ours.cu has the same ones.
#include <nvshmem.h>
#include <nvshmemx.h>

#include "native.cuh"

namespace baseline {

constexpr int kMessageFloats = 16;

enum class By { thread, warp, block };

struct Arguments {
    float *operand, *inbox, *result;
    uint64_t* arrivals;
    uint64_t earlier;
    int count, calls;
};

template <By by, bool with_puts>
__global__ void barriers(Arguments a) {
    const int next = (nvshmem_my_pe() + 1) % kRanks;
    for (int i = 0; i < a.calls; ++i) {
        if (with_puts && threadIdx.x == 0) nvshmem_float_p(a.inbox + i, a.operand[i], next);
        if constexpr (by == By::thread) nvshmem_barrier_all();
        if constexpr (by == By::warp) nvshmemx_barrier_all_warp();
        if constexpr (by == By::block) nvshmemx_barrier_all_block();
        if (with_puts && threadIdx.x == 0) a.result[i] = static_cast<volatile float*>(a.inbox)[i];
    }
}

template <By by>
__global__ void round_trips(Arguments a) {
    const int me = nvshmem_my_pe();
    if (me > 1) return;
    const float* source = me ? a.result : a.operand;
    constexpr size_t bytes = kMessageFloats * sizeof(float);
    for (int i = 0; i < a.calls; ++i) {
        const int at = i * kMessageFloats;
        if (me == 1) nvshmem_signal_wait_until(a.arrivals, NVSHMEM_CMP_GE, a.earlier + i + 1);
        if constexpr (by == By::thread)
            nvshmem_putmem_signal(a.result + at, source + at, bytes, a.arrivals, 1, NVSHMEM_SIGNAL_ADD, 1 - me);
        else
            nvshmemx_putmem_signal_warp(a.result + at, source + at, bytes, a.arrivals, 1, NVSHMEM_SIGNAL_ADD, 1 - me);
        if (me == 0) nvshmem_signal_wait_until(a.arrivals, NVSHMEM_CMP_GE, a.earlier + i + 1);
    }
}

__global__ void all_reduces(Arguments a) {
    for (int i = 0; i < a.calls; ++i) nvshmemx_float_sum_reduce_block(NVSHMEM_TEAM_WORLD, a.result, a.operand, a.count);
}

static const std::map<std::string, void (*)(Arguments)> kKernels = {
    {"barrier by a thread", barriers<By::thread, false>},
    {"barrier by a warp", barriers<By::warp, false>},
    {"barrier by a block", barriers<By::block, false>},
    {"put and barrier by a thread", barriers<By::thread, true>},
    {"put and barrier by a warp", barriers<By::warp, true>},
    {"put and barrier by a block", barriers<By::block, true>},
    {"round trip by a thread", round_trips<By::thread>},
    {"round trip by a warp", round_trips<By::warp>},
    {"all-reduce by a block", all_reduces},
};

static Arguments arguments;

template <class T>
static T* symmetric(size_t bytes) {
    if (void* memory = nvshmem_calloc(bytes, 1)) return static_cast<T*>(memory);
    throw std::runtime_error("nvshmem_calloc gave no memory");
}

void offer(void* handle) {
    nvshmemx_uniqueid_t id = NVSHMEMX_UNIQUEID_INITIALIZER;
    static_assert(sizeof id <= kHandleBytes);
    if (rank == 0 && nvshmemx_get_uniqueid(&id)) throw std::runtime_error("nvshmemx_get_uniqueid gave no id");
    std::memcpy(handle, &id, sizeof id);
}

void join(const char* handles) {
    static nvshmemx_uniqueid_t id;
    std::memcpy(&id, handles, sizeof id);
    nvshmemx_init_attr_t attributes = NVSHMEMX_INIT_ATTR_INITIALIZER;
    nvshmemx_set_attr_uniqueid_args(rank, kRanks, &id, &attributes);
    nvshmemx_init_attr(NVSHMEMX_INIT_WITH_UNIQUEID, &attributes);  // it ends the process if it fails
    arguments.operand = operand = symmetric<float>(kMostBytes);
    arguments.result = result = symmetric<float>(kMostBytes);
    arguments.inbox = symmetric<float>(kMostBytes);
    arguments.arrivals = symmetric<uint64_t>(sizeof(uint64_t));
}

const void* kernel(const Launch& launch) { return reinterpret_cast<const void*>(kKernels.at(launch.kernel)); }

void enqueue(const Launch& launch) {
    arguments.count = launch.count, arguments.calls = launch.calls;
    kKernels.at(launch.kernel)<<<launch.blocks, launch.threads, 0, stream>>>(arguments);
    check(cudaGetLastError());
    if (std::strstr(launch.kernel, "round trip")) arguments.earlier += launch.calls;
}

void reset() { check(cudaMemsetAsync(arguments.inbox, 0xff, kMostBytes, stream)); }

}  // namespace baseline
