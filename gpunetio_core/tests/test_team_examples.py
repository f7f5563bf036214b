"""The programs in docs/examples/teams. Each checks its own result, and runs on a GPU where there is one."""

import contextlib
import importlib.util
import os
import re
import shutil
import socket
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
# Importing transformers is most of the cost, so this does it once for both ranks.
AS_TWO_RANKS = """
import multiprocessing, os, runpy, sys
from transformers import AutoTokenizer, GPT2LMHeadModel

def be(rank):
    os.environ.update(RANK=rank, LOCAL_RANK=rank)
    runpy.run_path(sys.argv.pop(1), run_name="__main__")

ranks = [multiprocessing.get_context("fork").Process(target=be, args=rank, daemon=True) for rank in "01"]
[rank.start() for rank in ranks]
[rank.join(250) for rank in ranks]
sys.exit(any(rank.exitcode != 0 for rank in ranks))
"""


def source_of(name):
    (source,) = re.findall(r'r"""(.*?)"""', (FOLDER / name).read_text(), re.DOTALL)
    return source


def run(command, *environments):
    """A process for each environment. Gives what they printed."""
    with contextlib.ExitStack() as stack:
        processes = []
        for variables in environments or [{}]:
            process = subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True)
            processes.append(stack.enter_context(process))
            stack.callback(process.terminate)
        printed = "".join(process.communicate(timeout=280)[0] for process in processes)
    assert not any(process.returncode for process in processes)
    return printed


def compile_ahead(name):
    """Once, where each rank would."""
    with gpunetio.Team.local(1)[0] as team:
        gpunetio.compile(source_of(name), team.device)


@pytest.fixture
def two_ranks(missing_tool):
    """What torchrun would set for both."""
    if not importlib.util.find_spec("transformers"):
        missing_tool("Install torch and transformers.")
    compile_ahead("kv_transfer.py")
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
    return place | {"WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}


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


def test_kv_transfer_on_the_real_model(two_ranks, missing_tool):
    if os.environ.get("HF_HUB_OFFLINE") == "1":
        missing_tool("This downloads distilgpt2: unset HF_HUB_OFFLINE.")
    command = [sys.executable, "-c", AS_TWO_RANKS, FOLDER / "kv_transfer.py", "distilbert/distilgpt2"]
    printed = run(command, two_ranks | {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"})  # CUDA must not start before the fork
    assert "Model: distilbert/distilgpt2.\nFrom 6 layers, the same tokens as one process" in printed


@pytest.mark.gpu
def test_kv_transfer_says_when_it_has_no_model(two_ranks, tmp_path):
    offline = two_ranks | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    ranks = [offline | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"]
    printed = run([sys.executable, FOLDER / "kv_transfer.py"], *ranks)
    assert "a small seeded GPT-2" in printed
    assert "From 4 layers, the same tokens as one process" in printed


@pytest.mark.parametrize("name", sorted(path.name for path in FOLDER.glob("*.py") if "__global__" in path.read_text()))
def test_an_examples_kernels_build_for_a_gpu(nvrtc, tmp_path, name):
    """With p2p alone, which is quickest. test_nvrtc.py builds these calls with every backend."""
    folders = headers.include_path({("rdma", "dma"): registry.load()[0]["dma"].families["rdma"]}, Cache(tmp_path))
    source = source_of(name)
    built = read_signatures(nvrtc.build(quickly(make_program(source, folders, {}, ()))))
    assert set(built) >= set(re.findall(r"__global__ void (\w+)\(", source)) > set()
