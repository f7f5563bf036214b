import contextlib

import pytest

from . import double
from .cards import Lab
from .ends import End
from .processes import Process


@pytest.fixture
def near():
    """Makes ends in this process, on the configured executor."""
    with contextlib.ExitStack() as ends:
        yield lambda *arguments, **keywords: ends.enter_context(contextlib.closing(End(*arguments, **keywords)))


@pytest.fixture(scope="module")
def shared_process():
    process = Process()
    yield process
    process.kill()


@pytest.fixture
def far(shared_process):
    """Makes ends in another process, which the test must leave running."""
    with contextlib.ExitStack() as ends:
        yield lambda *arguments, **keywords: ends.enter_context(
            contextlib.closing(shared_process.end(*arguments, **keywords))
        )


@pytest.fixture(params=["near", "far"])
def peer(request):
    """Each of those in turn: the driver takes another path to a peer in its own process."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def start_process():
    """Starts processes that the test may freeze or kill."""
    with contextlib.ExitStack() as processes:

        def start(*arguments, **keywords):
            process = Process(*arguments, **keywords)
            processes.callback(process.kill)
            return process

        yield start


@pytest.fixture(scope="session")
def shared_lab(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("lab"))
    yield lab
    lab.process.kill()


@pytest.fixture
def lab(request, missing_tool):
    """A process on the ConnectX double, with one InfiniBand port until the test describes another machine."""
    if remedy := double.missing():
        missing_tool(remedy)
    lab = request.getfixturevalue("shared_lab")
    lab.machine()
    yield lab
    assert lab.double.leaks() == []
