"""gpunetio.Team."""

import collections
import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

from gpunetio import _open as opening
from gpunetio import rdma
from gpunetio._config import Settings
from gpunetio._config.model import LONGEST_TIMEOUT
from gpunetio._core.checks import whole_number
from gpunetio._core.device import MemoryChoice
from gpunetio._core.outcomes import Closing
from gpunetio._core.wording import name_ranks
from gpunetio._errors import TeamError, Unavailable, UsageError
from gpunetio._runtime import connections as cuda_connections
from gpunetio._runtime.activity import ACTIVITY
from gpunetio._runtime.lifetimes import CONTROL
from gpunetio.team import _bootstrap
from gpunetio.team._collectives import Collectives
from gpunetio.team._connections import NEARBY, Connections
from gpunetio.team._exchange import Scheduler, Steps, failing
from gpunetio.team._local import LocalRanks
from gpunetio.team._options import Options, P2p, SumOrder
from gpunetio.team._recording import Recording, TeamStats
from gpunetio.team._reports import Reports
from gpunetio.team._shared import Shared, SharedSignals, Symmetric
from gpunetio.team._subteams import Subteams
from gpunetio.team._transfers import Transfers
from gpunetio.team._workspace import Workspace

AnyShared = TypeVar("AnyShared", bound=Symmetric)


