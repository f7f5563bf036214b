"""A rank's queues to its peers, which its subteams share."""

import collections
import contextlib
import hashlib
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pydantic import Field

from gpunetio import rdma
from gpunetio._core.device import MemoryChoice
from gpunetio._core.kernels.module import Module
from gpunetio._core.outcomes import Failure
from gpunetio._core.recorder import QueueStats
from gpunetio._core.selection.ranking import network_remedy
from gpunetio._core.wording import name_ranks
from gpunetio._errors import Unavailable, UsageError
from gpunetio._native import lib
from gpunetio._runtime.activity import ACTIVITY
from gpunetio._runtime.lifetimes import CONTROL
from gpunetio._runtime.waiting import stop, wait_for
from gpunetio._version import __version__
from gpunetio.backend import Wire
from gpunetio.rdma._heartbeat import Heartbeat
from gpunetio.rdma._queue import DEFAULT_DEPTH
from gpunetio.team import _geometry, _kernels
from gpunetio.team._exchange import Steps, all_gather, all_to_all
from gpunetio.team._health import Health
from gpunetio.team._options import Options
from gpunetio.team._queue import LastingHandle, TeamQueue
from gpunetio.team._recording import Recording

NEARBY = "dma"  # the backend for peers whose memory can be mapped

Made = TypeVar("Made")


class Hello(Wire):
    heartbeat: str
    machine: str
    process: int
    gpu: str | None
    nics: int = Field(ge=1, le=lib.GPUNETIO_MAX_BACKENDS)


class Neighbours(Wire):
    mapped: tuple[int, ...]
    off_p2p: tuple[int, ...]
    most_lanes: int = Field(ge=1)
    lanes: _geometry.Lanes | None  # the team's, for a rank that rejoins


class Addresses(Wire):
    queues: tuple[str, ...]


@dataclass(frozen=True)
class Peer:
    heartbeat: rdma.Remote
    gpu: str | None
    host: int  # the lowest of the ranks that all map each other's memory
    most_lanes: int
    nics: int


