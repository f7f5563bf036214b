"""The baseline: TensorRT-LLM's one-sided MoE kernels, built from the flashinfer wheel."""

import contextlib
import ctypes
import functools
import itertools
from pathlib import Path
from typing import Any

import numpy

import gpunetio
from gpunetio_benchmarks.moe.batch import Batch
from gpunetio_benchmarks.moe.ranks import Step
from gpunetio_benchmarks.teams.sides import builds

SOURCE = Path(__file__).with_suffix(".cu")
KERNELS = "flashinfer/data/csrc/nv_internal/tensorrt_llm/kernels/moe/communication/moeAlltoAllKernels.cu"
BLOCKS_ON_AN_SM = 4, 6  # of the two kernels that group and ungroup


def build(architecture: str) -> builds.Build:
    theirs = builds.installed(KERNELS, "pip install --no-deps flashinfer-python==0.7.8")
    internal, data = theirs.parents[4], theirs.parents[6]
    folders = internal, internal / "include", data / "include", data / "cutlass/include", data / "spdlog/include"
    options = [
        str(internal / f"cpp/common/{name}.cpp") for name in ("envUtils", "tllmException", "logger", "stringUtils")
    ]
    options += [*(f"-I{folder}" for folder in folders), "-DENABLE_BF16", "-DNDEBUG", "--expt-relaxed-constexpr"]
    return builds.Build(SOURCE, architecture, 0, options, theirs)


class TensorRtLlm:
    def __init__(self, xp: Any) -> None:
        self._xp = xp
        with contextlib.closing(build(f"sm_{xp.cuda.Device().compute_capability}")) as building:
            self._library = ctypes.CDLL(str(building.wait()))
        self._library.load_kernels()
        self._library.exchange.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_int] * 2 + [ctypes.c_void_p]

    def fits(self, ranks: int, tokens: int) -> bool:
        """Else some ranks' waiting blocks could fill the GPU, and keep out those that they wait for."""
        return bool(ranks * tokens <= self._library.resident_combine_blocks())

    def forms(self, batch: Batch) -> dict[str, Step]:
        memory = [self._allocate(batch, rank) for rank in range(batch.ranks)]
        table = numpy.array([[array.data.ptr for array in arrays] for arrays in memory], numpy.uint64)
        share = self._xp.cuda.Device().attributes["MultiProcessorCount"] / batch.ranks

        def step(sizes: Any, starts_early: bool, rank: int, stream: Any, kept: object = memory) -> None:
            if self._library.exchange(table.ctypes.data, sizes.ctypes.data, rank, starts_early, stream.ptr):
                raise gpunetio.Error("TensorRT-LLM's kernels did not start.")

        forms: dict[str, Step] = {}
        for starts_early, blocks in itertools.product((True, False), BLOCKS_ON_AN_SM):
            sizes = batch.ranks, batch.tokens, batch.model.hidden, batch.model.experts, blocks * share
            name = f"{'with' if starts_early else 'without'} early launches, {blocks} blocks an SM"
            forms[name] = functools.partial(step, numpy.array(sizes, numpy.int32), starts_early)
        return forms

    def _allocate(self, batch: Batch, rank: int) -> list[Any]:
        """In the order of a Rank in tensorrt_llm.cu."""
        xp, slots, top_k = self._xp, batch.ranks * batch.tokens, batch.model.top_k
        received = xp.zeros(slots * batch.row_bytes, "uint8")
        grouped = xp.zeros(batch.local_experts * received.size, "uint8")
        words = [*[slots * top_k] * 3, batch.local_experts, *[batch.tokens * top_k] * 2, *[2 * batch.ranks] * 5]
        given = batch.x[rank], batch.ids[rank], batch.weights[rank], batch.out[rank]
        return [*given, received, xp.zeros_like(received), grouped, *(xp.zeros(n, "int32") for n in words)]
