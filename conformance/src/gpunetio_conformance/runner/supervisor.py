"""Starts workers until every test has a result. It runs no code of a backend's."""

import contextlib
import json
import math
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import gpunetio
from gpunetio_conformance import doctor as doctors
from gpunetio_conformance.events import Ended, Event, Finished, Lost, Opened, Planned, Problem, Started, apply
from gpunetio_conformance.runner.process import DONE, Process, show
from gpunetio_conformance.text import one_line
from gpunetio_conformance.verdict import Result, Verdict

SILENCE = 600  # seconds for starting and collecting, which run no backend and may be under emulation
_INTERNAL_ERROR, _USAGE_ERROR = 3, 4  # pytest's


def supervise(
    verdict: Verdict,
    arguments: Sequence[str] = (),
    *,
    direction: str = "",
    near: str = "near",
    doctor: bool = False,
    pass_fds: Sequence[int] = (),
    before_worker: Callable[[], Sequence[str] | None] = lambda: None,
    on_result: Callable[[Result], None] = lambda result: None,
    meanwhile: Callable[[], None] = lambda: None,
) -> bool:
    """Runs the suite once, with `verdict`'s family, seed and soak, and adds what it finds to `verdict`.

    `arguments` go to pytest. Results are labelled `direction`, and this host's facts go to `verdict.ends[near]` unless
    it has them; `doctor` adds the doctor's findings. Each worker inherits `pass_fds`, and takes any further arguments
    that `before_worker` returns. `meanwhile` is called many times a second.

    Whatever a callback raises ends the run and passes through, as does KeyboardInterrupt, which SIGTERM and SIGHUP
    raise too; `verdict` then holds the results so far. Bad usage raises UsageError.
    Returns False if the arguments asked only for a list, so that there is nothing to judge."""
    options = [f"--gpunetio-family={verdict.family}", f"--gpunetio-seed={verdict.seed}"]
    options += [f"--gpunetio-soak={verdict.soak}"] if verdict.soak else []
    run = _Run(verdict, direction, near, doctor, on_result, meanwhile)
    try:
        with _signals_interrupt():
            while run.work([*options, *arguments, *(before_worker() or ())], pass_fds):
                pass
    except BaseException:
        verdict.cut_short = True
        raise
    return not run.listed_only


@dataclass
class _Watch:
    """What is known of one worker."""

    process: Process
    busy: dict[int, tuple[Started, float]] = field(default_factory=dict)  # by process, with the time of starting
    heard: float = field(default_factory=time.monotonic)
    unheard: list[Event] = field(default_factory=list)
    ended: Ended | None = None
    unfit: bool = False
    failures: list[Result] = field(default_factory=list)


