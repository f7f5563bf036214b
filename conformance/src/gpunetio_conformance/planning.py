"""Which of the collected tests are the suite's, and what each may expect of the device."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pytest
from pydantic import BaseModel

from gpunetio_conformance.facts import Facts
from gpunetio_conformance.verdict import Result


class Turn(BaseModel):
    """What a worker is told of a run between two hosts."""

    socket: Path  # of the relay
    names: list[str] | None  # the tests to run, unless pytest's arguments choose
    far_is_here: bool  # the other host runs no kernels, so this one runs its direction for it
    capabilities: list[str]  # the other host's


PACKAGE = Path(__file__).parent
TEST_SECONDS = 120  # the first test to use a kernel file also compiles it
CROSSING = pytest.StashKey[Turn]()  # on each test whose links reach another host
EXECUTOR = pytest.StashKey[str]()  # on the config: the one that the report names
BACKEND = pytest.StashKey[str]()  # likewise
FAILED = pytest.StashKey[bool]()  # on a test, by the time that its fixtures end
_NOT_APPLICABLE = pytest.StashKey[str]()


def does_not_apply(item: pytest.Item, reason: str) -> None:
    """For another plugin's `pytest_collection_modifyitems`: skips the test, and --strict does not object."""
    item.stash[_NOT_APPLICABLE] = reason


def found_not_to_apply(item: pytest.Item) -> bool:
    """A test may call `does_not_apply` itself, just before it skips."""
    return _NOT_APPLICABLE in item.stash


def in_suite(path: Path, config: pytest.Config) -> bool:
    if config.getoption("gpunetio_logs", None):
        return True
    added = (config.invocation_params.dir / one for one in config.getoption("gpunetio_include"))
    return any(path.resolve().is_relative_to(folder.resolve()) for folder in (PACKAGE, *added))


def name_of(item: pytest.Item) -> str:
    """Unlike its node ID, this is the same wherever pytest's root is."""
    file = item.path.relative_to(PACKAGE) if item.path.is_relative_to(PACKAGE) else item.path.name
    return f"{file}::{item.nodeid.partition('::')[2]}"


def time_limit(config: pytest.Config, item: pytest.Item | None = None) -> float:
    """In seconds, or 0 for none."""
    if item and (marker := item.get_closest_marker("timeout")):
        return float(marker.args[0] if marker.args else marker.kwargs.get("timeout", 0))
    given = config.getoption("timeout", None)
    limit = float(TEST_SECONDS if given is None else given)
    soaks = item and item.get_closest_marker("soak")
    return limit + (config.getoption("gpunetio_soak") or 0) if limit and soaks else limit


def plan(item: pytest.Item, near: Facts, lacks: dict[str, str]) -> Result:
    name, missing = name_of(item), _missing(item, near, lacks)
    return Result(
        name=name,
        guarantees=_marked(item, "guarantee"),
        capabilities=_marked(item, "requires"),
        applies=not missing,
        crosses=CROSSING in item.stash,
        message=missing or "the test did not run",
        known_failure=next((why for pattern, why in near.known_failures.items() if names(pattern, [name])), None),
    )


def names(pattern: str, tests: Iterable[str]) -> bool:
    """Whether it fits any, with or without its file and its parameters. Only `*` is special, as names have brackets."""
    expression = re.compile(r"(.*::)?" + ".*".join(map(re.escape, pattern.split("*"))) + r"(\[.*\])?")
    return any(map(expression.fullmatch, tests))


def _missing(item: pytest.Item, near: Facts, lacks: dict[str, str]) -> str | None:
    if lacking := [name for name in _marked(item, "requires") if name not in near.capabilities]:
        return f"needs the capability {', '.join(lacking)}, which {near.backend}/{near.driver} does not claim"
    if lacking := [lacks[name] for name in _marked(item, "carries") if name in lacks]:
        return f"needs {lacking[0]}"
    if item.get_closest_marker("gpu") and near.executor != "cuda":
        return "needs the cuda executor: a GPU, gpunetio[cuda], and executor set to auto or cuda"
    return item.stash.get(_NOT_APPLICABLE, None)


def _marked(item: pytest.Item, name: str) -> list[Any]:
    return sorted({value for marker in item.iter_markers(name) for value in marker.args})
