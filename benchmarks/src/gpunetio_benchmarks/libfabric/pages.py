"""`gpunetio bench libfabric-pages`: scattered pages between two processes, beside one post of the same bytes."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy

import gpunetio
from gpunetio import rdma
from gpunetio_benchmarks.child import Child
from gpunetio_benchmarks.harness import Benchmark, Row, Session, not_run, verify
from gpunetio_benchmarks.libfabric.writes import LOOPBACK, on_loopback
from gpunetio_benchmarks.rig import Rig, Words, distinct_words, verify_and_clear

PAGE_BYTES, THREADS, REPEATS = 4096, 32, 9
COUNTS = 1000, 2000, 20000  # the first fits a queue of the default depth
SPIN = "import os\nparent = os.getppid()\nprint(flush=True)\nwhile os.getppid() == parent: sum(range(10000))"


def serve(nbytes: int) -> None:
    """The other process. After each line that it reads, it prints its target's bytes and clears them."""
    with gpunetio.open("rdma", backend="libfabric", nic="lo", executor="cpu", backends={"libfabric": LOOPBACK}) as dev:
        queue, source, target = dev.queue(), dev.alloc(nbytes // 8, "uint64"), dev.alloc(nbytes // 8, "uint64")
        source.write(distinct_words(nbytes))
        queue.connect(input().encode())
        print(queue.address.decode(), source.descriptor.decode(), target.descriptor.decode(), sep="\n", flush=True)
        for _ in sys.stdin:
            arrived = target.read().tobytes()
            target.write(0)
            sys.stdout.buffer.write(arrived)
            sys.stdout.flush()


@contextlib.contextmanager
def _spinning(processes: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for child in [Child(stack, SPIN) for _ in range(processes)]:
            child.read()
        yield


def _rows(session: Session, device: rdma.Device, rig: Rig, count: int) -> Iterator[Row]:
    nbytes = count * PAGE_BYTES
    words, random = distinct_words(nbytes), numpy.random.default_rng(0)
    sources, targets = (random.permutation(count).astype(numpy.uint64) for _ in range(2))
    scattered = numpy.empty_like(words)
    scattered.reshape(count, -1)[targets] = words.reshape(count, -1)[sources]
    expected: dict[str, Words] = {"pages": scattered, "whole": words}

    with contextlib.ExitStack() as stack:
        peer = Child(stack, f"from {__name__} import serve; serve({nbytes})")
        queue = stack.enter_context(device.queue())
        peer.tell(queue.address)
        queue.connect(peer.read().strip())
        their_source, their_target = (device.attach(peer.read().strip()) for _ in range(2))
        source, target, nanoseconds = rig.host(words), rig.host(words.size), rig.host(1)
        pages = rig.own(sources), rig.own(targets), count, PAGE_BYTES
        whole = rig.own(1), rig.own(1), 1, nbytes

        def row(verb: str, load: str) -> Row:
            ends = (their_source, target, True) if verb == "get" else (their_target, source, False)

            def rate(posts: tuple[object, ...]) -> float:
                rig.kernels.move_pages(1, THREADS, (queue, *ends, *posts, nanoseconds)).wait()
                return nbytes / int(nanoseconds.read()[0])

            def check(side: str) -> None:
                if verb == "get":
                    verify_and_clear(target, expected[side])
                else:
                    peer.tell(b"")
                    verify("word", numpy.frombuffer(peer.read(nbytes), numpy.uint64), expected[side])

            if verb == "get":
                target.write(0)
            else:
                peer.tell(b"")
                peer.read(nbytes)
            rates = session.measure({"pages": lambda: rate(pages), "whole": lambda: rate(whole)}, check, REPEATS)
            return Row(f"{count:,} pages", rates["pages"], "GB/s", baseline=rates["whole"], series=f"{verb}, {load}")

        for load, processes in (("idle", 0), ("busy", len(os.sched_getaffinity(0)))):
            with _spinning(processes):
                rows = [row(verb, load) for verb in ("put", "get")]
            yield from rows


def _run(session: Session) -> Iterator[Row]:
    try:
        with gpunetio.open("rdma", **on_loopback(session)) as device:
            rig = Rig(session, device, Path(__file__).with_name("pages.cu"))
            for count in COUNTS[1:2] if session.quick else COUNTS:
                yield from _rows(session, device, rig, count)
    except gpunetio.Unavailable as error:
        yield not_run(error)


BENCHMARK = Benchmark(
    "libfabric-pages",
    "Pages of 4 KiB, shuffled at both ends, between two processes' host memory over libfabric's tcp provider on "
    "loopback. One warp makes a deferred post for each, and flushes. When busy, a process spins for each core.",
    "one put or get of the same bytes, on the same queue",
    _run,
    runs_on="libfabric/tcp",
)
