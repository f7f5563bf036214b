"""Kernels that nvcc builds: the manual's CMake project, and our headers in several translation units."""

import dataclasses
import importlib.metadata
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import gpunetio

pytestmark = pytest.mark.slow

PROJECT = Path(__file__).parents[2] / "docs/examples/cmake"
HEADERS = "".join(f"#include <gpunetio/{name}.cuh>\n" for name in ("rdma", "team", "eth", "dma"))

TEAM = r"""
using namespace gpunetio;
__device__ Status look(rdma::Queue q);

__global__ void together(Team team, SharedSignal landed) {
    if (team.alive(1) && look(team.queue(1)) == Status::ok) team.queue(1).signal(landed.on(1));
    team.barrier();
}

// Never called, so both of nvcc's front ends check it and neither spends time on its code.
inline __device__ void collectives(Team team, Shared data, int* counts) {
    team.all_reduce<float>(data, 4);
    team.all_reduce<BFloat16>(data, 4, Reduce::max);
    team.all_gather(data, 4);
    team.broadcast(data, 4, 0);
    team.all_to_all(data, data.local(), 4, counts, counts + team.size());
}
"""
OTHER = "__device__ gpunetio::Status look(gpunetio::rdma::Queue q) { return q.status(); }\n"


@pytest.fixture
def nvcc(missing_tool, monkeypatch):
    """That of NVIDIA's wheel if it is installed, else the system's."""
    for wheel in importlib.metadata.distributions(name="nvidia-cuda-nvcc"):
        toolkit = Path(wheel.locate_file("nvidia/cu13"))
        monkeypatch.setenv("LIBRARY_PATH", str(toolkit / "lib"), prepend=os.pathsep)  # its nvcc looks in lib64
        return toolkit / "bin/nvcc"
    return shutil.which("nvcc") or missing_tool("Install nvcc, with pip install --group builds.")


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=250, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.fixture
def build(nvcc, missing_tool, tmp_path):
    cmake = shutil.which("cmake") or missing_tool("Install CMake: apt install cmake.")

    def build_project(*options):
        tools = f"-DCMAKE_CUDA_COMPILER={nvcc}", f"-DPython_EXECUTABLE={sys.executable}"
        run(cmake, "-S", PROJECT, "-B", tmp_path, *tools, *options)
        run(cmake, "--build", tmp_path)
        return tmp_path / "libscatter.so"

    return build_project


def test_the_project_builds_and_its_launcher_agrees_with_python_on_the_handles(build):
    driver = runpy.run_path(PROJECT / "run.py")
    launcher = driver["load"](build("-DCMAKE_CUDA_ARCHITECTURES=90-real"))
    with gpunetio.open("rdma", executor="cpu") as dev:
        dev.info = dataclasses.replace(dev.info, gpu=-1)  # so that no machine gets as far as a launch
        queue, buffer, stream = dev.queue(), dev.alloc(8), SimpleNamespace(ptr=0)
        remote = dev.attach(buffer.descriptor)
        with pytest.raises(RuntimeError, match="wrong size"):
            driver["scatter"](launcher, stream, queue, buffer, remote)
        with pytest.raises(RuntimeError, match=r"device|driver"):
            driver["scatter"](launcher, stream, queue, remote, buffer)


def test_teams_build_and_two_files_that_include_every_header_link(nvcc, tmp_path):
    (tmp_path / "team.cu").write_text(HEADERS + TEAM)
    (tmp_path / "other.cu").write_text(HEADERS + OTHER)
    includes = [f"-I{folder}" for folder in gpunetio.include_dirs()]
    # With relocatable device code, both the GPU's linker and the host's would refuse a second definition.
    options = "-std=c++17", "-gencode=arch=compute_90,code=sm_90", "-rdc=true"
    run(nvcc, *options, *includes, "-shared", "-Xcompiler=-fPIC", "team.cu", "other.cu", "-o", "both.so", cwd=tmp_path)
    assert b"together" in (tmp_path / "both.so").read_bytes()


@pytest.mark.gpu
def test_the_project_runs(build):
    assert "bytes arrived" in run(sys.executable, PROJECT / "run.py", build()).stdout
