// The C interface through which native.py drives a baseline. The build defines RANKS. Each call gives null or an error.
#pragma once

#include <cuda_runtime.h>

#include <cstring>
#include <map>
#include <stdexcept>
#include <string>

constexpr int kRanks = RANKS;
constexpr size_t kMostBytes = 256 << 10;  // of an operand
constexpr size_t kHandleBytes = 128;

struct Launch {
    const char* kernel;
    int blocks, threads;
    int count;  // of floats
    int calls;
};

// Each baseline defines these. By the end of `join`, `operand` and `result` are set.
namespace baseline {

inline int rank;
inline cudaStream_t stream;
inline float *operand, *result;

void offer(void* handle);
void join(const char* handles);  // every rank's, in order
const void* kernel(const Launch&);  // null if it cannot run in that shape
void enqueue(const Launch&);
void reset();  // whatever else must not carry an earlier result

inline void check(cudaError_t error) {
    if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

template <class T>
T* allocate(size_t bytes) {
    void* memory;
    check(cudaMalloc(&memory, bytes));
    check(cudaMemset(memory, 0, bytes));
    return static_cast<T*>(memory);
}

template <class T>
T* upload(const T& value) {
    T* copy = allocate<T>(sizeof value);
    check(cudaMemcpy(copy, &value, sizeof value, cudaMemcpyHostToDevice));
    return copy;
}

// One zeroed T on each rank, which the others map by CUDA IPC.
template <class T>
struct Mapped {
    T* on[kRanks];

    T* offer(void* handle) {
        cudaIpcMemHandle_t own;
        static_assert(sizeof own <= kHandleBytes);
        check(cudaIpcGetMemHandle(&own, on[rank] = allocate<T>(sizeof(T))));
        std::memcpy(handle, &own, sizeof own);
        return on[rank];
    }

    void join(const char* handles) {
        for (int peer = 0; peer < kRanks; ++peer) {
            if (peer == rank) continue;
            cudaIpcMemHandle_t theirs;
            std::memcpy(&theirs, handles + peer * kHandleBytes, sizeof theirs);
            check(cudaIpcOpenMemHandle(reinterpret_cast<void**>(&on[peer]), theirs, cudaIpcMemLazyEnablePeerAccess));
        }
    }
};

template <class Steps>
const char* guarded(Steps steps) {
    static std::string message;
    try {
        steps();
        return nullptr;
    } catch (const std::exception& error) {
        return (message = error.what()).c_str();
    }
}

inline int multiprocessors() {
    int count;
    check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, 0));
    return count;
}

inline size_t bytes_of(int count) {
    if (count * sizeof(float) > kMostBytes) throw std::length_error("the operand is larger than kMostBytes");
    return count * sizeof(float);
}

extern "C" {

const char* baseline_offer(int own_rank, void* handle, int* sms) {
    return guarded([&] {
        rank = own_rank;
        check(cudaSetDevice(0));
        check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
        *sms = multiprocessors();
        offer(handle);
        check(cudaDeviceSynchronize());
    });
}

const char* baseline_join(const char* handles) {
    return guarded([&] { join(handles), check(cudaDeviceSynchronize()); });
}

// Blocks wait for other blocks, so all must be resident at once.
const char* baseline_fits(const Launch* launch, int* fits) {
    return guarded([&] {
        bytes_of(launch->count);
        *fits = false;
        const void* function = kernel(*launch);
        if (!function) return;
        cudaFuncAttributes attributes;
        check(cudaFuncGetAttributes(&attributes, function));
        if (launch->threads > attributes.maxThreadsPerBlock) return;
        int on_each;
        check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&on_each, function, launch->threads, 0));
        *fits = launch->blocks <= on_each * multiprocessors();
    });
}

const char* baseline_enqueue(const Launch* launch) {
    return guarded([&] { enqueue(*launch); });
}

const char* baseline_capture(const Launch* launch, cudaGraphExec_t* playable) {
    return guarded([&] {
        cudaGraph_t graph;
        check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
        enqueue(*launch);
        check(cudaStreamEndCapture(stream, &graph));
        check(cudaGraphInstantiateWithFlags(playable, graph, 0));
        check(cudaGraphDestroy(graph));
    });
}

const char* baseline_replay(cudaGraphExec_t playable) {
    return guarded([&] { check(cudaGraphLaunch(playable, stream)); });
}

const char* baseline_synchronize() {
    return guarded([&] { check(cudaStreamSynchronize(stream)); });
}

const char* baseline_reset(const float* values, int count) {
    return guarded([&] {
        check(cudaMemcpyAsync(operand, values, bytes_of(count), cudaMemcpyHostToDevice, stream));
        check(cudaMemsetAsync(result, 0xff, bytes_of(count), stream));
        reset();
        check(cudaStreamSynchronize(stream));
    });
}

const char* baseline_result(float* values, int count) {
    return guarded([&] {
        check(cudaMemcpyAsync(values, result, bytes_of(count), cudaMemcpyDeviceToHost, stream));
        check(cudaStreamSynchronize(stream));
    });
}

}  // extern "C"

}  // namespace baseline
