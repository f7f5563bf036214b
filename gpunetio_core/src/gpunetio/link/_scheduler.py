"""Starts each link's transfers in order, and keeps one link's from waiting behind another's.

Streams share a GPU's few hardware queues, and work that is queued behind a waiting kernel stalls every stream of its
queue. So a background transfer stays on the host until no kernel ahead of it can be waiting for the peer."""

import collections
import contextlib
import math
import threading
import time
from collections.abc import Callable, Generator
from typing import Any, cast

from gpunetio import rdma
from gpunetio._core.kernels.launch import Launch
from gpunetio._core.outcomes import Failure
from gpunetio._errors import Error, Unavailable, WaitTimeout
from gpunetio._runtime._launch import ENDED, FAILED
from gpunetio._runtime.executor import Stream
from gpunetio._runtime.lifetimes import run_quietly
from gpunetio._runtime.waiting import SLICE, Vigil

MOST_STREAMS = 64
SHORTEST_NAP, LONGEST_NAP = 20e-6, 2e-3  # seconds between looks at transfers that are held
LINGER = 1.0  # seconds for which the thread outlasts its work

Start = Callable[[object], Launch]  # launches a transfer's kernel on that stream


class Scheduler:
    """A device's streams for transfers in the background, and the thread that starts those that are held."""

    def __init__(self, device: rdma.Device) -> None:
        self.device, self.lock = device, threading.RLock()
        self.latest: dict[Stream, Launch | None] = {}
        self.holding: dict[Transfers, None] = {}
        self._woken, self._is_running = threading.Event(), False
        self._add_stream()

    def idle_stream(self) -> Stream | None:
        for stream, launch in self.latest.items():
            if launch is None or launch._ends_within(0):
                return stream
        with contextlib.suppress(Unavailable):  # kernels are running, and every spare stream is taken
            return self._add_stream() if len(self.latest) < MOST_STREAMS else None
        return None

    def watch(self, transfers: "Transfers") -> None:
        self.holding[transfers] = None
        self._woken.set()
        if not self._is_running:
            threading.Thread(target=self._run, name="gpunetio-links", daemon=True).start()
            self._is_running = True

    def _add_stream(self) -> Stream:
        stream = self.device.stream()
        stream._follows_caller, self.latest[stream] = False, None  # the thread that launches may not be the caller
        return stream

    def _run(self) -> None:
        self.device._executor.ignore_captures()
        busy_at = time.monotonic()
        while True:
            self._woken.clear()
            for transfers in list(self.holding):
                held = len(transfers.held)
                run_quietly(transfers.advance)
                busy_at = busy_at if len(transfers.held) == held else time.monotonic()
            idle = time.monotonic() - busy_at
            if self._woken.wait(min(max(idle / 16, SHORTEST_NAP), LONGEST_NAP) if self.holding else LINGER):
                busy_at = time.monotonic()
            with self.lock:
                if not self.holding and time.monotonic() - busy_at >= LINGER:
                    self._is_running = False
                    return


