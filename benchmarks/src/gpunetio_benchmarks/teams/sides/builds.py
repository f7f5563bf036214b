"""Builds a baseline with nvcc, against an installed wheel that is never imported. The result is cached."""

import contextlib
import hashlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import gpunetio
from gpunetio._config import Settings
from gpunetio._runtime.cache import KEY_DIGITS, Cache

HERE = Path(__file__).parent
SECONDS = 180


def installed(path: str, remedy: str) -> Path:
    for folder in sys.path:
        if (found := Path(folder, path).absolute()).exists():
            return found
    raise gpunetio.Unavailable(f"It is not installed: {remedy}.")


def find_nvcc() -> Path:
    for folders in (None, f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin"):
        if found := shutil.which("nvcc", path=folders):
            return Path(found).resolve()
    try:
        return installed("nvidia/cu13/bin/nvcc", "")
    except gpunetio.Unavailable:
        raise gpunetio.Unavailable("nvcc builds it: put that on PATH, or set CUDA_HOME.") from None


class Build:
    """Making one starts nvcc and waits for nothing. `theirs` is a file that changes with the wheel's version."""

    def __init__(self, source: Path, architecture: str, ranks: int, options: Sequence[str], theirs: Path) -> None:
        nvcc = find_nvcc()
        command = [str(nvcc), str(source), f"-arch={architecture}", f"-DRANKS={ranks}", "-O3", "-std=c++17", "-w"]
        command += ["-shared", "-Xcompiler=-fPIC", f"-L{nvcc.parent.parent / 'lib'}", *options]
        inputs = [path.read_bytes() for path in (source, HERE / "native.cuh", theirs)]
        digest = hashlib.sha256(repr((command, nvcc.stat().st_size, inputs)).encode()).hexdigest()
        self._cache, self._name = Cache(Settings().config.cache_dir), f"{digest[:KEY_DIGITS]}.module"
        self._cached = self._cache.get(self._name)
        self._resources = contextlib.ExitStack()
        if self._cached:
            return
        self._folder = Path(self._resources.enter_context(tempfile.TemporaryDirectory(prefix="gpunetio-build-")))
        with (self._folder / "log").open("w") as log:
            self._nvcc = subprocess.Popen(
                [*command, "-o", self._folder / "built.so"],
                stdout=log,
                stderr=log,
                env=os.environ | {"TMPDIR": str(self._folder)},
                start_new_session=True,  # so that its compilers can be ended with it
            )
        self._resources.callback(self._end)

    def wait(self) -> Path:
        if self._cached:
            return self._cached[0]
        try:
            if self._nvcc.wait(SECONDS):
                lines = (self._folder / "log").read_text(errors="replace").splitlines()
                errors = [line for line in lines if "error" in line or "undefined" in line] or lines[-2:]
                raise gpunetio.Unavailable(f"It did not build: {' '.join(errors[:2])}")
        except subprocess.TimeoutExpired:
            raise gpunetio.Unavailable(f"It did not build in {SECONDS} s.") from None
        return self._cache.put(self._name, (self._folder / "built.so").read_bytes())

    def close(self) -> None:
        self._resources.close()

    def _end(self) -> None:
        if self._nvcc.poll() is None:
            os.killpg(self._nvcc.pid, signal.SIGKILL)
            self._nvcc.wait()


def nvshmem(architecture: str, ranks: int) -> Build:
    header = "include/non_abi/nvshmem_version.h"
    version = installed(f"nvidia/nvshmem/{header}", "pip install nvidia-nvshmem-cu13")
    root = version.parents[2]
    options = ["-rdc=true", f"-I{root}/include", f"-L{root}/lib", f"-Xlinker=-rpath={root}/lib"]
    options += ["-l:libnvshmem_host.so.3", "-lnvshmem_device"]
    return Build(HERE / "nvshmem.cu", architecture, ranks, options, version)


def vllm(architecture: str, ranks: int) -> Build:
    return _from_flashinfer("vllm.cu", "vllm_custom_all_reduce.cuh", architecture, ranks)


def tensorrt_llm(architecture: str, ranks: int) -> Build:
    return _from_flashinfer("tensorrt_llm.cu", "trtllm_allreduce_fusion.cuh", architecture, ranks)


def _from_flashinfer(source: str, header: str, architecture: str, ranks: int) -> Build:
    theirs = installed(f"flashinfer/data/include/flashinfer/comm/{header}", "pip install --no-deps flashinfer-python")
    data = theirs.parents[3]
    options = [f"-I{data}/include", f"-I{data}/spdlog/include", "--expt-relaxed-constexpr", "-DNDEBUG"]
    return Build(HERE / source, architecture, ranks, options, theirs)