@dataclass
class _Run:
    verdict: Verdict
    direction: str
    near: str
    doctor: bool
    on_result: Callable[[Result], None]
    meanwhile: Callable[[], None]
    planned: dict[str, Result] = field(default_factory=dict)
    done: dict[str, Result] = field(default_factory=dict)
    maxfail: int = 0
    listed_only: bool = False

    def work(self, arguments: list[str], pass_fds: Sequence[int]) -> bool:
        """Sees one worker to its end, and says whether another is needed."""
        before = len(self.done)
        if self.maxfail:
            arguments = [*arguments, f"--maxfail={self.maxfail - self._failed()}"]
        with tempfile.TemporaryDirectory(prefix="gpunetio-conformance-") as folder:
            Path(folder, DONE).write_text(json.dumps(list(self.done)))
            with contextlib.closing(Process(Path(folder), arguments, pass_fds)) as process:
                watch = _Watch(process)
                try:
                    self._watch(watch)
                except KeyboardInterrupt:
                    self._salvage(watch)
                    process.interrupt()
                    raise
        if watch.ended:
            return False
        for one in watch.failures:  # pytest would have listed them at its end
            show(f"\n{f' {one_line(one.label)} '.center(80, '_')}\n{one.message}\n")
        return before < len(self.done) < len(self.planned) and not 0 < self.maxfail <= self._failed()

    def _salvage(self, watch: _Watch) -> None:
        """Keeps what the worker has already said, as it goes on while the doctor or a callback is busy."""
        for event in (*watch.unheard, *watch.process.read(0)):
            apply(event, self.verdict, self.direction, self.near)

    def _failed(self) -> int:
        return sum(one.failed_unexpectedly for one in self.done.values())

    def _watch(self, watch: _Watch) -> None:
        while True:
            status = watch.process.status()  # first, so that the read has all that a dead worker wrote
            watch.unheard += watch.process.read(0.05 if status is None else 0)
            while watch.unheard:
                self._hear(watch.unheard.pop(0), watch)
            if watch.unfit:
                return
            if status is not None:
                self._exited(status, watch)
                return
            if self._overdue(watch):
                return
            self.meanwhile()

    def _hear(self, event: Event, watch: _Watch) -> None:
        watch.heard = time.monotonic()
        match event:
            case Problem(usage=True) if not self.done:
                raise gpunetio.UsageError(one_line(event.message))
            case Started():
                if not watch.busy:
                    watch.process.errors = ""
                watch.busy[event.pid] = event, watch.heard
            case Finished():
                watch.busy.pop(event.pid, None)
                watch.unfit |= event.spoiled
                self._record(event.result, watch)
                return
            case Lost():
                for started, _ in list(watch.busy.values()):
                    if started.name and started.name.endswith(event.name):
                        self._blame(started, watch, "the test ends", "its process died")
                watch.unfit = True
            case Planned():
                self.planned = {test.name: test for test in event.tests}
                self.maxfail = self.maxfail or event.maxfail
            case Ended():
                watch.ended = event
                watch.busy.clear()
                self.listed_only = event.listed_only and not event.status
        apply(event, self.verdict, self.direction, self.near)
        if isinstance(event, Opened):
            watch.busy.pop(event.pid, None)
            if self.doctor and not (end := self.verdict.ends[self.near]).findings:
                end.findings = doctors.findings(end.backend if self.verdict.family == "rdma" else None)

    def _exited(self, status: int, watch: _Watch) -> None:
        if status == _USAGE_ERROR and not watch.busy and not self.done:
            raise gpunetio.UsageError("pytest refused to run, for the reason above.")
        if watch.ended and status == watch.ended.status:
            if status in (_INTERNAL_ERROR, _USAGE_ERROR):
                self.verdict.problems.append(f"pytest ended with status {status}, for a reason that it printed.")
            return
        cause = f"the process exited with status {status}"
        if status < 0:
            cause = f"the process was killed by signal {-status} ({signal.strsignal(-status)})"
        if not watch.busy:
            self._blame(None, watch, "", cause)
        for started, _ in list(watch.busy.values()):
            self._blame(started, watch, "the test ends", cause)

    def _overdue(self, watch: _Watch) -> bool:
        now = time.monotonic()
        for started, since in watch.busy.values():
            if started.limit and now - since > started.limit:
                watch.process.ask_for_stacks(started.pid)
                self._blame(started, watch, f"an end within {started.limit:g} s", f"it hung for {started.limit:g} s")
                return True
        limit = (watch.ended.limit or math.inf) if watch.ended else SILENCE
        if not watch.busy and now - watch.heard > limit:
            self._blame(None, watch, "", f"it hung for {limit:g} s")
            return True
        return False

    def _blame(self, started: Started | None, watch: _Watch, expected: str, cause: str) -> None:
        if started and started.name:
            result = self.planned[started.name].model_copy()
            result.outcome, result.finished, result.expected, result.actual = "failed", True, expected, cause
            result.message = f"The test did not end: {cause}.\n{watch.process.errors}".strip()
            result.seconds = time.monotonic() - watch.busy[started.pid][1]
            self._record(result, watch)
        else:
            when = "while opening the device" if started else "as it ended" if watch.ended else "outside any test"
            self.verdict.problems.append(f"The worker failed {when}: {cause}.")
            self.listed_only = False

    def _record(self, result: Result, watch: _Watch) -> None:
        result.direction = self.direction
        self.verdict.record(result)
        self.done[result.name] = result
        if result.failed_unexpectedly:
            watch.failures.append(result)
        self.on_result(result)


@contextlib.contextmanager
def _signals_interrupt() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if threading.current_thread() is threading.main_thread() and signal.getsignal(number) == signal.SIG_DFL:
                undo.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        yield
