"""The suite's pytest plugin: options, markers, timeouts and the verdict. Load it with `-p`."""

from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

import gpunetio
from gpunetio_conformance import report as reports
from gpunetio_conformance.subject import OPTIONS, Subject
from gpunetio_conformance.verdict import FAMILIES, Result, Verdict

pytest.register_assert_rewrite(
    *(
        f"gpunetio_conformance.{name}"
        for name in ("link", "script", "processes", "eth.launches", "eth.traffic", "eth.child", "dma.rig")
    )
)
pytest_plugins = ["gpunetio_conformance.fixtures"]

TEST_SECONDS = 120  # the first test to use a kernel file also compiles it
MARKERS = (
    "requires(*capabilities): skipped unless dev.info.capabilities has them all",
    "guarantee(*numbers): the guarantees that the test checks",
    "carries(*traits): skipped unless the eth source has them all: file, live, headers or groups",
    "gpu: needs the cuda executor",
    "large: needs gigabytes of memory",
)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("gpunetio", "gpunetio conformance")
    group.addoption("--gpunetio-family", choices=list(FAMILIES), default="rdma", help="whose tests to run")
    group.addoption("--gpunetio-source", help="for eth: udp://ADDRESS or an interface; by default, capture files")
    group.addoption("--gpunetio-peer", metavar="IFACE", help="for eth: the other end of the source's cable")
    group.addoption("--gpunetio-backend", metavar="NAME", help="the backend to test")
    group.addoption("--gpunetio-peer-backend", metavar="NAME", help="another backend, for the far end of each link")
    group.addoption("--gpunetio-strict", action="store_true", help="fail on software stand-ins and on skipped claims")
    group.addoption("--gpunetio-report", metavar="F", type=Path, help="write the results to F: .json or .xml")


def pytest_configure(config: pytest.Config) -> None:
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)
    path = config.getoption("gpunetio_report")
    try:
        if path:
            reports.check_path(path)
        found = Subject(**{name: config.getoption(f"gpunetio_{name}") for name in OPTIONS}).examine()
    except gpunetio.Error as error:
        raise pytest.UsageError(str(error)) from None
    verdict = Verdict(found.info, config.getoption("gpunetio_strict"), peer=found.peer)
    config.pluginmanager.register(Judge(verdict, found.lacks, path and path.absolute()))


class Judge:
    def __init__(self, verdict: Verdict, lacks: dict[str, str], path: Path | None) -> None:
        self._lacks = lacks
        self._verdict = verdict
        self._path = path
        self._finished = 0
        self._objections: list[str] | None = None

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        others = set(FAMILIES) - {self._verdict.info.family}
        return collection_path in {Path(__file__).parent / family for family in others} or None

    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        for item in items:
            if unknown := set(_marked(item, "guarantee")) - set(self._verdict.guarantees):
                raise pytest.UsageError(f"{item.nodeid} names a guarantee that does not exist: {unknown}.")
            if config.getoption("timeout") is None and not item.get_closest_marker("timeout"):
                item.add_marker(pytest.mark.timeout(TEST_SECONDS))
            if missing := self._missing(item):
                item.add_marker(pytest.mark.skip(reason=missing))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        # On the report, because under xdist the process that judges has no items.
        report.gpunetio = [_marked(item, "guarantee"), _marked(item, "requires"), not self._missing(item)]
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        marks: Any = getattr(report, "gpunetio", ([], [], True))
        result = self._verdict.results.setdefault(report.nodeid, Result(report.nodeid, *marks))
        result.seconds += report.duration
        if result.outcome != "failed" and (report.when == "call" or not report.passed):
            result.outcome = report.outcome
            result.message = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext

    def pytest_runtest_logfinish(self) -> None:
        self._finished += 1

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        config = session.config
        if config.option.collectonly or hasattr(config, "workerinput") or exitstatus == pytest.ExitCode.USAGE_ERROR:
            return
        self._verdict.cut_short = exitstatus != pytest.ExitCode.OK or self._finished < session.testscollected
        self._objections = self._verdict.objections()
        if self._path:
            try:
                reports.write(self._verdict, self._path)
            except gpunetio.Error as error:
                self._objections.append(str(error))
        if self._objections and exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> Generator[None, None, None]:
        yield  # after pytest's list of failures and skips
        if self._objections is None:
            return
        terminalreporter.section("gpunetio conformance")
        for line in self._verdict.summary():
            terminalreporter.line(line)
        for objection in self._objections:
            terminalreporter.line(f"FAIL: {objection}", red=True)
        if not self._objections:
            terminalreporter.line("PASS", green=True)

    def _missing(self, item: pytest.Item) -> str | None:
        info = self._verdict.info
        if lacking := [name for name in _marked(item, "requires") if name not in info.capabilities]:
            return f"needs the capability {', '.join(lacking)}, which {info.backend}/{info.driver} does not claim"
        if lacking := [self._lacks[name] for name in _marked(item, "carries") if name in self._lacks]:
            return f"needs {lacking[0]}"
        if item.get_closest_marker("gpu") and info.executor != "cuda":
            return "needs the cuda executor: a GPU, gpunetio[cuda], and executor set to auto or cuda"
        return None


def _marked(item: pytest.Item, name: str) -> list[Any]:
    return sorted({value for marker in item.iter_markers(name) for value in marker.args})
