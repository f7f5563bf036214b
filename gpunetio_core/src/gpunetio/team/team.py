"""gpunetio.Team."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

from numpy.typing import DTypeLike

from gpunetio import rdma
from gpunetio.errors import TeamError, Unavailable, UsageError
from gpunetio.handles.base import whole_number
from gpunetio.handles.device import MemoryChoice
from gpunetio.handles.failures import Failure
from gpunetio.selection import opening
from gpunetio.team import mail
from gpunetio.team.collectives import Collectives
from gpunetio.team.health import Health
from gpunetio.team.meeting import Agenda, Meeting, Steps, failing
from gpunetio.team.shared import Shared, SharedSignals, Symmetric
from gpunetio.team.wiring import NEARBY, Options, Wiring

MOST_QUEUES = 64

AnyShared = TypeVar("AnyShared", bound=Symmetric)


class Team(Collectives):
    """Ranks that can all reach each other. Kernels take it as `Team`."""

    _kernel_type = "@Team"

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
        p2p: bool = True,
    ) -> None:
        """`peers` is a torch process group, an mpi4py communicator, or a torch store with `rank` and `size`.

        `timeout` is how long the host waits for other ranks; kernels keep the device's. Each peer gets `queues` queues
        of `depth`. Without `p2p`, peers on this host go through the device's own backend too.
        """
        if not isinstance(dev, rdma.Device):
            raise TypeError(f'A team needs a device from gpunetio.open("rdma"), not {dev!r:.60}.')
        self._begin(dev, mail.mailbox_for(peers, rank, size), timeout, Options(queues, depth, p2p), None)()

    @classmethod
    def local(
        cls, n: int, *, queues: int = 1, depth: int | None = None, p2p: bool = True, **open_keywords: Any
    ) -> list[Self]:
        """`n` ranks in this process, each with a device that closes with it. One thread may call them in turn."""
        size, store, agenda = mail.check_size(n), mail.LocalStore(), Agenda()
        teams = [cls.__new__(cls) for _ in range(size)]
        with contextlib.ExitStack() as undo:
            devices = [undo.enter_context(opening.open("rdma", **open_keywords)) for _ in teams]
            mailboxes = [mail.StoreMailbox(store, rank, size, takes_back=False) for rank in range(size)]
            endings = [
                team._begin(device, mailbox, None, Options(queues, depth, p2p), agenda)
                for team, device, mailbox in zip(teams, devices, mailboxes, strict=True)
            ]
            for ending in endings:
                ending()
            undo.pop_all()
        return teams

    def __repr__(self) -> str:
        return f"<gpunetio.Team, rank {self.rank} of {self.size}{', closed' * self._closed}>"

    @property
    def handle(self) -> bytes:
        self._check_open()
        return self._wiring.handle

    @property
    def closed(self) -> bool:
        return self._closed

    @property
    def dead(self) -> dict[int, str]:
        """The ranks that this one has lost, each with the reason."""
        return self._wiring.health.dead()

    def alloc(self, shape: int | Sequence[int], dtype: DTypeLike = "uint8", *, memory: MemoryChoice = "auto") -> Shared:
        """Zeroed memory on every rank. All ranks call it, alike."""
        make = functools.partial(self.device._alloc, Shared, shape, dtype, access="write")
        return self._share(lambda: self._wiring.in_best_memory(make) if memory == "auto" else make(memory))

    def register(self, array: Any) -> Shared:
        """Shares a contiguous array in place, and keeps it alive. All ranks call it, with one shape and type."""
        return self._share(lambda: self.device._register(Shared, array, "write"))

    def signals(self, n: int = 1) -> SharedSignals:
        """`n` counters on every rank. All ranks call it, alike."""

        def make(memory: MemoryChoice) -> SharedSignals:
            return SharedSignals(self.device, self.device._allocate_signals(n, memory))

        return self._share(lambda: self._wiring.in_best_memory(make))

    def queue(self, rank: int, index: int = 0) -> rdma.Queue:
        """To any rank, this one included. `register` and `rejoin` may replace it."""
        self._check_open()
        rank, count = self._wiring.check_rank(rank), self._wiring.options.queues
        if not 0 <= whole_number(index, "index") < count:
            raise UsageError(f"There is no queue {index}: each peer has {count}. Make the team with more queues=.")
        if rank not in self._wiring.queues:
            raise TeamError(f"Rank {rank} is dead. Check team.dead.", ranks=[rank])
        return self._wiring.queues[rank][index]

    def rejoin(self, rank: int) -> None:
        """Takes back a restarted rank. All survivors call it, while that rank makes its team on the same store and
        then each buffer and signals that are still open here, in their order."""
        self._check_open()
        if not (isinstance(mailbox := self._mailbox, mail.StoreMailbox) and mailbox.takes_back):
            raise UsageError("A rank can rejoin only through a store. Make the team from one, with rank= and size=.")
        if (rank := self._wiring.check_rank(rank)) == self.rank:
            raise UsageError("The survivors call rejoin(). The restarted rank makes a new Team on the same store.")
        survivors = [other for other in self._wiring.living() if other != rank]
        self._rejoins += 1
        entry = mail.Entry(team=self._entry.team, rejoins=self._rejoins, ranks=tuple(sorted((*survivors, rank))))
        with mailbox.inviting(rank, entry) if self.rank == survivors[0] else contextlib.nullcontext():
            self._connect(entry, self._wiring.connect(entry.ranks))()
        try:
            for shared in list(self._wiring.shared):
                self._meet("Sharing memory", shared._share())()
        except BaseException:
            self._wiring.health.drop(rank)  # some buffers still lead to its former self
            raise

    def check(self) -> None:
        """Raises what a launch's `wait` would, for graphs and nvcc builds. `dev.check()` does so too."""
        if error := self._wiring.health.take():
            raise error

    def close(self) -> None:
        """Aborts the team's running kernels, and frees its queues and shared memory. It waits for no peer."""
        if self._closed:
            return
        self._closed = True
        with contextlib.ExitStack() as steps:
            if self._is_local:
                steps.callback(self.device.close)
            if hasattr(self, "_wiring"):
                self.device._checks.remove(self.check)
                self._wiring.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _begin(
        self, device: rdma.Device, mailbox: mail.Mailbox, timeout: float | None, options: Options, agenda: Agenda | None
    ) -> Callable[[], None]:
        """Gives the function that waits for the other ranks."""
        self.device, self.rank, self.size = device, mailbox.rank, mailbox.size
        self.timeout = device._timeout(timeout)
        self._mailbox, self._agenda, self._is_local = mailbox, agenda or Agenda(), agenda is not None
        self._entry = mailbox.enter(self.timeout)
        self._rejoins = self._entry.rejoins
        return self._connect(self._entry, self._set_up(options))

    def _set_up(self, options: Options) -> Steps[None]:
        device = self.device
        try:
            if not 1 <= whole_number(options.queues, "queues") <= MOST_QUEUES:
                raise UsageError(f"queues must be 1 to {MOST_QUEUES}, not {options.queues}.")
            if options.p2p:
                with contextlib.suppress(Unavailable):  # an add-on may have vetoed it
                    device.add_backend(NEARBY)
            self._load_kernels(self.size if self._is_local else 1)
            health = Health(device, self.rank, self.size, self._call_roll)
            self._wiring = Wiring(device, self.rank, self.size, options, health)
            device._checks.append(self.check)  # which also keeps the team alive
            device._closeables.add(self)
            yield from self._wiring.connect(self._entry.ranks)
        except BaseException:
            self.close()
            raise

    def _connect(self, entry: mail.Entry, steps: Steps[None]) -> Callable[[], None]:
        meeting = Meeting(self._mailbox, f"{entry.topic}/0", "Team()", entry.ranks, steps)
        self._agenda.add(self.rank, meeting)

        def wait() -> None:
            self._agenda.wait(meeting, self.timeout)
            self._entry, self._meetings, self._last_rounds = entry, itertools.count(1), meeting.rounds

        return wait

    def _meet(self, call: str, steps: Steps[None]) -> Callable[[], None]:
        topic = f"{self._entry.topic}/{next(self._meetings)}"
        meeting = Meeting(self._mailbox, topic, call, self._wiring.living(), steps)
        self._agenda.add(self.rank, meeting)
        if meeting.error:
            raise meeting.error
        return functools.partial(self._agenda.wait, meeting, self.timeout)

    def _share(self, make: Callable[[], AnyShared]) -> AnyShared:
        self._check_open()
        try:
            shared = make()
        except Exception as error:
            self._meet("Sharing memory", failing(error))
            raise
        shared._wiring, shared._number = self._wiring, self._wiring.adopt_number()
        self._wiring.shared[shared] = None
        shared._await_peers = self._meet("Sharing memory", _closing_on_failure(shared))
        if not self._is_local:
            shared._await_peers()
        return shared

    def _check_open(self) -> None:
        if self._closed or self.device.closed:
            raise UsageError("The team or its device is closed. Make a new one.")

    def _queues(self) -> Sequence[rdma.Queue]:
        return self._wiring.health.queues

    def _failures(self) -> Sequence[Failure]:
        return (self._wiring.health,)

    def _resources(self) -> object:
        return self._wiring.resources()


def _closing_on_failure(shared: Symmetric) -> Steps[None]:
    try:
        yield from shared._share()
    except BaseException:
        shared.close()
        raise
