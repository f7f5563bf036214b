import contextlib

import pytest

import gpunetio
from gpunetio_eth.private_network import private_network

from .mlx5_support import card, shared_card  # noqa: F401  (fixtures)


@pytest.fixture
def make_network(missing_tool):
    """Moves the test into a namespace of its own, with a veth pair `near` and `far`. Takes `mtu` and `queues`."""
    with contextlib.ExitStack() as made:

        def make(**shape):
            try:
                made.enter_context(private_network(**shape))
            except gpunetio.Unavailable as error:
                missing_tool(str(error))

        yield make


@pytest.fixture
def network(make_network):
    make_network()
