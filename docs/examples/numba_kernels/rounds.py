"""Kernels written in Python: one streams rounds of data to the other, which adds them up as they arrive."""

import numpy
from numba import cuda

import gpunetio
from gpunetio.numba import Status, handles

ROUNDS, THREADS = 100, 64
SLOT = THREADS * 4  # bytes of float32


@cuda.jit(extensions=[handles])
def produce(q, inbox, outbox, values, landed, rounds):
    for turn in range(rounds):
        values[turn, cuda.threadIdx.x] *= 2
        cuda.syncthreads()  # thread 0 posts what the whole block wrote
        if cuda.threadIdx.x == 0:
            q.put_signal(inbox + turn * SLOT, outbox + turn * SLOT, SLOT, landed)
    if cuda.threadIdx.x == 0:
        q.flush()  # a kernel's end is not its posts' completion


@cuda.jit(extensions=[handles])
def consume(q, values, landed, sums, rounds):
    for turn in range(rounds):
        if q.wait_signal(landed, turn + 1) != Status.ok:
            return
        sums[cuda.threadIdx.x] += values[turn, cuda.threadIdx.x]


def main():
    data = numpy.random.default_rng().random((ROUNDS, THREADS), "float32")
    with gpunetio.open("rdma", executor="cuda") as dev:
        outbox, inbox = dev.alloc(data.shape, "float32"), dev.alloc(data.shape, "float32")
        sums, landed = dev.alloc(THREADS, "float32"), dev.signals(1)
        outbox.write(data)
        remote_inbox, remote_landed = dev.attach(inbox.descriptor), dev.attach(landed.descriptor)
        a, b = dev.queue(), dev.queue()
        a.connect(b.address)
        b.connect(a.address)

        streams = dev.stream(), dev.stream()
        first, second = (cuda.external_stream(stream.ptr) for stream in streams)
        consumer, producer = consume[1, THREADS, first], produce[1, THREADS, second]
        for rounds in (0, ROUNDS):  # the first pass only loads the kernels, while neither waits
            consumer(b, inbox.array, landed, sums.array, rounds)
            producer(a, remote_inbox, outbox, outbox.array, remote_landed, rounds)
            first.synchronize()
            second.synchronize()
            dev.check()

        numpy.testing.assert_allclose(sums.read(), (2 * data).sum(axis=0), rtol=1e-5)
        print(f"{ROUNDS} rounds arrived, and their sums match NumPy's")


if __name__ == "__main__":
    main()
