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

// Each thread sends `rounds` words through one word of `src`, which it overwrites as soon as each ticket is complete.
// Word n of `dst` gets n + 1.
extern "C" __global__ void reuse(rdma::Queue q, rdma::Remote dst, Buffer src, size_t first, size_t rounds) {
    const size_t threads = size_t(gridDim.x) * blockDim.x;
    const Buffer mine = src + 8 * thread_index();
    for (size_t round = 0, n = first + thread_index(); round < rounds; ++round, n += threads) {
        *mine.ptr<uint64_t>() = n + 1;
        q.wait(q.put(dst + 8 * n, mine, 8));
    }
    *mine.ptr<uint64_t>() = 0;
}

// Puts a word to each of `targets`, and waits only for the post to entry `awaited`. Thread t serves entries t, t +
// blockDim.x, and so on.
extern "C" __global__ void await_one(rdma::Queue q, Span<rdma::Remote> targets, Buffer src, bool defer, size_t awaited) {
    Ticket ticket{};
    for (size_t n = threadIdx.x; n < targets.size(); n += blockDim.x) {
        const Ticket posted = q.put(targets[n] + 8 * n, src + 8 * n, 8, defer ? Post::defer : Post::now);
        if (n == awaited) ticket = posted;
    }
    __syncthreads();
    if (threadIdx.x == awaited % blockDim.x) q.wait(ticket);
}

// The lanes of one warp each send, and signal through `side` once their own ticket is complete. They poll in one loop,
// since a lane that had left a wait might be held until the others had too.
extern "C" __global__ void send_and_tell(rdma::Queue q, rdma::Queue side, Buffer src, rdma::RemoteSignal told, bool defer) {
    const Ticket ticket = q.send(src, 8, defer ? Post::defer : Post::now);
    for (bool has_told = false; !__all_sync(~0u, has_told); __nanosleep(1000))
        if (!has_told && q.test(ticket)) has_told = true, side.signal(told);
    side.flush();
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
