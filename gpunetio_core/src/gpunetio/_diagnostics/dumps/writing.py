"""Decides when a device's dump is written. A thread of its own does it, since the program's may be stuck."""

import collections
import contextlib
import logging
import os
import queue
import threading
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpunetio._core.device_state import DeviceState, Observer
from gpunetio._core.outcomes import Failure
from gpunetio._core.waits import Wait
from gpunetio._diagnostics.dumps import format, taking
from gpunetio._diagnostics.dumps.long_waits import LongWaits
from gpunetio._diagnostics.files import replacing
from gpunetio._errors import Error

LOG = logging.getLogger("gpunetio.dump")
STANDSTILL_SECONDS = 5.0
LOOKS_IN_A_STANDSTILL = 5
LONGEST_WRITE = 5.0  # seconds that the program waits for one
KEPT_FAILURES = 8  # the first so many, and as many of the latest
KEPT_TEAMS = 16  # that have closed


class Dumper(Observer):
    """The rank that causes a hang often has no failure, so one that stands still writes too."""

    def __init__(self, device: DeviceState, folder: Path) -> None:
        self._device, self._folder = device, folder.expanduser().absolute()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            if not os.access(self._folder, os.W_OK | os.X_OK):
                raise PermissionError(0, "Permission denied")
        except OSError as error:
            raise device._settings.error(
                ("dump_dir",), f"names {self._folder}, which cannot be written: {error.strerror}. Name another folder."
            ) from None
        self._patience = min(STANDSTILL_SECONDS, max(device.timeout / 2, 0.1))
        self._requests: queue.SimpleQueue[tuple[str, Callable[[], object]]] = queue.SimpleQueue()
        self._first: list[Callable[[], format.Failed]] = []
        self._latest: collections.deque[Callable[[], format.Failed]] = collections.deque(maxlen=KEPT_FAILURES)
        self._closed_teams: collections.deque[Any] = collections.deque(maxlen=KEPT_TEAMS)
        self._has_news = self._has_warned = False
        self._raised = 0
        self._waits: list[Wait] = []
        self._waits_at = (0, 0)
        self._long_waits = LongWaits(self._patience)
        self._path: Path | None = None
        self._thread = threading.Thread(target=self._serve, name="gpunetio-dumper", daemon=True)
        self._thread.start()

    def failed(self, failure: Failure) -> None:
        described, when = taking.describe_failure(failure, time.time()), time.time()

        def describe() -> format.Failed:
            """Its error is made later, and the kernel named. Once raised, that would keep its callers' frames alive."""
            return taking.describe_failure(kept, when) if (kept := held[0]) else described

        def settle() -> None:
            nonlocal described
            described, held[0] = describe(), None
            self._raised += 1
            if described.fault != "aborted" and self._raised <= KEPT_FAILURES:
                self.dump("failure")

        held: list[Failure | None] = [failure]
        failure.on_collected = settle
        (self._first if len(self._first) < KEPT_FAILURES else self._latest).append(describe)
        self._has_news = True

    def removed(self, recorded: Any) -> None:
        if recorded in self._device._teams:
            self._closed_teams.append(recorded)
            if waits := self._device.waits():  # which closing is about to abort
                self._waits, self._waits_at = waits, (self._device._owner.launches, -1)

    def closing(self) -> None:
        self.dump("closing")

    def dump(self, reason: str = "asked") -> Path | None:
        """Returns once it is written."""
        done = threading.Lock()  # unlike an Event, safe in a signal handler
        done.acquire()
        self._requests.put((reason, done.release))
        is_written = self._thread.is_alive() and done.acquire(timeout=LONGEST_WRITE)
        return self._path if is_written and not self._has_warned else None

    def _serve(self) -> None:
        self._device._executor.ignore_captures()
        mark: object = None
        moved, written = time.monotonic(), ""
        while True:
            try:
                reason, done = self._requests.get(timeout=self._patience / LOOKS_IN_A_STANDSTILL)
            except queue.Empty:
                self._note_waits()
                if (now := self._progress()) != mark:
                    if written == "standstill with waits":  # else it would blame ranks that have since come
                        self._write("moving")
                    mark, moved, written = now, time.monotonic(), ""
                if self._has_news:
                    self._write("failure")
                elif not written and time.monotonic() - moved >= self._patience:
                    self._write("standstill")
                    written = "standstill with waits" if self._waits else "standstill"
            else:
                self._write(reason)
                done()
                if reason == "closing":
                    return

    def _progress(self) -> object:
        """Graphs and long kernels go on with no launch."""
        device = self._device
        oldest = [wait._record._replace(seconds=0, thread=0, block=0) for wait in self._waits[:1]]
        with contextlib.suppress(Error):  # a kernel's fault has made the GPU unreadable
            return device._owner.launches, oldest, [team.counts() for team in list(device._teams)]
        return None

    def _note_waits(self) -> None:
        """Those that an abort ended stay until the next launch: they are why the program was stopped."""
        device = self._device
        waits, (launches, aborts) = device.waits(), self._waits_at
        self._long_waits.look(waits)
        if waits or launches != device._owner.launches or aborts == device._aborts:
            self._waits, self._waits_at = waits, (device._owner.launches, device._aborts)

    def _write(self, reason: str) -> None:
        device, self._has_news = self._device, False
        self._note_waits()
        failures = [describe() for describe in (*self._first, *self._latest.copy())]
        teams = dict.fromkeys((*self._closed_teams.copy(), *list(device._teams)))
        dump = taking.take(device, reason, self._waits, failures, [team for team in teams if team.id])
        dump.earlier_waits, dump.patience = list(self._long_waits.ended), self._patience
        path = self._folder / f"{'device' if dump.rank is None else f'rank-{dump.rank}'}-{dump.device}.json"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with replacing(path) as file:
                file.write(dump.model_dump_json().encode())
            if self._path and self._path != path:  # from before it had a rank
                self._path.unlink(missing_ok=True)
        except OSError as error:
            if not self._has_warned:
                warnings.warn(
                    f"{path} was not written: {error.strerror}. Check dump_dir.", RuntimeWarning, stacklevel=1
                )
            self._has_warned = True
        else:
            self._path, self._has_warned = path, False
            LOG.info("Wrote %s (%s).", path, reason)
