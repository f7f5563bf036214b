"""The suite's pytest plugin. Load it with `-p`. It leaves alone every test that is not the suite's."""

import importlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pytest

from gpunetio_conformance import options, planning
from gpunetio_conformance.recorder import Recorder
from gpunetio_conformance.verdict import FAMILIES
from gpunetio_conformance.verdict_plugin import VendorPlugin

pytest.register_assert_rewrite(
    *(
        f"gpunetio_conformance.{name}"
        for name in (
            "link",
            "script",
            "eth.launches",
            "eth.traffic",
            "eth.child",
            "dma.rig",
            "team.group",
            "team.trials",
        )
    )
)

FIXTURES = "gpunetio_conformance.fixtures"
MARKERS = (
    "requires(*capabilities): skipped unless dev.info.capabilities has them all",
    "guarantee(*numbers): the guarantees that the test checks",
    "carries(*traits): skipped unless the eth source has them all: file, live, headers or groups",
    "gpu: needs the cuda executor",
    "one_host: needs both ends in one process, so a run between two hosts runs it in loopback",
    "any_near_end: its near end makes only plain verbs calls, so pyverbs can be that end",
    "large: needs gigabytes of memory, or tens of thousands of posts",
    "soak: runs only with --soak, for that long",
)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("gpunetio", "gpunetio conformance")
    group.addoption("--gpunetio-family", choices=list(FAMILIES), default="rdma", help="whose tests to run")
    group.addoption("--gpunetio-source", help="for eth: udp://ADDRESS or an interface; by default, capture files")
    group.addoption("--gpunetio-peer", metavar="IFACE", help="for eth: the other end of the source's cable")
    group.addoption("--gpunetio-backend", metavar="NAME", help="the backend to test")
    group.addoption("--gpunetio-peer-backend", metavar="NAME", help="another backend, for the far end of each link")
    group.addoption("--gpunetio-strict", action="store_true", help="fail on software stand-ins and on skipped claims")
    group.addoption("--gpunetio-report", metavar="F", type=Path, help="write the results to F: .json, .xml or .html")
    group.addoption("--gpunetio-soak", metavar="SECONDS", type=options.seconds, help="run only the soak, for this long")
    group.addoption("--gpunetio-seed", metavar="N", type=options.seed, help="for the soak; random by default")
    group.addoption("--gpunetio-test", metavar="NAME", help="of the suite, run only this test, named as in a report")
    group.addoption(
        "--gpunetio-include", metavar="PATH", action="append", default=[], help="count these tests as the suite's"
    )


def pytest_configure(config: pytest.Config) -> None:
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)
    if config.option.gpunetio_seed is None:
        config.option.gpunetio_seed = getattr(config, "workerinput", {}).get("gpunetio_seed", options.random_seed())
    if config.getoption("gpunetio_logs", None):  # under the supervisor, worker.py makes the workers' recorders
        if config.option.collectonly:
            config.pluginmanager.register(Recorder(config, lambda event: None))
    elif workerinput := getattr(config, "workerinput", None):
        send = workerinput["gpunetio_events"].send
        config.pluginmanager.register(Recorder(config, lambda event: send(event.model_dump_json())))
    else:
        config.pluginmanager.register(plugin := VendorPlugin(config))
        config.pluginmanager.register(Recorder(config, plugin.apply))


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    node.workerinput["gpunetio_seed"] = node.config.option.gpunetio_seed


def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    others = set(FAMILIES) - {config.getoption("gpunetio_family")}
    return collection_path in {planning.PACKAGE / family for family in others} or None


def pytest_pycollect_makemodule(module_path: Path, parent: pytest.Collector) -> pytest.Module | None:
    if planning.in_suite(module_path, parent.config) and not parent.config.pluginmanager.has_plugin(FIXTURES):
        return SuiteModule.from_parent(parent, path=module_path)
    return None


class SuiteModule(pytest.Module):
    """Holds the suite's fixtures itself, so that they and a vendor's of the same name never meet."""

    def collect(self) -> Iterable[pytest.Item | pytest.Collector]:
        for name, value in vars(importlib.import_module(FIXTURES)).items():
            # pytest has no public test for a fixture. The first name is from 8.4 on.
            if hasattr(value, "_fixture_function_marker") or hasattr(value, "_pytestfixturefunction"):
                vars(self.obj).setdefault(name, value)
        return super().collect()
