"""Tests a kernel's failure path with an injected fault, then recovers the queue."""

import gpunetio

SOURCE = r"""
#include <gpunetio/rdma.cuh>
using namespace gpunetio;

extern "C" __global__ void count_puts(rdma::Queue q, rdma::Remote dst, int wanted, int* done) {
    for (*done = 0; *done < wanted; ++*done)
        if (q.wait(q.put_value(dst, *done)) != Status::ok) return;
}
"""

with gpunetio.open("rdma", require=["fault_injection"]) as dev:
    dst, done = dev.alloc(1, "int32"), dev.alloc(1, "int32")
    a, b = dev.queue(), dev.queue()
    a.connect(b.address)
    b.connect(a.address)
    count_puts = gpunetio.compile(SOURCE, dev).count_puts
    arguments = (a, dev.attach(dst.descriptor), 10, done)

    a.inject(error="retries_exceeded", after=3)
    try:
        count_puts(1, 1, arguments).wait()
    except gpunetio.QueueError as error:
        print(error)
    assert done.read()[0] == 3

    a.reset()
    b.reset()
    a.connect(b.address)
    b.connect(a.address)
    count_puts(1, 1, arguments).wait()
    assert done.read()[0] == 10
