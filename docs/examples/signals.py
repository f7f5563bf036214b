"""A producer kernel streams rounds of data to a consumer kernel, which adds them up as they arrive."""

import gpunetio

SOURCE = r"""
#include <gpunetio/rdma.cuh>
using namespace gpunetio;

// Each round has a slot of its own in the peer's inbox. The signal counts the rounds that have landed.
extern "C" __global__ void produce(rdma::Queue q, rdma::Remote inbox, Buffer outbox, rdma::RemoteSignal landed,
                                   int rounds) {
    size_t slot = blockDim.x * sizeof(int);
    for (int round = 0; round < rounds; ++round) {
        outbox.ptr<int>()[round * blockDim.x + threadIdx.x] = round + threadIdx.x;
        __syncthreads();                           // thread 0 posts what the whole block wrote
        if (threadIdx.x == 0) q.put_signal(inbox + round * slot, outbox + round * slot, slot, landed);
    }
    if (threadIdx.x == 0) q.flush();               // a kernel's end is not its posts' completion
}

extern "C" __global__ void consume(rdma::Queue q, const int* inbox, Signal landed, int rounds, int* sums) {
    for (int round = 0; round < rounds; ++round) {
        if (q.wait_signal(landed, round + 1) != Status::ok) return;
        sums[threadIdx.x] += inbox[round * blockDim.x + threadIdx.x];
    }
}
"""
ROUNDS, THREADS = 100, 64

with gpunetio.open("rdma") as dev:
    outbox, inbox = dev.alloc((ROUNDS, THREADS), "int32"), dev.alloc((ROUNDS, THREADS), "int32")
    sums, landed = dev.alloc(THREADS, "int32"), dev.signals(1)
    a, b = dev.queue(), dev.queue()
    a.connect(b.address)
    b.connect(a.address)
    module = gpunetio.compile(SOURCE, dev)

    # Kernels that wait for each other need a stream each.
    consumer = module.consume(1, THREADS, (b, inbox, landed, ROUNDS, sums), stream=dev.stream())
    remote_inbox, remote_landed = dev.attach(inbox.descriptor), dev.attach(landed.descriptor)
    module.produce(1, THREADS, (a, remote_inbox, outbox, remote_landed, ROUNDS), stream=dev.stream()).wait()
    consumer.wait()

    assert sums.read().tolist() == [sum(range(ROUNDS)) + ROUNDS * thread for thread in range(THREADS)]
    print(f"{ROUNDS} rounds arrived in order")