class Team(Closing, Collectives, Transfers, Subteams):
    """Ranks that can all reach each other. Kernels take it as `Team`."""

    def __init__(
        self,
        dev: rdma.Device,
        peers: Any,
        *,
        rank: int | None = None,
        size: int | None = None,
        timeout: float | None = None,
        queues: int = 1,
        depth: int | None = None,
        p2p: P2p = True,
        sum_order: SumOrder = "rank",
    ) -> None:
        """`peers` is a torch process group, an mpi4py communicator, or a torch store with `rank` and `size`.

        `timeout` is how long the host waits for other ranks; kernels have `deadline`. Each peer gets `queues` queues
        of `depth`, which by default falls from 1,024 to 64 as the team grows. Without `p2p`, peers on this host go
        through the device's own backend too; with lists of ranks, only those in one list use p2p with each other.
        `sum_order="host"` reduces within each host first.
        """
        if not isinstance(dev, rdma.Device):
            raise TypeError(f'A team needs a device from gpunetio.open("rdma"), not {dev!r:.60}.')
        bootstrap = _bootstrap.bootstrap_for(peers, rank, size)
        self._begin(dev, bootstrap, timeout, lambda: Options.checked(bootstrap.size, queues, depth, p2p, sum_order))()

    @classmethod
    def local(
        cls,
        n: int,
        *,
        queues: int = 1,
        depth: int | None = None,
        p2p: P2p = True,
        sum_order: SumOrder = "rank",
        **open_keywords: Any,
    ) -> list[Self]:
        """`n` ranks in this process, each with a device that closes with it. One thread may call them in turn.

        Each has a stream of its own, so they run side by side with none named. The caller's stream joins a collective
        once every living rank has issued it, and their other launches at `wait()`, or at a `read()` of that rank's
        buffers. If CUDA has not started, this sets CUDA_DEVICE_MAX_CONNECTIONS to 32."""
        size, store, local = _bootstrap.check_size(n), _bootstrap.LocalStore(), LocalRanks()
        options = Options.checked(size, queues, depth, p2p, sum_order)
        teams = [cls.__new__(cls) for _ in range(size)]
        if Settings({"executor": open_keywords.get("executor")}).config.executor != "cpu":
            cuda_connections.raise_if_unread()
        with contextlib.ExitStack() as undo:
            devices = [undo.enter_context(opening.open("rdma", **open_keywords)) for _ in teams]
            if devices[0].info.executor == "cuda":
                cuda_connections.warn_if_short(size)
            for team, device in zip(teams, devices, strict=True):
                team._local, device._owner.stream = local, device.stream()
            bootstraps = [_bootstrap.StoreBootstrap(store, rank, size, takes_back=False) for rank in range(size)]
            endings = [
                team._begin(device, bootstrap, None, lambda: options)
                for team, device, bootstrap in zip(teams, devices, bootstraps, strict=True)
            ]
            for ending in endings:
                ending()
            undo.pop_all()
        return teams

    def __repr__(self) -> str:
        place = f", rank {self.rank} of {self.size}" if self._has_begun else ""
        return f"<gpunetio.Team{place}{', closed' * self._closed}>"

    @functools.cached_property
    def rank(self) -> int:
        """This rank's number, from 0."""
        return (self._workspace if self._has_begun else self._settled).rank

    @functools.cached_property
    def size(self) -> int:
        """How many ranks there are, the dead included."""
        return (self._workspace if self._has_begun else self._settled).size

    @property
    def closed(self) -> bool:
        """Whether it or its device was closed."""
        return self._closed

    @property
    def dead(self) -> dict[int, str]:
        """The ranks that this one has lost, each with the reason."""
        return (self._workspace if self._has_begun else self._settled).dead()

    @property
    def deadline(self) -> float:
        """The seconds for which a barrier, collective, send or receive waits for a rank that makes no progress. It
        starts as the device's timeout, or the parent's deadline. Setting it affects calls under way too."""
        return self._settled.reports.deadline

    @deadline.setter
    def deadline(self, seconds: float) -> None:
        self._check_open()
        if not 0 < seconds <= LONGEST_TIMEOUT:
            raise UsageError(f"A deadline is over 0 and at most {LONGEST_TIMEOUT:g} seconds, not {seconds}.")
        self._settled.set_deadline(seconds)

    def alloc(self, shape: int | Sequence[int], dtype: Any = "uint8", *, memory: MemoryChoice = "auto") -> Shared:
        """Zeroed memory on every rank. All ranks call it, alike."""
        make = functools.partial(self.device._alloc, Shared, shape, dtype, access="write")
        return self._share(lambda: self._workspace.in_best_memory(make) if memory == "auto" else make(memory))

    def register(self, array: Any) -> Shared:
        """Shares a contiguous array in place, and keeps it alive. All ranks call it, with one shape and type.

        Collectives do not need it, but a long reduction of shared memory on one host is quicker."""
        return self._share(lambda: self.device._register(Shared, array, "write"))

    def signals(self, n: int = 1) -> SharedSignals:
        """`n` counters on every rank. All ranks call it, alike."""
        return self._share(
            lambda: self._workspace.in_best_memory(lambda memory: SharedSignals._make(self._workspace, n, memory))
        )

    def queue(self, rank: int, index: int = 0) -> rdma.Queue:
        """To any rank, this one included. `register` and `rejoin` may replace it."""
        self._check_open()
        workspace = self._settled
        rank, count = workspace.check_rank(rank), workspace.connections.options.queues
        if not 0 <= whole_number(index, "index") < count:
            raise UsageError(f"There is no queue {index}: each peer has {count}. Make the team with more queues=.")
        if rank not in workspace.queues:
            raise TeamError(f"Rank {rank} is dead. Check team.dead.", ranks=[rank])
        return workspace.queues[rank][index]

    def stats(self) -> TeamStats:
        """Kernels may be running, and it waits for none. `team.stats()[rank].waited` is the time lost to that rank."""
        self.device._check_recorder()
        ACTIVITY.settle()
        return (self._workspace if self._has_begun else self._settled).recording.stats()

    def label(self, name: str, ranks: Sequence[int]) -> None:
        """Has dumps and traces call the team `name`, and its members by their `ranks` in a job of several teams.

        A process's devices with the same such rank count as one, so `gpunetio explain` follows waits across teams."""
        self._check_open()
        numbers = [whole_number(rank, "A rank") for rank in ranks]
        if not isinstance(name, str):
            raise TypeError(f"A team's name is a str, not {type(name).__name__}.")
        if len(numbers) != self.size or len(set(numbers)) != self.size or min(numbers) < 0:
            raise UsageError(f"Give each of the team's {self.size} ranks a number of its own in the job, 0 or more.")
        recording = self._settled.recording
        recording.name, recording.job_ranks = f"{name} of {name_ranks(numbers)}", numbers
        self.device._join_job(numbers[self.rank])

    def check(self) -> None:
        """Raises a failure that nobody has collected, once, as `dev.check()` does: one in a graph, say."""
        ACTIVITY.settle()
        self._look()
        if self._has_begun and (error := self._take_failure()):
            raise error

    def close(self) -> None:
        """Aborts the team's running kernels, closes its subteams, frees its queues and shared memory, and raises a
        failure that nobody collected. It waits for no peer."""
        if self._closed:
            return
        with contextlib.ExitStack() as steps:
            if self._local and not self._parent:
                steps.callback(self.device.close)
            family = self._family()
            ACTIVITY.settle()
            self._shut()
            for team in family:
                team._workspace.reports.look()
            owners = [team._workspace.reports.owns for team in family]
            if error := self.device._take_failure(lambda failure: any(owns(failure) for owns in owners), every=True):
                raise error

    def _family(self) -> list[Self]:
        return [self, *(team for child in self._children for team in child._family())] if self._has_begun else []

    def _look(self) -> None:
        if self._has_begun:
            workspace = self._workspace
            workspace.reports.look()
            if not self._parent:
                workspace.connections.health.dead()
                workspace.reports.look_at(workspace.connections.health.queues)

    def _shut(self) -> None:
        with CONTROL:
            if self._closed:
                return
            self._closed = True
            self.device._watchers.pop(self, None)
        if not self._has_begun:
            return
        workspace = self._workspace
        workspace.stop_recording()
        if not self._parent:
            workspace.connections.close()
        for child in list(self._children):
            child._shut()
        if self._parent:
            self._leave_parent(self._parent)
        else:
            for retired in [*self._retired, workspace] if workspace.members else ():
                retired.close_staging()
            self._retired.clear()
        workspace.close()
        self.device._executor.tidy()

    def _begin(
        self,
        device: rdma.Device,
        bootstrap: _bootstrap.Bootstrap,
        timeout: float | None,
        options: Callable[[], Options],
    ) -> Callable[[], None]:
        """Gives the function that waits for the other ranks, who hear of it if `options` raises."""
        self.device, self.timeout, self._bootstrap = device, device._timeout(timeout), bootstrap
        self._scheduler = self._local.schedulers[None] if self._local else Scheduler()
        self._children, self._made, self._retired = {}, collections.Counter(), []
        entry = bootstrap.enter(self.timeout)
        self._await_peers = lambda: None
        return self._enter(entry, self._set_up(options, entry.ranks))

    def _set_up(self, options: Callable[[], Options], ranks: Sequence[int]) -> Steps[None]:
        device, rank, size = self.device, self._bootstrap.rank, self._bootstrap.size
        try:
            if (chosen := options()).p2p:
                with contextlib.suppress(Unavailable):  # an add-on may have vetoed it
                    device.add_backend(NEARBY)
            recording = Recording(device._executor, rank, size, "the team")
            reports = Reports(device, recording, self._find_dead)
            connections = Connections(device, recording, chosen, reports.failure_of_queue)
            self._workspace = Workspace(connections, range(size), reports, is_subteam=False)
            if self._local:
                self._local.connections[rank] = connections
            device._watchers[self] = None  # which also keeps the team alive
            yield from self._connect(ranks)
        except BaseException:
            self._shut()
            raise

    def _share(self, make: Callable[[], AnyShared]) -> AnyShared:
        self._check_open()
        workspace = self._settled
        try:
            shared = make()
        except Exception as error:
            self._start_exchange("Sharing memory", failing(error))
            raise
        shared._workspace, shared._number = workspace, workspace.adopt_number()
        workspace.shared[shared] = None

        def steps() -> Steps[None]:
            try:
                yield from shared._share(self._watch())
            except BaseException:
                shared.close()
                raise

        shared._await_peers = self._start_exchange("Sharing memory", steps())
        if not self._local:
            shared._await_peers()
        return shared
