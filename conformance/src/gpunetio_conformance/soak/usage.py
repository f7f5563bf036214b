"""What this process holds, whether that stays flat, and how much more it may take."""

import contextlib
import ctypes
import gc
import os
import re
from collections.abc import Sequence
from pathlib import Path

Usage = dict[str, int]

# Allocators keep some memory back, and the thread of an idle stream lingers.
ALLOWANCE = {"memory_bytes": 16 << 20, "descriptors": 2, "threads": 4}


def measure() -> Usage:
    gc.collect()
    with contextlib.suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)
    return {
        "memory_bytes": _bytes("/proc/self/status", "VmRSS") + _bytes("/proc/self/status", "VmSwap"),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
    }


def growth(samples: Sequence[Usage]) -> Usage:
    """From the most of the first third, which warms up, to the least of the last sixth. A peak is thus no leak."""
    early, late = samples[: len(samples) // 3], samples[-(len(samples) // 6) :]
    return {name: min(one[name] for one in late) - max(one[name] for one in early) for name in ALLOWANCE}


def free_memory() -> int:
    """In bytes: the machine's, or what a container's limit leaves."""
    free = _bytes("/proc/meminfo", "MemAvailable")
    with contextlib.suppress(OSError, ValueError):  # no such group, or no limit
        most, used = (int(Path("/sys/fs/cgroup", name).read_text()) for name in ("memory.max", "memory.current"))
        free = min(free, most - used)
    return free


def _bytes(path: str, field: str) -> int:
    found = re.search(rf"^{field}:\s+(\d+) kB", Path(path).read_text(), re.MULTILINE)
    return 1024 * int(found[1]) if found else 0
