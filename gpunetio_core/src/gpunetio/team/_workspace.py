"""What a team's kernels see: its members, its state, and the memory through which its collectives pass."""

import contextlib
import hashlib
import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy

from gpunetio import rdma
from gpunetio._core.buffer import Buffer
from gpunetio._core.checks import whole_number
from gpunetio._core.device import MemoryChoice
from gpunetio._core.handle import pack, unpack
from gpunetio._core.table import Table
from gpunetio._core.wording import name_ranks
from gpunetio._errors import TeamError, UsageError
from gpunetio._native import ffi, lib
from gpunetio._runtime.activity import ACTIVITY
from gpunetio._runtime.executor import Memory
from gpunetio._runtime.lifetimes import CONTROL
from gpunetio._runtime.waiting import wait_for
from gpunetio.backend import Wire
from gpunetio.rdma._signals import SignalWords
from gpunetio.team import _geometry
from gpunetio.team._connections import NEARBY, Connections, Made, Peer
from gpunetio.team._exchange import Steps, all_gather
from gpunetio.team._queue import LastingHandle, TeamQueue
from gpunetio.team._reports import Reports

LOG = logging.getLogger("gpunetio.team")
WORD = 8
LINK_BYTES = ffi.sizeof("gpunetio_team_link")


class Offer(Wire):
    words: str
    staging: str
    gpu: str | None  # where both lie


class Ready(Wire):
    is_drained: bool  # none of its posts can still use the former members' memory


@dataclass(frozen=True)
class Staging:
    """For one set of members. A rank that was left out can write only to one that nobody reads any more."""

    members: tuple[int, ...]
    layout: Mapping[str, int]
    words: Buffer
    slots: Buffer
    readings: Buffer
    remotes: Mapping[int, tuple[rdma.Remote, rdma.Remote]]
    local: Mapping[str, Memory]  # by the field of the state that points to it
    on_one_gpu: bool

    def closed_members(self, nic: int = 0) -> list[int]:
        """Those that have said so through that NIC."""
        copies = lib.GPUNETIO_TEAM_WORD_NICS + (nic - 1) * lib.GPUNETIO_TEAM_NIC_WORDS
        word = copies + lib.GPUNETIO_TEAM_NIC_CLOSED if nic else lib.GPUNETIO_TEAM_WORD_CLOSED
        return [rank for rank, words in self._read_words() if words[word]]

    def offering_members(self, tag: int) -> list[int]:
        offers = slice(lib.GPUNETIO_TEAM_WORD_OFFERS, lib.GPUNETIO_TEAM_WORD_NICS)
        return [rank for rank, words in self._read_words() if tag + 1 in words[offers]]

    def close(self) -> None:
        for buffer in (self.words, self.slots, self.readings):
            buffer.close()

    def _read_words(self) -> Iterator[tuple[int, Any]]:
        words = self.words._memory.read().view(numpy.uint64).reshape(len(self.members), -1)
        return zip(self.members, words, strict=True)


