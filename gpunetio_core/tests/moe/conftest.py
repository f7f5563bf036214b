import numpy
import pytest
from gpunetio_core.tests.team.support import local

from gpunetio.moe import _arena, _staging

from .support import UNEVEN_HOSTS


@pytest.fixture
def random():
    return numpy.random.default_rng(19)


@pytest.fixture(scope="module", params=["p2p", "own", "hosts", UNEVEN_HOSTS], ids=["p2p", "own", "hosts", "uneven"])
def route(request):
    return request.param


@pytest.fixture(scope="module")
def teams(route):
    """For tests that leave the team sound."""
    with local(4, route) as ranks:
        yield ranks


@pytest.fixture
def like_a_gpu(monkeypatch):
    """Gives the cpu executor several blocks of several warps, and either executor a ring that soon comes round."""
    monkeypatch.setitem(_arena.THREADS, "cpu", 64)
    monkeypatch.setattr(_arena, "CPU_BLOCKS", 3)
    monkeypatch.setattr(_staging, "RING_ENTRIES", 5)
