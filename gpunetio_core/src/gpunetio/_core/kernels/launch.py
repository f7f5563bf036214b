"""A kernel that was started."""

import contextlib
import functools
import math
import time
from collections.abc import Generator
from typing import Any

from gpunetio._core import outcomes
from gpunetio._core.circles import CircleFinder
from gpunetio._core.device_state import DeviceState
from gpunetio._core.outcomes import Failure
from gpunetio._core.waits import Wait
from gpunetio._errors import QueueError, RaceError, UsageError, WaitTimeout
from gpunetio._native import ffi
from gpunetio._runtime._launch import CAPTURED, ENDED, FAILED
from gpunetio._runtime.activity import ACTIVITY, Running
from gpunetio._runtime.lifetimes import CONTROL
from gpunetio._runtime.waiting import SLICE, Vigil, stop, wait_for

LONGEST_NAP = 0.005  # seconds between an `await`'s looks
CIRCLE = "circle"
OWN_STREAM_ADVICE = (
    "The kernel ran on the caller's stream, so later launches, read() and write() waited behind it: if it waits for "
    "any of those, launch it with stream=dev.stream()."
)


class Launch(Running):
    """A kernel or a call from Python that was started. `await launch` is `wait()`, for asyncio."""

    __slots__ = ("__weakref__",)
    _failure: Failure | None

    def __repr__(self) -> str:
        state = "captured" if self._state == CAPTURED else "ended" if self.done() else "running"
        return f"<gpunetio.Launch of {self._kernel.name}, {state}>"

    def done(self) -> bool:
        """Whether it has ended, well or not. It does not block."""
        self._check_started()
        return self._ends_within(0)

    def wait(self, timeout: float | None = None) -> None:
        """Returns once it has done all that it was asked, and raises each time otherwise.

        For a kernel of your own, that means that it ended and none of its calls failed. An explicit `Timeout` that
        expires is no failure, and posts that it did not wait for may still be in flight.

        With no `timeout` it waits for as long as the kernel runs, and warns once past the deadline. A `timeout` that
        expires raises `WaitTimeout`, and aborts nothing. Ctrl-C aborts the kernel's devices."""
        try:
            if timeout is not None or not self._ends_within(SLICE):
                self._await_end(timeout)
        except KeyboardInterrupt:
            self._abort()
            raise
        if self._state != ENDED or self._failure:
            self._raise_failure()

    def join(self, stream: object) -> None:
        """Makes later work on that stream come after it. It does not block, and does nothing within a capture."""
        self._join(self._owner.device._executor.handle_of(stream))

    def __await__(self) -> Generator[Any, None, Any]:
        import asyncio  # it is slow to import, and whoever awaits has done so

        start, vigil = time.monotonic(), self._vigil()
        while not self.done():
            vigil.look()
            waited = time.monotonic() - start
            yield from asyncio.sleep(min(waited / 16, LONGEST_NAP) if waited > 0.001 else 0).__await__()
        return self.wait()

    def _await_end(self, timeout: float | None) -> None:
        self._check_started()
        limit = math.inf if timeout is None else self._owner.device._timeout(timeout)
        end, vigil = time.monotonic() + limit, self._vigil() if timeout is None else Vigil()
        # With a timeout, the program may go on to launch what the kernel waits for.
        finds_circles = limit == math.inf and self._owner.device._checker and self._owner.device._config.recorder
        with CircleFinder() if finds_circles else contextlib.nullcontext() as finder:
            while not wait_for([self], min(end - time.monotonic(), SLICE)):
                if time.monotonic() >= end:
                    waits = [wait for wait in self._waits() if wait._record.outcome == self._outcome][:1]
                    words = f"Kernel {self._kernel.name} is still running after {limit:g} s. Wait again, or abort()."
                    raise WaitTimeout(" ".join([words, *map(str, waits)]))
                vigil.look()
                if finder and (found := finder.look()):
                    self._end_circle(*found)

    def _waits(self) -> list[Wait]:
        device: DeviceState = self._owner.device
        return device.waits() if device._config.recorder else []

    def _end_circle(self, error: RaceError, devices: list[DeviceState]) -> None:
        """Every launch on those devices raises it."""
        failure = Failure(None, lambda: error)
        failure.fault = CIRCLE
        launches = {self, *(launch for device in devices for launch in ACTIVITY.using(device) if launch._kernel)}
        with CONTROL:
            for launch in launches:
                launch._failure = failure
            for device in {launch._owner.device for launch in launches}:
                device.abort()
        stop(list(launches))

    def _vigil(self) -> Vigil:
        deadline = self._owner.device.timeout
        return Vigil(
            deadline,
            f"Kernel {self._kernel.name} is still running after {deadline:g} s, and wait() goes on waiting. If it "
            "should have ended, look for a loop of its own that never does; if it is just slow, pass wait(math.inf).",
        )

    def _check_started(self) -> None:
        if self._state == CAPTURED:
            raise UsageError(
                f"Kernel {self._kernel.name} was captured in a graph, not started. Replay the graph, synchronise its "
                "stream, and call dev.check()."
            )

    def _abort(self) -> None:
        for user in set(self._users()) if self._state != ENDED else ():
            if isinstance(user, DeviceState):
                user.abort()
        stop([self])

    def _raise_failure(self) -> None:
        self._check_started()
        if self._state == FAILED:
            ACTIVITY.note_failures(self._owner.device._executor.launcher)
        if self._failure:
            raise self._failure.collect()

    def _note_failure(self) -> None:
        device: DeviceState = self._owner.device
        outcome = ffi.cast("gpunetio_outcome*", device._executor.outcomes.address) + self._outcome
        failure = outcomes.read_outcome(outcome) if self._outcome else None
        if self._failure and self._failure.fault == CIRCLE:  # the abort that ended it is no further failure
            if failure:
                failure.drop()
            return
        if failure:
            failure.name_kernel(self._kernel.name, self._outcome)
            if failure.stream is not None:
                failure.stream = self._stream
            elif not self._named_stream and self._owner.stream is None:
                failure.advise(OWN_STREAM_ADVICE)
            failure.advise(device._executor.stall_advice())
        if self._fault and not failure:  # a queue's failure is the likelier cause
            explain = functools.partial(device._executor.fault_error, f"Kernel {self._kernel.name}", self._fault)
            failure = Failure(None, explain)
            failure.is_collected = self._killed  # by an abort that the program asked for
            device._uncollected.add(failure)
        self._failure = failure or Failure(
            None, lambda: QueueError("A queue that the kernel used has failed, and is gone.")
        )
