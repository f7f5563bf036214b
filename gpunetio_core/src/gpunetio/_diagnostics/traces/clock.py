"""Relates the clock that kernels read to the wall clock."""

import contextlib
import socket
import time
from pathlib import Path

from gpunetio._core.device import Device
from gpunetio._core.kernels.compile import compile
from gpunetio._core.kernels.results import ResultSlots
from gpunetio._errors import Error

KERNEL = "read_clock"
READINGS = 8
LONGEST_READING = 0.25  # seconds; the GPU may have no multiprocessor free


def name_of(device: Device) -> str:
    """The same in each process whose kernels read that clock."""
    return f"{socket.gethostname()} {device._executor.pci_address or 'cpu'}"


def read(device: Device) -> list[tuple[int, int]]:
    """One moment on both, in nanoseconds. It gives none where no kernel can run now."""
    if device.info.executor == "cpu":
        return [(time.monotonic_ns(), time.time_ns())]
    readings: list[tuple[int, int]] = []
    with contextlib.suppress(Error):
        if device._executor.is_capturing(None):
            return []
        kernel, stream = compile(Path(__file__).with_name("clock.cu"), device)[KERNEL], device.stream()
        stream._follows_caller, slots = False, ResultSlots(device._executor)
        end = time.monotonic() + LONGEST_READING
        while len(readings) < READINGS and time.monotonic() < end:
            kernel(1, 1, (slot := slots.take(),), stream)
            while not (own := slot.first()) and time.monotonic() < end:
                pass
            readings += [(own, time.time_ns())] * bool(own)
    return sorted(readings, key=lambda pair: pair[1] - pair[0])[:1]  # the one that was seen soonest
