"""A queue's state, failure and lifetime, whatever its family."""

import contextlib
import logging
import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, cast

from gpunetio._core import failures, outcomes
from gpunetio._core.checks import whole_number
from gpunetio._core.device_state import DeviceState
from gpunetio._core.handle import Handle, pack
from gpunetio._core.open_backend import OpenBackend
from gpunetio._core.outcomes import Closing, Failure
from gpunetio._core.recorder import QueueStats, Record, Recorder
from gpunetio._core.waits import Wait
from gpunetio._errors import QueueError, Unavailable, UsageError
from gpunetio._native import ffi, lib
from gpunetio._runtime.activity import ACTIVITY
from gpunetio._runtime.lifetimes import CONTROL
from gpunetio._runtime.waiting import stop, wait_for
from gpunetio.backend import BaseQueue, Fault, QueueRequest

LOG = logging.getLogger("gpunetio.queue")
HOST_FAILURE, KERNEL_FAILURE = (ffi.offsetof("gpunetio_report", f"{side}_failure") // 8 for side in ("host", "kernel"))
LONGEST_DELAY = 3600  # seconds
LAST_COPY_SECONDS = 1.0  # a kernel that outlasts this has long since seen that its queue is closed


class Queue(Closing, Handle):
    """It lives until it or its device is closed, since a peer may depend on it."""

    depth: int
    """How many posts its ring holds."""
    backend: str
    """The name of the backend that serves it."""
    _stamp_at = ffi.offsetof("gpunetio_queue", "stamp")
    _has_peer = False  # whose exit fails it, even if no work is lost
    _is_noted = False  # among its device's failed queues
    _peer = 0  # the device that it is connected to
    _ranks: tuple[int, ...] = ()  # that peer's, in a team
    _is_held_back = False  # by `inject`
    _errors = 0
    _driver: BaseQueue
    _word = "Queue"  # as its errors call it; the device's method that makes it has the same name
    _after_deadline: str  # advice

    def __init__(self, device: DeviceState, port: OpenBackend, depth: int, first_index: int) -> None:
        executor = device._executor
        self.device = device
        self.backend = port.candidate.backend
        self._port = port
        self._number = next(device._queue_numbers)
        self._closed = False

        self._report_memory = executor.allocate(ffi.sizeof("gpunetio_report"), "host")
        self._report = ffi.cast("gpunetio_report*", self._report_memory.address)
        self._words = memoryview(ffi.buffer(self._report)).cast("Q")  # quicker to read than the struct
        self._failure: Failure | None = None  # its first, from one reset to the next
        self._serial = outcomes.enrol(self)
        request = QueueRequest(
            executor=executor, depth=depth, first_index=first_index, report=self._report_memory.address
        )
        self._memory = request.memory
        with contextlib.ExitStack() as undo:
            self._start(request, undo)
            self._recorder = Recorder(executor, lib.GPUNETIO_STATE_BYTES + len(self._family_state()))
            self._state = self._recorder.state
            self._memory.append(self._state)
            self._write_state()
            self._release = device._scope.add(undo.pop_all().close)
        self._handle = pack("gpunetio_queue", state=self._state.address, tag=port.tag, stamp=port.slot)

    def __repr__(self) -> str:
        return f"<gpunetio.{self._name}{', closed' if self._closed else ''}>"

    @property
    def handle(self) -> bytes:
        """The kernel's argument, for launchers of your own. Its layout is private."""
        self._check_open()
        return self._handle

    @property
    def closed(self) -> bool:
        """Whether it or its device was closed."""
        return self._closed

    @property
    def error(self) -> QueueError | None:
        """The queue's first failure, kept until `reset()`. Reading it collects that failure."""
        failure = self._look()
        return cast("QueueError", failure.collect()) if failure else None

    def inject(self, *, error: str | None = None, delay: float = 0, stall: bool = False, after: int = 0) -> None:
        """Makes the driver misbehave once `after` more entries have run, so that you can test your kernels.

        It fails that entry with the named `error`, holds each entry back by `delay` seconds, or stalls. Each
        call replaces the last: with no arguments, it ends the fault. Needs the capability "fault_injection".
        """
        if "fault_injection" not in self._port.candidate.capabilities:
            raise Unavailable(
                f"{self._port.candidate.label} cannot inject faults. Open with require=['fault_injection']."
            )
        if math.isnan(delay) or not 0 <= delay <= LONGEST_DELAY or not 0 <= whole_number(after, "after") < 2**62:
            raise UsageError(f"delay must be 0 to {LONGEST_DELAY} seconds, and after must not be negative.")
        with CONTROL:
            self._check_open()
            self._driver.inject(Fault(error=error, delay=delay, stall=stall, after=after))
            self._is_held_back = bool(delay or stall)

    def reset(self) -> None:
        """Aborts kernels that use the queue, drops what was posted, disconnects, and clears `error`. No byte moves
        afterwards."""
        self._check_open()
        self._look()
        self._fail(lib.GPUNETIO_CAUSE_ABORTED)
        self.device._note_failed(self)
        ACTIVITY.await_replays(self)
        stop(ACTIVITY.using(self))
        with CONTROL:
            self._check_open()
            if ACTIVITY.using(self):  # which also has failed launches take their errors from the report
                raise UsageError(f"{self._name} cannot be reset: a kernel that uses it goes on after the abort.")
            self._restart()
            self.device._forget_arguments()  # its driver may have new memory, for tables too
            if self._failure:
                self._failure.collect()
                self._failure = None
            self._report_memory.write(bytes(self._report_memory.nbytes))
            self._recorder.clear_log()
            self._write_state()
        LOG.debug("Reset %s of %s.", self._name, self.device._name)

    def close(self) -> None:
        """Ends the waits of kernels that use the queue. No byte moves afterwards. It raises the queue's failure, if
        that lost work and nobody collected it."""
        self._settle()
        self._shut()
        self.device._executor.tidy()
        if error := self.device._take_failure(lambda failure: failure.source is self, every=True):
            raise error

    def _settle(self) -> None:
        """Just before it or its device closes."""

    def _shut(self) -> None:
        with CONTROL:
            if self._closed:
                return
            self._look()
            self.device._tell_observers(lambda observer: observer.removed(self))
            self._closed = True
            self._fail(lib.GPUNETIO_CAUSE_CLOSED)
            self.device._queues.pop(self, None)
            self.device._forget_arguments([self])
            self.device._note_failed(self)
        try:
            if self._driver.kernels_copy and not self.device.closed:  # a device waits once, for all of its queues
                wait_for(ACTIVITY.using(self), LAST_COPY_SECONDS)
                ACTIVITY.await_replays(self)
        finally:
            self._release()
            if self.device._checker:
                self.device._checker.retire(self._state)
            self._memory = []
        LOG.debug("Closed %s of %s.", self._name, self.device._name)

    @abstractmethod
    def _start(self, request: QueueRequest, undo: contextlib.ExitStack) -> None:
        """Sets `_driver` and `depth`, and leaves in `undo` what closes them."""

    @abstractmethod
    def _restart(self) -> None:
        """Empties the driver's queue. No kernel is using it."""

    @abstractmethod
    def _family_state(self) -> bytes:
        """What follows the gpunetio_state."""

    def _header_fields(self) -> dict[str, int]:
        """Those of the gpunetio_state that only some queues have."""
        return {}

    @property
    def _name(self) -> str:
        return f"{self._word} {self._number} on {self._port.candidate.label}"

    def _check_open(self) -> None:
        if self._closed or self.device.closed:
            raise QueueError(f"{self._name} is closed. Make a new one with dev.{self._word.lower()}().", "error", self)

    def _write_state(self, peer: int = 0) -> None:
        if self.device._checker and not peer:
            self.device._checker.retire(self._state)
        # The backend's part goes first: a running kernel may post as soon as it sees a peer.
        self._state.write(self._family_state(), lib.GPUNETIO_STATE_BYTES)
        header = pack(
            "gpunetio_state",
            relay_due=1,
            device=self.device._id,
            peer=peer,
            timeout_ns=int(self.device.timeout * 1e9),
            report=self._report_memory.address,
            serial=self._serial,
            outcomes=self.device._executor.outcomes.address,
            **self._header_fields(),
        )
        # Connecting leaves alone the failure of a kernel that is already running.
        skipped = ffi.offsetof("gpunetio_state", "device") if peer else 0
        self._state.write(header[skipped:], skipped)

    def _stats(self) -> QueueStats:
        self.device._check_recorder()
        self._look()
        return self._recorder.stats(self._errors)

    def _waits(self) -> Iterator[Wait]:
        for record in self._recorder.waits():
            signals = self.device._signals.get(record.subject >> 32) if record.call == "wait_signal" else None
            yield self._describe(record, seen=signals._value_now(record.subject % 2**32) if signals else None)

    def _describe(self, record: Record, **more: Any) -> Wait:
        return Wait._of(record, **{"queue": self, "_peer": self._peer} | more)

    def _fail(self, cause: int) -> None:
        """A plain store: it takes no lock and makes no CUDA call, so nothing can hold it up."""
        lib.gpunetio_fail_from_host(self._report, cause, 0)

    def _warn_kernels(self) -> None:
        """Has the very first call of the next kernel look at a failure from the host, not one within 1 ms."""
        if self._report.host_failure and not self._report.kernel_failure:
            self._state.write(bytes(8), ffi.offsetof("gpunetio_state", "relay_due"))

    def _look(self) -> Failure | None:
        """Its failure, if it has one. That becomes an uncollected one if work was lost to it."""
        if self._failure is None:
            with CONTROL:
                self._failure = self._failure or self._read_report()
        return self._failure

    def _read_report(self) -> Failure | None:
        of_a_post = 0
        if not (self._closed or self._report.kernel_failure) and (of_a_post := self._driver.check()):
            lib.gpunetio_fail_from_host(self._report, lib.GPUNETIO_CAUSE_BACKEND, of_a_post)
            self.device._note_failed(self)
        from_kernel = lib.gpunetio_load_acquire(ffi.addressof(self._report, "kernel_failure"))
        from_host = self._report.host_failure
        # Closing is no failure, unless it got in a kernel's way.
        if not from_kernel and failures.cause_of(from_host) in (lib.GPUNETIO_CAUSE_NONE, lib.GPUNETIO_CAUSE_CLOSED):
            return None
        status, words = failures.explain(
            from_kernel or from_host,
            list(self._report.details),
            self.device.timeout,
            self._driver.describe,
            self._after_deadline,
        )
        error = QueueError(f"{self._name} failed{words}.", status, self)
        failure = Failure(self, lambda: error)
        self._errors += status != "aborted"
        word = from_kernel or from_host
        failure.fault = failures.fault_of(word)
        record = self._recorder.take_failed() if from_kernel else None
        if record or status == "timeout" or failure.fault in ("lost", "backend"):
            failure.call = self._describe(record or Record(failures.call_name(word >> 8), 0, is_whole=False))
        failure.advise(self.device._executor.stall_advice())
        failure.advise(self._driver.stall_advice())
        if of_a_post or from_kernel not in (0, from_host) or not self._has_peer or self._lost_posts(from_host):
            self._keep(failure)
        return failure

    def _lost_posts(self, from_host: int) -> bool:
        by_driver = failures.cause_of(from_host) == lib.GPUNETIO_CAUSE_BACKEND
        return by_driver and not self._closed and self._driver.lost_posts()

    def _keep(self, failure: Failure) -> None:
        self.device._uncollected.add(failure)

    def _failure_for(self, code: int, details: Sequence[int]) -> Failure:
        error = QueueError(f"{self._name} was reset or closed under a kernel.", "aborted", self)
        failure = self._look() or Failure(self, lambda: error)
        self._keep(failure)
        return failure

    def _check_working(self) -> None:
        """Before a call from Python, which would move nothing."""
        self._check_open()
        if (self._report.kernel_failure or self._report.host_failure) and (failure := self._look()):
            raise failure.collect()

    def _raise_kept(self) -> None:
        """Its part of `dev.check()`."""
        if self._failure:
            raise self._failure.collect()

    def _queues(self) -> Sequence[Any]:
        return (self,)

    def _resources(self) -> object:
        return self._report_memory, tuple(self._memory)
