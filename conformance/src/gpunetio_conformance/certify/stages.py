"""Runs one stage: a trial, and then `gpunetio conformance`."""

import argparse
import shlex
import sys
import tempfile
import time
from pathlib import Path

from pydantic import BaseModel, ValidationError

import gpunetio
from gpunetio_conformance.certify.children import Children, Ended
from gpunetio_conformance.certify.plan import FIRST_TRANSFER, Plan, Stage
from gpunetio_conformance.certify.record import StageRecord, Trial
from gpunetio_conformance.facts import Facts
from gpunetio_conformance.text import death
from gpunetio_conformance.verdict import Result

TRIAL_SECONDS = 180  # it compiles the suite's main kernel
MOST_FAILURES = 20  # each may sit out a deadline, and more would tell nothing new
MOST_OUTPUT = 8000  # characters


class _SuiteReport(BaseModel):
    objections: list[str]
    ends: dict[str, Facts]
    tests: list[Result]


class Runner:
    def __init__(self, plan: Plan, arguments: argparse.Namespace, children: Children) -> None:
        self._plan, self._arguments, self._children = plan, arguments, children
        self.nic: str | None = arguments.nic

    @property
    def variables(self) -> dict[str, str]:
        """With both ends on one port, the traffic of a stage on one host never leaves its NIC."""
        return {"GPUNETIO_RDMA__NIC": self.nic} if self.nic else {}

    def choose_nic(self) -> str:
        """Returns why a NIC that was named does not open. Raises UsageError for a bad config."""
        trial, _ = self._try(None, None, self.variables)
        if trial.is_usage:
            raise gpunetio.UsageError(trial.refusal)
        if trial.facts and trial.facts.nic:
            self.nic = trial.facts.nic
        return trial.refusal if self._arguments.nic else ""

    def why_not(self, stage: Stage) -> str:
        arguments = self._arguments
        if arguments.stage and stage.name not in arguments.stage:
            return "--stage left it out"
        if stage.kind == "eth":
            return "" if arguments.source else "no ports were named with --source and --peer"
        if stage.kind == "nics":
            return "" if arguments.second_nic else "no second port was named with --second-nic"
        if stage.kind == "link":
            return "" if arguments.connect else "no other host was named with --connect"
        return ""

    def run(self, stage: Stage, record: StageRecord) -> None:
        start, words = time.monotonic(), self._words(stage)
        variables = self._plan.variables(stage) | self.variables
        if stage.kind == "nics":
            variables["GPUNETIO_RDMA__NIC"] = f"{self.nic},{self._arguments.second_nic}"
        named = [f"{name}={value}" for name, value in variables.items() if value != "auto"]
        record.command = shlex.join([*named, "gpunetio", "conformance", *words])
        if self._passes_trial(stage, record, variables):
            self._test(record, words, variables)
        if record.ends:
            record.why_no_card = next(filter(None, (end.why_no_card for end in record.ends.values())), "")
        record.seconds = round(time.monotonic() - start, 1)

    def _words(self, stage: Stage) -> list[str]:
        arguments = self._arguments
        words = ["--family", stage.family, *(["--backend", stage.backend] if stage.backend else [])]
        if stage.kind == "eth":
            words += [f"--source={arguments.source}", f"--peer={arguments.peer}"]
        if stage.kind == "link":
            words += [f"--connect={arguments.connect}"]
        return words + (["-k", " or ".join(self._plan.quick[stage.family])] if arguments.quick else [])

    def _try(self, backend: str | None, source: str | None, variables: dict[str, str]) -> tuple[Trial, Ended]:
        with tempfile.TemporaryDirectory(prefix="gpunetio-certify-") as folder:
            file = Path(folder, "trial.json")
            command = [
                sys.executable,
                "-P",
                "-m",
                f"{__package__}.trial",
                str(file),
                backend or "",
                *filter(None, [source]),
            ]
            ended = self._children.run(command, TRIAL_SECONDS, variables)
            try:
                trial = Trial.model_validate_json(file.read_bytes())
            except (OSError, ValidationError):
                trial = Trial()
        if ended.status != 0 and not trial.failure:
            trial.failure = f"The trial did not end: {_how(ended, TRIAL_SECONDS)}."
        return trial, ended

    def _passes_trial(self, stage: Stage, record: StageRecord, variables: dict[str, str]) -> bool:
        """A driver that cannot move a byte would only sit out a deadline in every test."""
        trial, ended = self._try(stage.backend, self._arguments.source if stage.kind == "eth" else None, variables)
        record.ends, record.why_no_card = {"near": trial.facts} if trial.facts else {}, trial.why_no_card
        if self._children.interrupted:
            record.outcome, record.reason = "cut short", "the run was interrupted"
        elif trial.failure:
            record.outcome, record.reason = "failed", f"its first transfer failed. {trial.failure}"
            record.tests = [Result(name=FIRST_TRANSFER, outcome="failed", finished=True, message=trial.failure)]
            record.tests[0].actual, record.output = trial.failure, ended.output[-MOST_OUTPUT:]
        elif not trial.facts:
            record.outcome, record.reason = "unavailable", trial.refusal
        elif stage.family == "team" and trial.facts.tier == "host_only":
            record.outcome, record.reason = "unavailable", "No driver that uses a NIC opens."
        else:
            if stage.kind == "rdma":
                record.tests = [Result(name=FIRST_TRANSFER, outcome="passed", finished=True, message="")]
            return True
        return False

    def _test(self, record: StageRecord, words: list[str], variables: dict[str, str]) -> None:
        limit = self._arguments.limit
        with tempfile.TemporaryDirectory(prefix="gpunetio-certify-") as folder:
            file = Path(folder, "suite.json")
            command = [sys.executable, "-P", "-m", "gpunetio_conformance", *words, f"--report={file}", "-q"]
            ended = self._children.run([*command, f"--maxfail={MOST_FAILURES}"], limit, variables)
            try:
                report = _SuiteReport.model_validate_json(file.read_bytes())
            except (OSError, ValidationError):
                last = ended.output.strip().rpartition("\n")[2]
                report = _SuiteReport(
                    objections=[f"It wrote no report: {_how(ended, limit)}. {last}"], ends={}, tests=[]
                )
        record.ends, record.tests = report.ends or record.ends, record.tests + report.tests
        record.is_whole = bool(report.tests) and not self._arguments.quick
        failed = sum(one.outcome == "failed" for one in report.tests)
        if ended.overran:
            record.outcome, record.reason = "failed", f"it took over {limit:g} s. Raise --limit, if it was only slow"
        elif self._children.interrupted and ended.status != 0 and not failed:
            record.outcome, record.reason = "cut short", "the run was interrupted"
        elif report.objections or failed:
            record.outcome, record.reason = "failed", " ".join(report.objections) or f"{failed} known failures"
        else:
            record.outcome, record.reason = "passed", ""
        if record.outcome == "failed":
            record.output = ended.output[-MOST_OUTPUT:]


def _how(ended: Ended, limit: float) -> str:
    return f"it hung for {limit:g} s" if ended.overran or ended.status is None else death(ended.status)
