"""Ends a run."""

from pathlib import Path

import gpunetio
from gpunetio_conformance import reports
from gpunetio_conformance.reports import terminal
from gpunetio_conformance.runner.process import show
from gpunetio_conformance.verdict import Verdict


def conclude(verdict: Verdict, report: Path | None) -> int:
    """Writes the report, prints the verdict and returns the exit status."""
    objections = verdict.objections()
    if report:
        try:
            reports.write(verdict, report)
        except gpunetio.Error as error:
            objections.append(str(error))
    show("\n".join(["", " gpunetio conformance ".center(80, "="), *terminal.summary(verdict, objections), ""]))
    return 1 if objections else 0
