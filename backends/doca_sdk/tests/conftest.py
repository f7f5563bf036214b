import contextlib
import itertools

import pytest
from backends.verbs_open.tests import double

from .sdk_lab import SdkLab
from .stand_in import StandIn


@pytest.fixture
def needs_double(missing_tool):
    if remedy := double.missing():
        missing_tool(remedy)


@pytest.fixture
def stand_in(tmp_path, needs_double):
    """Makes folders of SDK libraries. Takes the keywords of StandIn."""
    numbers = itertools.count()
    return lambda **shape: StandIn(tmp_path / f"sdk{next(numbers)}", **shape)


@pytest.fixture(scope="session")
def shared_sdk_lab(tmp_path_factory):
    lab = SdkLab(tmp_path_factory.mktemp("sdk_lab"))
    yield lab
    lab.process.kill()


@pytest.fixture
def lab(request, needs_double):
    """A process with the whole stand-in SDK, and one InfiniBand port until the test describes another machine."""
    lab = request.getfixturevalue("shared_sdk_lab")
    lab.machine()
    yield lab
    assert lab.faults() == []


@pytest.fixture
def new_lab(tmp_path, needs_double):
    """Starts a process for an SDK of another shape. Takes the keywords of SdkLab."""
    numbers = itertools.count()
    with contextlib.ExitStack() as labs:

        def start(**shape):
            lab = SdkLab(tmp_path / f"lab{next(numbers)}", **shape)
            labs.callback(lab.process.kill)
            return lab

        yield start
