"""`gpunetio bench pages-memory`: what a server keeps after many requests and connections, and what a link takes."""

import contextlib
import gc
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy

import gpunetio
from gpunetio_benchmarks.harness import Benchmark, Row, Session, verify

SHAPE = 4096, 512
REQUESTS, CONNECTIONS, HELD = 10_000, 1000, 300
UNITS = {"host memory": "KiB", "GPU memory": "KiB", "file descriptors": "", "threads": ""}


def _usage(device: gpunetio.Device) -> numpy.ndarray:
    gc.collect()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    free, total = (0, 0) if device.info.gpu is None else device.xp.cuda.runtime.memGetInfo()
    counts = [len(os.listdir(f"/proc/self/{folder}")) for folder in ("fd", "task")]
    return numpy.array([resident >> 10, total - free >> 10, *counts])


def _growth(device: gpunetio.Device, series: str, step: Callable[[int], object], count: int) -> Iterator[Row]:
    for number in range(max(count // 10, 1)):
        step(number)
    before, start = _usage(device), time.perf_counter()
    for number in range(count):
        step(number)
    series, each = f"{count:,} {series}", (time.perf_counter() - start) / count * 1e3
    for (case, unit), grown in zip(UNITS.items(), _usage(device) - before, strict=True):
        yield Row(f"growth of {case}", float(grown), unit, series=series)
    yield Row("time for each", each, "ms", series=series)


def _run(session: Session) -> Iterator[Row]:
    random = numpy.random.default_rng(0)
    with gpunetio.open("rdma", also=["dma"], **session.where) as device, contextlib.ExitStack() as held:
        ours, theirs = device.alloc(SHAPE, "uint64"), device.alloc(SHAPE, "uint64")
        for pool in (ours, theirs):
            pool.write(1)  # so that all of it is resident

        def join(stack: contextlib.ExitStack) -> list[gpunetio.Link]:
            ends = [stack.enter_context(gpunetio.Link(device, {"k": pool})) for pool in (ours, theirs)]
            for link, other in (ends, ends[::-1]):
                link.connect(other.address)
                link.fileno()
            return ends

        def request(number: int, link: gpunetio.Link, other: gpunetio.Link) -> None:
            pages, notice = random.permutation(SHAPE[0])[: random.integers(256)], b"request %d" % number
            link.put_pages(pages, pages, notice=notice, background=True, timeout=60).wait()
            verify("notice", other.notices(), [notice])

        def visit(number: int) -> None:
            with contextlib.ExitStack() as stack:
                request(number, *join(stack))

        ends, scale = join(held), 100 if session.quick else 1
        yield from _growth(device, "requests", lambda number: request(number, *ends), REQUESTS // scale)
        yield from _growth(device, "connections made and closed", visit, CONNECTIONS // scale)
        yield from _growth(device, "connections held", lambda number: request(number, *join(held)), HELD // scale)


BENCHMARK = Benchmark(
    "pages-memory",
    "How the process grows over 10,000 requests, 1,000 connections made and closed, and 300 held open, each after a "
    "tenth as many to warm up. Both ends of each connection are in this process.",
    "none",
    _run,
)
