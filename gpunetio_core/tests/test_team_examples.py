"""The programs in docs/examples/teams. Each checks its own result, and runs on a GPU where there is one."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from gpunetio_core.tests.test_nvrtc import quickly

import gpunetio
from gpunetio._core.kernels import headers
from gpunetio._core.kernels.compile import make_program
from gpunetio._core.selection import registry
from gpunetio._runtime.cache import Cache
from gpunetio._runtime.program import read_signatures

pytestmark = pytest.mark.slow

FOLDER = Path(__file__).parents[2] / "docs/examples/teams"
MPIRUN = ["mpirun", "-n", "4", "--oversubscribe", "--bind-to", "none"]
OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,tcp",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_plm_rsh_agent": "false",
}


def source_of(name):
    (source,) = re.findall(r'r"""(.*?)"""', (FOLDER / name).read_text(), re.DOTALL)
    return source


def run(command, variables=None):
    """Gives what it printed."""
    environment = os.environ | (variables or {})
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, timeout=280, check=True).stdout


def compile_ahead(name):
    """Once, where each rank would."""
    with gpunetio.Team.local(1)[0] as team:
        gpunetio.compile(source_of(name), team.device)


@pytest.mark.parametrize(
    ("arguments", "backend"),
    [([], "dma"), pytest.param(["--no-p2p"], "verbs_open", marks=pytest.mark.thorough)],
    ids=["p2p", "soft"],
)
def test_experts(any_device, missing_tool, arguments, backend):
    if not importlib.util.find_spec("torch"):
        missing_tool("pip install torch")
    how = "as a CUDA graph" if any_device.info.executor == "cuda" else "eagerly"
    assert f"match one process: {how}, through {backend}." in run([sys.executable, FOLDER / "experts.py", *arguments])


def test_shrink():
    assert "went on without [3]" in run([sys.executable, FOLDER / "shrink.py"])


def test_halo_under_mpirun(missing_tool):
    if not (shutil.which("mpirun") and importlib.util.find_spec("mpi4py")):
        missing_tool("Install openmpi-bin and mpi4py.")
    compile_ahead("halo.py")
    printed = run([*MPIRUN, sys.executable, FOLDER / "halo.py"], OPEN_MPI)
    assert sorted(printed.splitlines()) == [f"Rank {rank} of 4: 25 steps match NumPy." for rank in range(4)]


@pytest.mark.parametrize("name", sorted(path.name for path in FOLDER.glob("*.py") if "__global__" in path.read_text()))
def test_an_examples_kernels_build_for_a_gpu(nvrtc, tmp_path, name):
    """With p2p alone, which is quickest. test_nvrtc.py builds these calls with every backend."""
    folders = headers.include_path({("rdma", "dma"): registry.load()[0]["dma"].families["rdma"]}, Cache(tmp_path))
    source = source_of(name)
    built = read_signatures(nvrtc.build(quickly(make_program(source, folders, {}, ()))))
    assert set(built) >= set(re.findall(r"__global__ void (\w+)\(", source)) > set()
