"""The counts of an all-to-all, as its kernel takes them."""

import functools
from typing import Any

import numpy

from gpunetio._core.checks import whole_number
from gpunetio._errors import UsageError
from gpunetio._runtime._launch import Argument
from gpunetio._runtime.executor import Executor
from gpunetio.team._operands import operand

KEPT_LISTS = 64


def arguments(executor: Executor, size: int, sent: Any, received: Any) -> tuple[tuple[Any, Any], tuple[int, int, bool]]:
    """Their pointers; and their widths, with whether the kernel checks those received."""
    first, first_width = _locate(executor, size, sent, "send_counts")
    second, second_width = _locate(executor, size, received, "recv_counts")
    return (first, second), (first_width, second_width, isinstance(received, list | tuple))


def _locate(executor: Executor, size: int, counts: Any, name: str) -> tuple[Any, int]:
    if isinstance(counts, list | tuple):
        _check_shape((len(counts),), size, name)
        return _in_memory(executor, tuple(whole_number(count, name) for count in counts)), 8
    found = operand(executor, counts, name, writes=name == "recv_counts")
    if found.element.name not in ("int32", "int64", "uint32", "uint64"):
        raise TypeError(f"{name} must hold int32 or int64, not {found.element.name}.")
    _check_shape(tuple(found.shape), size, name)
    return found.pointer, found.element.itemsize


def _check_shape(shape: tuple[int, ...], size: int, name: str) -> None:
    if shape != (size,):
        raise UsageError(f"{name} needs one count for each of the {size} ranks, but has shape {shape}.")


@functools.lru_cache(KEPT_LISTS)
def _in_memory(executor: Executor, counts: tuple[int, ...]) -> Argument:
    if not 0 <= min(counts) <= max(counts) < 2**63:
        raise UsageError(f"Counts are 0 or more rows, not {list(counts)!r:.60}.")
    memory = executor.allocate(8 * len(counts), "host")  # which takes no copy, so it also serves during a capture
    memory.write(numpy.array(counts, numpy.int64).tobytes())
    return Argument(memory.address.to_bytes(8, "little"), memory)
