"""dma-files."""

import contextlib
import importlib.util
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy

import gpunetio
from gpunetio.backend.dma import Engine
from gpunetio_benchmarks.baselines import Cuda, gpu_address
from gpunetio_benchmarks.dma.copies import SOURCE, gigabytes_a_second, open_local
from gpunetio_benchmarks.harness import (
    Benchmark,
    Row,
    Session,
    not_run,
)
from gpunetio_benchmarks.rig import MIB, Rig, Words, distinct_words, shuffled, verify_and_clear

RANDOM_BYTES = 64 << 10
PINNED_BYTES = 32 * MIB
CHUNKS = (MIB, 8 * MIB)  # of the baseline's reads in sequence; it gets the better
KVIKIO_THREADS = 4, 12


def _read_and_copy(
    device: gpunetio.Device, path: Path, pinned: gpunetio.Buffer, dst: gpunetio.Buffer, pages: Words, size: int
) -> float:
    """Each copy runs while the next read does. It waits only when the pinned memory comes round."""
    from cuda.bindings import driver

    cuda, room = Cuda(device), numpy.from_dlpack(pinned).view("uint8").data
    slots = [(room[at : at + size], gpu_address(pinned) + at) for at in range(0, len(room), size)]
    target, stream = gpu_address(dst), driver.CUstream(cuda.stream)
    with path.open("rb", buffering=0) as file:
        start = time.perf_counter()
        for number, page in enumerate(pages.tolist()):
            if not number % len(slots):
                driver.cuStreamSynchronize(stream)
            slot, source = slots[number % len(slots)]
            file.seek(page * size)
            file.readinto(slot)
            driver.cuMemcpyAsync(target + number * size, source, size, stream)
        driver.cuStreamSynchronize(stream)
        return time.perf_counter() - start


def _read_by_kvikio(path: Path, dst: gpunetio.Buffer, pages: Words, threads: int) -> float:
    """Through the page cache, as ours are. Its pool's threads share the reads."""
    os.environ["KVIKIO_COMPAT_MODE"] = "ON"  # or it starts cuFile
    kvikio, defaults = map(importlib.import_module, ("kvikio", "kvikio.defaults"))
    defaults.set("auto_direct_io_read", False)
    if defaults.get("num_threads") != threads:
        defaults.set("num_threads", threads)
    rows = list(dst.array.reshape(pages.size, -1))
    with kvikio.CuFile(path) as file:
        start = time.perf_counter()
        reads = [
            file.pread(row, RANDOM_BYTES, page * RANDOM_BYTES) for row, page in zip(rows, pages.tolist(), strict=True)
        ]
        for read in reads:
            read.get()
        return time.perf_counter() - start


def _from_python(
    session: Session, file: gpunetio.dma.File, path: Path, pinned: gpunetio.Buffer, words: Words
) -> Iterator[Row]:
    device, pages = file.device, shuffled(words.nbytes // RANDOM_BYTES)
    assert isinstance(device, gpunetio.dma.Device)
    queue, dst = device.queue(), device.alloc((pages.size, RANDOM_BYTES // 8), "uint64")
    expected, lists = words.reshape(dst.shape)[pages], (numpy.arange(pages.size), pages.astype("int64"))

    def ours() -> float:
        start = time.perf_counter()
        queue.read_pages(dst, file, *lists).wait()
        return time.perf_counter() - start

    def rate(seconds: Callable[..., float], *arguments: object) -> float:
        side = gigabytes_a_second(words.nbytes, seconds, *arguments)
        return session.measure({"": side}, lambda _: verify_and_clear(dst, expected))[""]

    case, value = "read_pages from Python", rate(ours)
    usual = rate(_read_and_copy, device, path, pinned, dst, pages, RANDOM_BYTES) if session.on_gpu else None
    yield Row(case, value, "GB/s", baseline=usual, against="readinto", note="readinto")
    if session.on_gpu and importlib.util.find_spec("kvikio"):
        rates = {threads: rate(_read_by_kvikio, path, dst, pages, threads) for threads in KVIKIO_THREADS}
        note = "kvikio: " + ", ".join(f"{theirs:.2f} with {threads} threads" for threads, theirs in rates.items())
        yield Row(case, value, "GB/s", baseline=max(rates.values()), against="kvikio", note=note)
    else:
        yield not_run("It needs a GPU, and pip install kvikio-cu13.", "kvikio")


def _run(session: Session) -> Iterator[Row]:
    nbytes = session.scaled(512 * MIB, least=max(CHUNKS))
    words = distinct_words(nbytes)
    with contextlib.ExitStack() as stack:
        try:
            path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gpunetio-bench-")), "cached")
            words.tofile(path)
        except OSError as error:
            yield not_run(f"No file could be written: {error}. Set TMPDIR to a larger disk.")
            return
        device = stack.enter_context(open_local(session))
        rig, file = Rig(session, device, SOURCE), device.file(path)
        dst, pinned = rig.own(words.size), rig.host(PINNED_BYTES // 8)
        note = f"route {file.route}, up to {device.info.limits['threads']} threads"

        def row(case: str, engine: Engine, size: int, pages: Words, usual: dict[int, Words]) -> Row:
            grid = (16, 256) if engine == "auto" and session.on_gpu else (1, 32)
            queue = device.queue(engine=engine)
            arguments = rig.kernels.read_pages, grid, queue, dst, file, rig.own(pages), pages.size, size
            sides = {"gpunetio": gigabytes_a_second(nbytes, rig.seconds, *arguments)}
            for chunk, order in usual.items() if session.on_gpu else ():
                sides[f"{chunk} B"] = gigabytes_a_second(
                    nbytes, _read_and_copy, device, path, pinned, dst, order, chunk
                )
            expected = words.reshape(pages.size, -1)[pages]
            rates = session.measure(sides, lambda _: verify_and_clear(dst, expected))
            return Row(case, rates.pop("gpunetio"), "GB/s", baseline=max(rates.values(), default=None), note=note)

        in_order = {size: numpy.arange(nbytes // size, dtype="uint64") for size in CHUNKS}
        yield row("in sequence, copy engine", "copy", nbytes, numpy.zeros(1, "uint64"), in_order)
        scattered = shuffled(nbytes // RANDOM_BYTES)
        yield row("random 64 KiB reads, copy engine", "copy", RANDOM_BYTES, scattered, {RANDOM_BYTES: scattered})
        yield row("random 64 KiB reads, many threads", "auto", RANDOM_BYTES, scattered, {RANDOM_BYTES: scattered})
        yield from _from_python(session, file, path, pinned, words)


BENCHMARK = Benchmark(
    "dma-files",
    "A kernel reads a cached file of 512 MiB into GPU memory: in one post, and in 64 KiB pages in random order. "
    "Then one read_pages from Python moves those pages.",
    "Python's readinto pinned memory, then cudaMemcpyAsync, which overlaps the next read; and kvikio",
    _run,
    runs_on="dma/local",
)
