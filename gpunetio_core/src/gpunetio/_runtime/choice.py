"""Picks the executor."""

import functools
import os
import warnings
from pathlib import Path

from gpunetio._config import Settings
from gpunetio._errors import FallbackWarning, Unavailable
from gpunetio._runtime.cpu.executor import CpuExecutor
from gpunetio._runtime.executor import CUDA_REMEDY, Executor

GPU_DEVICE_FILE = Path("/dev/nvidiactl")

cpu_executor = functools.cache(CpuExecutor)


def cuda_executor(gpu: int | None) -> Executor:
    try:
        from gpunetio._runtime.cuda.executor import executor_for
    except ImportError as error:
        raise Unavailable(f"The cuda executor needs cuda-bindings and CuPy: {error}. {CUDA_REMEDY}") from None
    return executor_for(gpu)


def choose(settings: Settings) -> tuple[Executor, str]:
    """The executor, and why it is not `cuda` if the choice was automatic."""
    config = settings.config
    if config.executor == "cpu":
        if config.gpu is not None and settings.origin(("gpu",)) == settings.origin(("executor",)):
            raise settings.error(("gpu",), "names a GPU, but the executor is 'cpu'. Leave one of them out.")
        return cpu_executor(), ""
    if config.check:
        if config.executor == "cuda" or config.gpu is not None:
            raise settings.error(("check",), "needs the cpu executor. Set executor='cpu', or leave it and gpu out.")
        return cpu_executor(), "the race checker needs the cpu executor"
    try:
        return cuda_executor(config.gpu), ""
    except Unavailable as error:
        if config.executor == "cuda" or config.gpu is not None:
            raise
        if GPU_DEVICE_FILE.exists() and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
            warnings.warn(f"A GPU is present, but kernels will run on the CPU. {error}", FallbackWarning, stacklevel=4)
        return cpu_executor(), str(error)
