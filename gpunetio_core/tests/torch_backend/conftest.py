import importlib.util
import os

import pytest

from .ranks import Ranks

if not importlib.util.find_spec("torch") and not os.environ.get("CI"):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="module")
def ranks():
    processes = Ranks()
    yield processes
    processes.end()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
