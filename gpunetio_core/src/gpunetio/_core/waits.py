"""A call that is waiting, or has failed, in users' terms."""

from dataclasses import dataclass, field
from typing import Any, Self

from gpunetio._core.recorder import KINDS, Record
from gpunetio._core.wording import name_device, name_ranks
from gpunetio._native import lib

_CALLS = {
    "wait": "the wait for a ticket",
    "wait_signal": "the wait for a signal",
    "wait_receipt": "the wait for a receive",
    "wait_room": "the wait for room in the ring",
    "wait_receive_room": "the wait for room among the receives",
    "now": "sleep_until",
    "recv": "a receive",
    "transfer": "a send or receive",
    "none": "a wait",
}


@dataclass(frozen=True, kw_only=True)
class Wait:
    """From `dev.waits()`. Printing it gives a sentence."""

    kernel: str | None  #: None if gpunetio did not launch it, or cannot tell which of several it is
    call: str  #: such as "wait_signal", "flush", "barrier" or "all_reduce"
    seconds: float  #: so far
    file: str  #: without its folder; empty for a call from Python, and for a post that waits for room
    line: int  #: likewise 0
    block: int  #: numbered as if the grid were flat
    thread: int  #: one of those that wait alike
    queue: Any = None  #: None in a team's own calls
    ranks: tuple[int, ...] = ()  #: those that it waits for, or the peer of a team's queue
    signal: int | None = None  #: the index, in wait_signal
    wanted: int | None = None  #: the value that it waits for
    seen: int | None = None  #: the value that the signal has
    number: int | None = None  #: which of the team's collectives, or of its barriers, counting from 1
    _record: Record = field(repr=False)
    _team: str = field(default="", repr=False)  # the id of the one whose `ranks` those are
    _peer: int = field(default=0, repr=False)  # the device at the other end of `queue`

    @classmethod
    def _of(cls, record: Record, **more: Any) -> Self:
        fields: dict[str, Any] = {"call": record.call, "ranks": record.ranks, "kernel": None}
        if record.call == "wait_signal" and record.is_whole:
            fields |= {"signal": record.subject % 2**32, "wanted": record.wanted, "seen": record.seen}
        elif record.call == "collective":
            fields |= {
                "call": KINDS[record.wanted % len(KINDS)] if record.is_whole else record.call,
                "number": record.subject,
            }
        elif record.call in ("barrier", "moe"):
            fields["number"] = record.subject % 2**lib.GPUNETIO_MOE_EPOCH_SHIFT
        place = {name: getattr(record, name) for name in ("seconds", "file", "line", "block", "thread")}
        return cls(**(place | fields | more), _record=record)

    def __str__(self) -> str:
        return f"{self._subject} has waited {self.seconds:.3g} s in {self._what}{self._whom}{self._where}."

    @property
    def _key(self) -> object:
        """The same for threads that wait alike, and for one wait as it goes on."""
        return self.queue, self._team, self._record[:4], self.line

    @property
    def _subject(self) -> str:
        return f"Kernel {self.kernel}" if self.kernel else "A kernel"

    @property
    def _what(self) -> str:
        record = self._record
        match record.call:
            case "wait_signal" if record.is_whole:
                seen = "" if self.seen is None else f" (it was at {self.seen})"
                return f"the wait for signal {self.signal} to reach {self.wanted}{seen}"
            case "collective":
                return f"collective {self.number}" + f" ({self.call} of {record.seen} bytes)" * (record.is_whole)
            case "barrier":
                return f"barrier {self.number}"
            case "moe":
                return f"call {self.number} of an expert exchange"
            case "team_send" | "team_recv":
                kind = "send" if self.call == "team_send" else "receive"
                return f"a {kind} of {record.seen} bytes with tag {record.subject}"
        return _CALLS.get(self.call, self.call)

    @property
    def _whom(self) -> str:
        if self.queue is None:
            return f", for {name_ranks(self.ranks)}" if self.ranks else ""
        if self.ranks or self._peer:
            return f", on the queue to {name_ranks(self.ranks) if self.ranks else name_device(self._peer)}"
        return ""

    @property
    def _where(self) -> str:
        thread = "" if self.queue is None else f"thread {self.thread} of "
        return f", at {self.file}:{self.line}, in {thread}block {self.block}" if self.line else ""
