"""Gives the verdict in a pytest run that has no supervisor, such as a vendor's own."""

from collections.abc import Generator
from typing import Any

import pytest

import gpunetio
from gpunetio_conformance import doctor, reports
from gpunetio_conformance.events import EVENT, Event, Finished, Started, apply
from gpunetio_conformance.options import SUBJECT, repeating_command
from gpunetio_conformance.reports import terminal
from gpunetio_conformance.verdict import Verdict


class Judge:
    def __init__(self, config: pytest.Config) -> None:
        chosen = {name: config.getoption(f"gpunetio_{name}") for name in (*SUBJECT, "soak", "seed", "strict")}
        self._verdict = Verdict(**chosen, command=repeating_command(chosen))
        path = config.getoption("gpunetio_report")
        self._path = path and config.invocation_params.dir / path
        self._objections: list[str] | None = None

    def emit(self, event: Event) -> None:
        apply(event.model_copy(deep=True), self._verdict)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._hear(getattr(report, "gpunetio_events", ()))

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._hear(getattr(node, "workeroutput", {}).get("gpunetio_events", ()))

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str) -> None:
        for one in list(self._verdict.results.values()):
            if not one.finished and (crashitem.endswith(one.name) or one.name.endswith(crashitem)):
                words = "The process died during the test."
                died = {"message": words, "expected": "the test ends", "actual": words}
                self.emit(Finished(pid=0, result=one.model_copy(update=died | {"outcome": "failed", "finished": True})))

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        verdict = self._verdict
        if session.config.option.collectonly or exitstatus == pytest.ExitCode.USAGE_ERROR:
            return
        if not (verdict.results or verdict.problems or verdict.strict or verdict.soak or self._path):
            return  # the run was of other tests alone
        self._objections = verdict.objections()
        if self._path:
            if (near := verdict.ends.get("near")) and exitstatus != pytest.ExitCode.INTERRUPTED:
                near.findings = doctor.findings(near.backend if verdict.family == "rdma" else None)
            try:
                reports.write(verdict, self._path)
            except gpunetio.Error as error:
                self._objections.append(str(error))
        if self._objections and exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> Generator[None, None, None]:
        yield  # after pytest's list of failures and skips
        if self._objections is not None:
            terminalreporter.section("gpunetio conformance")
            for line in terminal.summary(self._verdict, self._objections):
                terminalreporter.line(line)

    def _hear(self, lines: Any) -> None:
        for line in lines:
            self.emit(EVENT.validate_json(line))


class Courier:
    """In one of xdist's processes: events ride to the judge on the next report, or on the last word."""

    def __init__(self, workeroutput: dict[str, Any]) -> None:
        self._waiting: list[str] = []
        workeroutput["gpunetio_events"] = self._waiting

    def emit(self, event: Event) -> None:
        if not isinstance(event, Started):
            self._waiting.append(event.model_dump_json())

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: Any) -> None:
        report.gpunetio_events = self._waiting.copy()
        self._waiting.clear()
