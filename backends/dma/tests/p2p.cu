#include <gpunetio/rdma.cuh>
using namespace gpunetio;

// Thread i puts part i through queue i, if there is one. Each has a signal of its own, well away from the next:
// a GPU's adds to host memory are not atomic against a host thread's.
extern "C" __global__ void put_parts(Span<rdma::Queue> queues, rdma::Remote dst, Buffer src, rdma::RemoteSignal signals) {
    const size_t bytes = src.size() / blockDim.x, at = bytes * threadIdx.x;
    if (rdma::Queue q = queues[threadIdx.x]) q.wait(q.put_signal(dst + at, src + at, bytes, signals[16 * threadIdx.x]));
}

extern "C" __global__ void await_signal(rdma::Queue q, Signal signal, uint64_t at_least, volatile uint64_t* started) {
    *started = 1;
    __threadfence_system();
    q.wait_signal(signal, at_least);
}

extern "C" __global__ void invert(rdma::Remote remote, size_t offset, uint64_t* mapped) {
    uint8_t* byte = (remote + offset).ptr<uint8_t>();
    *mapped = byte != nullptr;
    if (byte) *byte = ~*byte;
}

extern "C" __global__ void put_all(rdma::Queue q, rdma::Remote dst, Buffer src, bool together) {
    q.wait(together ? q.put(Scope::block, dst, src, src.size()) : q.put(dst, src, src.size()));
}
