"""The part of the plugin that lives beside the tests: it prepares the suite's, and tells what each showed."""

from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

import pytest

import gpunetio
from gpunetio_conformance import planning
from gpunetio_conformance.events import Event, Finished, Opened, Planned, Problem, Started
from gpunetio_conformance.facts import Facts
from gpunetio_conformance.mismatch import Comparison, expected_and_actual
from gpunetio_conformance.options import SUBJECT
from gpunetio_conformance.subject import Subject
from gpunetio_conformance.text import printable
from gpunetio_conformance.verdict import FAMILIES, Result


class Recorder:
    def __init__(self, config: pytest.Config, emit: Callable[[Event], None]) -> None:
        self._config, self._emit = config, emit
        self._subject = Subject(**{name: config.getoption(f"gpunetio_{name}") for name in SUBJECT})
        self._near: Facts | None = None
        self._lacks: dict[str, str] = {}
        self._files: set[Path] = set()
        self._collected: list[pytest.Item] = []
        self._results: dict[pytest.Item, Result] = {}
        self._comparison: Comparison | None = None

    def open(self) -> Facts:
        """Raises if the subject cannot be tested."""
        if not self._near:
            self._emit(Started(name=None, limit=planning.time_limit(self._config)))
            found = self._subject.examine()
            self._near, self._lacks = Facts.of(found.info), found.lacks
            self._config.stash[planning.EXECUTOR] = self._near.executor
            self._config.stash[planning.BACKEND] = self._near.backend
            far = {"far": Facts.of(found.peer)} if found.peer else {}
            self._emit(Opened(ends={"near": self._near} | far))
        return self._near

    def why_unfit(self) -> str | None:
        """A failure can leave a process unfit for the next test, as a dead CUDA context does."""
        near = self.open()
        try:
            now = Facts.of(self._subject.examine().info)
        except Exception as error:  # whatever a third party's code raises
            return printable(f"the device no longer opens: {error}")
        return None if now.identity == near.identity else printable(f"the device opens as {now.identity}")

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        report = yield
        if isinstance(collector, pytest.Module | pytest.Class) and planning.in_suite(collector.path, self._config):
            self._files.add(collector.path)
            self._collected += [node for node in report.result if isinstance(node, pytest.Item)]
            if report.failed:
                self._emit(Problem(message=f"{collector.path.name} could not be collected."))
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        yield  # so that -k, -m and other plugins have made their choice
        soaking, only = config.getoption("gpunetio_soak") is not None, config.getoption("gpunetio_test")
        wanted = [item for item in self._collected if bool(item.get_closest_marker("soak")) == soaking]
        chosen = {item for item in wanted if only in (None, planning.name_of(item))} & set(items)
        unchosen = set(self._collected) - chosen
        config.hook.pytest_deselected(items=[item for item in items if item in unchosen])
        items[:] = [item for item in items if item not in unchosen]
        if not chosen or config.option.collectonly:
            return
        try:
            near = self.open()
        except gpunetio.Error as error:
            raise pytest.UsageError(printable(str(error))) from None
        plans = {item: planning.plan(item, near, self._lacks) for item in wanted}
        self._results = {item: plans[item] for item in items if item in chosen}
        for item, result in self._results.items():
            self._prepare(item, result)

        folder = planning.PACKAGE / self._subject.family
        uncollected = [f"{folder.name}/{path.name}" for path in sorted(set(folder.glob("test_*.py")) - self._files)]
        if not uncollected:
            self._check_patterns(near)
        claims = [one.name for item, one in plans.items() if item not in chosen and one.capabilities and one.applies]
        left_out = claims + (uncollected if any(path.parent == folder for path in self._files) else [])
        tests = list(self._results.values())
        self._emit(Planned(tests=tests, left_out=left_out, deselected=len(wanted) - len(tests)))

    def pytest_assertrepr_compare(self, op: str, left: object, right: object) -> None:
        self._comparison = op, left, right

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self._comparison = None
        if result := self._results.get(item):
            self._emit(Started(name=result.name, limit=planning.time_limit(self._config, item)))
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        comparison, self._comparison = self._comparison, None
        if not (result := self._results.get(item)):
            return report
        _make_printable(report)
        if report.failed:
            item.stash[planning.FAILED] = True
        result.seconds += max(report.duration, 0)
        if result.outcome != "failed" and (report.when == "call" or not report.passed):
            result.outcome = report.outcome
            result.message = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
            if report.failed and call.excinfo:
                result.expected, result.actual = expected_and_actual(call.excinfo.value, comparison)
        if report.skipped and planning.found_not_to_apply(item):
            result.applies = False
        if report.failed and result.known_failure is not None:
            report.outcome, report.wasxfail = "skipped", result.known_failure
        if report.when == "teardown":
            result.finished = True
            self._emit(Finished(result=result))
        return report

    def _prepare(self, item: pytest.Item, result: Result) -> None:
        if unknown := set(result.guarantees) - set(FAMILIES[self._subject.family]):
            raise pytest.UsageError(f"{item.nodeid} names a guarantee that does not exist: {unknown}.")
        item.add_marker(pytest.mark.timeout(planning.time_limit(self._config, item)))
        if not result.applies:
            item.add_marker(pytest.mark.skip(reason=result.message))

    def _check_patterns(self, near: Facts) -> None:
        tests = [planning.name_of(item) for item in self._collected]
        for pattern in near.known_failures:
            if not planning.names(pattern, tests):
                self._emit(Problem(message=f"The known failure '{pattern}' names no test. Mend it, or take it out."))


def _make_printable(report: pytest.TestReport) -> None:
    if isinstance(report.longrepr, tuple):
        report.longrepr = (*report.longrepr[:2], printable(report.longrepr[2]))
    elif printable(report.longreprtext) != report.longreprtext:
        report.longrepr = printable(report.longreprtext)
    report.sections = [(title, printable(text)) for title, text in report.sections]
