"""Buffers and signals that every rank has, and how ranks hand each other theirs."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Self

from gpunetio._core.buffer import Buffer
from gpunetio._core.device import MemoryChoice
from gpunetio._core.handle import Handle, pack, unpack
from gpunetio._core.registration import Registration
from gpunetio._core.table import Table
from gpunetio._core.wording import name_ranks
from gpunetio._errors import TeamError, UsageError
from gpunetio.backend import Wire
from gpunetio.rdma._remote import WORD, Remote
from gpunetio.rdma._signals import Signals
from gpunetio.team._connections import NEARBY
from gpunetio.team._exchange import Steps, all_gather
from gpunetio.team._operands import element_named
from gpunetio.team._workspace import Workspace


class Offer(Wire):
    descriptor: str
    number: int


class Reach(Wire):
    unmapped: tuple[int, ...]
    can_load: bool  # from every member's, at its GPU's speed


class Symmetric(Handle):
    """It lives until it or its team is closed, since peers depend on it."""

    _workspace: Workspace
    _number: int  # names it on every rank
    _await_peers: Callable[[], object]  # ranks in one process make theirs one after another
    _remotes: Table | None = None
    _attached: Mapping[int, Remote]
    _all_can_load = False

    if TYPE_CHECKING:
        _registration: Registration

        @property
        def descriptor(self) -> bytes: ...

    def on(self, rank: int) -> Remote:
        """That rank's, for a queue's Python calls."""
        remote = self._table[self._workspace.check_rank(rank)]
        if not isinstance(remote, Remote):
            raise TeamError(f"Rank {rank} was dead when this was shared. Check team.dead.", ranks=[rank])
        return remote

    def close(self) -> None:
        """It waits for no peer. Close it after a barrier: a peer that still posts to it loses its link to this rank."""
        self._workspace.shared.pop(self, None)
        self._remotes, self._attached = None, {}
        super().close()  # type: ignore[misc]

    @abstractmethod
    def _facts(self) -> Mapping[str, object]:
        """What must be the same on every rank."""

    @property
    def _table(self) -> Table:
        self._await_peers()
        if self._remotes is None:
            raise UsageError("The shared memory or its team was closed. Make a new one.")
        return self._remotes

    def _share(self, dead: Callable[[], Collection[int]]) -> Steps[None]:
        """Two rounds; and if p2p cannot map it somewhere, those that move these ranks' links to the network."""
        workspace = self._workspace
        offer = Offer(descriptor=self.descriptor.decode(), number=self._number)
        offers = yield from all_gather(workspace.members, offer, facts=self._facts(), dead=dead)
        remotes = {rank: workspace.device.attach(offer.descriptor.encode()) for rank, offer in offers.items()}
        if odd := [rank for rank, remote in remotes.items() if not self._fits(rank, remote)]:
            # A reduction loads mapped memory with no check of its own.
            raise TeamError(f"The memory of {name_ranks(odd)} is not of the size stated. Make a new team.", ranks=odd)
        unmapped = tuple(rank for rank, remote in remotes.items() if workspace.backend_to(rank) not in remote.backends)
        is_at_hand = self._registration.memory.kind == workspace.device._executor.own_memory
        can_load = is_at_hand and all(rank in remotes and remotes[rank]._mapped for rank in workspace.members)
        reaches = yield from all_gather(list(offers), Reach(unmapped=unmapped, can_load=can_load), dead=dead)
        if any(reach.unmapped for reach in reaches.values()):
            # Both ends of a link must leave p2p, even if only one cannot map the other's memory.
            moved = {*unmapped, *(rank for rank, reach in reaches.items() if workspace.rank in reach.unmapped)}
            ranks = {rank: workspace.ranks[rank] for rank in reaches}
            yield from workspace.connections.leave_p2p(ranks, [workspace.ranks[rank] for rank in moved])
        self._number = workspace.adopt_number(max(offer.number for offer in offers.values()))  # a restarted rank lags
        self._all_can_load = all(reach.can_load for reach in reaches.values())
        self._attached = remotes
        self._fill_table()

    def _fits(self, rank: int, remote: Remote) -> bool:
        return remote.nbytes == self._registration.memory.nbytes

    def _target_on(self, rank: int) -> Remote:
        return self._attached[rank]

    def _fill_table(self) -> None:
        workspace = self._workspace
        in_order = [self._target_on(rank) if rank in self._attached else None for rank in range(workspace.size)]
        if self._remotes is None:
            self._remotes = Table(workspace.device, in_order)
        else:
            self._remotes._fill(in_order)
        self.device._forget_arguments([self])

    def _refresh(self) -> None:
        """The team has new queues."""

    def _resources(self) -> object:
        return super()._resources(), self._remotes