class Workspace:
    """Kernels and graphs hold only addresses that stay the same when the members or their queues change."""

    lanes: _geometry.Lanes
    staging: Staging

    def __init__(self, connections: Connections, ranks: Sequence[int], reports: Reports, *, is_subteam: bool) -> None:
        """`ranks` gives the number in the whole team of each rank of this one, which may be a subteam."""
        self.connections, self.device, self.ranks, self.reports = connections, connections.device, ranks, reports
        self.rank, self.size = ranks.index(connections.rank), len(ranks)
        self.members: tuple[int, ...] = ()
        self.shared: dict[Any, None] = {}  # buffers and signals, in the order made
        self.queues: Mapping[int, Sequence[TeamQueue]] = {}  # to each member
        self.peers: dict[int, Peer] = {}  # each member, as it was when it became one
        self.handle = b""
        self.is_subteam = is_subteam
        self._numbers = 0
        self._former: list[Staging] = []  # of earlier members, while a post may still use it
        self._hosts: list[int] = []  # of each place
        self._links_kept: object = None
        self._table: Table | None = None
        executor = self.device._executor
        self.recording = recording = reports.recording
        recording.connections, self.state = connections, recording._recorder.state
        self._links = executor.allocate(self.size * LINK_BYTES, executor.own_memory)
        with CONTROL:
            self.device._teams[recording] = None
            self.device._tell_observers(lambda observer: observer.added(recording))

    def check_rank(self, rank: int) -> int:
        if not 0 <= (rank := whole_number(rank, "rank")) < self.size:
            raise UsageError(f"There is no rank {rank}: the team has 0 to {self.size - 1}.")
        return rank

    def lost(self) -> dict[int, str]:
        """The ranks whose queues have failed."""
        lost = self.connections.health.dead()
        return {rank: lost[whole] for rank, whole in enumerate(self.ranks) if whole in lost}

    def dead(self) -> dict[int, str]:
        dead = self.lost()
        if self.is_subteam and self.members and not self.staging.words.closed:
            dead = dict.fromkeys(self.staging.closed_members(), "It closed this subteam.") | dead
            dead.pop(self.rank, None)
        restarted = [rank for rank in self.members if not self._is_same_process(rank)]
        absent = set(range(self.size)).difference(self.members) if self.members else ()
        reasons = dict.fromkeys(restarted, "It was restarted.") | dict.fromkeys(absent, "It was left out.") | dead
        return dict(sorted(reasons.items()))

    @property
    def spans_hosts(self) -> bool:
        return max(self._hosts) > 0

    def living(self) -> list[int]:
        dead = self.dead()
        return [rank for rank in self.members if rank not in dead]

    def may_get_posts(self) -> bool:
        """Whether a member has yet to say that it has closed, through any NIC by which it reaches this rank."""
        return self.living() != [self.rank] or self._has_closings_under_way()

    def _has_closings_under_way(self) -> bool:
        """Whether a member that has said so through the first NIC has yet to through another."""
        lost, closing = self.lost(), self.staging.closed_members()
        there = [rank for rank in closing if rank != self.rank and rank not in lost and self._is_same_process(rank)]
        for nic in range(1, self.device._nics):
            closed = self.staging.closed_members(nic)
            if any(self._nics_to(rank) > nic and rank not in closed for rank in there):
                return True
        return False

    def in_best_memory(self, make: Callable[[MemoryChoice], Made]) -> Made:
        return self.connections.in_best_memory(make, [self.ranks[rank] for rank in self.members])

    def backend_to(self, rank: int) -> str:
        return self.queues[rank][0].backend

    def adopt_number(self, number: int | None = None) -> int:
        """For shared memory: the one that the ranks agreed on, or else the next."""
        number = self._numbers + 1 if number is None else number
        self._numbers = max(self._numbers, number)
        return number

    def establish(
        self, members: Sequence[int], dead: Callable[[], Collection[int]], drain: Callable[[], bool] | None
    ) -> Steps[None]:
        """Two rounds. These become the members, with new memory, and their calls count from 1 again.

        `drain` awaits this rank's posts, if the queues have carried any for the former members."""
        connections, executor = self.connections, self.device._executor
        whole = [self.ranks[rank] for rank in members]
        spans_hosts = not all(map(connections.is_near, whole))
        if not hasattr(self, "lanes"):
            wishes = [connections.peers[rank].most_lanes for rank in whole]
            chosen = _geometry.Lanes.choose(executor, wishes, spans_hosts=spans_hosts, nics=self._most_nics(whole))
            self.lanes = chosen if self.is_subteam else connections.lanes or chosen
        layout, nbytes = _geometry.staging_layout(
            executor,
            self.lanes,
            len(members),
            spans_hosts=spans_hosts,
            sums_by_host=connections.options.sum_order == "host",
        )

        with contextlib.ExitStack() as undo:

            def allocate(memory: MemoryChoice) -> list[Buffer]:
                words = self.device._alloc(
                    SignalWords, len(members) * layout["stride"] * WORD, "uint8", memory, "write"
                )
                undo.enter_context(words)
                sizes = nbytes, len(members) * WORD
                return [words, *(undo.enter_context(self.device.alloc(size, memory=memory)) for size in sizes)]

            words, slots, readings = connections.in_best_memory(allocate, whole)
            gpu = executor.pci_address if words.memory == "gpu" else None
            own = Offer(words=words.descriptor.decode(), staging=slots.descriptor.decode(), gpu=gpu)
            offers = yield from all_gather(members, own, facts={"the staging memory": layout}, dead=dead)
            if missing := set(members).difference(offers):
                raise TeamError(f"{name_ranks(missing).capitalize()} died meanwhile. Call shrink().", ranks=missing)
            remotes = {rank: self._attach(rank, offer, words, slots) for rank, offer in offers.items()}
            on_one_gpu = not spans_hosts and {offer.gpu for offer in offers.values()} == {gpu} != {None}
            local = self._allocate_local(whole, layout)
            staging = Staging(tuple(members), layout, words, slots, readings, remotes, local, on_one_gpu)
            self.await_kernels()
            is_drained = not (drain and self.spans_hosts) or (drain() and not self._has_closings_under_way())
            # All have attached and are idle, so any may now close its memory.
            heard = yield from all_gather(members, Ready(is_drained=is_drained), dead=self.lost)
            undo.pop_all()

        with CONTROL:
            if self.members and all(ready.is_drained for ready in heard.values()):
                self.close_staging()
            elif self.members:
                self._former.append(self.staging)
            self.staging, self.members = staging, staging.members
            self.peers = {rank: connections.peers[self.ranks[rank]] for rank in members}
            if not self.is_subteam:
                connections.lanes = self.lanes
            self.reports.start_anew()
            self.recording.id = hashlib.sha256(offers[members[0]].words.encode()).hexdigest()[:16]
            self.recording.devices = {rank: peer.heartbeat._peer for rank, peer in self.peers.items()}
            self.state.write(self._first_state())
            self._links.write(bytes(self._links.nbytes))
            self._write_routes()
            connections.on_new_queues[self._refresh] = None
            self.device._forget_arguments()
        LOG.info(
            "%s is rank %d of %s, which has %s.", self.device._name, self.rank, self.recording.name, name_ranks(members)
        )

    def await_kernels(self) -> None:
        if not wait_for(ACTIVITY.using(self), 2 * max(self.device.timeout, self.reports.deadline)):
            raise UsageError("The team's members are changing, but a kernel is still using it. Wait for that first.")

    def set_deadline(self, seconds: float) -> None:
        self.reports.deadline = seconds
        self.state.write(int(seconds * 1e9).to_bytes(WORD, "little"), ffi.offsetof("gpunetio_team_state", "timeout_ns"))

    def mark_closed(self) -> None:
        """Ends the waits of this subteam's kernels, and no others."""
        place = self.members.index(self.rank) * self.staging.layout["stride"] + lib.GPUNETIO_TEAM_WORD_CLOSED
        self.staging.words._memory.write((1).to_bytes(WORD, "little"), place * WORD)

    def resources(self) -> object:
        return self.state, self._links, self.reports.memory, self.connections.heartbeat.memory, self._links_kept

    def stop_recording(self) -> None:
        """Before its kernels are aborted."""
        self.device._tell_observers(lambda observer: observer.removed(self.recording))
        self.device._teams.pop(self.recording, None)

    def close_staging(self) -> None:
        for staging in (*self._former, self.staging):
            staging.close()
        self._former.clear()

    def close(self) -> None:
        """All but `staging`, to which peers may still post."""
        self.connections.on_new_queues.pop(self._refresh, None)
        for shared in list(self.shared):
            shared.close()
        self._table = self._links_kept = None
        self.device._forget_arguments()

    def _nics_to(self, rank: int) -> int:
        return 1 + max(queue._port.nic_index for queue in self.queues[rank])

    def _most_nics(self, whole: Sequence[int]) -> int:
        """Of any link between two hosts. Every member finds the same."""
        peers = sorted((self.connections.peers[rank] for rank in whole), key=lambda peer: -peer.nics)
        return next((peer.nics for peer in peers if peer.host != peers[0].host), 1)

    def _is_same_process(self, rank: int) -> bool:
        now = self.connections.peers.get(self.ranks[rank])
        return now is None or now.heartbeat._peer == self.peers[rank].heartbeat._peer

    def _attach(self, rank: int, offer: Offer, words: Buffer, slots: Buffer) -> tuple[rdma.Remote, rdma.Remote]:
        remotes = self.device.attach(offer.words.encode()), self.device.attach(offer.staging.encode())
        is_reached = rank == self.rank or not self.connections.is_near(self.ranks[rank])
        # Kernels load and store mapped memory with no check of their own.
        for remote, own in zip(remotes, (words, slots), strict=True):
            if remote.nbytes != own.nbytes or not (is_reached or remote._mapped):
                raise TeamError(f"Rank {rank}'s staging memory cannot be used. Make a new team.", ranks=[rank])
        return remotes

    def _allocate_local(self, whole: Sequence[int], layout: Mapping[str, int]) -> dict[str, Memory]:
        executor, count = self.device._executor, len(whole)
        words = {
            "shadow": count * layout["stride"],
            "scratch": count * layout["lanes"] * lib.GPUNETIO_TEAM_SCRATCH_WORDS,
            "flushes": count * self.connections.queues_per_peer,
            "hosts": count + 1,
        }
        local = {name: executor.allocate(size * WORD, executor.own_memory) for name, size in words.items()}
        hosts = self._host_numbers(whole)
        starts = numpy.cumsum([0, *numpy.bincount(hosts)])
        table = numpy.concatenate([starts, numpy.argsort(hosts, kind="stable")])
        local["hosts"].write(table.astype(numpy.uint32).tobytes())
        return local

    def _host_numbers(self, whole: Sequence[int]) -> list[int]:
        """For each place, in the order in which the hosts first appear."""
        numbers: dict[int, int] = {}
        return [numbers.setdefault(self.connections.peers[rank].host, len(numbers)) for rank in whole]

    def _first_state(self) -> bytes:
        staging, executor = self.staging, self.device._executor
        self._hosts = self._host_numbers([self.ranks[rank] for rank in self.members])
        layout = {
            **staging.layout,
            "words": staging.words._address,
            "staging": staging.slots._address,
            "count": len(self.members),
            "place": self.members.index(self.rank),
            "place_bits": (len(self.members) - 1).bit_length(),
            "hosts": max(self._hosts) + 1,
            "is_traced": self.recording._recorder.is_traced,
            "on_one_gpu": staging.on_one_gpu,
            "has_own_sms": self.connections.has_own_sms,
            "sums_by_host": self.connections.options.sum_order == "host",
        }
        return pack(
            "gpunetio_team_state",
            layout=layout,
            staging=unpack("gpunetio_buffer", staging.slots.handle),
            readings=unpack("gpunetio_buffer", staging.readings.handle),
            heartbeat=self.connections.heartbeat.memory.address,
            timeout_ns=int(self.reports.deadline * 1e9),
            report=self.reports.memory.address,
            outcomes=executor.outcomes.address,
            serial=self.reports.serial,
            **{name: memory.address for name, memory in staging.local.items()},
        )

    def _refresh(self) -> None:
        """The connections have new queues. A member that has been restarted keeps its old, failed ones here."""
        self._write_routes(fresh=False)
        for shared in self.shared:
            shared._refresh()

    def _write_routes(self, *, fresh: bool = True) -> None:
        connections, staging = self.connections, self.staging
        current = {r: connections.queues[self.ranks[r]] for r in self.members if self._is_same_process(r)}
        self.queues = current if fresh else {**self.queues, **current}
        self._write_table()
        routes = [self._route(place, rank) for place, rank in enumerate(self.members)]
        watch_end = ffi.offsetof("gpunetio_team_link", "sending")
        for place, rank in enumerate(self.members):
            self._links.write(self._link(rank, routes[place])[:watch_end], place * LINK_BYTES)
        cached = b"".join(pack("gpunetio_team_route", **route) for route in routes[: lib.GPUNETIO_TEAM_CACHED_ROUTES])
        self.state.write(cached, ffi.offsetof("gpunetio_team_layout", "routes"))
        must_flush = self.spans_hosts or any(queues[0].backend != NEARBY for queues in self.queues.values())
        self.state.write(bytes([must_flush]), ffi.offsetof("gpunetio_team_layout", "must_flush"))
        nics = max(map(self._nics_to, self.members))
        self.state.write(bytes([nics]), ffi.offsetof("gpunetio_team_layout", "nics"))
        staging.local["flushes"].write(bytes(staging.local["flushes"].nbytes))  # tickets of the old queues
        buffers = [buffer._memory for buffer in (staging.words, staging.slots, staging.readings)]
        self._links_kept = staging, buffers, self.peers, self._table and self._table._resources()

    def _write_table(self) -> None:
        per_peer = self.connections.queues_per_peer
        items: list[LastingHandle | None] = []
        for rank in range(self.size):
            queues = self.queues.get(rank, ())
            # A link with fewer NICs repeats its queues, so that a table's rows are equal.
            repeats = (queues[index % self._nics_to(rank)] for index in range(len(queues), per_peer))
            items += [queue._lasting for queue in (*queues, *repeats)] if queues else [None] * per_peer
        if self._table is None:
            self._table = Table(self.device, items)
        else:
            self._table._fill(items)
        self.handle = pack(
            "gpunetio_team",
            state=self.state.address,
            links=self._links.address,
            queues=unpack("gpunetio_span", self._table.handle),
            rank=self.rank,
            size=self.size,
            queues_per_peer=per_peer,
            user_queues=self.connections.options.queues,
        )

    def _route(self, place: int, rank: int) -> dict[str, int]:
        staging, own_place = self.staging, self.members.index(self.rank)
        route = {"queue": self.queues[rank][0]._state.address, "rank": rank, "host": self._hosts[place]}
        if self._hosts[place] != self._hosts[own_place]:
            return route
        own = staging.words._address, staging.slots._address
        words, slots = own if rank == self.rank else (remote._mapped for remote in staging.remotes[rank])
        return route | {"words": words + own_place * staging.layout["stride"] * WORD, "staging": slots}

    def _link(self, rank: int, route: Mapping[str, int]) -> bytes:
        remotes = dict(zip(("words", "staging"), self.staging.remotes[rank], strict=True))
        if "words" in route or "get" in self.queues[rank][0]._port.candidate.capabilities:
            remotes["heartbeat"] = self.peers[rank].heartbeat
        handles = {name: unpack("gpunetio_remote", remote.handle) for name, remote in remotes.items()}
        is_p2p = self.backend_to(rank) == NEARBY
        return pack("gpunetio_team_link", route=route, is_p2p=is_p2p, nics=self._nics_to(rank), **handles)
