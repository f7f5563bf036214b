"""The ranks that a team has on this host. An order is started and collected apart, since ranks wait for each other."""

import collections
import contextlib
import functools
import os
import signal
import tempfile
from concurrent import futures
from pathlib import Path
from typing import Literal, Protocol

import gpunetio
from gpunetio_conformance.ranks import orders
from gpunetio_conformance.ranks.child import ChildRank
from gpunetio_conformance.ranks.orders import Answered, Plan, Refused
from gpunetio_conformance.ranks.rank import Rank, device_options, join, team_options
from gpunetio_conformance.ranks.store import Folder, Store

Blow = Literal["kill", "stop", "resume"]
SIGNALS = {"kill": signal.SIGKILL, "stop": signal.SIGSTOP, "resume": signal.SIGCONT}


def make_room_for_streams() -> None:
    """Before CUDA starts. By default, streams share 8 hardware queues, where one rank's wait holds another's up."""
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")


class AnyHost(Protocol):
    """This host's ranks, or the other's."""

    def start(self, rank: int, order: orders.Order, data: bytes) -> None: ...
    def strike(self, rank: int, blow: Blow) -> None: ...

    def collect(self, rank: int, seconds: float) -> Answered | None:
        """The answer to its oldest order, unless that takes longer."""


class Host:
    def __init__(
        self, plan: Plan, backend: str | None, executor: str | None = None, store: Store | None = None
    ) -> None:
        """A team that is all in this process is a `Team.local`, called by one thread. Otherwise each rank has a thread,
        and they meet at `store`, or at `self.folder`."""
        self._ranks: dict[int, Rank | ChildRank] = {}
        self._threads: dict[int, futures.Executor] = {}
        self._pending = {rank: collections.deque[futures.Future[Answered]]() for rank in plan.here}
        with contextlib.ExitStack() as stack:
            self.folder = Folder(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gpunetio-store-"))))
            if len(self._pending) == plan.size and not plan.apart:
                teams = gpunetio.Team.local(plan.size, **team_options(plan), **device_options(plan, backend))
                self._ranks = {rank: Rank(functools.partial(teams.__getitem__, rank)) for rank in range(plan.size)}
                self._threads = dict.fromkeys(self._ranks, futures.ThreadPoolExecutor(1))
            for rank in self._pending.keys() - self._ranks.keys():
                self._threads[rank] = futures.ThreadPoolExecutor(1)
                if rank in plan.apart:
                    self._ranks[rank] = ChildRank(plan, rank, backend, executor, self.folder)
                else:
                    make_team = functools.partial(join, plan, rank, backend, store or Store(self.folder.access))
                    self._ranks[rank] = Rank(make_team, shares_callers_stream=True)
            self._closing = stack.pop_all()

    def start(self, rank: int, order: orders.Order, data: bytes) -> None:
        if len(self._pending[rank]) == orders.MAX_PENDING:
            raise Refused("more orders than a rank may hold")
        self._pending[rank].append(self._threads[rank].submit(self._ranks[rank].perform, order, data))

    def collect(self, rank: int, seconds: float) -> Answered | None:
        pending = self._pending[rank]
        return pending.popleft().result() if futures.wait([pending[0]], seconds).done else None

    def strike(self, rank: int, blow: Blow) -> None:
        """It returns once a kill or a stop has taken effect."""
        if not isinstance(child := self._ranks.get(rank), ChildRank) or child.process.poll() is not None:
            raise Refused(f"to {blow} a rank that has no process of its own")
        child.process.send_signal(SIGNALS[blow])
        if blow != "resume":
            os.waitid(os.P_PID, child.process.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)

    def close(self) -> None:
        with self._closing as stack:
            for rank, thread in self._threads.items():
                thread.shutdown(wait=False, cancel_futures=True)
                stack.callback(self._ranks[rank].close)
