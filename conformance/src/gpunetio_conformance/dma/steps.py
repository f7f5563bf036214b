"""What each thread of the kernel `run` does, as data."""

import enum
from collections.abc import Sequence
from typing import Any

import numpy
from numpy.typing import NDArray

TARGET, SOURCE = 0, 1  # a rig's first two buffers
THREAD, WARP, BLOCK = range(3)  # Scope

_FIELDS = ("call", "queue", "scope", "target", "dst", "source", "src", "bytes", "defer", "value")
STEP = numpy.dtype([(name, numpy.uint64) for name in _FIELDS])
Step = dict[str, Any]


class Call(enum.IntEnum):
    none, copy, copy_together, read, write, ring, wait, poll, flush = range(9)
    fill, compare, barrier, mark, hold, again = range(9, 15)

    def __call__(self, *, only: Any = True, **fields: Any) -> Step:
        """Each field is one value, one for each thread, or rows of those. `only` picks the threads that call."""
        source = 0 if self is Call.read else SOURCE
        return {"call": numpy.where(only, int(self), int(Call.none)), "source": source} | fields


def table(steps: Sequence[Step], threads: int) -> NDArray[numpy.void]:
    """A row for each call, and a column for each thread."""
    parts = []
    for step in steps:
        part = numpy.zeros(numpy.broadcast_shapes((1, threads), *map(numpy.shape, step.values())), STEP)
        for name, value in step.items():
            part[name] = value
        parts.append(part)
    return numpy.concatenate(parts)


def apart(sizes: Any, skews: Any = 0) -> NDArray[numpy.int64]:
    """Offsets for targets of these sizes, each `skew` past a multiple of 16, with guard bytes around all."""
    rooms = (numpy.asarray(sizes) + 63) // 16 * 16
    offsets: NDArray[numpy.int64] = rooms.cumsum().reshape(rooms.shape) - rooms + 16 + skews
    return offsets
