"""What receivers and senders share: the core's counters, in front of a driver's ring."""

import contextlib
from abc import abstractmethod
from dataclasses import replace
from typing import Generic, TypeVar

from gpunetio._core import queue
from gpunetio._core.device_state import DeviceState
from gpunetio._errors import UsageError
from gpunetio._native import ffi, lib
from gpunetio._runtime.lifetimes import CONTROL
from gpunetio.backend import BaseQueue, Memory, QueueRequest, Ring

TAKEN = lib.GPUNETIO_ETH_RING_OFFSET + ffi.offsetof("gpunetio_ring", "reserved")

Stats = TypeVar("Stats")


class Queue(queue.Queue, Generic[Stats]):
    """A reset closes the driver's queue and makes another, so drivers need no way back to their first state."""

    mtu: int
    """As the driver has rounded it."""
    _live = False
    _last_stats: Stats | None = None

    def __init__(self, device: DeviceState, mtu: int | None, depth: int, first_index: int) -> None:
        self._wanted_mtu = mtu
        self._first = first_index
        self._drivers_memory: list[Memory] = []
        super().__init__(device, device._ports[0], depth, first_index)

    def stats(self) -> Stats:
        """Since it was made or reset. Kernels may be running. Once it is closed, these are its last counts."""
        with CONTROL:
            if self._last_stats:
                return self._last_stats
            if not self._live:
                raise UsageError(f"The last reset() of {self._name} failed. Reset it again, or make a new one.")
            return self._count()

    def _read_word(self, offset: int) -> int:
        """Of the core's state."""
        return int(self._state.read(lib.GPUNETIO_STATE_BYTES + offset, 8).view("uint64")[0])

    def _shut(self) -> None:
        with CONTROL, contextlib.ExitStack() as steps:
            steps.callback(super()._shut)
            if self._live and not self._closed:
                self._last_stats = self._count()

    @abstractmethod
    def _count(self) -> Stats: ...

    @abstractmethod
    def _make(self, request: QueueRequest) -> BaseQueue: ...

    @abstractmethod
    def _core_state(self) -> bytes: ...

    def _start(self, request: QueueRequest, undo: contextlib.ExitStack) -> None:
        self._ring = Ring(request)
        self.depth = self._ring.depth
        self._request = replace(request, depth=self.depth, memory=[])
        undo.callback(self._close_driver)
        self._open_driver()

    def _restart(self) -> None:
        self._close_driver()
        self._ring.reset()
        self._open_driver()

    def _open_driver(self) -> None:
        request = replace(self._request, memory=[])
        self._driver, self._live = self._make(request), True
        self._memory[:] = [memory for memory in self._memory if memory not in self._drivers_memory] + request.memory
        self._drivers_memory = list(request.memory)

    def _close_driver(self) -> None:
        if self._live:
            self._live = False
            self._driver.close()

    def _family_state(self) -> bytes:
        core = self._core_state().ljust(lib.GPUNETIO_ETH_RING_OFFSET, b"\0") + self._ring.state()
        return core.ljust(lib.GPUNETIO_ETH_STATE_BYTES, b"\0") + self._driver.state()
