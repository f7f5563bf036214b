"""What the two executors have in common."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import numpy
from numpy.typing import NDArray

from gpunetio._errors import KernelError, Unavailable, UsageError
from gpunetio._native import ffi
from gpunetio._runtime import _launch
from gpunetio._runtime.activity import ACTIVITY, Running
from gpunetio._runtime.arrays import ArrayView
from gpunetio._runtime.lifetimes import CONTROL, run_quietly, when_dropped
from gpunetio._runtime.program import Compiler, Function, Signature
from gpunetio._runtime.waiting import SLICE, Vigil

MemoryKind = Literal["gpu", "host"]
"""Where memory lies. Kernels can reach both kinds."""
Bytes = NDArray[numpy.uint8]

CUDA_REMEDY = 'Install the "cuda" extra: pip install ".[cuda]" in a clone, or ".[cuda12]" for a CUDA 12 driver.'


class Memory:
    """Bytes that kernels and the host know by the same address. They are released when the last reference
    goes: handles, launches, graphs and exported arrays each hold one."""

    holds_signals = False  #: peers raise signals in it, so a write to it must never overtake an earlier one
    guard_bytes = 0  #: allocated after it, for the race checker to notice an overrun

    def __init__(
        self,
        executor: Executor,
        address: int,
        nbytes: int,
        kind: MemoryKind,
        release: Callable[[], object],
        readonly: bool = False,
        *,
        gpu: int | None = None,
        mapped: bool = True,
        blocks: bool = True,
    ) -> None:
        """`gpu` names another than the executor's. Unless it is `mapped`, kernels cannot load or store it. A `release`
        that `blocks` while any kernel runs, as many CUDA calls do, is put off until the GPU is idle."""
        self.executor = executor
        self.address = address
        self.nbytes = nbytes
        self.kind = kind
        self.readonly = readonly
        self.gpu = executor.gpu if gpu is None and kind == "gpu" else gpu
        self.mapped = mapped
        is_put_off = blocks and executor.gpu is not None
        when_dropped(self, functools.partial(executor.put_off, release) if is_put_off else release)

    def host_bytes(self) -> Bytes:
        """A view of host memory that keeps it alive."""
        return numpy.asarray(_Exported(self))

    def write(self, data: bytes | Bytes, offset: int = 0) -> None:
        """Copies these bytes in, waiting for no kernel."""
        source = numpy.frombuffer(data, numpy.uint8)
        self._check_range(offset, source.size)
        if self.kind == "host":
            ctypes.memmove(self.address + offset, source.ctypes.data, source.size)
        else:
            self.executor.copy(self.address + offset, source.ctypes.data, source.size)

    def read(self, offset: int = 0, nbytes: int | None = None) -> Bytes:
        """A copy, taken without waiting for any kernel."""
        nbytes = self.nbytes - offset if nbytes is None else nbytes
        self._check_range(offset, nbytes)
        result = numpy.empty(nbytes, numpy.uint8)
        if self.kind == "host":
            ctypes.memmove(result.ctypes.data, self.address + offset, nbytes)
        else:
            self.executor.copy(result.ctypes.data, self.address + offset, nbytes)
        return result

    def _check_range(self, offset: int, nbytes: int) -> None:
        if not 0 <= offset <= offset + nbytes <= self.nbytes:
            raise UsageError(f"{nbytes} bytes at offset {offset} do not fit memory of {self.nbytes} bytes.")


class _Exported:
    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.__array_interface__ = {
            "version": 3,
            "shape": (memory.nbytes,),
            "typestr": "|u1",
            "data": (memory.address, memory.readonly),
        }


class Stream(_launch.Stream):
    """From `dev.stream()`. Launches on one stream run in order, each after the work that the caller's stream had when
    it was made. Kernels that wait for each other, or for their own program, need one each."""

    def __init__(self, executor: Executor, handle: int) -> None:
        super().__init__(executor.launcher, handle)
        self.executor = executor

    @property
    def ptr(self) -> int:
        """Under the cuda executor, its CUstream."""
        return self._handle


@dataclass(frozen=True)
class Exported:
    """GPU memory for another process to map: a whole slab, by a descriptor that the caller closes."""

    name: str  #: the same for all memory of that slab
    fd: int  #: a new descriptor, for the caller to close
    size: int  #: of the whole slab
    offset: int  #: of this memory within it


@dataclass(frozen=True)
class Copier:
    """A `gpunetio_copier` (see gpunetio/host.h), valid while this object lives."""

    address: int  #: of the struct
    kept: tuple[object, ...]  #: what must outlive it


class Executor(ABC):
    """Where kernels run, and their memory. There is one for the CPU, and one for each GPU."""

    name: Literal["cuda", "cpu"]  #: "cuda" or "cpu"
    hardware: str  #: the processor's name, for reports
    gpu: int | None  #: the CUDA device number
    architecture: int | None = None  #: the GPU's, as 90 for sm_90
    multiprocessors: int = 0  #: the GPU's
    pci_address: str | None = None  #: the GPU's, as sysfs spells it
    orders_nic_writes: bool = True  #: a running kernel sees a NIC's writes to the GPU in order, with no flush
    has_c2c: bool = False  #: the GPU reaches host memory by NVLink-C2C, not by PCIe
    own_memory: MemoryKind  #: the kind on which kernels' atomics work
    xp: ModuleType  #: CuPy or NumPy

    def __init__(self, library: str, context: int, outcomes: Memory) -> None:
        self.outcomes = outcomes
        self._put_off: collections.deque[Callable[[], object]] = collections.deque()
        self._capacity = outcomes.nbytes // ffi.sizeof("gpunetio_outcome")
        self.launcher = _launch.Launcher(
            self, self.caller_streams, Running, library, context, outcomes.address, self._capacity
        )
        ACTIVITY.launchers.append(self.launcher)
        os.register_at_fork(after_in_child=self._after_fork)

    @abstractmethod
    def allocate(self, nbytes: int, kind: MemoryKind) -> Memory:
        """Zeroed by the time it returns, and aligned to 256 bytes or more."""

    @abstractmethod
    def adopt(self, array: ArrayView) -> Memory:
        """Makes a user's array reachable by kernels, and keeps it alive."""

    @abstractmethod
    def check_reachable(self, array: ArrayView) -> None:
        """Raises TypeError unless kernels can use the array's pointer as it is."""

    @abstractmethod
    def view(self, memory: Memory, shape: tuple[int, ...], dtype: numpy.dtype[Any], offset: int = 0) -> Any:
        """An `xp` array that keeps the memory alive."""

    def export(self, memory: Memory) -> Exported | None:
        """None unless it is GPU memory from `allocate`."""
        return None

    def import_memory(self, fd: int, size: int, gpu: int | None) -> Memory:
        """Maps the whole slab that another process has exported. The descriptor stays the caller's."""
        raise Unavailable("The cpu executor has no GPU memory.")

    def grant(self, memory: Memory) -> None:  # noqa: B027 - nothing to do with one GPU
        """Lets this executor's GPU reach memory that another GPU's executor has allocated."""

    @abstractmethod
    def copy(self, dst: int, src: int, nbytes: int) -> None:
        """Copies between the host and the executor's own memory, without waiting for any kernel."""

    def fetch(self, array: ArrayView, into: NDArray[Any]) -> None:
        """Copies a user's array to the host."""
        if array.gpu is None:
            ctypes.memmove(into.ctypes.data, array.address, array.nbytes)
        elif self.gpu is None:
            raise UsageError("The cpu executor cannot read GPU memory. Copy the array to the host first.")
        else:
            self.copy(into.ctypes.data, array.address, array.nbytes)

    @abstractmethod
    def copier(self) -> Copier:
        """For a native thread that must reach GPU memory."""

    @abstractmethod
    def map_registers(self, address: int, nbytes: int) -> tuple[int, Callable[[], object]]:
        """Where kernels find these pages of a card's registers, and the function that unmaps them, for
        `after_kernels`. Raises Unavailable if the system forbids it."""

    @abstractmethod
    def export_dmabuf(self, memory: Memory) -> tuple[int, int]:
        """A file descriptor, for the caller to close, that covers all of this GPU memory, and the memory's offset
        within it. Raises Unavailable with the reason."""

    def export_pcie_dmabuf(self, memory: Memory) -> tuple[int, int]:
        """The same, for a NIC that is to reach the GPU by PCIe where it would otherwise go through C2C."""
        raise Unavailable("The executor has no GPU on PCIe.")

    def share_with_nic(self, memory: Memory) -> None:  # noqa: B027 - the CPU's copies end before they return
        """Call it before a NIC gets this memory. CUDA's synchronous copies then end before they return."""

    def current(self) -> contextlib.AbstractContextManager[None]:
        """Makes the GPU's context current on this thread, for a library that calls CUDA by itself."""
        return contextlib.nullcontext()

    def after_kernels(self, release: Callable[[], object]) -> None:
        """Runs `release` once no kernel is running: now, if none is."""
        self.put_off(release)
        self.tidy()

    def put_off(self, release: Callable[[], object]) -> None:
        """As `after_kernels`, but never now. A finaliser may call it."""
        self._put_off.append(release)

    def tidy(self) -> None:
        """Runs what was put off, if no kernel is running. Only the program's own calls come here: another thread could
        not know that it is not about to launch one."""
        if self._put_off:
            with CONTROL:
                if self.is_idle():
                    while self._put_off:
                        run_quietly(self._put_off.popleft())

    def kernels(self) -> list[Running]:
        """Ours that have yet to end, and may be waiting."""
        self.launcher.poll()
        pending = self.launcher.pending()
        return [one for one in pending if (one._arguments() if one._kernel is None else not one._kernel._is_brief)]

    def may_be_waiting(self) -> bool:
        """Whether a kernel of ours may be waiting for this program."""
        return bool(self.kernels())

    def is_idle(self) -> bool:
        """Whether no kernel is running."""
        return not self.launcher.poll()

    @abstractmethod
    def caller_streams(self) -> int | tuple[int, int]:
        """The calling thread's current stream. If PyTorch and CuPy each have one of their own: both, PyTorch's last."""

    def stream_of(self, gpu: int) -> int:
        """The caller's stream for the work on an array of that GPU."""
        return self.each_caller_stream()[-1] if gpu == self.gpu else 0

    def each_caller_stream(self) -> tuple[int, ...]:
        """`caller_streams`, as a tuple."""
        return (streams,) if isinstance(streams := self.caller_streams(), int) else streams

    def await_caller(self, deadline: float, *, also: Stream | None = None, gpu: int | None = None) -> None:
        """Waits for the work on the caller's stream, and on that of an array's `gpu`, however long it takes."""
        streams = (*self.each_caller_stream(), *([also._handle] if also else []))
        for mark in [self.launcher.mark(stream, [], None) for stream in streams if self.launcher.is_busy(stream)]:
            vigil = Vigil(
                deadline,
                f"The caller's stream is still busy after {deadline:g} s, and this call goes on waiting for it. If a "
                "kernel there waits for this program, launch that kernel with stream=dev.stream().",
            )
            while not mark._ends_within(SLICE):
                vigil.look()
        self.await_gpu(gpu, deadline)

    def await_gpu(self, gpu: int | None, deadline: float) -> None:  # noqa: B027 - nothing to do with no GPU
        """Waits for the work on the caller's stream of another GPU."""

    def order_xp_after_caller(self, deadline: float) -> None:
        """Makes the next use of an `xp` array come after the work on the caller's stream."""
        self.await_caller(deadline)

    def fault_error(self, subject: str, fault: str) -> KernelError:
        """From what the launcher says of a kernel that failed."""
        return KernelError(f"{subject} failed: {fault}.")

    def stall_advice(self) -> str:
        """A setting that may have stalled a stream, for a timeout's message."""
        return ""

    @abstractmethod
    def compiler(self) -> Compiler:
        """The one that builds for it."""

    @abstractmethod
    def load(self, binary: Path, signatures: Mapping[str, Signature]) -> dict[str, Function]:
        """Each kernel's function, ready to launch with no further loading."""

    @abstractmethod
    def stream(self) -> Stream:
        """One that nothing else uses."""

    @abstractmethod
    def resident_blocks(self, function: int, threads: int, shared_mem: int) -> int:
        """How many blocks of a kernel can run at once."""

    def handle_of(self, stream: object) -> int:
        """Of a stream that a caller has named."""
        return stream.ptr if isinstance(stream, Stream) and stream.executor is self else self.foreign_stream(stream)

    # The launcher calls the rest.

    @abstractmethod
    def foreign_stream(self, stream: object) -> int:
        """The handle of a stream that is not a usable one of this executor's own, or an error."""

    def is_capturing(self, stream: object) -> bool:
        """Whether a launch that names this stream, or None, would go into a graph."""
        return False

    def ignore_captures(self) -> None:  # noqa: B027 - the cpu executor has none
        """From now on, this thread's calls do not spoil a graph that another thread is capturing."""

    def watch(self) -> None:
        """A launch is about to start, after a pause."""
        ACTIVITY.watch(self.launcher)

    def await_outcome(self) -> None:
        """Every outcome is taken. As CUDA does with a full stream, the launch waits for an earlier one."""
        ended = self.launcher.ended
        if not ACTIVITY.settle() and ended == self.launcher.ended:
            raise KernelError(f"Graphs hold {self._capacity - 1} launches that take queues. Destroy some.")
        if ended == self.launcher.ended:
            time.sleep(SLICE / 20)

    def raise_launch_error(self, cause: str) -> None:
        """CUDA, or Linux, has refused a launch."""
        remedy = " Use smaller blocks, or add __launch_bounds__." if "RESOURCES" in cause else ""
        raise KernelError(f"The kernel could not start: {cause}.{remedy}")

    def _after_fork(self) -> None:
        self._put_off.clear()
