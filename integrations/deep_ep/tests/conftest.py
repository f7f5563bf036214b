import importlib.util
import os
from pathlib import Path

import pytest
from gpunetio_core.tests.torch_backend.ranks import Ranks

PROJECT = Path(__file__).parents[1]

if not importlib.util.find_spec("torch") and not os.environ.get("CI"):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="module")
def ranks():
    """Only these processes find the module, so that no other test does."""
    folders = [PROJECT / "src", PROJECT.parents[1], *filter(None, [os.environ.get("PYTHONPATH")])]
    processes = Ranks(2, PYTHONPATH=os.pathsep.join(map(str, folders)))
    yield processes
    processes.end()
