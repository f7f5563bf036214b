"""What a device does in every family: memory, tables, streams, errors and closing."""

import atexit
import contextlib
import logging
import math
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, TypeVar, get_args

from gpunetio._config import Settings
from gpunetio._core.buffer import Buffer
from gpunetio._core.checks import check_choice, whole_number
from gpunetio._core.device_state import OPEN, DeviceInfo, DeviceState
from gpunetio._core.handle import Handle
from gpunetio._core.open_backend import OpenBackend
from gpunetio._core.outcomes import Closing
from gpunetio._core.queue import Queue
from gpunetio._core.table import Table
from gpunetio._errors import Error, FileError, UsageError
from gpunetio._native import lib
from gpunetio._runtime import arrays, dtypes, tensors
from gpunetio._runtime.activity import ACTIVITY
from gpunetio._runtime.cpu.checker import GUARD_BYTES
from gpunetio._runtime.executor import Executor, Memory, MemoryKind, Stream
from gpunetio._runtime.lifetimes import CONTROL
from gpunetio._runtime.waiting import stop
from gpunetio.backend import Access

LOG = logging.getLogger("gpunetio.device")
MemoryChoice = Literal["auto", "gpu", "host"]
AnyBuffer = TypeVar("AnyBuffer", bound=Buffer)
AnyQueue = TypeVar("AnyQueue", bound=Queue)


