"""Runs the short launches by which batches and blocks read a receiver. See gpunetio/stream/intake.cuh."""

import time
import weakref
from collections.abc import Callable
from typing import Any, cast

from gpunetio._core.kernels.launch import Launch
from gpunetio._core.kernels.module import Kernel, Module
from gpunetio._errors import UsageError
from gpunetio._native import ffi, lib
from gpunetio._runtime._launch import ENDED
from gpunetio._runtime.executor import Memory
from gpunetio._runtime.waiting import SLICE
from gpunetio.backend import eth
from gpunetio.eth._queue import Queue

THREADS = {"cuda": 512, "cpu": 1}
SLICE_NS = 900_000  # as kSliceNs
# After this much silence, launches no longer wait on the GPU, and come only so often.
DOZE_AFTER, DOZE_SECONDS = 0.1, 0.001
LOOK_SECONDS = 0.1  # between looks at the driver, whose interface may have gone

_READERS: "weakref.WeakValueDictionary[Queue[Any], Intake]" = weakref.WeakValueDictionary()


class Intake:
    """The only reader of its receiver, from `open` until it is closed or dropped."""

    def __init__(self, rx: Queue[Any], module: Module, report_type: str, reader: str) -> None:
        """`reader` names its user in errors."""
        self.executor = executor = rx.device._executor
        self.reader = reader
        self.may_pause = cast("eth.Receiver", rx._driver).may_pause
        self.threads = THREADS[executor.name]
        self.copies = self.allocate(ffi.sizeof("gpunetio_stream_copies"))
        self.report_memory = executor.allocate(ffi.sizeof(report_type), "host")
        self.report = ffi.cast(f"{report_type}*", self.report_memory.address)
        self.outcome = self.report.outcome
        self.stream = executor.stream()
        self.stream._follows_caller = False
        self.heard_at = self._looked_at = time.monotonic()
        self._rx, self._driver, self._copy_rest = rx, rx._driver, module["gpunetio_copy_rest"]
        self._stops = 0
        self._launch: Launch | None = None
        for name in module:
            module[name]._is_brief = True

    @property
    def is_pending(self) -> bool:
        """Whether Ctrl-C has left a launch to be finished."""
        return self._launch is not None

    def open(self, make_way: Callable[[], None] = lambda: None) -> None:
        """The next reader calls `make_way`, which may close this."""
        rx, self._make_way = self._rx, make_way
        if other := _READERS.get(rx):
            other._make_way()
        if other := _READERS.get(rx):
            raise UsageError(f"{rx._name} is being read by {other.reader}. Close that first, or make another receiver.")
        _READERS[rx] = self

    def allocate(self, nbytes: int) -> Memory:
        return self.executor.allocate(nbytes, self.executor.own_memory)

    def is_dozing(self) -> bool:
        return time.monotonic() - self.heard_at > DOZE_AFTER

    def start(self, kernel: Kernel, layout: object, flags: int, *arguments: Any) -> None:
        rx = self._rx
        rx._check_working()
        if rx._driver is not self._driver:
            raise UsageError(f"{rx._name} was reset under {self.reader}. Make a new one.")
        if rx._report.stopping and not self._stops:
            rx.stats()  # which has the driver bring in what has come so far
            self._stops = lib.GPUNETIO_STREAM_STOPS
        self._launch = kernel(1, self.threads, (rx, layout, flags | self._stops, *arguments), self.stream)

    def finish(self) -> None:
        """Afterwards the report is whole, and so are the copies."""
        outcome = self.outcome
        self._await_launch()
        if outcome.left_copies:
            outcome.left_copies = 0
            blocks = max(self.executor.multiprocessors, 1)
            self._launch = self._copy_rest(blocks, self.threads, (self._rx, self.copies.address), self.stream)
            self._await_launch()
        self._launch = None
        now = time.monotonic()
        if outcome.consumed:
            self.heard_at = now
        elif now - self._looked_at > LOOK_SECONDS:
            self._looked_at = now
            self._rx._look()

    def raise_if_it_ended_badly(self) -> None:
        if error := self._rx.error:
            raise error

    def close(self) -> None:
        if _READERS.get(self._rx) is self:
            del _READERS[self._rx]
        self._make_way = lambda: None

    def _await_launch(self) -> None:
        """Not by `wait()`, since Ctrl-C need abort nothing that ends so soon."""
        launch = self._launch
        assert launch is not None
        while not launch._ends_within(SLICE):
            pass
        if launch._state != ENDED or launch._failure:
            launch.wait()
