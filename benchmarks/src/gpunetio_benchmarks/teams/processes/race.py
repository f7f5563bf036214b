"""Races our side against one baseline after another. A baseline's failure costs only its own figures."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import gpunetio
from gpunetio_benchmarks.harness import Figure, Row, Session, WrongResult, not_run
from gpunetio_benchmarks.teams import sides
from gpunetio_benchmarks.teams.processes.job import Job, Lost
from gpunetio_benchmarks.teams.processes.venue import GPU_RANKS, Venue, open_venue
from gpunetio_benchmarks.teams.sides.builds import Build
from gpunetio_benchmarks.teams.sides.side import Case

OURS = f"{sides.__name__}.ours:Ours"
KERNELS = Path(sides.__file__).with_name("ours.cu")
OUR_SECONDS = 240  # it may have to compile, and its own waits have deadlines
OPEN_SECONDS = 40  # for a baseline to start
GPU_SECONDS, CPU_SECONDS = 15, 120  # for each later command to a baseline


@dataclasses.dataclass(frozen=True)
class Baseline:
    name: str
    side: str  # as module:class
    needs_gpu: bool = True
    build: Callable[[str, int], Build] | None = None  # starts on its library, for an architecture and so many ranks
    variables: Mapping[str, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Heat:
    """One row."""

    series: str
    name: str
    case: Case
    conditions: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext


class Entrant:
    """A job, seen as one side of a race."""

    def __init__(self, job: Job, seconds: float) -> None:
        self.job, self._seconds = job, seconds
        self.wrong: dict[str, str] = {}

    def checked_forms(self, case: Case) -> list[str]:
        """Those that give the right result on every rank. `wrong` has the others."""
        forms, self.wrong = self.job.ask(self._seconds, "prepare", **dataclasses.asdict(case))[0], {}
        for form in forms:
            if faults := [fault for fault in self.job.ask(self._seconds, "check", form=form) if fault]:
                self.wrong[form] = faults[0]
        return [form for form in forms if form not in self.wrong]

    def microseconds(self, form: str) -> float:
        """For one call, on the slowest rank."""
        return float(max(self.job.ask(self._seconds, "microseconds", form=form)))

    def finish(self) -> None:
        with contextlib.suppress(Lost):  # its figures stand
            self.job.ask(self._seconds, "close")
        self.job.close()


class BaselineLost(Exception):
    """Tells a baseline's failure from one of ours."""


@contextlib.contextmanager
def _of_the_baseline() -> Iterator[None]:
    try:
        yield
    except Lost as error:
        raise BaselineLost(str(error)) from None


