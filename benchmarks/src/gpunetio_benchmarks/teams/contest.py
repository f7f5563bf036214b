"""Times one exchange, ours and each form of the baseline, eagerly and as a graph."""

import functools
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from gpunetio_benchmarks.harness import Row
from gpunetio_benchmarks.teams import from_the_cpu
from gpunetio_benchmarks.teams.from_the_cpu import Conductor
from gpunetio_benchmarks.teams.ranks import Ranks

REPEATS = 20  # exchanges in a graph, so that launching it counts for little


@dataclass(frozen=True)
class Form:
    name: str
    step: Any  # queues one exchange, as its runner takes it
    reset: Callable[[], object]
    check: Callable[[int], object]  # after that many exchanges since the reset


def contest(
    ranks: Ranks,
    ours: Form,
    baselines: Callable[[Conductor], Iterable[Form]],
    plays: int,
    series: str,
) -> list[Row]:
    """Microseconds for one exchange: ours, beside the fastest baseline. A timed run has `plays` of a graph."""
    session = ranks.session
    repeats = 2 if session.quick or not session.on_gpu else REPEATS

    def microseconds(play: Callable[[int], None], count: int) -> float:
        start = time.perf_counter()
        play(count)
        return (time.perf_counter() - start) / count / repeats * 1e6

    def checked(form: Form, play: Callable[[int], None], count: int) -> Callable[[], float]:
        form.reset()
        play(1)
        form.check(repeats)
        return functools.partial(microseconds, play, count)

    def modes(runner: Ranks | Conductor, form: Form) -> dict[str, Callable[[], float]]:
        # The eager run also warms up what the graph will hold.
        found = {f"{form.name}, eager": checked(form, functools.partial(runner.eagerly, form.step, repeats), 1)}
        if session.on_gpu:
            found[f"{form.name}, graph"] = checked(form, runner.capture(form.step, repeats), plays)
        return found

    own, forms = modes(ranks, ours), []
    if from_the_cpu.can_run(session):
        conductor = Conductor(session)
        forms = list(baselines(conductor))  # they own the tensors that their graphs use
    theirs = {name: side for form in forms for name, side in modes(conductor, form).items()}
    times = session.measure(own | theirs)

    fastest = {name.rpartition(", ")[2]: name for name in sorted(theirs, key=lambda name: -times[name])}  # by mode
    note = "; ".join(f"{name}: {times[name]:,.1f} us" for name in fastest.values())
    notes = iter([f"baseline {note}" if note else "no baseline: it needs PyTorch, built for this executor"])
    best = min((times[name] for name in theirs), default=None)
    return [Row(case, times[case], "us", baseline=best, series=series, note=next(notes, "")) for case in own]
