"""What the parts of `Team` share: launching its kernels, and raising their failures."""

import functools
import math
from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from gpunetio import rdma
from gpunetio._core.handle import Handle
from gpunetio._core.kernels.launch import Launch
from gpunetio._errors import Error, UsageError
from gpunetio._native import ffi
from gpunetio._runtime.activity import ACTIVITY
from gpunetio.team._joining import Ticket
from gpunetio.team._local import LocalRanks
from gpunetio.team._workspace import Workspace


class Member(Handle):
    """One rank's end of a team."""

    _kernel_type = "@Team"
    _stamp_at = ffi.offsetof("gpunetio_team", "queues", "stamp")

    device: rdma.Device
    _workspace: Workspace
    _closed = False
    _local: LocalRanks | None = None  # among the ranks of `Team.local`
    _name: Hashable = ""  # the same on each of its ranks, until its members change
    _await_peers: Callable[[], object]  # ranks in one process make a subteam, or shrink, one after another
    _failures_seen = 0
    _plans: dict[Hashable, Any]  # of collectives

    @property
    def handle(self) -> bytes:
        """The kernel's argument, for launchers of your own. Its layout is private."""
        self._check_open()
        return self._settled.handle

    @functools.cached_property
    def _settled(self) -> Workspace:
        self._await_peers()
        self._check_open()
        return self._workspace

    @property
    def _has_begun(self) -> bool:
        """False for a subteam from `split` that does not know its ranks yet."""
        return hasattr(self, "_workspace")

    @abstractmethod
    def _shut(self) -> None:
        """As `close`, but it raises nothing."""

    def _check_open(self) -> None:
        if self._closed or self.device.closed:
            raise UsageError("The team or its device is closed. Make a new one.")

    def _is_quiet(self) -> bool:
        """Whether no failure has shown itself. It asks CUDA nothing."""
        device = self.device
        return self._settled.reports.failures[0] == self._failures_seen and not (
            device._uncollected.failures or device._executor.launcher.failed
        )

    def _earlier_failure(self) -> Error | None:
        if self._is_quiet():
            return None
        failures = self._workspace.reports.failures[0]
        if not ACTIVITY.using(self._workspace):  # else the launch that failed may not have ended yet
            self._failures_seen = failures
        return self._take_failure()

    def _take_failure(self, *, every: bool = False) -> Error | None:
        reports = self._workspace.reports
        reports.look()
        return self.device._take_failure(reports.owns, every=every)

    def _issued(self, launch: Launch, tickets: Sequence[Ticket], *, blocks: bool) -> Launch:
        """A call on a plain host array `blocks`: nothing else would tell its caller when the array may be used."""
        if self._local:
            blocks = self._local.joiner.add(self._workspace.connections.rank, launch, tickets, blocks=blocks)
        if blocks:
            launch.wait(math.inf)  # its kernel has a deadline
            self.device._executor.tidy()  # unpins the array
        return launch

    def _turn(self, kind: str) -> Sequence[Ticket]:
        """Barriers and collectives take turns of their own."""
        if not self._local:
            return ()
        workspace = self._workspace
        living = [rank for rank in workspace.members if self._local.is_living(workspace.ranks[rank])]
        return [Ticket((self._name, kind), workspace.rank, living)]

    def _withdraw(self, launch: Callable[[object], Launch], stream: object, tickets: Sequence[Ticket]) -> None:
        """A call that raises still takes its turn, so that it fails on every rank, and they stay in step."""
        try:
            withdrawn = launch(stream)
        except (TypeError, UsageError):  # the stream itself is what was wrong
            withdrawn = launch(None)
        self._issued(withdrawn, tickets, blocks=False)

    def _queues(self) -> Sequence[Any]:
        return [queue for queues in self._workspace.queues.values() for queue in queues if not queue.closed]

    def _users(self) -> Sequence[object]:
        return self._workspace, self._workspace.connections, *self._queues()

    def _resources(self) -> object:
        return self._workspace.resources()
