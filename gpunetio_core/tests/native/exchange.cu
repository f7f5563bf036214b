// The kernel of harness.cpp. It needs warps, barriers, pre-emption and every callee-saved register.
#include <gpunetio/rdma.cuh>
using namespace gpunetio;

// Eight doubles stay live across each switch. All values are whole numbers, so the sums are exact.
__device__ __noinline__ bool floats_survive_switches(unsigned me) {
    double a = me, b = 2.0 * me, c = 3.0 * me, d = 4.0 * me, e = 5.0 * me, f = 6.0 * me, g = 7.0 * me, h = 8.0 * me;
    for (int i = 0; i < 20; ++i) {
        a += 1, b += 2, c += 3, d += 4, e += 5, f += 6, g += 7, h += 8;
        __syncwarp();
    }
    double n = me + 20;
    return a == n && b == 2 * n && c == 3 * n && d == 4 * n && e == 5 * n && f == 6 * n && g == 7 * n && h == 8 * n;
}

extern "C" __global__ void exchange(rdma::Queue q, rdma::Queue peer, Buffer source, rdma::Remote target, Buffer back,
                                    Buffer inbox, rdma::RemoteSignal count, uint64_t chunk) {
    unsigned me = blockIdx.x * blockDim.x + threadIdx.x;
    __shared__ volatile unsigned released;
    if (threadIdx.x == 0) released = 0;
    __syncthreads();
    // This loop calls nothing, so only pre-emption lets the last thread end it.
    if (threadIdx.x == blockDim.x - 1) released = 1;
    while (!released) {
    }
    assert(__syncthreads_count(threadIdx.x % 2) == blockDim.x / 2);

    assert(floats_survive_switches(me));
    float sum = threadIdx.x % 32;
    for (int distance = 16; distance; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
    assert(sum == 31 * 32 / 2);

    // Each thread fills its neighbour's chunk, so the barrier stands between the stores and the put.
    size_t theirs = (me ^ 32) * chunk, mine = me * chunk;
    for (size_t i = 0; i < chunk; i += 8) *(source + (theirs + i)).ptr<uint64_t>() = (theirs + i) * 0x9e3779b97f4a7c15;
    __syncthreads();
    q.put_signal(target + mine, source + mine, chunk, count);
    if (me) {
        assert(q.wait(q.get(back + mine, target + mine, chunk)) == Status::ok);
    } else {
        Ticket early = q.send(source, chunk);
        assert(q.wait(early, Timeout::ms(5)) == Status::timeout);
        assert(peer.wait(peer.recv(inbox, chunk)).bytes == chunk);
        assert(q.wait(early) == Status::ok);
    }
}
