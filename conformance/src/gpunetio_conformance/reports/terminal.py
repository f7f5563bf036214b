"""The verdict, as lines for a terminal."""

from collections.abc import Iterator

from gpunetio_conformance.text import one_line
from gpunetio_conformance.verdict import OUTCOMES, Verdict

MOST_FAILURES = 10


def summary(verdict: Verdict, objections: list[str]) -> Iterator[str]:
    ending = [f"FAIL: {objection}" for objection in objections] or ["PASS"]
    return map(one_line, (*_subject(verdict), *_counts(verdict), *_failures(verdict), *ending))


def _subject(verdict: Verdict) -> Iterator[str]:
    for name, end in verdict.ends.items():
        where = {"near": "", "far": "far ends on "}.get(name, f"{name} end: ")
        yield f"{where}backend {end.backend}, driver {end.driver} ({end.tier}), NIC {end.nic or 'none'}"
        yield f"{where}executor {end.executor}, on {end.hardware}"
    yield f"family {verdict.family}, seed {verdict.seed}" + (f", soak of {verdict.soak:g} s" if verdict.soak else "")


def _counts(verdict: Verdict) -> Iterator[str]:
    for way in verdict.directions:
        rows = {f"guarantee {n}: {verdict.guarantees[n]}": counts for n, counts in verdict.by_guarantee(way).items()}
        rows |= {f"capability {name}": counts for name, counts in verdict.by_capability(way).items()}
        rows["all tests"] = verdict.totals(way)
        width = max(map(len, rows))
        yield way.ljust(width) + "".join(f"{outcome:>9}" for outcome in OUTCOMES)
        for label, counts in rows.items():
            yield label.ljust(width) + "".join(f"{counts[outcome]:>9}" for outcome in OUTCOMES)


def _failures(verdict: Verdict) -> Iterator[str]:
    for one in verdict.results.values():
        if one.outcome == "failed" and one.known_failure is not None:
            yield f"known failure {one.label}: {one.known_failure}"
    failed = [one for one in verdict.results.values() if one.failed_unexpectedly]
    for one in failed[:MOST_FAILURES]:
        yield from (f"failed {one.label}", f"  expected {one.expected}", f"  actual   {one.actual}")
        yield f"  repeat   {one.command}"
    if len(failed) > MOST_FAILURES:
        yield f"and {len(failed) - MOST_FAILURES} more failed, which --report lists"
