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

// By its place in CALLS.
extern "C" __global__ void post_one(rdma::Queue q, int call, rdma::Remote far, Buffer near, rdma::RemoteSignal signal) {
    if (call == 0) q.put(far, near, 64);
    if (call == 1 || call == 2) q.put_signal(far, near, call == 1 ? 64 : 80, signal);
    if (call == 3) q.put_signal(Scope::block, far, near, 64, signal);
    if (call == 4) q.signal(signal);
    if (call == 5) q.put_value(far, *near.ptr<uint64_t>());
    if (call == 6) q.get(near + 1024, far, 64);
    if (call == 7) q.fetch_add(near + 1024, far + 1024, 1);
    q.flush();
}

extern "C" __global__ void put_short(Span<rdma::Queue> queue, Span<rdma::Remote> dst, Span<Buffer> src,
                                     Span<rdma::RemoteSignal> signals, size_t dst_at, size_t src_at, size_t bytes,
                                     size_t index, bool fails_first) {
    const rdma::Queue q = queue[0];
    if (fails_first) q.signal(signals[0][signals[0].size()]);
    q.status();  // takes in the host's news, which the short cut leaves to the usual way
    q.wait(q.put_signal(dst[0] + dst_at, src[0] + src_at, bytes, signals[0][index]));
}
