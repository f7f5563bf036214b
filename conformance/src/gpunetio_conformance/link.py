"""Two connected ends. Tests reach the far one only through `End`, which knows its peer only by bytes.

Between two hosts an end's `dev` is a `RemoteDevice`, which has only what hosts/remote.py lists. A test that needs more
of the far end is marked `one_host`."""

import contextlib
import functools
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy
import pytest
from numpy.typing import ArrayLike, NDArray

import gpunetio
from gpunetio.rdma import Device, Queue
from gpunetio_conformance.hosts.remote import RemoteDevice, RemoteLauncher
from gpunetio_conformance.launcher import Launcher
from gpunetio_conformance.script import PATIENCE, Run
from gpunetio_conformance.steps import Step

Memory = Literal["auto", "gpu", "host"]

SHORT = 0.3  # seconds, for a deadline that is meant to pass
QUIET = 0.05  # seconds in which something that must not happen gets its chance
GIB = 1 << 30


def need_memory(nbytes: int) -> None:
    available = re.search(r"MemAvailable:\s+(\d+) kB", Path("/proc/meminfo").read_text())
    if available and int(available[1]) * 1024 < nbytes + GIB:
        pytest.skip(f"needs {nbytes // GIB + 1} GiB of free host memory")


def random_bytes(nbytes: int, seed: int) -> NDArray[numpy.uint8]:
    return numpy.random.default_rng(seed).integers(256, size=nbytes, dtype=numpy.uint8)


def assert_same(actual: ArrayLike, expected: ArrayLike, what: str) -> None:
    __tracebackhide__ = True
    got, wanted = numpy.ravel(actual), numpy.ravel(expected)
    if got.size != wanted.size:
        pytest.fail(f"{what}: expected {wanted.size} elements, got {got.size}.")
    if (wrong := numpy.flatnonzero(got != wanted)).size:
        there = slice(wrong[0], wrong[0] + 8)
        pytest.fail(
            f"{what}: {wrong.size} of {got.size} elements differ, from index {wrong[0]} to {wrong[-1]}. "
            f"From the first: expected {wanted[there].tolist()}, got {got[there].tolist()}."
        )


@contextlib.contextmanager
def promptly() -> Iterator[None]:
    """Tells a call that returns by itself from one that sat out a deadline."""
    start = time.monotonic()
    yield
    assert time.monotonic() - start < PATIENCE / 2


class End:
    """A device with a queue, signals and random memory. `before` is that memory as it started."""

    def __init__(
        self, dev: Device, seed: int, nbytes: int = 1 << 16, memory: Memory = "auto", **queue_options: Any
    ) -> None:
        self.dev = dev
        self.queue = dev.queue(**queue_options)
        self.memory = dev.alloc(nbytes, "uint8", memory=memory)
        self.signals = dev.signals(8, memory=memory)
        self.before = random_bytes(nbytes, seed)
        self.memory.write(self.before)
        self._launcher = RemoteLauncher(dev) if isinstance(dev, RemoteDevice) else Launcher(dev)

    @property
    def words(self) -> NDArray[numpy.uint64]:
        """`before`, as 64-bit words."""
        return self.before.view(numpy.uint64)

    def introduction(self) -> list[bytes]:
        return [self.queue.address, self.memory.descriptor, self.signals.descriptor]

    def meet(self, introduction: Sequence[bytes]) -> None:
        address, memory, signals = introduction
        self.queue.connect(address)
        self.peer_memory, self.peer_signals = self.dev.attach(memory), self.dev.attach(signals)

    def start(
        self,
        *steps: Step,
        blocks: int = 1,
        threads: int = 1,
        stream: object = None,
        queues: Sequence[Queue | None] | None = None,
        **instead: object,
    ) -> Run:
        """Launches a script. `instead` replaces `memory`, `peer_memory`, `signals` or `peer_signals`."""
        names = ("memory", "peer_memory", "signals", "peer_signals")
        handles = [instead.pop(name, getattr(self, name)) for name in names]
        assert not instead
        start = functools.partial(self._launcher.start, queues or [self.queue], handles, blocks, threads, stream)
        return Run(steps, blocks * threads, start)

    def run(self, *steps: Step, **keywords: Any) -> Run:
        """Runs a script in which every call must be ok."""
        return self.start(*steps, **keywords).succeeds()

    def expect(self, *changes: tuple[int, NDArray[Any]]) -> None:
        """Checks all of the memory: it is as it started, but for these offsets and contents."""
        __tracebackhide__ = True
        expected = self.before.copy()
        for offset, contents in changes:
            expected[offset : offset + contents.nbytes] = contents.reshape(-1).view(numpy.uint8)
        assert_same(self.memory.read(), expected, "The bytes in memory")

    def expect_signals(self, *values: int) -> None:
        """Checks the first signals, and that the rest are 0."""
        assert self.signals.read().tolist() == [*values, *[0] * (len(self.signals) - len(values))]


class Link:
    """Each end's kernels run on its own device's stream, so the two may wait for each other."""

    def __init__(
        self, near: Device, far: Device, *, memory: tuple[Memory, Memory] = ("auto", "auto"), **options: Any
    ) -> None:
        self.near = End(near, 1, memory=memory[0], **options)
        self.far = End(far, 2, memory=memory[1], **options)
        self.near.meet(self.far.introduction())
        self.far.meet(self.near.introduction())

    def more_queues(self, **options: Any) -> tuple[Queue, Queue]:
        """Another connected pair: the near queue, then the far one."""
        near, far = self.near.dev.queue(**options), self.far.dev.queue(**options)
        connect(near, far)
        return near, far

    def reconnect(self) -> None:
        self.near.queue.reset()
        self.far.queue.reset()
        connect(self.near.queue, self.far.queue)


def connect(one: Queue, other: Queue) -> None:
    one.connect(other.address)
    other.connect(one.address)


def word(value: int) -> NDArray[numpy.uint64]:
    return numpy.array([value % 2**64], numpy.uint64)


def failure(queue: gpunetio.Queue) -> str | None:
    """The status of the error that a queue keeps."""
    return queue.error.status if queue.error else None
