"""`gpunetio bench pages-host`: copy_pages between pinned memory and the GPU, beside SGLang's kernels."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy

import gpunetio
from gpunetio_benchmarks.baselines import Cuda, gpu_address
from gpunetio_benchmarks.dma.copies import WHOLE, open_local
from gpunetio_benchmarks.harness import Benchmark, Row, Session, not_run
from gpunetio_benchmarks.pages.pool import Indices, milliseconds, numbered, scattered, verify_moved
from gpunetio_benchmarks.teams.sides import builds

PAGE_BYTES, PAGES, COUNT = 4096, 1 << 17, 1 << 16
OURS, COPY = "gpunetio", "one large copy"
KERNELS = {
    "SGLang, by registers on 2 SMs": "by_registers",
    "SGLang, by TMA on 2 SMs": "by_tma_on_2",
    "SGLang, by TMA on 4 SMs": "by_tma_on_4",
}


def build_sglang(capability: int) -> builds.Build:
    remedy = "pip install --no-deps sglang==1.0.1 apache-tvm-ffi"
    theirs = builds.installed("sglang/kernels/jit/csrc/kvcacheio/hicache.cuh", remedy)
    folders = theirs.parents[1], theirs.parents[2] / "include", builds.installed("tvm_ffi/include", remedy)
    options = [*(f"-I{folder}" for folder in folders), f"-DSGL_CUDA_ARCH={capability}0", "--expt-relaxed-constexpr"]
    return builds.Build(Path(__file__).with_name("sglang.cu"), f"sm_{capability}a", 0, [*options, "-std=c++20"], theirs)


def _sglang(xp: Any) -> dict[str, Callable[..., None]]:
    with contextlib.closing(build_sglang(int(xp.cuda.Device().compute_capability))) as building:
        library = ctypes.CDLL(str(building.wait()))

    def move(function: Any, dst: int, src: int, to: Indices, source: Indices) -> None:
        lists = xp.asarray(to), xp.asarray(source)
        pointers = map(ctypes.c_void_p, (dst, src, lists[0].data.ptr, lists[1].data.ptr))
        if error := function(*pointers, to.size, ctypes.c_void_p(xp.cuda.get_current_stream().ptr)):
            raise gpunetio.KernelError(f"The baseline failed with CUDA error {error}.")

    return {name: functools.partial(move, library[symbol]) for name, symbol in KERNELS.items()}


def _run(session: Session) -> Iterator[Row]:
    shape, count = (session.scaled(PAGES), PAGE_BYTES // 8), session.scaled(COUNT)
    lists, in_order = scattered(shape[0], count), numpy.arange(count, dtype="int32")
    with open_local(session) as device:
        xp, queue = device.xp, device.queue()
        pools = [device.alloc(shape, "uint64", memory=memory) for memory in (session.own_memory, "host")]
        try:
            theirs = _sglang(xp) if session.on_gpu else {}
        except gpunetio.Unavailable as error:
            theirs = {}
            yield not_run(error, "SGLang")

        def fill(dst: gpunetio.Buffer, src: gpunetio.Buffer) -> None:
            for owner, pool in enumerate((dst, src)):
                pool.array[...] = numbered(xp, shape, owner)
            pool.read()  # which waits for those

        def rows(case: str, dst: gpunetio.Buffer, src: gpunetio.Buffer) -> Iterator[Row]:
            def check(name: str) -> None:
                verify_moved(xp, dst.array, 0, 1, *((in_order, in_order) if name == COPY else lists))
                fill(dst, src)

            sides = {OURS: milliseconds(lambda: queue.copy_pages(dst, src, *lists).wait())}
            sides |= {name: milliseconds(move, *map(gpu_address, (dst, src)), *lists) for name, move in theirs.items()}
            if session.on_gpu:
                sides[COPY] = milliseconds(Cuda(device).copy_seconds, dst, src, WHOLE, count * PAGE_BYTES)
            fill(dst, src)
            rates = {name: lambda side=side: count * PAGE_BYTES / side() / 1e6 for name, side in sides.items()}
            found = session.measure(rates, check, 11)
            ours = found.pop(OURS)
            for name in found or [""]:
                yield Row(case, ours, "GB/s", baseline=found.get(name), against=name, note=name)

        yield from rows("to the GPU", *pools)
        yield from rows("from the GPU", *pools[::-1])


BENCHMARK = Benchmark(
    "pages-host",
    "copy_pages of 65,536 random pages of 4 KiB between pinned host memory and the GPU, from a call with "
    "indices on the host until it has ended.",
    "SGLang's kernels for its host cache, after copying the indices to the GPU; and one cudaMemcpyAsync",
    _run,
    runs_on="dma/local",
)
