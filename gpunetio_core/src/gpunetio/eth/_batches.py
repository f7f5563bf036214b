"""rx.batches(): packets' payloads as arrays, in the order in which they came."""

import contextlib
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from gpunetio._core.device import Device
from gpunetio._core.handle import pack
from gpunetio._core.kernels.compile import compile
from gpunetio._core.kernels.launch import Launch
from gpunetio._native import ffi, lib
from gpunetio._runtime._launch import Argument
from gpunetio.backend import eth
from gpunetio.eth import _intake, _limits
from gpunetio.eth._queue import Queue

KERNELS = Path(__file__).with_name("batches.cu")
JUMBO_BYTES, MOST_STAGE_BYTES = 9216, 1 << 30


@dataclass(frozen=True)
class Batch:
    """Its arrays are `dev.xp`'s, and yours to keep. They are ready for work on the caller's stream."""

    payloads: Any  #: uint8 [n, longest], with zeros after each: UDP's, or else what follows the Ethernet header
    sizes: Any  #: int32 [n]
    times: Any  #: int64 [n], in nanoseconds

    def __len__(self) -> int:
        return len(self.sizes)


class _Stage:
    def __init__(self, intake: _intake.Intake, packets: int, nbytes: int) -> None:
        rows, payloads = intake.allocate(packets * ffi.sizeof("gpunetio_stream_row")), intake.allocate(nbytes + 16)
        memory = {"copies": intake.copies, "report": intake.report_memory, "rows": rows, "payloads": payloads}
        addresses = {name: each.address for name, each in memory.items()}
        self.layout = Argument(pack("gpunetio_stream_stage", bytes=nbytes, packets=packets, **addresses), memory)
        self.spreading: Launch | None = None


class Batches(Iterator[Batch]):
    """From `rx.batches`. It reads only while you ask for the next, so leaving its loop loses no packet."""

    def __init__(self, rx: Queue[Any], packets: int, linger: float | None) -> None:
        packets, linger = _limits.check_count("packets", packets, 1, _limits.MOST_PACKETS), _limits.check_linger(linger)
        rx._check_open()
        self._module = compile(KERNELS, cast("Device", rx.device))
        self._intake = intake = _intake.Intake(rx, self._module, "gpunetio_stream_batch_report", "batches()")
        self._linger = linger if linger is not None and intake.may_pause else math.inf
        longest = rx.mtu + eth.FRAME_OVERHEAD
        nbytes = min(packets * (min(longest, JUMBO_BYTES) + 16), MOST_STAGE_BYTES) + longest
        # One is filled while the consumer's stream has yet to reach the other.
        self._stages = [_Stage(intake, packets, nbytes) for _ in range(2)]
        self._count = self._used = self._longest = 0
        self._due = math.inf
        self._has_ended = False

    def __next__(self) -> Batch:
        stage = self._stages[0]
        if stage.spreading:
            stage.spreading.wait(math.inf)
            stage.spreading = None
        if not self._has_ended:
            self._intake.open()
            try:
                self._gather(stage)
            finally:
                self._intake.close()
        if not self._count:
            self._intake.raise_if_it_ended_badly()
            raise StopIteration
        batch = self._spread(stage)
        self._stages.reverse()
        self._count, self._used, self._longest, self._due = 0, 0, 0, math.inf
        return batch

    def _gather(self, stage: _Stage) -> None:
        intake, gather = self._intake, self._module["gpunetio_gather"]
        report, outcome = intake.report, intake.outcome
        while True:
            flags = lib.GPUNETIO_STREAM_ENDS_AT_FIRST * (not self._count and self._linger < math.inf)
            left = max(self._due - time.monotonic(), 0)
            if is_dozing := intake.is_dozing():
                time.sleep(min(_intake.DOZE_SECONDS, left))
            slice_ns = 0 if is_dozing else int(min(left * 1e9, _intake.SLICE_NS))
            if not intake.is_pending:
                intake.start(gather, stage.layout, flags, slice_ns, self._count, self._used)
            intake.finish()
            if outcome.ready and not self._count:
                self._due = time.monotonic() + self._linger
            self._count, self._used, self._longest = outcome.ready, report.used, max(self._longest, report.longest)
            self._has_ended = bool(outcome.has_ended)
            if self._has_ended or report.is_full or time.monotonic() >= self._due:
                return

    def _spread(self, stage: _Stage) -> Batch:
        executor, count, threads = self._intake.executor, self._count, self._intake.threads
        xp, is_on_gpu = executor.xp, executor.gpu is not None
        with xp.cuda.Device(executor.gpu) if is_on_gpu else contextlib.nullcontext():
            arrays = xp.empty((count, self._longest), "uint8"), xp.empty(count, "int32"), xp.empty(count, "int64")
        blocks = min(-(-count * 32 // threads), executor.multiprocessors) if is_on_gpu else 1
        arguments = stage.layout, count, self._longest, *arrays
        if is_on_gpu:
            stage.spreading = self._module["gpunetio_spread"](blocks, threads, arguments)
        else:  # NumPy follows no stream
            self._module["gpunetio_spread"](blocks, threads, arguments, self._intake.stream).wait(math.inf)
        return Batch(*arrays)
