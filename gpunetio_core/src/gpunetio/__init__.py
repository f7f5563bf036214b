"""Lets a CUDA kernel drive the network itself. Start with `open` and `compile`."""

from gpunetio import moe
from gpunetio._core.buffer import Buffer
from gpunetio._core.device import Device
from gpunetio._core.device_state import DeviceInfo
from gpunetio._core.kernels.compile import compile
from gpunetio._core.kernels.headers import get_include, include_dirs
from gpunetio._core.kernels.launch import Launch
from gpunetio._core.kernels.module import Kernel, Module
from gpunetio._core.queue import Queue
from gpunetio._core.recorder import QueueStats
from gpunetio._core.table import Table
from gpunetio._core.waits import Wait
from gpunetio._diagnostics.traces.tracing import trace
from gpunetio._errors import (
    CompileError,
    CompileWarning,
    ConfigError,
    Error,
    FallbackWarning,
    FileError,
    KernelError,
    QueueError,
    RaceError,
    TeamError,
    Unavailable,
    UsageError,
    WaitTimeout,
    WireError,
)
from gpunetio._open import open
from gpunetio._runtime.executor import Stream
from gpunetio._version import __version__ as __version__
from gpunetio.link import Link
from gpunetio.rdma._channel import Channel
from gpunetio.rdma._signals import Signals
from gpunetio.team import Shared, SharedSignals, Team
from gpunetio.team._recording import TeamStats

__all__ = [
    "Buffer",
    "Channel",
    "CompileError",
    "CompileWarning",
    "ConfigError",
    "Device",
    "DeviceInfo",
    "Error",
    "FallbackWarning",
    "FileError",
    "Kernel",
    "KernelError",
    "Launch",
    "Link",
    "Module",
    "Queue",
    "QueueError",
    "QueueStats",
    "RaceError",
    "Shared",
    "SharedSignals",
    "Signals",
    "Stream",
    "Table",
    "Team",
    "TeamError",
    "TeamStats",
    "Unavailable",
    "UsageError",
    "Wait",
    "WaitTimeout",
    "WireError",
    "compile",
    "get_include",
    "include_dirs",
    "moe",
    "open",
    "trace",
]

for _name in __all__:  # so that tracebacks and pickles name them as users do
    if isinstance(_public := globals()[_name], type) and issubclass(_public, Exception):
        _public.__module__ = __name__
