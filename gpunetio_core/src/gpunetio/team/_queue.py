"""A team's queue to one peer."""

from collections.abc import Callable, Sequence
from typing import Any

from gpunetio import rdma
from gpunetio._core.failures import cause_of
from gpunetio._core.handle import Handle
from gpunetio._core.outcomes import Failure
from gpunetio._core.recorder import Record
from gpunetio._core.waits import Wait
from gpunetio._errors import TeamError, UsageError
from gpunetio._native import lib

_PEERS_CAUSES = (lib.GPUNETIO_CAUSE_BACKEND, lib.GPUNETIO_CAUSE_PEER_SILENT, lib.GPUNETIO_CAUSE_PEER_LOST)


class TeamQueue(rdma.Queue):
    """From `team.queue`. A wait for its peer's kernel may expire without failing it."""

    peer: int
    _recording: Any  # the whole team's
    _lasting: "LastingHandle"  # once it is connected
    _team_failure_for: Callable[["TeamQueue"], Failure]  # its team's `Connections` set it

    def reset(self) -> None:
        raise UsageError("A team's queue cannot be reset alone. Use team.rejoin(), or make a new team.")

    @property
    def _cause(self) -> int:
        return cause_of(self._report.kernel_failure or self._report.host_failure)

    @property
    def _blames_peer(self) -> bool:
        return self._cause in _PEERS_CAUSES

    def _check_open(self) -> None:
        if self._closed:
            raise TeamError(
                f"The queue to rank {self.peer} is closed: that rank is dead, or the team was closed or has made new "
                "queues. Check team.dead, and call team.queue() again.",
                ranks=[self.peer],
            )
        super()._check_open()

    def _remedy_for(self, capability: str) -> str:
        if self.backend == self.device.info.backend:
            return super()._remedy_for(capability)
        return "Use team.send() and team.recv(), or make the team with p2p=False."

    def _header_fields(self) -> dict[str, int]:
        return super()._header_fields() | {"nonfatal_timeout": lib.GPUNETIO_TIMEOUT_ENDS_LOOP}

    def _describe(self, record: Record, **more: Any) -> Wait:
        return super()._describe(record, ranks=self._ranks, _team=self._recording.id, **more)

    def _keep(self, failure: Failure) -> None:
        if not self._blames_peer:  # a death is raised only by what it spoils
            super()._keep(failure)

    def _failure_for(self, code: int, details: Sequence[int]) -> Failure:
        if self._look() and not self._blames_peer:
            return super()._failure_for(code, details)
        return self._team_failure_for(self)

    def _check_working(self) -> None:
        self._check_open()
        if self._blames_peer:
            raise self._team_failure_for(self).collect()
        super()._check_working()

    def _raise_kept(self) -> None:
        """Its failure is raised once, since it cannot be reset."""


class LastingHandle(Handle):
    """A queue in a team's table. Kernels go on reading why a dead peer's has failed, after it has been closed."""

    _kernel_type, _stamp_at = TeamQueue._kernel_type, TeamQueue._stamp_at

    def __init__(self, queue: TeamQueue) -> None:
        self.device, self._handle, self._kept = queue.device, queue.handle, queue._resources()

    @property
    def handle(self) -> bytes:
        return self._handle

    def _resources(self) -> object:
        return self._kept
