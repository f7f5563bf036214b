"""Lets a CUDA kernel drive the network itself. Start with `open` and `compile`."""

from gpunetio.errors import (
    CompileError,
    ConfigError,
    Error,
    FallbackWarning,
    FileError,
    KernelError,
    QueueError,
    TeamError,
    Unavailable,
    UsageError,
    WaitTimeout,
    WireError,
)
from gpunetio.executors.base import Stream
from gpunetio.handles.buffer import Buffer
from gpunetio.handles.device import Device, DeviceInfo
from gpunetio.handles.queue import Queue
from gpunetio.handles.signals import Signals
from gpunetio.handles.table import Table
from gpunetio.kernels.compile import compile
from gpunetio.kernels.headers import get_include, include_dirs
from gpunetio.kernels.launch import Launch
from gpunetio.kernels.module import Kernel, Module
from gpunetio.rdma.channel import Channel
from gpunetio.selection.opening import open
from gpunetio.team import Shared, SharedSignals, Team

__version__ = "0.1.0"

__all__ = [
    "Buffer",
    "Channel",
    "CompileError",
    "ConfigError",
    "Device",
    "DeviceInfo",
    "Error",
    "FallbackWarning",
    "FileError",
    "Kernel",
    "KernelError",
    "Launch",
    "Module",
    "Queue",
    "QueueError",
    "Shared",
    "SharedSignals",
    "Signals",
    "Stream",
    "Table",
    "Team",
    "TeamError",
    "Unavailable",
    "UsageError",
    "WaitTimeout",
    "WireError",
    "compile",
    "get_include",
    "include_dirs",
    "open",
]
