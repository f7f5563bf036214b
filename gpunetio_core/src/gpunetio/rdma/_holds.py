"""Waits for a signal that hold a stream: `signals.wait(..., stream=)`."""

import math
import time
from collections.abc import Sequence

from gpunetio._core.handle import Handle
from gpunetio._core.kernels.calls import CallingDevice
from gpunetio._core.kernels.launch import Launch
from gpunetio._core.kernels.results import STATUSES
from gpunetio._core.outcomes import Failure
from gpunetio._core.queue import HOST_FAILURE, KERNEL_FAILURE
from gpunetio._errors import QueueError, WaitTimeout
from gpunetio._native import lib
from gpunetio._runtime.activity import ACTIVITY
from gpunetio._runtime.lifetimes import CONTROL
from gpunetio.rdma._queue import QuietQueue


class Arrivals:
    """Progress, for a wait that names no queue. Any peer may be the one to signal, so bytes count only while all of
    them are sending: otherwise one busy peer would keep a wait for a dead one going for ever."""

    def __init__(self, device: CallingDevice) -> None:
        self._device = device
        self._seen: dict[int, tuple[int, float]] = {}  # by peer: its queues' counts, and when those last changed

    def latest(self) -> float:
        """The time since which every peer has sent something."""
        counts: dict[int, int] = {}
        for queue in list(self._device._queues):
            if queue._peer and not isinstance(queue, QuietQueue):
                counts[queue._peer] = counts.get(queue._peer, 0) + queue._report.incoming
        before, now = self._seen, time.monotonic()
        self._seen = {
            peer: before[peer] if peer in before and before[peer][0] == count else (count, now if peer in before else 0)
            for peer, count in counts.items()
        }
        return min((changed for _, changed in self._seen.values()), default=0)


class _HoldQueue(QuietQueue):
    def _header_fields(self) -> dict[str, int]:
        return super()._header_fields() | {"nonfatal_timeout": lib.GPUNETIO_TIMEOUT_ENDS_WAIT}

    def _failure_for(self, code: int, details: Sequence[int]) -> Failure:
        failure = Failure(self, lambda: _explain(code, *details[:2]))
        failure.fault = "late" if STATUSES.get(code) == "timeout" else "own"
        failure.stream = 0  # its launch knows which
        self.device._uncollected.add(failure)
        return failure


class Holds:
    """A kernel waits through a queue, which brings it an abort and, on some NICs, flushes what has arrived. Signals
    have none, so a device keeps a connected pair for them."""

    @classmethod
    def of(cls, device: CallingDevice) -> "Holds":
        if device._holds is None:
            with CONTROL:
                device._holds = device._holds or cls(device)
        holds: Holds = device._holds
        return holds

    def __init__(self, device: CallingDevice) -> None:
        self._device = device
        self._ends = [_HoldQueue._make(device, device.info.backend) for _ in range(2)]
        self._near = self._ends[0]
        self._arrivals = Arrivals(device)
        self._looks = 0
        self._connect()
        device._watchers[self] = None
        ACTIVITY.watched.add(self)

    def start(
        self, signals: Handle, index: int, at_least: int, awaited: int, timeout: float | None, stream: object
    ) -> Launch:
        device, near = self._device, self._near
        kernel = (device._calls or device._module())["hold"]
        nanoseconds = 0 if timeout is None else math.ceil(min(device._timeout(timeout) * 1e9, 2**63))
        if near._words[HOST_FAILURE] or near._words[KERNEL_FAILURE]:
            self._look()
        return kernel(1, 1, (near, signals, index, at_least, awaited, nanoseconds, timeout is not None), stream)

    def look(self) -> None:
        """Shows waiting holds what the device's other queues receive."""
        self._looks += 1
        if self._looks % (1 + len(self._device._queues) // 64) == 0:  # less often, the more that it costs
            self._ends[0]._report.incoming = int(self._arrivals.latest() * 1e3)

    def _look(self) -> None:
        """An abort fails these queues too, and users cannot reset them."""
        near = self._ends[0]
        with CONTROL:
            if near._look() and not (near.closed or self._device.closed or ACTIVITY.using(near)):
                for end in self._ends:
                    end.reset()
                self._connect()

    def _shut(self) -> None:
        ACTIVITY.watched.discard(self)

    def _connect(self) -> None:
        near, far = self._ends
        near.connect(far.address)
        far.connect(near.address)


def _explain(code: int, index: int, at_least: int) -> QueueError:
    wait = f"A stream's wait for signal {index} to reach {at_least}"
    if (status := STATUSES.get(code, "error")) == "timeout":
        return WaitTimeout(
            f"{wait} timed out, and the stream went on. Check the sender for a failed queue, and that it has a stream "
            "of its own; or pass a longer timeout."
        )
    cause = "was aborted, by abort(), close() or Ctrl-C" if status == "aborted" else "failed in the backend"
    return QueueError(f"{wait} {cause}, and the stream went on.", status)
