"""What a launch of an exchange must raise."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy

from gpunetio._core import outcomes
from gpunetio._core.outcomes import Failure
from gpunetio._core.recorder import Record
from gpunetio._core.waits import Wait
from gpunetio._core.wording import name_ranks
from gpunetio._errors import Error, QueueStatus, TeamError
from gpunetio._native import ffi, lib
from gpunetio.moe._refusals import too_many
from gpunetio.team import Team

RECENT = 2  # failed calls that a combine may yet follow
_HALTED = "Every call of this exchange now fails, until all ranks call resume()"
_WORDS = {
    "OTHER_DISPATCH": "This call was given the result of another dispatch than on {ranks}. Every rank must pass that "
    "of the same one",
    "DIFFERS": "The call on rank {rank} differs from that on {ranks}: in its kind, its sizes, its type, or in fp8, "
    "compact, by_rank or whether it has weights. Every rank must make the same calls, in order",
    "FAILED_DISPATCH": "The dispatch that this call follows had failed on {ranks}, so it has no result either",
    "CAPACITY": "The dispatch brings rank {rank} {detail} rows, which is over its capacity. Raise capacity=",
    "BAD_ID": "An expert id on {ranks} is out of range: {detail}. Each must be an expert's number, or -1 for none",
    "EARLIER": "The call raised an earlier failure on {ranks}, so it has no result",
    "STALE": "The call on {ranks} was given a stale result. One lasts until the second dispatch after its own",
    "ARGUMENTS": "The call on {ranks} was given an argument of the wrong shape or type. That rank's error says which",
    "TOO_MANY": "There were more tokens than max_tokens on {ranks}: {detail}. Make an exchange with a larger one",
    "CUT_OFF": "This rank was masked by {ranks} in the midst of the call, so it has no result",
    "LATE": "The exchange waited {timeout:g} s in vain for {ranks}, still alive. Every rank must make the same calls, "
    "each on a stream of its own; or raise team.deadline, or make it with mask=True. " + _HALTED,
    "MISSED": "This rank came too late: {ranks} had given it up. " + _HALTED,
    "LOST": "The exchange lost {ranks}, so the call has no result; team.dead says what happened. Restart that rank and "
    "rejoin() it, or make the exchange with mask=True",
    "ABORTED": "The call was aborted, by abort(), close() or Ctrl-C. The other ranks count this one as dead",
}
_STATUSES: dict[str, QueueStatus] = {"LATE": "timeout", "ABORTED": "aborted"}


class Reports:
    """Its failures are the team's, so that `team.check()` and the team's next call raise them."""

    def __init__(self, team: Team) -> None:
        self._team, header = team, ffi.sizeof("gpunetio_moe_report")
        counts_at = header + 8 * team.size
        self.memory = team.device._executor.allocate(counts_at + 4 * lib.GPUNETIO_MOE_MOST_LOCAL_EXPERTS, "host")
        self.serial = outcomes.enrol(self)
        self.sizes: Any = ffi.cast("gpunetio_moe_report*", self.memory.address)
        self.counts = self.memory.host_bytes()[counts_at:].view(numpy.uint32)
        self._blame = self.memory.host_bytes()[header:counts_at].view(numpy.uint64)
        self._halt: tuple[int, Failure] | None = None  # with its epoch
        self._recent: dict[int, Failure] = {}  # by call

    def start_anew(self) -> None:
        self._blame[:], self._halt, self._recent = 0, None, {}

    def _failure_for(self, code: int, details: Sequence[int]) -> Failure:
        fault, culprit = divmod(code, 1 << lib.GPUNETIO_TEAM_RANK_BITS)
        call, epoch = details[0], details[0] >> lib.GPUNETIO_MOE_EPOCH_SHIFT
        halts = fault >= lib.GPUNETIO_MOE_FAULT_LATE
        if halts and self._halt and self._halt[0] == epoch:  # one cause is one failure, however many calls it fails
            return self._halt[1]
        if fault == lib.GPUNETIO_MOE_FAULT_FAILED_DISPATCH and details[1] in self._recent:  # likewise
            return self._recent[details[1]]
        blamed = self._blame == (call << 8 | fault) % 2**64
        ranks = sorted({culprit, *blamed.nonzero()[0].tolist()})
        name = ffi.string(ffi.cast("enum gpunetio_moe_fault", fault % 16)).removeprefix("GPUNETIO_MOE_FAULT_")
        detail = int(ffi.cast("int64_t", details[1]))
        failure = Failure(self._team._workspace.reports, functools.partial(self._explain, name, ranks, detail))
        reports = self._team._workspace.reports
        reports.note(failure, name, ranks, Wait._of(Record("moe", 0, call), _team=reports.recording.id))
        self._team.device._uncollected.add(failure)
        self._recent = dict(list(self._recent.items())[-RECENT:]) | {call: failure}
        if halts:
            self._halt = epoch, failure
        return failure

    def _explain(self, fault: str, ranks: Sequence[int], detail: int) -> Error:
        team = self._team
        if fault in ("LATE", "LOST") and (dead := set(team._find_dead(ranks)).intersection(ranks)):
            fault, ranks = "LOST", sorted(dead)
        words = _WORDS.get(fault, "A stray store overwrote the exchange's report").format(
            ranks=name_ranks(ranks), rank=team.rank, detail=detail, timeout=team._workspace.reports.deadline
        )
        error = TeamError(
            f"{words}.", _STATUSES.get(fault, "error"), () if fault == "ABORTED" else ranks, fault == "LOST"
        )
        return too_many(error, detail) if fault == "TOO_MANY" else error