class Race:
    def __init__(self, session: Session, venue: Venue, baselines: Sequence[Baseline], our_side: str = OURS) -> None:
        """Starts every job and build side by side, and waits for all, so that none disturbs a timing."""
        self._session, self._venue, self._our_side = session, venue, our_side
        self._reported: set[tuple[str, str]] = set()
        self._absent: dict[str, str] = {}  # the reason, for each baseline that is out
        self._waiting: dict[str, tuple[Job, dict[str, Any]]] = {}
        self._ours: Entrant | None = None
        builds, ours = {}, venue.start(our_side)
        with contextlib.ExitStack() as stack:
            for baseline in baselines:
                with self._excusing(baseline.name):
                    if not session.races(baseline.name):
                        raise gpunetio.Unavailable("--against leaves it out.")
                    if baseline.needs_gpu and not venue.on_gpu:
                        raise gpunetio.Unavailable("It needs a GPU.")
                    if baseline.build:
                        builds[baseline.name] = baseline.build(_architecture(session), venue.size)
                        stack.callback(builds[baseline.name].close)
                    self._waiting[baseline.name] = venue.start(baseline.side, baseline.variables), {}
            self._open_ours(ours)
            for name, (job, settings) in self._waiting.items():
                with self._excusing(name):
                    if name in builds:
                        settings["library"] = str(builds[name].wait())
                    job.await_start()

    def against(self, baseline: Baseline, heats: Sequence[Heat]) -> Iterator[Row]:
        """Only this baseline shares the GPU with our side meanwhile."""
        name, theirs = baseline.name, None
        if name not in self._absent:
            job, settings = self._waiting[name]
            with self._surviving(name), _of_the_baseline():
                self._venue.open(job, OPEN_SECONDS, **settings)
                theirs = Entrant(job, GPU_SECONDS if self._venue.on_gpu else CPU_SECONDS)
        repeated = False
        for heat in heats:
            row = None
            if theirs and name not in self._absent:
                with self._surviving(name):
                    row = self._run(heat, name, theirs)
            if not row and (heat.series, heat.name) in self._reported:
                repeated = True
                continue
            yield row or self._run(heat, name, None)
            self._reported.add((heat.series, heat.name))
        if repeated and self._session.races(name):
            yield not_run(self._absent[name], f"against {name}")
        if theirs and name not in self._absent:
            theirs.finish()

    def finish(self) -> None:
        if self._ours:
            self._ours.finish()

    def _open_ours(self, job: Job) -> Entrant:
        self._label = self._venue.open(
            job, OUR_SECONDS, **({"kernels": str(KERNELS)} if self._our_side == OURS else {})
        )
        self._ours = Entrant(job, OUR_SECONDS)
        return self._ours

    @contextlib.contextmanager
    def _excusing(self, name: str) -> Iterator[None]:
        try:
            yield
        except (gpunetio.Unavailable, Lost) as error:
            self._absent[name] = str(error)

    @contextlib.contextmanager
    def _surviving(self, name: str) -> Iterator[None]:
        try:
            yield
        except BaselineLost as error:
            self._absent[name] = str(error)
            self._waiting[name][0].close()
            if self._venue.service:  # a client that faults, or is ended in mid-kernel, can break it for all
                if self._ours:
                    self._ours.job.close()
                self._ours = None
                self._venue.service.restart()

    def _run(self, heat: Heat, name: str, theirs: Entrant | None) -> Row:
        ours = self._ours or self._open_ours(self._venue.start(self._our_side))
        runs = {(True, form): functools.partial(ours.microseconds, form) for form in ours.checked_forms(heat.case)}
        for fault in ours.wrong.values():
            raise WrongResult(f"{heat.series}, {heat.name}: {fault}")
        if theirs:
            with _of_the_baseline():
                forms = theirs.checked_forms(heat.case)
            runs |= {(False, form): _of_the_baseline()(functools.partial(theirs.microseconds, form)) for form in forms}
        with heat.conditions():
            times = self._session.measure(runs)
        own, other = ({form: time for (side, form), time in times.items() if side is ours_} for ours_ in (True, False))

        notes = [self._label, f"ours: {_fastest(own)}" if len(own) > 1 else ""]
        if other:
            notes.append(f"{name}: {_fastest(other)}" if len(other) > 1 else name)
        if theirs and theirs.wrong:
            form, fault = next(iter(theirs.wrong.items()))
            notes.append(
                f"{'left out' if other else 'no baseline'}, as wrong: {name}'s {form}. {fault.partition('. ')[0]}."
            )
        elif not other:
            notes.append(f"no baseline from {name}. {self._absent.get(name, 'None of its kernels fits.')}")
        note, best = " ".join("; ".join(filter(None, notes)).split()), min(other.values(), default=None)
        return Row(heat.name, min(own.values()), "us", baseline=best, against=name, series=heat.series, note=note)


def _architecture(session: Session) -> str:
    return f"sm_{session.device.xp.cuda.Device(session.device.info.gpu).compute_capability}"


def _fastest(times: Mapping[str, Figure]) -> str:
    """Of each algorithm. A form is named by its algorithm, and after a comma its shape."""
    best: dict[str, str] = {}
    for form in sorted(times, key=times.__getitem__):
        best.setdefault(form.partition(",")[0], f"{form} ({times[form]:,.2f})")
    return ", ".join(best.values())


def run(
    session: Session,
    programme: Sequence[tuple[Baseline, Sequence[Heat]]],
    cpu_ranks: int | None = None,
    *,
    gpu_ranks: int = GPU_RANKS,
    our_side: str = OURS,
) -> Iterator[Row]:
    with contextlib.ExitStack() as stack:
        try:
            venue = stack.enter_context(open_venue(session, cpu_ranks, gpu_ranks))
        except gpunetio.Unavailable as error:
            yield not_run(error)
            return
        race = Race(session, venue, [baseline for baseline, _ in programme], our_side)
        for baseline, heats in programme:
            yield from race.against(baseline, heats)
        race.finish()
