"""What a launch that took the team must raise."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence

from gpunetio import rdma
from gpunetio._core import outcomes
from gpunetio._core.outcomes import Failure
from gpunetio._core.recorder import Record
from gpunetio._core.waits import Wait
from gpunetio._core.wording import name_ranks
from gpunetio._errors import Error, QueueStatus, TeamError
from gpunetio._native import ffi, lib
from gpunetio.team._queue import TeamQueue
from gpunetio.team._recording import Recording

_HALTED = "Every barrier and collective now fails, until the living ranks call shrink() or rejoin()"
_WORDS = {
    "REFUSED": "{subject} failed on {ranks}, whose own error says why",
    "DIFFERS": "{subject} on rank {rank} differs from that on {ranks}, in its kind, shape, type, operation, root or "
    "tag. No byte was changed. Every rank must make the same calls, in order",
    "MISSED": "{subject} came too late: {ranks} had given up waiting for this rank, so it has no result",
    "LATE": "{subject} waited {timeout:g} s in vain for {ranks}, still alive. Every rank must make the same calls, "
    "each on a stream of its own; or raise the timeout",
    "OUT_OF_STEP": "A collective met a barrier on {ranks}. Every rank must make the same calls, in order. " + _HALTED,
    "BUSY": "Two collectives of one team ran at once on {ranks}, which spoils both. Put them on one stream, or use a "
    "subteam for each stream. " + _HALTED,
    "STALE_KERNEL": "A graph on {ranks} was captured while the team needed only p2p, and it now needs the network. "
    "Capture it again. " + _HALTED,
    "CLOSED": "The subteam was closed on {ranks}. Call shrink() on the others, or make a new one",
    "LOST": "The team lost {ranks}, so the call has no result; team.dead says what happened. " + _HALTED,
    "EVICTED": "This rank stood still for so long that {ranks} gave it up. Restart it, and have the others rejoin() it",
    "ABORTED": "{subject} was aborted, by abort(), close() or Ctrl-C. The other ranks count this one as dead",
    "NO_SUCH_RANK": "A kernel named a rank or a queue that the team does not have. Ranks are 0 to {last}",
    "NOT_MEMBER": "{subject} named {ranks}, which shrink() or rejoin() has left out. Name a living rank",
    "RANGE": "{subject} was given more elements than its buffer has, or no memory. Pass fewer",
    "OVERLAP": "The source and the target of a collective overlap. Use two buffers, or work wholly in place",
    "COUNTS": "The counts of an all-to-all are missing or negative, or add up to more rows than its source has",
    "OVERFLOW": "An all-to-all would bring this rank more rows than its target has. Make the target larger",
    "UNEXPECTED_COUNT": "An all-to-all on rank {rank} expects another number of rows from {ranks} than that rank "
    "sends. No byte was changed. Make each count received match the count sent",
    "OPERATION": "A bitwise reduction cannot take floats. Pass a pointer to integers",
    "WITHDRAWN": "This rank withdrew from the call",
}
_BROKEN_PAIR = "Sends and receives between the two now fail, until the team calls shrink()"
_WORDS_FOR = {
    ("POST", "LOST"): "A post or wait lost {ranks}; team.dead says why. Kernels can ask team.alive() first",
    ("POST", "LATE"): "A wait for a signal timed out after {timeout:g} s, for {ranks}, still alive. Check that every "
    "rank's kernel is running, on a stream of its own; or raise the timeout",
    ("TRANSFER", "LOST"): "A send or receive lost {ranks}; team.dead says why",
    ("TRANSFER", "DIFFERS"): "A send and its receive differ in shape or type, between rank {rank} and {ranks}. No byte "
    "was changed",
    ("TRANSFER", "MISSED"): "An earlier send or receive with {ranks} timed out. " + _BROKEN_PAIR,
    (
        "TRANSFER",
        "LATE",
    ): "A send or receive waited {timeout:g} s in vain for {ranks}, still alive. Check the tags, and "
    "use exchange() where two ranks both send first; or raise the timeout. " + _BROKEN_PAIR,
}
_SUBJECTS = {"COLLECTIVE": "A collective", "BARRIER": "A barrier", "TRANSFER": "A send or receive", "POST": "A post"}
_CALLS = {"COLLECTIVE": "collective", "BARRIER": "barrier", "TRANSFER": "team_"}
_DUMPED = {
    "LATE": "late",
    "OUT_OF_STEP": "late",
    "MISSED": "missed",
    "EVICTED": "missed",
    "LOST": "lost",
    "CLOSED": "lost",
    "DIFFERS": "differs",
    "REFUSED": "refused",
    "ABORTED": "aborted",
}
_STATUSES: dict[str, QueueStatus] = {"LATE": "timeout", "ABORTED": "aborted"}
_HALTING = ("OUT_OF_STEP", "BUSY", "STALE_KERNEL", "CLOSED", "LOST", "EVICTED", "ABORTED")
_BLAMELESS = ("ABORTED", "NO_SUCH_RANK", "RANGE", "OVERLAP", "COUNTS", "OVERFLOW", "OPERATION", "WITHDRAWN")


class Reports:
    def __init__(
        self, device: rdma.Device, recording: Recording, find_dead: Callable[[Collection[int]], Collection[int]]
    ) -> None:
        """`find_dead` gives the dead members, after finding out about those that it is given."""
        self.recording, rank, size = recording, recording.rank, len(recording.ranks)
        self._device, self._rank, self._size, self._find_dead = device, rank, size, find_dead
        self.deadline = device.timeout
        self._header = ffi.sizeof("gpunetio_team_report")
        self.memory = device._executor.allocate(self._header + 2 * size * ffi.sizeof("uint64_t"), "host")
        self.serial = outcomes.enrol(self)
        self._report = ffi.cast("gpunetio_team_report*", self.memory.address)
        self._blame = ffi.cast("uint64_t*", self.memory.address + self._header)
        self._halt: Failure | None = None
        # Its one word changes with each failure. A memoryview is quicker to read than the struct.
        self.failures = memoryview(ffi.buffer(ffi.addressof(self._report, "failures"))).cast("Q")

    def start_anew(self) -> None:
        """Calls count from 1 again."""
        self.look()
        self.memory.write(bytes(self.memory.nbytes - self._header), self._header)
        self._halt = None

    def owns(self, failure: Failure) -> bool:
        return failure.source is self or getattr(failure.source, "_team_failure_for", None) == self.failure_of_queue

    def look(self) -> None:
        """Finds the failures of kernels that we did not launch."""
        outcomes.drain_outcome(ffi.addressof(self._report, "unstamped"))

    def look_at(self, queues: Sequence[TeamQueue]) -> None:
        """Finds a wait that expired on a queue that such a kernel took by itself."""
        if not any(map(self.owns, list(self._device._uncollected.failures))):
            for queue in [queue for queue in queues if queue._report.expired][:1]:
                self.failure_of_queue(queue)

    def failure_of_queue(self, queue: TeamQueue) -> Failure:
        """A call on it failed, because its peer is dead or late."""
        if failure := queue._look():
            return self._add("POST", "LOST", [queue.peer], failure.call)
        ours = [
            one
            for one in list(self._device._queues)
            if getattr(one, "_team_failure_for", None) == self.failure_of_queue
        ]
        late = [queue, *(one for one in ours if one._report.expired)]
        for one in late:
            one._report.expired = 0
        records = [(one, record) for one in late if (record := one._recorder.take_failed())]
        call = records[0][0]._describe(records[0][1]) if records else queue._describe(Record("none", 0, is_whole=False))
        return self._add("POST", "LATE", sorted({one.peer for one in late}), call)

    def _failure_for(self, code: int, details: Sequence[int]) -> Failure:
        subject, fault = _name("subject", details[0], ""), _name("fault", code, "FAULT_").removesuffix("_BY_PEER")
        number, culprit = details[1] >> 20, details[1] % (1 << lib.GPUNETIO_TEAM_RANK_BITS)
        ranks = set() if fault in _BLAMELESS else {culprit}
        add = functools.partial(self._add, call=self._failed_call(subject, number))
        if subject not in ("COLLECTIVE", "BARRIER"):
            return add(subject, fault, sorted(ranks))
        if fault in _HALTING:  # one cause is one failure, however many calls it fails
            self._halt = self._halt or add(subject, fault, sorted(ranks))
            return self._halt
        blame = self._blame + details[0] * self._size  # later calls overwrite it
        ranks |= {rank for rank in range(self._size) if blame[rank] >> 8 >= number and blame[rank] & 0xFF == code}
        return add(subject, fault, sorted(ranks))

    def _failed_call(self, subject: str, number: int) -> Wait | None:
        """A later launch's failure may have replaced its record."""
        record = self.recording._recorder.take_failed()
        if record and record.subject == number and record.call.startswith(_CALLS.get(subject, "?")):
            return Wait._of(record, _team=self.recording.id)
        return (
            Wait._of(Record(subject.lower(), 0, number, is_whole=False), _team=self.recording.id)
            if subject != "POST"
            else None
        )

    def note(self, failure: Failure, fault: str, ranks: Sequence[int], call: Wait | None) -> None:
        """Gives the recorder what it keeps of it."""
        failure.fault = _DUMPED.get(fault, "own") if ranks or fault == "ABORTED" else "own"
        failure.call = call and (call if call.queue else dataclasses.replace(call, ranks=tuple(ranks)))
        self.recording.blamed.update(ranks)

    def _add(self, subject: str, fault: str, ranks: Sequence[int], call: Wait | None = None) -> Failure:
        failure = Failure(self, functools.partial(self._explain, subject, fault, ranks))
        self.note(failure, fault, ranks, call)
        failure.is_collected = fault == "WITHDRAWN"  # that call has raised
        self._device._uncollected.add(failure)
        return failure

    def _explain(self, subject: str, fault: str, ranks: Sequence[int]) -> Error:
        if fault in ("LATE", "LOST"):
            dead = self._find_dead(ranks)
            if stopped := [rank for rank in ranks if rank in dead]:
                fault, ranks = "LOST", stopped if subject in ("POST", "TRANSFER") else sorted(dead)
        status = "aborted" if fault == "CLOSED" and self._rank in ranks else _STATUSES.get(fault, "error")
        words = _WORDS_FOR.get((subject, fault)) or _WORDS.get(fault, "A stray store overwrote the team's report")
        words = words.format(
            subject=_SUBJECTS.get(subject),
            ranks=name_ranks(ranks),
            rank=self._rank,
            timeout=self._device.timeout if subject == "POST" else self.deadline,
            last=self._size - 1,
        )
        return TeamError(f"{words}.", status, ranks, fault in ("LOST", "CLOSED") and status == "error")


def _name(enum: str, value: int, prefix: str) -> str:
    name: str = ffi.string(ffi.cast(f"enum gpunetio_team_{enum}", value % 256))
    return name.removeprefix(f"GPUNETIO_TEAM_{prefix}")
