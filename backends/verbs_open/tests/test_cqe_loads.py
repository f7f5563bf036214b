"""A poller's CQE loads share one trip over the bus, however the assembler allots its registers."""

import importlib.metadata
import re
import subprocess
from pathlib import Path

import pytest

import gpunetio
from gpunetio._core.kernels.compile import make_program

SOURCE = r"""
#include <gpunetio/rdma.cuh>
using namespace gpunetio;

__device__ __forceinline__ void post(Span<rdma::Queue> queues, rdma::Remote dst, Buffer src, unsigned rounds) {
    const rdma::Queue q = queues[blockIdx.x];
    for (unsigned round = 0; round < rounds; ++round) q.put(dst + 64 * threadIdx.x, src + 64 * threadIdx.x, 64);
    q.wait(q.recv(src, 64));
}
#define KERNEL(name, bounds) \
    extern "C" __global__ void bounds name(Span<rdma::Queue> q, rdma::Remote d, Buffer s, int n) { post(q, d, s, n); }
KERNEL(unbounded, )
KERNEL(within_96, __maxnreg__(96))
KERNEL(within_64, __maxnreg__(64))
"""


def most_loads_in_flight(function):
    """A load has returned once an instruction names its register."""
    most, pending = 0, set()
    for line in function.splitlines():
        registers = re.findall(r"\bR\d+", line)
        if pending.intersection(registers):
            pending.clear()
        if "LDG.E.STRONG.SYS" in line:
            pending.add(registers[0])
        most = max(most, len(pending))
    return most


@pytest.mark.slow
def test_six_cqes_are_loaded_before_any_is_used(tmp_path, missing_tool):
    try:
        files = importlib.metadata.files("nvidia-cuda-nvdisasm")
    except importlib.metadata.PackageNotFoundError:
        missing_tool("pip install --group nvrtc --group builds")
    from gpunetio._runtime.cuda.nvrtc import Nvrtc

    (nvdisasm,) = (file.locate() for file in files if file.name == "nvdisasm")
    program = make_program(SOURCE, tuple(map(Path, gpunetio.include_dirs())), {}, ())
    cubin = tmp_path / "kernels.cubin"
    cubin.write_bytes(Nvrtc("sm_90")._compile(program, program.source, program.flags()).cubin)
    listing = subprocess.check_output([nvdisasm, "-c", cubin], text=True)
    pollers = dict(re.findall(r"^(\$\S*reap_many\S*):$(.*?)^\s*\.type", listing, re.MULTILINE | re.DOTALL))
    assert len(pollers) == 6  # each kernel's, for sends and for receives
    assert {name: most_loads_in_flight(code) for name, code in pollers.items()} == dict.fromkeys(pollers, 6)
