"""Puts the findings together."""

from dataclasses import dataclass
from pathlib import Path

from gpunetio._diagnostics.explain import reading
from gpunetio._diagnostics.explain.causes import Causes
from gpunetio._diagnostics.explain.job import Finding, Job, Rank
from gpunetio._diagnostics.explain.sequences import find_differences
from gpunetio._diagnostics.explain.slowness import find_slow_ranks


@dataclass(frozen=True)
class Report:
    dumps: int
    findings: list[Finding]  # causes first
    missing: list[Rank]
    unused: dict[str, str]


def explain(folder: Path) -> Report:
    dumps, unused = reading.read_folder(folder)
    job = Job(dumps)
    findings = [finding for team in job.teams.values() for finding in find_differences(team)]
    findings += Causes(job, [rank for finding in findings for rank in finding.ranks]).find()
    if not any(dump.failures or dump.waits for dump in dumps):  # the time of a hang would count as slowness
        findings += find_slow_ranks(job)
    return Report(len(dumps), findings, [rank for rank in job.ranks if not rank.dumps], unused)
