// Our side of the posting benchmark.
#include <gpunetio/rdma.cuh>

#include "card.cuh"

using namespace gpunetio;

// With several queues, each block has its own.
extern "C" __global__ void shared(Span<rdma::Queue> queues, rdma::Remote dst, Buffer src, unsigned rounds, Tally* tally) {
    const rdma::Queue q = queues[blockIdx.x % queues.size()];
    size_t at = begin_posting(tally);
    for (unsigned round = 0; round < rounds; ++round) q.put(dst + at, src + at, kMessageBytes);
}

extern "C" __global__ void shared_waiting(Span<rdma::Queue> queues, rdma::Remote dst, Buffer src, unsigned rounds, Tally* tally) {
    const rdma::Queue q = queues[0];
    size_t at = begin_posting(tally);
    for (unsigned round = 0; round < rounds && q.wait(q.put(dst + at, src + at, kMessageBytes)) == Status::ok;) ++round;
}

template <bool by_warp, bool waits>
__device__ void post_exclusively(rdma::Queue q, rdma::Remote dst, Buffer src, unsigned rounds, Tally* tally) {
    size_t at = begin_posting(tally);
    auto body = [&](auto& own) {
        for (unsigned round = 0; round < rounds; ++round) {
            const Ticket ticket = own.put(dst + at, src + at, kMessageBytes);
            if (waits && own.wait(ticket) != Status::ok) return;
        }
    };
    if constexpr (by_warp) q.exclusively_by_warp(body);
    else q.exclusively(body);
}

#define EXCLUSIVE(name, by_warp, waits)                                                                                \
    extern "C" __global__ void name(Span<rdma::Queue> queues, rdma::Remote dst, Buffer src, unsigned rounds, Tally* tally) { \
        post_exclusively<by_warp, waits>(queues[blockIdx.x], dst, src, rounds, tally);                                 \
    }
EXCLUSIVE(exclusive_thread, false, false)
EXCLUSIVE(exclusive_warp, true, false)
EXCLUSIVE(exclusive_waiting, false, true)

extern "C" __global__ void post_and_flush(rdma::Queue q, rdma::Remote dst, Buffer src, unsigned rounds, Tally* tally) {
    size_t at = begin_posting(tally);
    for (unsigned round = 0; round < rounds; ++round) q.put(dst + at, src + at, kMessageBytes);
    __syncthreads();
    if (threadIdx.x == 0 && q.flush() == Status::ok) atomicMax(&tally->end, (unsigned long long)platform::now_ns());
}
