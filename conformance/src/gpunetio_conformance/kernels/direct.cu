// Kernels written as a user would write them, for what script.cu hides: default arguments, tables and tight loops.
#include <gpunetio/rdma.cuh>
using namespace gpunetio;

__device__ size_t thread_index() { return size_t(blockIdx.x) * blockDim.x + threadIdx.x; }

extern "C" __global__ void scatter(rdma::Queue q, rdma::Remote dst, Buffer src, size_t chunk) {
    size_t at = chunk * thread_index();
    q.wait(q.put(dst + at, src + at, chunk));
}

// Each thread moves `rounds` words, a post for each, as fast as the ring takes them.
extern "C" __global__ void flood(rdma::Queue q, rdma::Remote dst, Buffer src, size_t rounds, bool defer) {
    size_t threads = size_t(gridDim.x) * blockDim.x;
    for (size_t round = 0; round < rounds; ++round) {
        size_t at = 8 * (round * threads + thread_index());
        q.put(dst + at, src + at, 8, defer ? Post::defer : Post::now);
    }
    q.flush();
}

// Thread i serves entry i % size of each table, if there is one. `served` says which threads did.
extern "C" __global__ void fan_out(Span<rdma::Queue> queues, Span<rdma::Remote> targets, Span<Buffer> sources,
                                   Span<rdma::RemoteSignal> signals, uint8_t* served) {
    size_t me = thread_index(), entry = me % queues.size();
    if (rdma::Queue q = queues[entry])
        served[me] = q.wait(q.put_signal(targets[entry] + 8 * me, sources[entry] + 8 * me, 8, signals[entry])) ==
                     Status::ok;
}

extern "C" __global__ void count_in(rdma::Queue q, Span<Signal> signals, uint64_t* values) {
    if (Signal signal = signals[threadIdx.x]) values[threadIdx.x] = q.read_signal(signal);
}

extern "C" __global__ void measure(Buffer buffer, rdma::Remote remote, size_t offset, uint64_t* sizes) {
    sizes[0] = (buffer + offset).size();
    sizes[1] = (remote + offset).size();
}

extern "C" __global__ void peek(rdma::Remote remote, size_t offset, uint64_t* word) {
    if (const uint64_t* mapped = (remote + offset).ptr<uint64_t>()) *word = *mapped;
}

// `defer` must not be taken for the amount to add.
extern "C" __global__ void short_forms(rdma::Queue q, rdma::Remote dst, Buffer src, rdma::RemoteSignal signals) {
    q.signal(signals);
    q.signal(signals[1], Post::defer);
    q.wait(q.put_signal(dst, src, src.size(), signals[2], Post::defer));
}

extern "C" __global__ void wait_ns(rdma::Queue q, Signal signal, uint64_t ns, uint64_t* timed_out) {
    *timed_out = q.wait_signal(signal, 1, Timeout::ns(ns)) == Status::timeout;
}

extern "C" __global__ void double_each(float* values) { values[thread_index()] *= 2; }
