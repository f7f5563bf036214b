"""The calls of a script, as data. kernels/script.cu makes them.

`Call.put(remote=64, local=0, bytes=8)` is one step. A field is a number, an array with one for each thread, or a
2-D array with a row for each repetition. Offsets are in bytes."""

from __future__ import annotations

import enum
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy
from numpy.typing import NDArray

DEFAULT = 2**64 - 1
NEVER = DEFAULT - 1


class Call(enum.IntEnum):
    idle = 0
    put = enum.auto()
    put_signal = enum.auto()
    signal = enum.auto()
    put_value = enum.auto()
    get = enum.auto()
    fetch_add = enum.auto()
    compare_swap = enum.auto()
    send = enum.auto()
    recv = enum.auto()
    ring = enum.auto()
    test = enum.auto()
    poll = enum.auto()  # test until it is true, then status
    wait = enum.auto()
    wait_receipt = enum.auto()
    flush = enum.auto()
    read_signal = enum.auto()
    poll_signal = enum.auto()  # read_signal until it reaches `value`
    wait_signal = enum.auto()
    status = enum.auto()
    load = enum.auto()  # a plain read of the word at `local`
    store = enum.auto()
    barrier = enum.auto()  # every thread of the block must make it
    mark = enum.auto()  # ends Run.await_mark
    hold = enum.auto()  # until Run.release, or the queue's failure

    def __call__(self, **values: Any) -> Step:
        return Step(self, **values)


NEEDS = {Call.get: "get", Call.fetch_add: "atomics", Call.compare_swap: "atomics", Call.send: "send", Call.recv: "send"}


@dataclass(frozen=True, eq=False)
class Step:
    call: Any
    queue: Any = 0
    local: Any = 0
    remote: Any = 0
    bytes: Any = 0
    index: Any = 0  # of a signal
    value: Any = 1  # to add, to store, or to wait for
    expected: Any = 0
    defer: Any = False
    timeout: Any = DEFAULT  # milliseconds, or NEVER
    of: Any = DEFAULT  # the row whose ticket or receipt is meant; by default the latest

    def only(self, threads: Any) -> Step:
        """The same step for the threads that a mask selects. The others idle."""
        return replace(self, call=numpy.where(threads, self.call, Call.idle))

    def rows(self, threads: int) -> NDArray[numpy.uint64]:
        """Indexed by repetition, thread and field."""
        columns = [numpy.asarray(getattr(self, field.name), numpy.uint64) for field in fields(self)]
        shape = numpy.broadcast_shapes((1, threads), *(column.shape for column in columns))
        return numpy.stack([numpy.broadcast_to(column, shape) for column in columns], axis=-1)
