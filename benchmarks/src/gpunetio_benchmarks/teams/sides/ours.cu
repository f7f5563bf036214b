// Our side of the races in a kernel. nvshmem.cu has the same ones.
#include <gpunetio/team.cuh>
using namespace gpunetio;

constexpr size_t kMessageBytes = 64;

extern "C" __global__ void barriers(Team team, int calls) {
    for (int i = 0; i < calls; ++i) team.barrier();
}

// Each barrier must deliver a word that the rank before this one put ahead of it.
extern "C" __global__ void puts_and_barriers(Team team, Shared inbox, const float* mine, float* seen, int calls) {
    const int next = (team.rank() + 1) % team.size();
    for (int i = 0; i < calls; ++i) {
        if (threadIdx.x == 0) team.queue(next).put_value(inbox.on(next) + i * sizeof(float), mine[i]);
        team.barrier();
        if (threadIdx.x == 0) seen[i] = inbox.local().ptr<volatile float>()[i];
    }
}

// Rank 1 sends back what it got, so a signal that overtakes its message spoils the result.
template <Scope scope>
__device__ void round_trips(Team team, Shared inbox, Buffer mine, SharedSignal arrivals, uint64_t earlier, int calls) {
    const int rank = team.rank();
    if (rank > 1) return;
    rdma::Queue q = team.queue(1 - rank);
    const rdma::Remote far = inbox.on(1 - rank);
    const rdma::RemoteSignal out = arrivals.on(1 - rank);
    const Signal in = arrivals.local();
    const Buffer source = rank ? inbox.local() : mine;
    for (int i = 0; i < calls; ++i) {
        if (rank == 1) q.wait_signal(in, earlier + i + 1);
        q.put_signal(scope, far + i * kMessageBytes, source + i * kMessageBytes, kMessageBytes, out);
        if (rank == 0) q.wait_signal(in, earlier + i + 1);
    }
}

extern "C" __global__ void thread_trips(Team team, Shared inbox, Buffer mine, SharedSignal arrivals, uint64_t earlier,
                                        int calls) {
    round_trips<Scope::thread>(team, inbox, mine, arrivals, earlier, calls);
}

extern "C" __global__ void warp_trips(Team team, Shared inbox, Buffer mine, SharedSignal arrivals, uint64_t earlier,
                                      int calls) {
    round_trips<Scope::warp>(team, inbox, mine, arrivals, earlier, calls);
}

extern "C" __global__ void __launch_bounds__(512, 1) all_reduces(Team team, Shared data, size_t count, int calls) {
    for (int i = 0; i < calls; ++i) team.all_reduce<float>(data, count);
}
