// Each kernel makes one of a team's calls, and each thread leaves the status that it got.
#include <gpunetio/team.cuh>
using namespace gpunetio;

constexpr int kMostThreads = 256;  // as in orders.py. With no bound, each kernel is compiled twice

// Both are in the order of calls.py.
enum class Name { all_reduce, reduce_scatter, all_gather, broadcast, all_to_all, send, recv };
enum class Op { sum, min, max, prod, avg };

static __device__ Reduce reduce(Op op) {
    const Reduce all[] = {Reduce::sum, Reduce::min, Reduce::max, Reduce::prod, Reduce::avg};
    return all[int(op)];
}

static __device__ Timeout after(unsigned ms) { return ms ? Timeout::ms(ms) : Timeout{}; }

// `count` is that of a part, where the call has parts. A call in place has no `out`.
extern "C" __global__ void __launch_bounds__(kMostThreads)
pointers(Team team, Name name, float* out, float* x, size_t count, Op op, int rank, int tag,
         unsigned ms, int* statuses) {
    Status status = Status::error;
    switch (name) {
        case Name::all_reduce:
            status = out ? team.all_reduce(out, x, count, reduce(op), after(ms))
                         : team.all_reduce(x, count, reduce(op), after(ms));
            break;
        case Name::reduce_scatter: status = team.reduce_scatter(out, x, count, reduce(op), after(ms)); break;
        case Name::all_gather: status = team.all_gather(out, x, count, after(ms)); break;
        case Name::broadcast: status = team.broadcast(x, count, rank, after(ms)); break;
        case Name::all_to_all: status = team.all_to_all(out, x, count, after(ms)); break;
        case Name::send: status = team.send(x, count, rank, tag, after(ms)); break;
        case Name::recv: status = team.recv(x, count, rank, tag, after(ms)); break;
    }
    statuses[threadIdx.x] = int(status);
}

extern "C" __global__ void __launch_bounds__(kMostThreads)
bfloat16_pointers(Team team, BFloat16* x, size_t count, Op op, unsigned ms, int* statuses) {
    statuses[threadIdx.x] = int(team.all_reduce(x, count, reduce(op), after(ms)));
}

// `other` is a reduce-scatter's result, or an all-to-all's source, whose rows have `count` elements.
extern "C" __global__ void __launch_bounds__(kMostThreads)
shared(Team team, Name name, Shared data, Buffer other, size_t count, Op op, int root,
         const int* sent, int* received, unsigned ms, int* statuses) {
    const size_t bytes = count * sizeof(float);
    Status status = Status::error;
    switch (name) {
        case Name::all_reduce: status = team.all_reduce<float>(data, count, reduce(op), after(ms)); break;
        case Name::reduce_scatter: status = team.reduce_scatter<float>(other, data, count, reduce(op), after(ms)); break;
        case Name::all_gather: status = team.all_gather(data, bytes, after(ms)); break;
        case Name::broadcast: status = team.broadcast(data, bytes, root, after(ms)); break;
        case Name::all_to_all: status = team.all_to_all(data, other, bytes, sent, received, after(ms)); break;
        default: break;
    }
    statuses[threadIdx.x] = int(status);
}

static __device__ Status meet(const Team& team, bool in_halves, unsigned ms) {
    if (!in_halves) return team.barrier(after(ms));
    team.arrive();
    return team.wait(after(ms));
}

extern "C" __global__ void __launch_bounds__(kMostThreads)
barrier(Team team, bool in_halves, unsigned ms, int* statuses) {
    statuses[threadIdx.x] = int(meet(team, in_halves, ms));
}

// It puts to the end of `dst`, and nothing but a barrier waits for that.
extern "C" __global__ void __launch_bounds__(kMostThreads)
put(Team team, Shared dst, Buffer src, int rank, bool meets, bool in_halves, int* statuses) {
    if (threadIdx.x == blockDim.x - 1) team.queue(rank).put(dst.on(rank) + (dst.size() - src.size()), src, src.size());
    statuses[threadIdx.x] = int(meets ? meet(team, in_halves, 0) : Status::ok);
}
