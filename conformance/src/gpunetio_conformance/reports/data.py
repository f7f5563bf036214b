"""The report as JSON. docs/conformance.md describes each key."""

import json
from datetime import UTC, datetime
from typing import Any

import gpunetio
from gpunetio_conformance.verdict import Outcome, Verdict

VERSION = 1  # goes up when a key changes its meaning or goes away, but not for a new key


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def outcome_of(counts: dict[Outcome, int]) -> Outcome:
    """Of a guarantee or a capability. A known failure breaks it like any other."""
    return "failed" if counts["failed"] else "passed" if counts["passed"] else "skipped"


def render(verdict: Verdict) -> str:
    objections = verdict.objections()
    document = {
        "version": VERSION,
        "gpunetio": gpunetio.__version__,
        "written": now(),
        "family": verdict.family,
        "passed": not objections,
        "objections": objections,
        "strict": verdict.strict,
        "seed": verdict.seed,
        "soak": verdict.soak,
        "ends": {name: end.model_dump() for name, end in verdict.ends.items()},
        **_counts(verdict),
        "outcomes": {
            "guarantees": {number: outcome_of(counts) for number, counts in verdict.by_guarantee().items()},
            "capabilities": {name: outcome_of(counts) for name, counts in verdict.by_capability().items()},
        },
        "directions": {way: _counts(verdict, way) for way in verdict.directions if way},
        "deselected": verdict.deselected,
        "left_out": verdict.left_out,
        "tests": [result.model_dump() for result in verdict.results.values()],
    }
    return json.dumps(document, indent=2)


def _counts(verdict: Verdict, direction: str | None = None) -> dict[str, Any]:
    return {
        "totals": verdict.totals(direction),
        "guarantees": verdict.by_guarantee(direction),
        "capabilities": verdict.by_capability(direction),
    }
