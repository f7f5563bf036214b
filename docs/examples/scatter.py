"""Sixty-four threads each put one chunk of a buffer, and wait for it."""

import numpy

import gpunetio

SOURCE = r"""
#include <gpunetio/rdma.cuh>
using namespace gpunetio;

extern "C" __global__ void scatter(rdma::Queue q, rdma::Remote dst, Buffer src, size_t chunk) {
    size_t at = chunk * (blockIdx.x * blockDim.x + threadIdx.x);
    q.wait(q.put(dst + at, src + at, chunk));      // if it fails, the host raises the decoded error
}
"""

with gpunetio.open("rdma") as dev:
    src, dst = dev.alloc(4096, "uint8"), dev.alloc(4096, "uint8")
    src.write(numpy.random.default_rng().integers(256, size=4096, dtype="uint8"))
    a, b = dev.queue(), dev.queue()
    a.connect(b.address)  # addresses and descriptors are bytes: send them any way you like
    b.connect(a.address)
    module = gpunetio.compile(SOURCE, dev)
    module.scatter((1,), (64,), (a, dev.attach(dst.descriptor), src, 64)).wait()
    assert (dst.read() == src.read()).all()
    print(f"4,096 bytes arrived through {dev.info.driver}, on the {dev.info.executor} executor")
