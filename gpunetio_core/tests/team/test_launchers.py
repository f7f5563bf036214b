"""Four ranks under torchrun and under mpirun, in a network namespace, since launchers ask DNS for names."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from .support import local

pytestmark = pytest.mark.slow

PROGRAM = Path(__file__).with_name("launched.py")
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMPI_MCA_btl": "self,vader", "OMPI_MCA_oob_tcp_if_include": "lo"}
AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}


@pytest.fixture
def launch(missing_tool):
    private = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    if not shutil.which("unshare") or subprocess.run([*private, "true"], capture_output=True).returncode:
        missing_tool("apt install iproute2 util-linux, and allow user namespaces")

    def run(*command, **variables):
        environment = os.environ | LOOPBACK | AS_ROOT | variables
        result = subprocess.run([*private, *command], env=environment, capture_output=True, text=True, timeout=250)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run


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
