// A call that a test looks for has a comment with its name.
#include <gpunetio/channel.cuh>
#include <gpunetio/team.cuh>
using namespace gpunetio;

extern "C" __global__ void await_signal(rdma::Queue q, Signal signals, int index, uint64_t value) {
    q.wait_signal(signals[index], value);  // await_signal
}

extern "C" __global__ void await_own_signal(rdma::Queue q, Signal signals) { q.wait_signal(signals[threadIdx.x], 1); }

// Its waits keep coming and going, and each thread's wants one more than its signal's index.
extern "C" __global__ void await_briefly(rdma::Queue q, Signal signals) {
    const unsigned own = threadIdx.x;
    while (!q.read_signal(signals[blockDim.x]) && q.status() == Status::ok) q.wait_signal(signals[own], own + 1, Timeout::ns(1100000 + 1000 * own));
}

// The others wait with no deadline, and only find that the queue has failed.
extern "C" __global__ void one_times_out(rdma::Queue q, Signal signals) {
    if (threadIdx.x == 37 && blockIdx.x == 1) q.wait_signal(signals[3], 9);  // one_times_out
    else q.wait_signal(signals[0], 1, Timeout::never());
}

extern "C" __global__ void await_in_a_loop(Team team, SharedSignal signals, int peer) {
    for (int round = 1; round < 5; ++round) team.queue(peer).wait_signal(signals.local()[2], 10 * round);  // await_in_a_loop
}

extern "C" __global__ void put_and_flush(rdma::Queue q, rdma::Remote dst, Buffer src, size_t bytes, int count) {
    for (int i = 0; i < count; ++i) q.put(dst, src, bytes);  // put
    q.flush();  // flush
}

__device__ void await_for_caller(rdma::Queue q, Signal signal, Site site = Site::here()) { q.wait_signal(signal, 1, {}, site); }
extern "C" __global__ void through_a_function(rdma::Queue q, Signal signal) {
    await_for_caller(q, signal);  // through_a_function
}

extern "C" __global__ void receive(Channel channel, Buffer dst) {
    channel.recv(dst);  // receive
}

extern "C" __global__ void post_every_way(rdma::Queue q, rdma::Remote dst, Buffer src, rdma::RemoteSignal signal) {
    const size_t at = 64 * (blockIdx.x * blockDim.x + threadIdx.x);
    q.put(dst + at, src + at, threadIdx.x % 5);
    q.put_signal(dst + at, src + at, 16, signal);
    q.put_value(dst + at, uint32_t(7));
    q.signal(signal);
    q.put(Scope::warp, dst, src, 100);
    q.put_signal(Scope::block, dst, src, 1000, signal);
    q.flush();
}

extern "C" __global__ void post_exclusively(rdma::Queue q, rdma::Remote dst, Buffer src, rdma::RemoteSignal signal, int count) {
    q.exclusively([&](auto& own) {
        for (int i = 0; i < count; ++i) own.put(dst, src, 24);
        own.signal(signal);
        own.flush();
    });
}

extern "C" __global__ void sum_then_meet(Team team, float* x, int sums, bool meets) {
    for (int i = 0; i < sums; ++i) team.all_reduce(x, 4);  // sum
    if (meets) team.barrier();  // meet
}

// Each rank waits for the one before it. With `opens`, rank 0 sends first.
extern "C" __global__ void ring(Team team, SharedSignal signals, int rounds, bool opens) {
    const int next = (team.rank() + 1) % team.size(), before = (team.rank() + team.size() - 1) % team.size();
    const bool starts = opens && team.rank() == 0;
    for (int round = 1; round <= rounds; ++round) {
        if (starts && threadIdx.x == 0) team.queue(next).signal(signals.on(next), 2);
        __syncthreads();
        const bool has_come = threadIdx.x % 2 == 0 && team.queue(before).wait_signal(signals.local(), 2 * round) == Status::ok;  // ring
        __syncthreads();
        if (!starts && threadIdx.x == 0 && has_come) team.queue(next).signal(signals.on(next), 2);  // pass_on
    }
    if (threadIdx.x == 0) team.queue(next).flush();
}

// Both ranks wait for each other, but a thread that is busy at first opens the circle.
extern "C" __global__ void open_late(Team team, SharedSignal signals, uint64_t ns) {
    const rdma::Queue q = team.queue(1 - team.rank());
    if (threadIdx.x == 0) return void(q.wait_signal(signals.local(), 1));
    for (const uint64_t start = platform::now_ns(); platform::now_ns() - start < ns;) platform::pause(100000);
    q.wait(q.signal(signals.on(1 - team.rank())));
}

// It signals even if its wait has timed out. A rank of -1 is left out.
extern "C" __global__ void pass_on_anyway(Team team, SharedSignal signals, int from, int to) {
    if (from >= 0) team.queue(from).wait_signal(signals.local(), 1);
    if (to >= 0) team.queue(to).wait(team.queue(to).signal(signals.on(to)));
}
