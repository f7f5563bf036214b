"""The pytest plugin of a worker whose links reach another host."""

from pathlib import Path

import pytest

from gpunetio_conformance import planning
from gpunetio_conformance.steps import NEEDS


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--gpunetio-turn", metavar="F", type=Path, help="set by `gpunetio conformance`")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    turn = planning.Turn.model_validate_json(config.getoption("gpunetio_turn").read_bytes())
    if turn.names is not None:
        # The other host's names are only ever compared with those of this host's own tests.
        names = set(turn.names)
        items[:] = [item for item in items if planning.name_of(item) in names]
    for item in items:
        if "other_host" in getattr(item, "fixturenames", ()) and not item.get_closest_marker("one_host"):
            item.stash[planning.CROSSING] = turn
            needed = {name for marker in item.iter_markers("requires") for name in marker.args} & set(NEEDS.values())
            if lacking := sorted(needed - set(turn.capabilities)):
                planning.does_not_apply(item, f"needs the capability {', '.join(lacking)} on the other host")
        if turn.far_is_here and not item.get_closest_marker("any_near_end"):
            planning.does_not_apply(item, "needs gpunetio at the near end, and pyverbs has only the verbs")
