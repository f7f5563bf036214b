"""Moves data on an executor that calls host memory "gpu", so that the double takes rings that lie there.
Prints what was chosen. Its arguments are the GPU's architecture and, optionally, "unmappable"."""

import json
import sys

import numpy

import gpunetio

from ..cards import gpu

SOURCE = r"""
#include <gpunetio/rdma.cuh>
using namespace gpunetio;

extern "C" __global__ void there_and_back(rdma::Queue q, rdma::Remote far, Buffer out, Buffer back) {
    for (size_t at = 8 * threadIdx.x; at < out.size(); at += 8 * blockDim.x) {
        q.put(far + at, out + at, 8);
        q.wait(q.get(back + at, far + at, 8));
    }
}
"""


stand_in = gpu(architecture=int(sys.argv[1]), maps_registers="unmappable" not in sys.argv, exports=False)
with stand_in, gpunetio.open("rdma", executor="cpu") as dev:
    out, far, back = (dev.alloc(256, "uint64") for _ in range(3))
    a, b = dev.queue(64), dev.queue(64)
    for seed in range(2):
        out.write(numpy.random.default_rng(seed).bytes(out.nbytes))
        a.connect(b.address)
        b.connect(a.address)
        gpunetio.compile(SOURCE, dev).there_and_back(1, 32, (a, dev.attach(far.descriptor), out, back)).wait()
        assert out.read().tolist() == far.read().tolist() == back.read().tolist()
        a.reset()
        b.reset()
    print(json.dumps({"driver": dev.info.driver, "memory": out.memory, **dev.info.details}))
