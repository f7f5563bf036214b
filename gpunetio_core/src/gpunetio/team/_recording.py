"""A team as the flight recorder sees it."""

import collections
import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gpunetio._core.recorder import KINDS, QueueStats, Recorder
from gpunetio._core.waits import Wait
from gpunetio._diagnostics.dumps import format
from gpunetio._errors import Error
from gpunetio._native import ffi, lib
from gpunetio._runtime.executor import Executor
from gpunetio.team._operands import OPERATIONS

STATE_BYTES = ffi.sizeof("gpunetio_team_state")


@dataclass(frozen=True, kw_only=True, eq=False)
class TeamStats(Mapping[int, QueueStats]):
    """From `team.stats()`. It maps each rank to the counts for that peer."""

    collectives: int  #: entered since the members last changed
    collective_bytes: int  #: their tensors' sizes, or those of one rank's part
    barriers: int  #: likewise
    waited: float  #: seconds in which the team's own calls were waiting for any rank
    peers: Mapping[int, QueueStats]  #: of the queues to each, which subteams share with their team

    def __getitem__(self, rank: int) -> QueueStats:
        return self.peers[rank]

    def __iter__(self) -> Iterator[int]:
        return iter(self.peers)

    def __len__(self) -> int:
        return len(self.peers)


class Recording:
    id = ""  # the same on each member; empty until they have met
    connections: Any = None

    def __init__(self, executor: Executor, rank: int, size: int, name: str) -> None:
        self._recorder = Recorder(executor, STATE_BYTES, team_size=size)
        self.rank, self.name = rank, name
        self.ranks: Sequence[int] = range(size)  # in the whole team
        self.job_ranks: Sequence[int] = self.ranks  # as a library such as PyTorch numbers them
        self.devices: Mapping[int, int] = {}  # of the members
        self.blamed: collections.Counter[int] = collections.Counter()  # failures, by rank
        self._made = time.monotonic()

    def device_of(self, rank: int) -> int:
        return self.devices.get(rank, 0)

    def waits(self) -> Iterator[Wait]:
        return (Wait._of(record, _team=self.id) for record in self._recorder.waits())

    def counts(self) -> tuple[int, int]:
        """The collectives and barriers entered."""
        return _counts(self._state())

    def stats(self) -> TeamStats:
        return self._stats_from(self._state())

    def _stats_from(self, state: Any) -> TeamStats:
        collectives, barriers = _counts(state)
        return TeamStats(
            collectives=collectives,
            collective_bytes=state.collective_bytes,
            barriers=barriers,
            waited=self._recorder.stats(0).waited,
            peers={
                rank: self.connections.stats_for(whole) + QueueStats(errors=self.blamed[rank])
                for rank, whole in enumerate(self.ranks)
            },
        )

    def dump(self) -> format.Team:
        team = format.Team(
            id=self.id,
            name=self.name,
            rank=self.rank,
            ranks=list(self.job_ranks),
            left_out=[rank for rank in range(len(self.ranks)) if rank not in self.devices],
            seconds=time.monotonic() - self._made,
        )
        with contextlib.suppress(Error):  # a kernel's fault has made the GPU unreadable
            stats = self._stats_from(state := self._state())
            entries = sorted((entry for entry in state.history if entry.number), key=lambda entry: entry.number)
            team.collectives = [_describe(entry, entries[-1].entered_ns) for entry in entries]
            team.barriers, team.waited = stats.barriers, stats.waited
            columns = {name: [getattr(peer, name) for peer in stats.values()] for name in format.Peers.model_fields}
            team.peers = format.Peers(**columns)
        return team

    def _state(self) -> Any:
        state = ffi.new("gpunetio_team_state*")
        ffi.memmove(state, self._recorder.state.read(), STATE_BYTES)
        return state


def _counts(state: Any) -> tuple[int, int]:
    return max(entry.number for entry in state.history), (state.layout.barriers + 1) // 2


def _describe(entry: Any, last_ns: int) -> format.Collective:
    what = f"{KINDS[entry.kind % len(KINDS)]} of {entry.bytes} bytes"
    if entry.kind <= lib.GPUNETIO_TEAM_REDUCE_SCATTER:
        element = ffi.string(ffi.cast("enum gpunetio_team_type", entry.type)).removeprefix("GPUNETIO_TEAM_TYPE_")
        what += f", {OPERATIONS[entry.op % len(OPERATIONS)]} of {element.lower()}"
    elif entry.kind == lib.GPUNETIO_TEAM_BROADCAST:
        what += f", from rank {entry.root}"
    elif entry.kind == lib.GPUNETIO_TEAM_ALL_TO_ALL_COUNTED:
        what += " in each row"
    return format.Collective(
        number=entry.number,
        what=what,
        shape=entry.shape,
        barriers=entry.barriers,
        line=entry.line,
        is_refused=bool(entry.fault),
        seconds_before_last=(last_ns - entry.entered_ns) / 1e9,
    )
