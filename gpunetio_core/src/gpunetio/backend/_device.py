"""What a driver's device, queue and buffer have in every family. The core wraps them in the objects that users
hold, and by the time it calls them it has checked arguments, wire formats and lifetimes."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import ClassVar, Literal

from gpunetio._errors import Unavailable
from gpunetio._native import ffi, lib
from gpunetio._runtime.arrays import ArrayView
from gpunetio._runtime.executor import Executor, Memory, MemoryKind

Access = Literal["write", "read", "none"]
"""What peers may do to a buffer. `write` includes reads and atomics."""


@dataclass(frozen=True, kw_only=True)
class Fault:
    """The arguments of `queue.inject`."""

    error: str | None = None  #: the name of the error that an entry fails with
    delay: float = 0  #: seconds by which each entry is held back
    stall: bool = False  #: whether entries stop running
    after: int = 0  #: how many entries run first


@dataclass(frozen=True, kw_only=True)
class QueueRequest:
    """What a driver needs to make one queue."""

    executor: Executor  #: where kernels run
    depth: int  #: at least 1, at most limits["max_depth"]
    first_index: int  #: 0 unless the device has the capability "seeded_indices"
    report: int  #: the address of the queue's gpunetio_report, for native code
    memory: list[Memory] = field(default_factory=list, repr=False)  #: what `allocate` has given

    def allocate(self, nbytes: int, kind: MemoryKind | None = None) -> Memory:
        """Zeroed memory that lasts as long as any kernel can reach the queue. By default it is the
        executor's own, where kernels' atomics work."""
        self.memory.append(self.executor.allocate(nbytes, kind or self.executor.own_memory))
        return self.memory[-1]

    def fail(self, code: int) -> None:
        """Fails the queue from the host, with a code for `Queue.describe`. Any thread may call it."""
        lib.gpunetio_fail_from_host(ffi.cast("gpunetio_report*", self.report), lib.GPUNETIO_CAUSE_BACKEND, code)

    @classmethod
    @contextlib.contextmanager
    def for_trial(cls, executor: Executor, depth: int = 1) -> Iterator[QueueRequest]:
        """For a queue that no kernel will see: a driver may make one to prove that it can. Close the queue within the
        `with` block, which keeps its report and memory."""
        report = executor.allocate(ffi.sizeof("gpunetio_report"), "host")
        request = cls(executor=executor, depth=depth, first_index=0, report=report.address, memory=[report])
        yield request  # named, so that this frame holds it


class BaseBuffer(ABC):
    """One registration of memory."""

    key: int  #: the device code gets it with each use of the buffer; 64 bits

    @abstractmethod
    def close(self) -> None:
        """No byte of the memory moves after this returns."""


class BaseQueue(ABC):
    """A driver's queue, of any family."""

    kernels_copy: ClassVar[bool] = False  #: posting threads move bytes themselves, so closing first lets them stop

    @abstractmethod
    def state(self) -> bytes:
        """The device code's struct for a queue with nothing posted. The core copies it to the executor when
        the queue is made, connected and reset; its length never changes."""

    @abstractmethod
    def close(self) -> None:
        """No byte moves after this returns. Kernels may still touch memory from `QueueRequest.allocate`."""

    def check(self) -> int:
        """The code of a failure that no kernel or host thread has reported, such as that of a post which nobody
        awaited; else 0. Called whenever the host looks for an error, so it must be quick."""
        return 0

    def lost_posts(self) -> bool:
        """After a host thread has reported a failure: whether a post failed with it, so that `close()` must raise it.
        A peer that leaves an idle queue fails no post."""
        return True

    def describe(self, code: int) -> str:
        """Puts a code from `Control::fail` into words, with its remedy."""
        return f"the backend reported error {code:#x}"

    def stall_advice(self) -> str:
        """A sentence on what may have stalled this driver, for a timeout's message."""
        return ""

    def inject(self, fault: Fault) -> None:
        """Needed for the capability "fault_injection". Each fault replaces the last."""
        raise Unavailable("This driver cannot inject faults.")


class BaseDevice(ABC):
    """An opened candidate, of any family. Its `limits` have "max_depth"."""

    limits: Mapping[str, int]  #: as `dev.info.limits` gives them
    details: Mapping[str, str] = MappingProxyType({})  #: choices that users may want to see
    capabilities: Set[str] = frozenset()  #: for a candidate that is untried: what it turned out to have
    fallback: str = ""  #: an automatic choice for the worse, which `open` warns of
    defines: Mapping[str, str] = MappingProxyType({})  #: macros that its device code is compiled with
    known_failures: Mapping[str, str] = MappingProxyType({})  #: conformance tests that it fails: pattern to reason

    def allocate(self, nbytes: int, kind: MemoryKind) -> Memory | None:
        """Zeroed memory for `dev.alloc` and `dev.signals`, if the executor's will not do. Under the race checker, the
        core lowers the result's `nbytes` by its `guard_bytes`."""
        return None

    def adopt(self, array: ArrayView) -> Memory | None:
        """An array's memory for `dev.register`, if the driver can serve one that the executor cannot."""
        return None

    @abstractmethod
    def register(self, memory: Memory, access: Access) -> BaseBuffer:
        """Makes the memory reachable by all of the device's queues. `access` is what peers may do."""

    @abstractmethod
    def close(self) -> None:
        """Its queues and buffers are already closed."""
