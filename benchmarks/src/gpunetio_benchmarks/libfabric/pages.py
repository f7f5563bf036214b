"""`gpunetio bench libfabric-pages`: scattered pages between two processes, beside one post of the same bytes."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator

import numpy

import gpunetio
from gpunetio import rdma
from gpunetio_benchmarks.child import Child
from gpunetio_benchmarks.harness import Benchmark, Row, Session, not_run
from gpunetio_benchmarks.libfabric.writes import LOOPBACK, on_loopback
from gpunetio_benchmarks.pages.pool import milliseconds, numbered, scattered, verify_moved
from gpunetio_benchmarks.rig import Words

PAGE_BYTES, REPEATS = 4096, 15
COUNTS = 2000, 20000
SPIN = "import os\nparent = os.getppid()\nprint(flush=True)\nwhile os.getppid() == parent: sum(range(10000))"


def _link(device: rdma.Device, count: int) -> tuple[gpunetio.Link, Words]:
    """The same memory, as pages and as one."""
    pool = numpy.zeros((count, PAGE_BYTES // 8), numpy.uint64)
    return gpunetio.Link(device, {"pages": pool, "whole": pool.reshape(1, -1)}, p2p=False), pool


def serve(count: int) -> None:
    """The other process. After each line that it reads, it prints its pool and fills it anew."""
    with gpunetio.open("rdma", backend="libfabric", nic="lo", executor="cpu", backends={"libfabric": LOOPBACK}) as dev:
        link, pool = _link(dev, count)
        link.connect(input().encode())
        print(link.address.decode(), flush=True)
        for _ in sys.stdin:
            arrived, pool[:] = pool.tobytes(), numbered(numpy, pool.shape, 1)
            sys.stdout.buffer.write(arrived)
            sys.stdout.flush()


@contextlib.contextmanager
def _spinning(processes: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for child in [Child(stack, SPIN) for _ in range(processes)]:
            child.read()
        yield


def _rows(session: Session, device: rdma.Device, count: int) -> Iterator[Row]:
    in_order = numpy.arange(count, dtype="int32")
    lists = {"pages": scattered(count, count), "whole": (in_order[:1], in_order[:1])}
    with contextlib.ExitStack() as stack:
        peer, (link, pool) = Child(stack, f"from {__name__} import serve; serve({count})"), _link(device, count)
        peer.tell(stack.enter_context(link).address)
        link.connect(peer.read().strip())

        def refill() -> list[Words]:
            """Gives what both pools held."""
            peer.tell(b"")
            held = [pool.copy(), numpy.frombuffer(peer.read(pool.nbytes), numpy.uint64).reshape(pool.shape)]
            pool[:] = numbered(numpy, pool.shape, 0)
            return held

        def row(verb: str, load: str) -> Row:
            move, target = (link.put_pages, 1) if verb == "put" else (link.get_pages, 0)

            def rate(name: str) -> float:
                return pool.nbytes / milliseconds(lambda: move(*lists[name], names=[name]).wait())() / 1e6

            def check(name: str) -> None:
                moved = lists[name] if name == "pages" else (in_order, in_order)
                verify_moved(numpy, refill()[target], target, 1 - target, *moved)

            refill()
            rates = session.measure({name: functools.partial(rate, name) for name in lists}, check, REPEATS)
            return Row(f"{count:,} pages", rates["pages"], "GB/s", baseline=rates["whole"], series=f"{verb}, {load}")

        for load, processes in (("idle", 0), ("busy", len(os.sched_getaffinity(0)))):
            with _spinning(processes):
                rows = [row(verb, load) for verb in ("put", "get")]
            yield from rows


def _run(session: Session) -> Iterator[Row]:
    try:
        with gpunetio.open("rdma", **on_loopback(session)) as device:
            for count in COUNTS[:1] if session.quick else COUNTS:
                yield from _rows(session, device, count)
    except gpunetio.Unavailable as error:
        yield not_run(error)


BENCHMARK = Benchmark(
    "libfabric-pages",
    "Pages of 4 KiB, shuffled at both ends, between two processes' host memory over libfabric's tcp provider on "
    "loopback. A link moves them, from a call until it has ended. When busy, a process spins for each core.",
    "one put or get of the same bytes, on the same link",
    _run,
    runs_on="libfabric/tcp",
)
