"""Four ranks under torchrun and under mpirun."""

import importlib.util
import shutil
import sys
from pathlib import Path

import pytest

from .support import local

pytestmark = pytest.mark.slow

PROGRAM = Path(__file__).with_name("launched.py")


@pytest.fixture
def torchrun(missing_tool):
    if not importlib.util.find_spec("torch"):
        missing_tool("pip install torch")
    return sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=4", "--local-addr=127.0.0.1"


@pytest.fixture
def assert_four_ranks_work(launch):
    with local(1, executor="cpu"):  # compiles once for all
        pass

    def check(*command, **variables):
        said = launch(*command, **variables)
        for rank in range(4):
            assert said.count(f"rank {rank} of 4 through dma,dma,dma,dma, with (1,) odd") == 2

    return check


def test_torchrun(torchrun, assert_four_ranks_work):
    assert_four_ranks_work(*torchrun, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", PROGRAM, "torch")


def test_torchrun_restarts_a_job_that_crashed_before_and_after_its_team(torchrun, assert_four_ranks_work):
    """The launcher's store outlives each attempt. Gloo would trip over its own stale keys if it connected at once."""
    options = "--master-addr=127.0.0.1", "--max-restarts=2"
    assert_four_ranks_work(*torchrun, *options, PROGRAM, "crash", TORCH_GLOO_LAZY_INIT="1")


@pytest.mark.usefixtures("torchrun")
def test_the_bootstrap_on_a_tcp_store(launch):
    tests = Path(__file__).with_name("test_bootstrap.py")
    launch(sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-k", "tcp", tests, IN_NETWORK_NAMESPACE="1")


def test_mpirun(missing_tool, assert_four_ranks_work):
    if not (shutil.which("mpirun") and importlib.util.find_spec("mpi4py")):
        missing_tool("apt install openmpi-bin; pip install mpi4py")
    assert_four_ranks_work("mpirun", "--oversubscribe", "-n", "4", sys.executable, PROGRAM, "mpi")