class Transfers:
    """One link's. They run one at a time, which keeps their notices in order."""

    def __init__(self, scheduler: Scheduler, explain: Callable[[Error | None], Failure | None]) -> None:
        """`explain` gives the link's loss, if there is one, and else a failure for the error that it is given."""
        self._scheduler, self._explain = scheduler, explain
        self._lock = threading.RLock()  # taken before the scheduler's
        self.last: Launch | None = None
        self.held: collections.deque[HeldLaunch] = collections.deque()
        self._may_wait = False  # for the peer: the last, or one ahead of it
        self._stream: Stream | None = None  # the last's, if that is the scheduler's

    def start(self, start: Start, stream: object, may_wait: bool) -> Launch:
        with self._lock:
            if self.held:
                self.advance(until=self.held[-1])
            if self.last and (handle := self._handles(stream)[-1]) != self.last._stream:
                self.last._join(handle)
            may_wait |= self._is_waiting()
            self.last, self._may_wait, self._stream = start(stream), may_wait, None
            return self.last

    def start_in_background(self, start: Start, after: object, may_wait: bool) -> Launch:
        scheduler, launcher = self._scheduler, self._scheduler.device._executor.launcher
        marks = [launcher.mark(handle, [], None) for handle in self._handles(after) if launcher.is_busy(handle)]
        with self._lock, scheduler.lock:
            if not self.held and (stream := self._next_stream()):
                return self._start_on(stream, start, marks, may_wait)
            self.held.append(held := HeldLaunch(self, lambda stream: self._start_on(stream, start, marks, may_wait)))
            scheduler.watch(self)
            return cast(Launch, held)

    def advance(self, until: "HeldLaunch | None" = None) -> None:
        """Starts those whose turn has come. Those up to `until` are queued on the GPU even if it has not."""
        scheduler = self._scheduler
        with self._lock, scheduler.lock:
            while self.held:
                held = self.held[0]
                try:
                    if not (failure := self._explain(None)):
                        is_forced = until is not None and until._start is not None
                        if not (stream := self._next_stream()) and not is_forced:
                            return
                        assert held._start
                        held._launch = held._start(stream or self._stream or next(iter(scheduler.latest)))
                except Error as error:
                    failure = self._explain(error)
                held._failure, held._start = failure, None
                self.held.popleft()
            scheduler.holding.pop(self, None)

    def _is_waiting(self) -> bool:
        return self._may_wait and self.last is not None and self.last._state not in (ENDED, FAILED)

    def _next_stream(self) -> Stream | None:
        if self.last is None or self.last._ends_within(0):
            return self._scheduler.idle_stream()
        return None if self._may_wait else self._stream or self._scheduler.idle_stream()

    def _start_on(self, stream: Stream, start: Start, marks: list[Any], may_wait: bool) -> Launch:
        last, may_wait = self.last, may_wait or self._is_waiting()
        for earlier in [*marks, last] if last and stream is not self._stream else marks:
            earlier._join(stream.ptr)
        self.last = self._scheduler.latest[stream] = start(stream)
        self._may_wait, self._stream = may_wait, stream
        return self.last

    def _handles(self, stream: object) -> list[int]:
        """The caller's streams, and last the one that a launch with this `stream` would run on."""
        device = self._scheduler.device
        named = device._owner.stream if stream is None else stream
        return [*device._executor.each_caller_stream(), *([] if named is None else [device._executor.handle_of(named)])]


class HeldLaunch:
    """Stands for a transfer's `Launch`, which may not exist yet."""

    def __init__(self, transfers: Transfers, start: Callable[[Stream], Launch]) -> None:
        self._transfers = transfers
        self._start: Callable[[Stream], Launch] | None = start  # until it has a launch or a failure
        self._launch: Launch | None = None
        self._failure: Failure | None = None

    def __repr__(self) -> str:
        return repr(self._launch) if self._launch else f"<gpunetio.Launch, {'held' if self._start else 'ended'}>"

    def done(self) -> bool:
        return not self._is_held() and (self._launch is None or self._launch.done())

    def wait(self, timeout: float | None = None) -> None:
        device, vigil = self._transfers._scheduler.device, Vigil()
        limit = math.inf if timeout is None else device._timeout(timeout)
        end = time.monotonic() + limit
        try:
            while self._is_held():
                if (left := end - time.monotonic()) <= 0:
                    raise WaitTimeout(f"The transfer still awaits its turn after {limit:g} s. Wait again, or abort().")
                if (last := self._transfers.last) is None or last._ends_within(min(left, SLICE)):
                    time.sleep(SHORTEST_NAP * self._is_held())
                vigil.look()
        except KeyboardInterrupt:
            device.abort()
            raise
        if self._failure:
            raise self._failure.collect()
        assert self._launch
        self._launch.wait(None if timeout is None else max(end - time.monotonic(), 0))

    def join(self, stream: object) -> None:
        self._transfers.advance(until=self)
        if self._launch:
            self._launch.join(stream)

    def release_arrays(self) -> None:
        if self._launch:
            self._launch.release_arrays()

    def __await__(self) -> Generator[Any, None, Any]:
        return Launch.__await__(cast(Launch, self))

    def _vigil(self) -> Vigil:
        return Vigil()

    def _is_held(self) -> bool:
        if self._start:
            self._transfers.advance()
        return self._start is not None
