"""Notices that a peer is gone, even while nothing is sent to it."""

import threading
import time
from pathlib import Path
from typing import Protocol

from gpunetio._core.kernels.compile import compile
from gpunetio._core.kernels.launch import Launch
from gpunetio._native import ffi, lib
from gpunetio._runtime.executor import Stream
from gpunetio._runtime.lifetimes import CONTROL, run_quietly
from gpunetio.rdma._device import Device
from gpunetio.rdma._heartbeat import LEFT, Heartbeat
from gpunetio.rdma._queue import Queue
from gpunetio.rdma._remote import WORD, Remote

PROBE = Path(__file__).with_name("probe.cu")
LONGEST_ROUND = 0.05  # seconds
LONGEST_PROBE_INTERVAL = 1.0
PROBES_IN_A_DEADLINE = 16


class Watched(Protocol):
    def __call__(self, now: float) -> float:
        """Looks at one connection. Gives the time by which it must be called again."""


class Monitor:
    """A device's heartbeat, and the thread that looks at its peers'. An abort ends the heartbeat for good."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.probe_interval = min(device.timeout / PROBES_IN_A_DEADLINE, LONGEST_PROBE_INTERVAL)
        self.round = min(self.probe_interval, LONGEST_ROUND)
        self.probe = compile(PROBE, device).probe  # now, since no module loads beside a kernel that waits
        self.stream: Stream = device.stream()
        self.stream._follows_caller = False
        self.heartbeat = Heartbeat(device)
        self._watched: dict[Watched, None] = {}
        self._is_running = False
        self._woken = threading.Event()

    @classmethod
    def of(cls, device: Device) -> "Monitor":
        monitor: Monitor | None = device._monitor
        if monitor is None or monitor.heartbeat.has_left:
            if monitor:
                monitor.heartbeat.close()
            monitor = device._monitor = cls(device)
        return monitor

    def watch(self, watched: Watched) -> None:
        with CONTROL:
            self._watched[watched] = None
            if not self._is_running:
                threading.Thread(target=self._run, name="gpunetio-monitor", daemon=True).start()
                self._is_running = True

    def forget(self, watched: Watched) -> None:
        self._watched.pop(watched, None)

    def wake(self) -> None:
        self._woken.set()

    def _run(self) -> None:
        self.device._executor.ignore_captures()
        while True:
            self._woken.clear()
            due = time.monotonic() + self.round
            with CONTROL:
                if not self._watched:
                    self._is_running = False
                    return
            self._woken.wait(max(self._look_at_all(due) - time.monotonic(), 0))

    def _look_at_all(self, due: float) -> float:
        dues = [due]
        for watched in list(self._watched):
            run_quietly(lambda: dues.append(watched(time.monotonic())))  # noqa: B023 - called at once
        return min(dues)


class PeerWatch:
    """One peer's heartbeat. Only time in which this end could have seen it move counts as silence."""

    def __init__(self, monitor: Monitor, heartbeat: Remote, queue: Queue | None) -> None:
        """With no `queue`, the heartbeat is mapped here. Else kernels fetch it by that queue, which has little else."""
        self._monitor, self._heartbeat, self._queue = monitor, heartbeat, queue
        self._seen = monitor.device.alloc(2 * WORD, memory="host", access="none") if queue else None
        self._word = ffi.cast("uint64_t*", self._seen._address if self._seen else heartbeat._mapped)
        self._probe: Launch | None = None
        self._value, self._silence, self._looked = 0, 0.0, time.monotonic()

    def why_lost(self, now: float) -> str | None:
        interval, deadline = self._monitor.probe_interval, self._monitor.device.timeout
        if now - self._looked < interval:
            return None
        passed, self._looked = min(now - self._looked, 2 * interval), now
        if self._probe and not self._probe.done():  # our own GPU is busy
            return None
        value = lib.gpunetio_load_acquire(self._word)
        self._value, self._silence = value, self._silence + passed if value == self._value else 0.0
        if value & LEFT:
            return "its device was closed or aborted"
        if self._silence >= deadline - 3 * interval:  # a fetch shows a value up to two intervals old
            return f"it gave no sign of life within the deadline of {deadline:g} s. It may be stopped, or its host down"
        with CONTROL:  # so that nothing closes meanwhile
            if self._queue and not self._queue.closed and not self._monitor.device.closed:
                arguments = self._queue, self._seen, self._heartbeat
                self._probe = self._monitor.probe(1, 1, arguments, self._monitor.stream)
        return None