class Connections:
    """Its ranks are those of the whole team, never a subteam's."""

    kernels: Module
    has_own_sms: bool
    ranks_sharing_sms: int  # this one included

    def __init__(
        self, device: rdma.Device, recording: Recording, options: Options, failure_for: Callable[[TeamQueue], Failure]
    ) -> None:
        rank, size = recording.rank, len(recording.ranks)
        self._recording = recording
        self._earlier: dict[int, QueueStats] = {}  # of queues that were replaced
        if device._rank is None:
            device._rank = rank
        self.device, self.rank, self.size, self.options = device, rank, size, options
        if device._checker:
            device._checker.name(f"rank {rank}")
        self.health = Health(rank, size)
        self.heartbeat = Heartbeat(device)
        self.peers: dict[int, Peer] = {}
        self.queues: dict[int, Sequence[TeamQueue]] = {}
        self.lanes: _geometry.Lanes | None = None  # the whole team's
        self.on_new_queues: dict[Callable[[], object], None] = {}
        self._failure_for = failure_for
        self._has_network_kernels: bool | None = None
        self._off_p2p: set[int] = set()  # ranks on this host that have memory which p2p cannot map
        self._own_ends: Sequence[TeamQueue] = ()  # of the link to itself, which nothing else uses

    @property
    def queues_per_peer(self) -> int:
        """The most that any has."""
        return max(self.options.queues, self.device._nics)

    def is_near(self, rank: int) -> bool:
        return self.peers[rank].host == self.peers[self.rank].host

    def stats_for(self, rank: int) -> QueueStats:
        """A peer's death is counted by the calls that it fails."""
        queues = self.queues.get(rank, ())
        each = (queue._recorder.stats(0 if queue._blames_peer else queue._errors) for queue in queues)
        return sum(each, self._earlier.get(rank, QueueStats()))

    def gpus_on_host(self) -> list[str]:
        return sorted({peer.gpu or "" for rank, peer in self.peers.items() if self.is_near(rank)})

    def in_best_memory(self, make: Callable[[MemoryChoice], Made], ranks: Sequence[int]) -> Made:
        """Among ranks that need only p2p, that is the GPU's, even if the network backend would be slow to reach it."""
        if self.device.info.executor == "cuda" and all(self.queues[rank][0].backend == NEARBY for rank in ranks):
            with contextlib.suppress(Unavailable):  # that backend may refuse it altogether
                return make("gpu")
        return make("auto")

    def connect(self, ranks: Sequence[int]) -> Steps[None]:
        """Four rounds, whatever the number of ranks. If it fails, the links stay as they were."""
        executor = self.device._executor
        self._await_kernels()
        own = Hello(
            heartbeat=self.heartbeat.buffer.descriptor.decode(),
            machine=_machine(),
            process=os.getpid(),
            gpu=executor.pci_address,
            nics=self.device._nics,
        )
        hellos = yield from all_gather(ranks, own, facts=self._facts(ranks))
        elsewhere = [rank for rank, hello in hellos.items() if hello.machine != own.machine]
        if elsewhere and "network" not in self.device.info.capabilities:
            raise Unavailable(
                f"{self.device._ports[0].candidate.label} reaches only this host, but the team has "
                f"{name_ranks(elsewhere)} on another. {network_remedy()}"
            )
        heartbeats = {rank: self.device.attach(hello.heartbeat.encode()) for rank, hello in hellos.items()}
        mapped = [r for r in ranks if self.options.allows_p2p(self.rank, r) and NEARBY in heartbeats[r].backends]
        on_gpu = [hello.process for hello in hellos.values() if (hello.machine, hello.gpu) == (own.machine, own.gpu)]
        has_own_sms = _geometry.has_own_multiprocessors(len(on_gpu), len(set(on_gpu)))
        sharing = 1 if has_own_sms else len(on_gpu)
        most = _geometry.most_lanes(executor, sharing)
        near = Neighbours(mapped=tuple(mapped), off_p2p=tuple(self._off_p2p), most_lanes=most, lanes=self.lanes)
        heard = yield from all_gather(ranks, near)
        hosts = _hosts({rank: theirs.mapped for rank, theirs in heard.items()})
        on_p2p = {rank for rank in mapped if self.rank in set(heard[rank].mapped) - set(heard[rank].off_p2p)}
        on_p2p -= self._off_p2p
        peers = {r: Peer(heartbeats[r], hellos[r].gpu, hosts[r], heard[r].most_lanes, hellos[r].nics) for r in ranks}
        self._load_kernels(with_network=on_p2p != set(ranks) or len(set(hosts.values())) > 1)

        def commit() -> None:
            self.peers, self.has_own_sms, self.ranks_sharing_sms = self.peers | peers, has_own_sms, sharing
            self.lanes = next(filter(None, (theirs.lanes for theirs in heard.values())), None)

        yield from self._make_links({rank: rank for rank in ranks}, peers, on_p2p, commit)

    def leave_p2p(self, ranks: Mapping[int, int], unmapped: Sequence[int]) -> Steps[None]:
        """Two rounds, in which `ranks` gives each number's rank. Links between them and `unmapped` take the network."""
        self._await_kernels()
        self._load_kernels(with_network=True)
        on_p2p = {rank for rank in ranks.values() if self.queues[rank][0].backend == NEARBY}.difference(unmapped)
        yield from self._make_links(ranks, self.peers, on_p2p, lambda: self._off_p2p.update(unmapped))

    def close(self) -> None:
        self.heartbeat.leave()
        every = [*self._own_ends, *(queue for queues in self.queues.values() for queue in queues)]
        for queue in every:
            queue._fail(lib.GPUNETIO_CAUSE_CLOSED)
        if not self.device.closed:  # which has waited for them
            stop(ACTIVITY.using(self))
        for queue in every:
            queue._shut()
        self.heartbeat.close()
        self.peers = {}

    def _await_kernels(self) -> None:
        if not wait_for(ACTIVITY.using(self), self.device.timeout):
            raise UsageError("The team must make new queues, but a kernel is still using its old ones. Wait for it.")

    def _load_kernels(self, *, with_network: bool) -> None:
        if self._has_network_kernels is None or with_network > self._has_network_kernels:
            self.kernels = _kernels.load(self.device, with_network=with_network)
            self._has_network_kernels = with_network

    def _facts(self, ranks: Sequence[int]) -> Mapping[str, object]:
        return {
            "the version of gpunetio": __version__,
            "the team's size": self.size,
            "which ranks are dead": sorted(set(range(self.size)).difference(ranks)),
            "the wire protocol": self.device.info.protocol,
            "the number of queues to each peer": self.options.queues,
            "sum_order": self.options.sum_order,
        }

    def _make_links(
        self, ranks: Mapping[int, int], peers: Mapping[int, Peer], on_p2p: set[int], commit: Callable[[], object]
    ) -> Steps[None]:
        """A link between hosts uses as many NICs as both ends have, with a queue or more on each."""
        with contextlib.ExitStack() as undo:

            def make(rank: int) -> list[TeamQueue]:
                backend = NEARBY if rank in on_p2p else self.device.info.backend
                is_local = rank in on_p2p or peers[rank].host == peers[self.rank].host
                nics = 1 if is_local else min(self.device._nics, peers[rank].nics)
                count = max(self.options.queues, nics)
                return [self._make_queue(rank, backend, index % nics, undo) for index in range(count)]

            queues = {rank: make(rank) for rank in ranks.values()}
            ends = queues | {self.rank: make(self.rank)}
            addresses = {n: Addresses(queues=tuple(q.address.decode() for q in ends[r])) for n, r in ranks.items()}
            for number, (_, theirs) in (yield from all_to_all(Wire(), addresses)).items():
                for queue, address in zip(queues[ranks[number]], theirs.queues, strict=True):
                    queue.connect(address.encode())
            for end, queue in zip(ends[self.rank], queues[self.rank], strict=True):
                end.connect(queue.address)
            for queue in itertools.chain(*queues.values()):
                queue._lasting = LastingHandle(queue)
            yield from all_gather(list(ranks), Wire())
            undo.pop_all()

        for queue in [*self._own_ends, *(queue for rank in queues for queue in self.queues.get(rank, ()))]:
            queue._shut()
        with CONTROL:
            self._earlier |= {rank: self.stats_for(rank) for rank in queues if rank in self.queues}
            self.queues, self._own_ends = self.queues | queues, ends[self.rank]
            self.health.watch(queues)
            commit()
            for refresh in list(self.on_new_queues):
                refresh()
            self.device._forget_arguments()

    def _depth_on(self, backend: str) -> int | None:
        """A rank's rings grow with its peers, so a large team takes small ones. p2p has none."""
        if self.options.depth is not None or backend == NEARBY:
            return self.options.depth
        deepest = min(DEFAULT_DEPTH, self.device.info.limits["max_depth"])
        return min(deepest, _geometry.ring_depth(self.size * self.queues_per_peer))

    def _make_queue(self, rank: int, backend: str, nic: int, undo: contextlib.ExitStack) -> TeamQueue:
        with CONTROL:
            queue = TeamQueue._make(self.device, backend, self._depth_on(backend), nic=nic)
            queue.peer, queue._team_failure_for = rank, self._failure_for
            queue._ranks, queue._recording = (rank,), self._recording
            undo.callback(queue._shut)
        return queue


def _machine() -> str:
    return hashlib.sha256(Path("/proc/sys/kernel/random/boot_id").read_bytes()).hexdigest()[:16]


def _hosts(mapped: Mapping[int, Sequence[int]]) -> dict[int, int]:
    """Ranks that map just the same ranks, themselves among them, all map each other."""
    groups: collections.defaultdict[object, list[int]] = collections.defaultdict(list)
    for rank, theirs in mapped.items():
        groups[tuple(theirs) if rank in theirs else rank].append(rank)
    return {rank: min(group) for group in groups.values() for rank in group}
