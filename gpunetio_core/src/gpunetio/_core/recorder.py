"""The memory in which kernels record a queue or a team: see gpunetio/recorder/abi.h."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy

from gpunetio._core.failures import call_name
from gpunetio._native import ffi, lib
from gpunetio._runtime.executor import Executor, Memory

COUNTERS_BYTES = lib.GPUNETIO_RECORDER_SHARDS * ffi.sizeof("gpunetio_counters")
LOG_BYTES, RECORD_BYTES = ffi.sizeof("gpunetio_recorder_log"), ffi.sizeof("gpunetio_call_record")
EVENT_BYTES: int = ffi.sizeof("gpunetio_event")
WAITED_AT = ffi.offsetof("gpunetio_recorder", "waited_ns")
SUBJECT_AT = ffi.offsetof("gpunetio_call_record", "subject")  # the fields from here on stay the same during a wait
KINDS = ("all_reduce", "reduce_scatter", "all_gather", "broadcast", "all_to_all", "all_to_all")


@dataclass(frozen=True, kw_only=True)
class QueueStats:
    """From `queue.stats()`, and for each peer from `team.stats()`."""

    posts: int = 0  #: that were accepted; a warp's or a block's counts once
    bytes: int = 0  #: that those put, get, send or copy
    waited: float = 0  #: seconds in which any thread was waiting, in waits of 16 microseconds or more
    errors: int = 0  #: failures

    def __add__(self, other: "QueueStats") -> "QueueStats":
        return QueueStats(**{name: value + getattr(other, name) for name, value in vars(self).items()})


class Record(NamedTuple):
    """A gpunetio_call_record."""

    call: str
    outcome: int  # its launch's, or 0
    subject: int = 0
    wanted: int = 0
    seen: int = 0
    seconds: float = 0
    file: str = ""
    line: int = 0
    block: int = 0
    thread: int = 0
    ranks: tuple[int, ...] = ()
    is_whole: bool = True  # else the host has made it, and knows only the call and a team's number for it


class Recorder:
    """It allocates its owner's `state` too, since kernels find the recorder just before that."""

    def __init__(self, executor: Executor, state_bytes: int, *, team_size: int = 0) -> None:
        self.is_traced, self._is_teams = False, bool(team_size)
        self._at = 0 if team_size else COUNTERS_BYTES
        self._rank_bytes = -(-team_size // 64) * 8
        self._log_memory = executor.allocate(LOG_BYTES + lib.GPUNETIO_RECORDER_WAITS * self._rank_bytes, "host")
        self._log = ffi.cast("gpunetio_recorder_log*", self._log_memory.address)
        self._words = self._log_memory.host_bytes().view(numpy.uint64)
        start = self._at + lib.GPUNETIO_RECORDER_BYTES
        self._memory = whole = executor.allocate(start + state_bytes, executor.own_memory)
        kept = whole, self._log_memory
        self.state = Memory(executor, whole.address + start, state_bytes, whole.kind, lambda: kept, blocks=False)
        self._write("log", self._log_memory.address)

    def stats(self, errors: int) -> QueueStats:
        words = self._memory.read(0, self._at + WAITED_AT + 8).view(numpy.uint64)
        posts, nbytes = (
            words[: self._at // 8].reshape(-1, ffi.sizeof("gpunetio_counters") // 8).sum(axis=0)[:2].tolist()
        )
        return QueueStats(posts=posts, bytes=nbytes, waited=int(words[-1]) / 1e9, errors=errors)

    def waits(self) -> Iterator[Record]:
        """It asks nothing of the GPU."""
        starts = self._words[RECORD_BYTES // 8 : LOG_BYTES // 8 : RECORD_BYTES // 8]
        for place, since in enumerate(starts.tolist()):  # a copy, since kernels write them meanwhile
            if not since:
                continue
            bits = self._log_memory.read(LOG_BYTES + place * self._rank_bytes, self._rank_bytes)
            if (record := _read(self._log.waits + place)) and starts[place] == since:  # else the bits are another's
                yield record._replace(ranks=tuple(numpy.unpackbits(bits, bitorder="little").nonzero()[0].tolist()))

    def take_failed(self) -> Record | None:
        record, self._log.failed.since_ns = _read(ffi.addressof(self._log, "failed")), 0
        return record

    def clear_log(self) -> None:
        """While no kernel uses it. One that was killed may have left its waits."""
        self._words[:] = 0
        self._write("culprit", *[0] * (1 + lib.GPUNETIO_RECORDER_WAITS))

    def start_trace(self, events: Memory) -> None:
        """The capacity goes last: a kernel may still be tracing from an earlier time. It is also the flag that a
        queue's calls look at, so it is never 0."""
        self._write("events", events.address)
        self._write("taken", 0)
        self._write("capacity", events.nbytes // EVENT_BYTES)
        self._set_traced(True)

    def stop_trace(self) -> int:
        """Gives the number of events, those that found no room included."""
        taken = self._memory.read(self._at + ffi.offsetof("gpunetio_recorder", "taken"), 8).view(numpy.uint64)
        self._write("capacity", 0)
        self._set_traced(False)
        return int(taken[0])

    def _set_traced(self, is_traced: bool) -> None:
        """A team's calls look at a copy, among the words that they load anyway."""
        self.is_traced = is_traced
        if self._is_teams:
            self.state.write(bytes([is_traced]), ffi.offsetof("gpunetio_team_layout", "is_traced"))

    def _write(self, field: str, *words: int) -> None:
        data = numpy.array(words, numpy.uint64).tobytes()
        self._memory.write(data, self._at + ffi.offsetof("gpunetio_recorder", field))


class Recorded(Protocol):
    """A queue or a team."""

    _recorder: Recorder


def _read(record: Any) -> Record | None:
    """None if it is empty, or changed meanwhile."""
    start = ffi.cast("uint64_t*", record)
    since = lib.gpunetio_load_acquire(start)
    copy = ffi.new("gpunetio_call_record*", record[0])
    lib.gpunetio_fence()  # the copy comes before the second look
    if not since or lib.gpunetio_load_acquire(start) != since:
        return None
    # A warp's lanes share their start, so that does not show that another has taken the place.
    if ffi.buffer(copy)[SUBJECT_AT:] != ffi.buffer(record)[SUBJECT_AT:]:
        return None
    return Record(
        call_name(copy.call_and_stamp),
        copy.call_and_stamp >> lib.GPUNETIO_STAMP_SHIFT,
        copy.subject,
        copy.wanted,
        copy.seen,
        max(copy.latest_ns - since, 0) / 1e9,
        ffi.string(copy.file).decode(errors="replace"),
        copy.line,
        copy.block,
        copy.thread,
    )
