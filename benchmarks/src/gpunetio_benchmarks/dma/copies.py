"""dma-gather, dma-large and dma-latency."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy

import gpunetio
from gpunetio.backend.dma import Engine
from gpunetio_benchmarks.baselines import Cuda
from gpunetio_benchmarks.harness import (
    PERCENTILES,
    Benchmark,
    Row,
    Session,
    percentiles,
)
from gpunetio_benchmarks.rig import MIB, Rig, distinct_words, shuffled, verify_and_clear

SOURCE = Path(__file__).with_name("dma.cu")
PAGE = 4096
BATCHES = (32, 128, 512)  # pages in each call of the baseline, which gets the best
WHOLE = numpy.zeros(1, numpy.uint64)  # as a list of pages


def open_local(session: Session) -> gpunetio.dma.Device:
    return gpunetio.open("dma", backend="dma", require=(), **session.where)


def gigabytes_a_second(nbytes: int, seconds: Callable[..., float], *arguments: object) -> Callable[[], float]:
    return lambda: nbytes / seconds(*arguments) / 1e9


def _gather(session: Session) -> Iterator[Row]:
    nbytes = session.scaled(256 * MIB)
    words, pages = distinct_words(nbytes), shuffled(nbytes // PAGE)
    gathered, few = words.reshape(pages.size, -1)[pages], pages[: pages.size // 8]
    with open_local(session) as device:
        rig = Rig(session, device, SOURCE)
        src, dst, table = rig.host(words), rig.own(words.size), rig.own(pages)

        def ours(engine: Engine, shape: tuple[int, int]) -> Callable[[], float]:
            arguments = device.queue(engine=engine), dst, src, table, pages.size, PAGE
            return gigabytes_a_second(nbytes, rig.seconds, rig.kernels.gather, shape, *arguments)

        sides = {"auto": ours("auto", (16, 256) if session.on_gpu else (1, 32)), "copy": ours("copy", (1, 32))}
        expected, batched = {"auto": gathered, "copy": gathered, "large": words}, {}
        if session.on_gpu:
            cuda = Cuda(device)
            sides["large"] = gigabytes_a_second(nbytes, cuda.copy_seconds, dst, src, WHOLE, nbytes)
            batched = {
                f"{batch} in a call": gigabytes_a_second(few.size * PAGE, cuda.copy_seconds, dst, src, few, PAGE, batch)
                for batch in ((1, *BATCHES) if cuda.native.copy_batch else (1,))
            }
        expected |= dict.fromkeys(batched, gathered[: few.size])
        rates = session.measure(sides | batched, lambda name: verify_and_clear(dst, expected[name]))
    best = max((rates[name] for name in batched), default=None)
    note = ", ".join(f"{rates[name]:.2f} with {name}" for name in batched)
    yield Row("by the threads", rates["auto"], "GB/s", baseline=rates.get("large"))
    yield Row("on the copy engine", rates["copy"], "GB/s", baseline=best, note=note)


def _large(session: Session) -> Iterator[Row]:
    nbytes = session.scaled(64 * MIB)
    words = distinct_words(nbytes)
    with open_local(session) as device:
        rig = Rig(session, device, SOURCE)

        def rows(series: str, dst: gpunetio.Buffer, src: gpunetio.Buffer, blocks: int) -> list[Row]:
            def ours(engine: Engine, shape: tuple[int, int]) -> Callable[[], float]:
                arguments = device.queue(engine=engine), dst, src
                return gigabytes_a_second(nbytes, rig.seconds, rig.kernels.copy_whole, shape, *arguments)

            grid = (blocks, 512) if session.on_gpu else (1, 32)
            sides = {"copy, one thread": ours("copy", (1, 1)), f"sm, {grid[0]} blocks": ours("sm", grid)}
            if session.on_gpu:
                sides["CUDA"] = gigabytes_a_second(nbytes, Cuda(device).copy_seconds, dst, src, WHOLE, nbytes)
            rates = session.measure(sides, lambda _: verify_and_clear(dst, words))
            baseline = rates.pop("CUDA", None)
            return [Row(case, rate, "GB/s", baseline=baseline, series=series) for case, rate in rates.items()]

        yield from rows("to the GPU", rig.own(words.size), rig.host(words), 32)
        yield from rows("from the GPU", rig.host(words.size), rig.own(words), 32)
        yield from rows("within it", rig.own(words.size), rig.own(words), 256)


def _latency(session: Session) -> Iterator[Row]:
    count, stride = session.scaled(20_000), 256
    words = distinct_words(count * stride)
    with open_local(session) as device:
        rig = Rig(session, device, SOURCE)
        src, dst, times = rig.host(words), rig.own(count * 8), rig.own(count)

        def ours(queue: gpunetio.dma.Queue) -> list[float]:
            rig.kernels.time_each(1, 1, (queue, dst, src, stride, count, times)).wait()
            return percentiles(times.read())

        sides: dict[str, Callable[[], list[float]]] = {
            "sm": functools.partial(ours, device.queue(engine="sm")),
            "copy": functools.partial(ours, device.queue(engine="copy")),
        }
        if session.on_gpu:
            cuda = Cuda(device)
            sides["CUDA"] = lambda: percentiles(cuda.copy_times(rig.kernels.empty, dst, src, count))
        copied = words.reshape(count, -1)[:, :8]
        found = session.measure_several(
            sides, lambda name: verify_and_clear(dst, copied[: 1 if name == "CUDA" else count])
        )
    usual = found.pop("CUDA", [None, None])
    for engine, figures in found.items():
        for case, value, baseline in zip(PERCENTILES, figures, usual, strict=True):
            yield Row(case, value, "us", baseline=baseline, series=engine)


BENCHMARKS = (
    Benchmark(
        "dma-gather",
        "Threads each post copies of 4 KiB pages, in random order, from pinned host memory to the GPU.",
        "one large copy; for the copy engine, the better of cudaMemcpyAsync for each page and cudaMemcpyBatchAsync",
        _gather,
        runs_on="dma/local",
    ),
    Benchmark(
        "dma-large",
        "One copy of 64 MiB, from its post to its completion.",
        "one cudaMemcpyAsync and a synchronise",
        _large,
        runs_on="dma/local",
    ),
    Benchmark(
        "dma-latency",
        "One thread copies 64 B from host memory to the GPU, and waits for its ticket.",
        "an empty launch, a cudaMemcpyAsync and a synchronise, from a native loop",
        _latency,
        runs_on="dma/local",
    ),
)
