"""An arena's memory: what peers reach, and the state that only its own kernels touch."""

import time
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import numpy

from gpunetio._core.handle import pack
from gpunetio._errors import TeamError
from gpunetio._native import ffi, lib
from gpunetio._runtime._launch import Argument
from gpunetio.moe._reports import Reports
from gpunetio.moe._routes import Routes
from gpunetio.rdma._signals import SignalWords
from gpunetio.team import Shared, Team
from gpunetio.team._exchange import Steps, failing

WORD = 8
RING_ENTRIES = 2048
LONGEST_LINGER = 2  # seconds
LINK_BYTES = ffi.sizeof("gpunetio_moe_link")


def routes_of(team: Team, *, mask: bool) -> Routes:
    workspace = team._settled
    if not mask and (absent := set(range(team.size)).difference(workspace.members)):
        raise TeamError(
            "The team has lost ranks, and their experts with them. Pass mask=True, or a subteam of the living.",
            ranks=absent,
        )
    # A rank that is absent is masked, so where it seems to be does not matter.
    present = [rank if rank in workspace.members else team.rank for rank in range(team.size)]
    return Routes(team.rank, workspace._host_numbers([workspace.ranks[rank] for rank in present]), mask=mask)


class Staging:
    def __init__(self, team: Team, slot_bytes: int, output_bytes: int, mask: bool, facts: Mapping[str, object]) -> None:
        """All ranks make it, and must have the same `facts`."""
        self.team, self.slot_bytes, self.output_bytes, self.may_mask = team, slot_bytes, output_bytes, mask
        self.routes = routes_of(team, mask=mask)
        hosts = self.routes.spans_hosts if mask else self.routes.hosts
        self.facts = {**facts, "mask": mask, "output_bytes": output_bytes, "which ranks share a host": hosts}
        self.facts["the arena's nbytes"] = 2 * slot_bytes
        self.reports = Reports(team)
        self.on_restart: Callable[[], object] = lambda: None

        executor, ring_entries = team.device._executor, RING_ENTRIES * self.routes.spans_hosts
        sizes = {
            "state": ffi.sizeof("gpunetio_moe_state"),
            "links": team.size * LINK_BYTES,
            "masks": team.size * ffi.sizeof("uint32_t"),
            "ring": max(ring_entries, 1) * ffi.sizeof("gpunetio_moe_ring_entry"),
        }
        self.local = {name: executor.allocate(nbytes, executor.own_memory) for name, nbytes in sizes.items()}
        self.outputs_at = 2 * slot_bytes
        ring_at = self.outputs_at + 2 * output_bytes
        self.fields = {name: memory.address for name, memory in self.local.items()} | {
            "report": self.reports.memory.address,
            "slot_bytes": slot_bytes,
            "ring_at": ring_at,
            "ring_entries": ring_entries,
            "serial": self.reports.serial,
            "relayed_sources": len(self.routes.relayed),
            "may_mask": mask,
            "has_gateways": self.routes.has_gateways,
        }
        try:
            self.words = self._share(_Words, lib.GPUNETIO_MOE_WORDS * team.size * WORD)
        except Exception as error:
            if team._local:  # the other ranks did not wait, and have gone on to share their rows
                team._start_exchange("Sharing memory", failing(error))
            raise
        try:
            self.memory = self._share(_Part, ring_at + ring_entries * lib.GPUNETIO_MOE_RING_BYTES)
        except BaseException:
            self.words.close()
            raise

    def plan(self, **fields: Any) -> Argument:
        """It keeps what it points to for as long as a launch or a graph has it."""
        return Argument(pack("gpunetio_moe_plan", arena=self.fields, **fields), (self.local, self.reports))

    def masks(self) -> list[int]:
        """As they are now, whatever is queued."""
        return [int(rank) for rank in self.local["masks"].read().view(numpy.uint32).nonzero()[0]]

    def close(self) -> None:
        self.words.close()
        self.memory.close()

    def start_anew(self) -> None:
        """At first, and when a rank rejoins. No kernel is using it, and no peer's post is under way."""
        members = self.team._workspace.members
        self.routes = routes_of(self.team, mask=self.may_mask)
        for memory in self.local.values():
            memory.write(bytes(memory.nbytes))
        self.local["links"].write(b"".join(pack("gpunetio_moe_link", **link) for link in self.routes.links()))
        masks = [lib.GPUNETIO_MOE_MASK_OWN * (rank not in members) for rank in range(self.team.size)]
        self.local["masks"].write(numpy.array(masks, numpy.uint32).tobytes())
        self.reports.start_anew()
        self.on_restart()

    def forget_tickets(self) -> None:
        """The team has new queues."""
        self.local["ring"].write(bytes(self.local["ring"].nbytes))
        self.local["state"].write(bytes(WORD), ffi.offsetof("gpunetio_moe_state", "ring_taken"))
        for rank in range(self.team.size):
            self.local["links"].write(bytes(WORD), rank * LINK_BYTES + ffi.offsetof("gpunetio_moe_link", "ticket"))

    def await_readers(self) -> None:
        """Ranks on this host may still be taking the last call's rows from this one's memory. In one process, their
        handles keep it."""
        team, end = self.team, time.monotonic() + LONGEST_LINGER
        halted = self.local["state"].read(ffi.offsetof("gpunetio_moe_state", "halted"), WORD).any()
        if team._local or halted or self.words.closed:
            return
        gone = {team.rank, *self.masks(), *team._workspace.dead()}
        near = [rank for rank in range(team.size) if self.routes.is_near(rank) and rank not in gone]
        while near and time.monotonic() < end:
            words = self.words._memory.read().view(numpy.int64).reshape(lib.GPUNETIO_MOE_WORDS, -1)
            if not (words[lib.GPUNETIO_MOE_WORD_READING :, near] > 0).any():
                return
            time.sleep(0.001)

    def _share(self, kind: type["AnyPart"], nbytes: int) -> "AnyPart":
        def make(memory: Any) -> AnyPart:
            part = self.team.device._alloc(kind, nbytes, "uint8", memory, "write")
            part.staging = self
            return part

        return self.team._share(lambda: self.team._workspace.in_best_memory(make))


class _Part(Shared):
    """The team shares it again when a rank rejoins."""

    staging: Staging

    def _facts(self) -> Mapping[str, object]:
        return self.staging.facts

    def _share(self, dead: Callable[[], Collection[int]]) -> Steps[None]:
        yield from super()._share(dead)
        near = [rank for rank in self._attached if self.staging.routes.is_near(rank) and rank != self._workspace.rank]
        if unmapped := [rank for rank in near if not self._attached[rank]._mapped]:
            raise TeamError("A rank on this host has memory that p2p cannot map. Pass p2p=False.", ranks=unmapped)


class _Words(_Part, SignalWords):
    def _share(self, dead: Callable[[], Collection[int]]) -> Steps[None]:
        self._memory.write(bytes(self.nbytes))
        self.staging.start_anew()
        yield from super()._share(dead)

    def _refresh(self) -> None:
        self.staging.forget_tickets()

    def close(self) -> None:
        """A team that closes comes here before it frees the rows."""
        if not self.closed and hasattr(self.staging, "memory"):
            self.staging.await_readers()
        super().close()


AnyPart = TypeVar("AnyPart", bound=_Part)
