"""Keeps an assembler's blocks filling: from the consumer's thread while it waits, and else from a thread of its own."""

import collections
import struct
import threading
import time
from dataclasses import dataclass
from typing import Any

import numpy

from gpunetio._core.handle import pack
from gpunetio._core.kernels.module import Module
from gpunetio._native import ffi, lib
from gpunetio._runtime._launch import Argument
from gpunetio.eth import _intake
from gpunetio.eth._queue import Queue

BLOCK_ALIGNMENT = 256
AWAY_SECONDS = 0.0005  # between launches, while the consumer is at its own work
_BLOCK = struct.Struct("QQII")  # a gpunetio_stream_block
_BLOCKS_OFFSET = ffi.offsetof("gpunetio_stream_block_report", "blocks")


@dataclass(frozen=True)
class Shape:
    packets: int
    payload_bytes: int
    window: int
    blocks: int
    linger: float | None


class Filling:
    """It does not refer to its assembler, so that dropping that ends the thread."""

    def __init__(self, rx: Queue[Any], module: Module, shape: Shape) -> None:
        self.intake = intake = _intake.Intake(rx, module, "gpunetio_stream_block_report", "an Assembler")
        self.ready: collections.deque[tuple[int, int, int, int]] = collections.deque()
        self.has_ended = self._is_closed = False
        self._waiter: int | None = None  # the consumer's thread, while it wants or has the lock
        self.error: Exception | None = None
        self.counts = bytes(ffi.sizeof("gpunetio_stream_counts"))
        self._assemble = module["gpunetio_assemble"]
        self._report = memoryview(ffi.buffer(intake.report))
        self._freed: collections.deque[tuple[int, list[Any]]] = collections.deque()  # slots, and marks in their way
        self._lock = threading.Lock()
        self._ran_at = 0.0
        self._allocate(rx, shape)
        self._thread = threading.Thread(target=self._run, name="gpunetio-assembler", daemon=True)
        intake.open(self._await_if_closed)
        self._thread.start()

    def free(self, slot: int) -> None:
        """Once the caller's stream has passed this point."""
        executor = self.intake.executor
        launcher = executor.launcher
        busy = filter(launcher.is_busy, executor.each_caller_stream())
        self._freed.append((slot, [launcher.mark(stream, [], self._layout) for stream in busy]))

    def wait(self) -> None:
        """For one launch, unless a block is ready."""
        is_dozing = self.intake.is_dozing()
        try:
            self._waiter = threading.get_ident()
            with self._lock:
                if not self.ready:
                    self._launch(0 if is_dozing else lib.GPUNETIO_STREAM_WAITS)
        finally:
            self._waiter = None
        if not self.ready and (is_dozing or (self._freed and not self.intake.outcome.consumed)):
            time.sleep(_intake.DOZE_SECONDS if is_dozing else 0)

    def close(self) -> None:
        """A finaliser may call it, so it waits for nothing."""
        self._is_closed = True

    def join(self) -> None:
        if self._waiter != threading.get_ident():  # else a signal handler has interrupted the lock's holder
            self._thread.join()

    def _await_if_closed(self) -> None:
        if self._is_closed:
            self.join()

    def _allocate(self, rx: Queue[Any], shape: Shape) -> None:
        intake, rows = self.intake, (shape.packets, shape.payload_bytes)
        stride = -(-shape.packets * shape.payload_bytes // BLOCK_ALIGNMENT) * BLOCK_ALIGNMENT
        memory = {
            "data": intake.allocate(shape.blocks * stride),
            "present": intake.allocate(shape.blocks * shape.packets),
            "seen": intake.allocate(2 * shape.window * shape.packets * 8),
            "window": intake.allocate(ffi.sizeof("gpunetio_stream_window")),
            "copies": intake.copies,
            "report": intake.report_memory,
        }
        memory["window"].write(pack("gpunetio_stream_window", free_slots=2**shape.blocks - 1, bits=64))
        layout = pack(
            "gpunetio_stream_blocks",
            stride=stride,
            linger_ns=0 if shape.linger is None else max(round(shape.linger * 1e9), 1),
            depth=rx.depth,
            never_drops=rx._port.driver.replays,
            may_pause=intake.may_pause,
            **{name: each.address for name, each in memory.items()},
        )
        self._layout, view = Argument(layout, memory), intake.executor.view
        self.arrays = [
            (
                view(memory["data"], rows, numpy.dtype("uint8"), slot * stride),
                view(memory["present"], rows[:1], numpy.dtype(bool), slot * shape.packets),
            )
            for slot in range(shape.blocks)
        ]

    def _run(self) -> None:
        self.intake.executor.ignore_captures()
        while not (self._is_closed or self.has_ended):
            if time.monotonic() - self._ran_at >= AWAY_SECONDS and self._lock.acquire(blocking=False):
                try:
                    while not self._is_closed and self._launch(0) and not self._waiter:
                        pass
                finally:
                    self._lock.release()
            time.sleep(4 * AWAY_SECONDS if self.intake.is_dozing() else AWAY_SECONDS)
        with self._lock:
            self.has_ended = True
            self.intake.close()

    def _launch(self, flags: int) -> bool:
        """Whether a backlog may be left."""
        if self.has_ended:
            return False
        intake, outcome = self.intake, self.intake.outcome
        try:
            if not intake.is_pending:
                intake.start(self._assemble, self._layout, flags, self._take_freed())
            intake.finish()
        except Exception as error:  # the consumer gets it after the blocks before it
            self.error, self.has_ended = error, True
            return False
        if count := outcome.ready:
            self.ready.extend(_BLOCK.iter_unpack(self._report[_BLOCKS_OFFSET : _BLOCKS_OFFSET + count * _BLOCK.size]))
        self.counts = bytes(self._report[_BLOCKS_OFFSET - len(self.counts) : _BLOCKS_OFFSET])
        self.has_ended, self._ran_at = bool(outcome.has_ended), time.monotonic()
        return bool(outcome.consumed >= lib.GPUNETIO_STREAM_ROUND // 8)

    def _take_freed(self) -> int:
        mask = 0
        while self._freed and all(mark._ends_within(0) for mark in self._freed[0][1]):
            mask |= 1 << self._freed.popleft()[0]
        return mask