class Device(Closing, DeviceState):
    """From `gpunetio.open`. Close it, or use it in a `with` block; otherwise it stays open until exit."""

    def __init__(self, info: DeviceInfo, ports: Sequence[OpenBackend], executor: Executor, settings: Settings) -> None:
        super().__init__(info, ports, executor, settings)
        OPEN[self] = None

    def __repr__(self) -> str:
        state = "closed" if self._closed else f"{self.info.executor} executor"
        return f"<gpunetio.Device {self.info.family} on {self._ports[0].candidate.label}, {state}>"

    @property
    def xp(self) -> ModuleType:
        """CuPy under the cuda executor, NumPy under cpu."""
        return self._executor.xp

    def alloc(
        self,
        shape: int | Sequence[int],
        dtype: Any = "uint8",
        *,
        memory: MemoryChoice = "auto",
        access: Access = "write",
    ) -> Buffer:
        """Zeroed memory. `dtype` is a type of NumPy, PyTorch or ml_dtypes, or its name.

        `memory="gpu"` and `"host"` work or raise; `"auto"` is GPU memory with the capability `gpu_memory`, else mapped
        host memory. `access` is what peers may do: `"write"`, `"read"` or `"none"`."""
        return self._alloc(Buffer, shape, dtype, memory, access)

    def register(self, array: Any, *, access: Access | None = None) -> Buffer:
        """Shares a contiguous NumPy, CuPy, PyTorch or DLPack array in place, after the work on the caller's stream, and
        keeps it alive. Peers may write it unless it is read-only.

        While a tensor is registered, PyTorch refuses to resize or free its storage. If the tensor is given other
        memory, the buffer's next use raises."""
        return self._register(Buffer, array, access)

    def table(self, handles: Iterable[Handle | None]) -> Table:
        """Handles of one kind, in the kernel's memory. `None` gives an entry that tests false."""
        self._check_open()
        return Table(self, handles)

    def stream(self) -> Stream:
        """A stream of its own, for a kernel that waits for another, or for this program."""
        self._check_open()
        return self._executor.stream()

    def check(self) -> None:
        """Raises a failure that nobody has collected, once. With none, it raises that of any open queue, until the
        queue is reset."""
        self._look()
        if error := self._uncollected.take():
            raise error
        for queue in list(self._queues):
            queue._raise_kept()

    def dump(self) -> Path:
        """Writes its recent history to `dump_dir` now, for `gpunetio explain`, and gives the file."""
        self._check_open()
        if not self._config.dump_dir:
            raise UsageError("The device has nowhere to write a dump. Open it with dump_dir=.")
        if not (path := next(filter(None, (observer.dump() for observer in list(self._observers))), None)):
            raise FileError(f"No dump could be written in {self._config.dump_dir}. Check that folder and its disk.")
        return path

    def close(self) -> None:
        """Aborts running kernels and frees everything, then raises a failure that nobody collected. Any thread or
        signal handler may call it, and more than once."""
        if self not in OPEN:
            return
        self._settle()
        self._release_observers()
        with CONTROL:
            if not self._closed:
                self._look()  # first, since the queues' peers may be on this device too
            self._closed = self._owner.needs_preparing = True
            self._fail_queues(lib.GPUNETIO_CAUSE_CLOSED)
        stop(ACTIVITY.using(self))
        ACTIVITY.await_replays(self)
        with CONTROL, contextlib.ExitStack() as steps:
            if OPEN.pop(self, False) is not None:
                return
            # These run last to first, and all of them whatever one raises.
            steps.callback(setattr, self._owner, "stream", None)
            steps.callback(self._forget_arguments)
            for port in self._ports:
                steps.callback(port.driver.close)
            steps.callback(self._scope.close)
            for each in (*self._watchers, *self._queues):
                steps.callback(each._shut)
        self._executor.tidy()
        LOG.info("Closed %s.", self._name)
        if error := self._take_failure(lambda _: True, every=True):
            raise error

    def _release_observers(self) -> None:
        if self._observers:
            self._look()
            observers, self._observers = self._observers, {}
            for observer in observers:
                observer.closing()

    def _settle(self) -> None:
        for queue in list(self._queues):
            queue._settle()

    def _alloc(
        self, kind: type[AnyBuffer], shape: int | Sequence[int], dtype: Any, memory: MemoryChoice, access: Access
    ) -> AnyBuffer:
        sizes = tuple(whole_number(size, "shape") for size in (shape if isinstance(shape, Iterable) else [shape]))
        element = dtypes.resolve(dtype)
        if element.hasobject or not element.itemsize or element.subdtype:
            raise TypeError(f"A buffer cannot hold {element}. Use a plain type of fixed size.")
        if any(size < 0 for size in sizes):
            raise UsageError(f"The shape {sizes} has a negative size.")
        check_choice("access", access, get_args(Access))
        guard = GUARD_BYTES if self._checker else 0
        allocated = self._allocate(math.prod(sizes) * element.itemsize + guard, memory)
        allocated.nbytes, allocated.guard_bytes = allocated.nbytes - guard, guard
        return kind(self, allocated, sizes, element, access)

    def _register(self, kind: type[AnyBuffer], array: Any, access: Access | None) -> AnyBuffer:
        self._check_open()
        view = arrays.inspect(array, self._executor.stream_of)
        access = access or ("read" if view.readonly else "write")
        check_choice("access", access, get_args(Access))
        if view.readonly and access == "write":
            raise UsageError("The array is read-only, so peers cannot be allowed to write it. Pass access='read'.")
        # Once the descriptor exists, nothing queued earlier may overwrite what peers put.
        self._await_caller(gpu=view.gpu)
        self._executor.tidy()
        tensor = array if tensors.is_tensor(array) else None
        if tensor is not None and view.nbytes:
            view = replace(view, owner=(view.owner, tensors.StorageHold.of(tensor)))
        foreign = (view.foreign_type, array) if view.foreign_type else None
        with CONTROL:
            self._check_open()
            adopted = next(filter(None, (port.driver.adopt(view) for port in self._ports)), None)
            return kind(self, adopted or self._executor.adopt(view), view.shape, view.dtype, access, foreign, tensor)

    def _new_queue(self, make: Callable[[], AnyQueue]) -> AnyQueue:
        self._executor.tidy()
        with CONTROL:
            self._check_open()
            queue = make()
            self._queues[queue] = None
            self._tell_observers(lambda observer: observer.added(queue))
        LOG.debug("Made %s of %s, with a depth of %d.", queue._name, self._name, queue.depth)
        return queue

    def _allocate(self, nbytes: int, memory: MemoryChoice) -> Memory:
        check_choice("memory", memory, get_args(MemoryChoice))
        self._executor.tidy()
        with CONTROL:
            self._check_open()
            kind = self._memory_kind(memory)
            special = next(filter(None, (port.driver.allocate(nbytes, kind) for port in self._ports)), None)
        return special or self._executor.allocate(nbytes, kind)

    def _memory_kind(self, memory: MemoryChoice) -> MemoryKind:
        if memory != "auto":
            return memory
        reached = all("gpu_memory" in port.candidate.capabilities for port in self._ports)
        return self._executor.own_memory if reached else "host"


@atexit.register
def _close_all() -> None:
    """CUDA's own exit handler waits for running kernels, so they must be aborted first."""
    devices = [device for device in list(OPEN) if isinstance(device, Device)]
    for device in devices:
        device._settle()
        device._look()
        device._release_observers()
    for device in devices:
        device._fail_queues(lib.GPUNETIO_CAUSE_CLOSED)
    for device in devices:
        try:
            device.close()
        except Error as error:
            warnings.warn(f"Nobody collected this failure: {error}", RuntimeWarning, stacklevel=1)
    CONTROL.run = None  # the process's exit frees the rest, and modules that releases need are about to go


def _disown_all() -> None:
    """A forked child has none of the threads behind its parent's devices."""
    while OPEN:
        device, _ = OPEN.popitem()
        device._closed = device._owner.needs_preparing = True
        device._scope.abandon()
        device._uncollected.failures.clear()
        for each in (*device._queues, *device._watchers):
            each._closed = True
        device._queues.clear()
        device._observers.clear()
        device._teams.clear()
        device._watchers.clear()


os.register_at_fork(after_in_child=_disown_all)
