import pytest

from .support import local


@pytest.fixture(scope="module", params=["p2p", "own"])
def route(request):
    return request.param


@pytest.fixture(scope="module")
def teams(route):
    """For tests that leave the team sound."""
    with local(3, route, queues=2) as ranks:
        yield ranks