class Shared(Symmetric, Buffer):
    """From `team.alloc` or `team.register`. Kernels take it as `Shared`, `Buffer` or `T*`. It lives until it or its
    team is closed. `shared[a:b]` is a view of those rows, on every rank."""

    _kernel_type = "@Shared"
    _whole: "Shared | None" = None  # of a view

    def __getitem__(self, rows: slice) -> Self:
        view = super().__getitem__(rows)
        view._whole = self._whole or self
        return view

    @property
    def handle(self) -> bytes:
        """The kernel's argument, for launchers of your own. Its layout is private."""
        whole = self._whole or self
        remotes = unpack("gpunetio_span", whole._table.handle)  # first: it waits for the peers, which settle the number
        # Kernels find a peer's part by the offset, so a view's is counted from the whole buffer's start.
        own = unpack("gpunetio_buffer", super().handle)
        own.base, own.offset, own.bytes = whole._address, self._start, self._start + self.nbytes
        return pack(
            "gpunetio_shared",
            own=own,
            remotes=remotes,
            team=self._workspace.state.address,
            number=whole._number * whole._all_can_load,
            nan=element_named(self._type_name, self.dtype.itemsize).nan,
        )

    def on(self, rank: int) -> Remote:
        """That rank's, for a queue's Python calls."""
        return self._whole.on(rank)._part(self._start, self.nbytes) if self._whole else super().on(rank)

    def close(self) -> None:
        """It waits for no peer. Close it after a barrier: a peer that still posts to it loses its link to this rank.

        Closing a view closes only that view."""
        super().close()

    def _handle_as(self, kernel_type: str) -> bytes | None:
        return super().handle if kernel_type == Buffer._kernel_type else super()._handle_as(kernel_type)

    def _loadable_in(self, workspace: Workspace) -> tuple[int, int, int] | None:
        """The identity, table and offset of a request, if that team's members can all load from it."""
        if self._workspace is not workspace:
            if self.device is not workspace.device:
                raise UsageError(f"{self!r} belongs to another team or rank. Use this one's.")
            return None
        whole = self._whole or self
        table = whole._remotes or whole._table
        return (whole._number << 40 ^ self._start, table._memory.address, self._start) if whole._all_can_load else None

    def _resources(self) -> object:
        return super()._resources(), self._whole and self._whole._remotes

    def _facts(self) -> Mapping[str, object]:
        return {"the shape": self.shape, "the type": self._type_name}


class SharedSignals(Symmetric, Signals):
    """From `team.signals`. Kernels take them as `SharedSignal` or `Signal`."""

    _kernel_type = "@SharedSignal"

    @classmethod
    def _make(cls, workspace: Workspace, count: int, memory: MemoryChoice) -> Self:
        """Each NIC raises one part of each, and GPUs another. In host memory, two GPUs' adds could lose each other
        too, so each gets its own."""
        device = workspace.device
        gpus = len(workspace.connections.gpus_on_host()) if device._memory_kind(memory) == "host" else 1
        parts = device._nics + gpus
        return cls(device, device._allocate_signals(count, memory, parts), parts)

    @property
    def handle(self) -> bytes:
        """The kernel's argument, for launchers of your own. Its layout is private."""
        remotes = unpack("gpunetio_span", self._table.handle)
        return pack("gpunetio_shared_signal", own=unpack("gpunetio_signal", super().handle), remotes=remotes)

    def _handle_as(self, kernel_type: str) -> bytes | None:
        return super().handle if kernel_type == Signals._kernel_type else super()._handle_as(kernel_type)

    def _facts(self) -> Mapping[str, object]:
        return {"the number of signals": len(self)}

    def _fits(self, rank: int, remote: Remote) -> bool:
        parts, rest = divmod(remote.nbytes, len(self) * WORD)
        return parts > self._nics_of(rank) and not rest

    def _target_on(self, rank: int) -> Remote:
        """The part that this rank raises. The NICs have the first, and GPUs the rest."""
        workspace, nbytes, part = self._workspace, len(self) * WORD, 0
        remote, connections = self._attached[rank], workspace.connections
        if rank in workspace.queues and workspace.backend_to(rank) == NEARBY:
            gpu = connections.gpus_on_host().index(connections.peers[connections.rank].gpu or "")
            part = self._nics_of(rank) + gpu % (remote.nbytes // nbytes - self._nics_of(rank))
        return remote._part(part * nbytes, nbytes)

    def _nics_of(self, rank: int) -> int:
        return self._workspace.peers[rank].nics

    def _refresh(self) -> None:
        if self._remotes is not None:
            self._fill_table()
