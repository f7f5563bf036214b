"""Moves data on an executor that calls host memory "gpu", so that the double takes rings that lie there.
Prints what was chosen. Usage: transfer.py ARCHITECTURE [unmappable]"""

import json
import sys

import numpy

import gpunetio
from gpunetio.executors import choice
from gpunetio.executors.cpu.executor import CpuExecutor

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


class PretendGpu(CpuExecutor):
    own_memory = "gpu"
    architecture = int(sys.argv[1])

    def allocate(self, nbytes, kind):
        memory = super().allocate(nbytes, "host")
        memory.kind = kind
        return memory

    def map_registers(self, address, nbytes):
        if "unmappable" in sys.argv:
            raise gpunetio.Unavailable("The page cannot be mapped. Set PeerMappingOverride.")
        return super().map_registers(address, nbytes)


executor = PretendGpu()
choice.cpu_executor = lambda: executor
with gpunetio.open("rdma", executor="cpu") as dev:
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
