"""How a team divides its calls among blocks, and its memory among queues, lanes and members."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from pydantic import Field

from gpunetio._native import lib
from gpunetio._runtime.executor import Executor
from gpunetio.backend import Wire

KIB = 1024
WARP, THREADS = 32, 512
GRAIN = 256  # as in team/moving.cuh
UNIT, PACKET = 8, 16  # as in team/packets.cuh

SLOTS_BYTES = 16 << 20  # across hosts, of all lanes' slots, until each is down to the smallest
PAIRS_BYTES = 2 << 20  # likewise, of the slots for sends
SMALLEST_SLOT, USEFUL_SLOT, LARGEST_SLOT = 1 * KIB, 16 * KIB, 256 * KIB
SLOTS_AND_RINGS_BYTES = 26 << 20  # in the largest teams, the slots give way to the queues' rings
SMALLEST_RINGS = 16 * KIB  # of one queue
RING_SLOTS = 1 << 15  # of all a rank's queues, until each is down to the smallest
SMALLEST_DEPTH = 64
NETWORK_LANES, NETWORK_LANE_BYTES = 4, 64 * KIB


@dataclass(frozen=True)
class Tuning:
    """For ranks on one host."""

    lane_bytes: int
    one_shot_bytes: int
    two_shot_bytes: int
    slot_bytes: int
    slots_bytes: int  # of all lanes together
    threads: int


TUNINGS = {
    "cuda": Tuning(256, 16 * KIB, 208 * KIB, 160 * KIB, 48 << 20, THREADS),
    # One thread copies with memcpy, which soon overtakes packets.
    "cpu": Tuning(64 * KIB, 256, 1 * KIB, LARGEST_SLOT, SLOTS_BYTES, 1),
}


class Lanes(Wire):
    """What a launch's kernel and grid depend on. It never changes, so that graphs stay valid."""

    count: int = Field(ge=1, le=lib.GPUNETIO_TEAM_MOST_LANES)
    lane_bytes: int = Field(ge=1, le=1 << 24)
    one_shot_bytes: int = Field(default=0, ge=0, le=1 << 24)
    two_shot_bytes: int = Field(default=0, ge=0, le=1 << 24)

    @classmethod
    def choose(cls, executor: Executor, wishes: Sequence[int], *, spans_hosts: bool, nics: int = 1) -> Self:
        """`wishes` has each rank's `most_lanes`, and `nics` is the most that two ranks on different hosts both have."""
        size, tuning = len(wishes), TUNINGS[executor.name]
        affordable = SLOTS_BYTES // (_slots_in_lane(size, spans_hosts) * USEFUL_SLOT)
        count = max(1, min(*wishes, affordable, NETWORK_LANES if spans_hosts else lib.GPUNETIO_TEAM_MOST_LANES))
        if nics > 1 and (min(wishes) >= nics or not executor.multiprocessors):  # each NIC carries as many lanes
            count = max(count // nics, 1) * nics
        if spans_hosts or size > lib.GPUNETIO_TEAM_FEW_RANKS:
            return cls(count=count, lane_bytes=NETWORK_LANE_BYTES if spans_hosts else tuning.lane_bytes)
        packets = {"one_shot_bytes": tuning.one_shot_bytes, "two_shot_bytes": tuning.two_shot_bytes}
        return cls(count=count, lane_bytes=tuning.lane_bytes, **packets)

    def blocks_for(self, nbytes: int) -> int:
        """As lanes_for in team/turns.cuh, since a kernel's call may meet a launch."""
        return max(1, min(self.count, -(-nbytes // self.lane_bytes)))

    def columns_for(self, nbytes: int, members: int) -> int:
        return -(-nbytes // (UNIT if nbytes <= self.one_shot_bytes else UNIT * members))


def has_own_multiprocessors(ranks_on_gpu: int, processes_on_gpu: int) -> bool:
    """Under the Multi-Process Service, CUDA gives a process only its share, and reports that."""
    percent = os.environ.get("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "")
    has_share = percent.isdecimal() and int(percent) * ranks_on_gpu <= 100 and processes_on_gpu == ranks_on_gpu
    return ranks_on_gpu == 1 or has_share


def most_lanes(executor: Executor, ranks_sharing: int) -> int:
    """A block takes a whole multiprocessor. Ranks that share them wait for each other, so all of theirs must fit it,
    with some room to spare."""
    if not executor.multiprocessors:
        return 1
    fair = executor.multiprocessors if ranks_sharing == 1 else executor.multiprocessors * 7 // 8 // ranks_sharing
    return max(1, min(fair, int(lib.GPUNETIO_TEAM_MOST_LANES)))


def ring_depth(queues: int) -> int:
    """The most for each of so many queues: a power of two."""
    return max(SMALLEST_DEPTH, RING_SLOTS >> (queues - 1).bit_length())


def staging_layout(
    executor: Executor, lanes: Lanes, members: int, *, spans_hosts: bool, sums_by_host: bool = True
) -> tuple[dict[str, int], int]:
    """Fields of a gpunetio_team_layout, and the bytes that they take: packets, slots for sends, and lanes' slots."""
    has_packets = bool(lanes.two_shot_bytes) and not spans_hosts
    longest = (lanes.one_shot_bytes, lanes.two_shot_bytes) if has_packets else (0, 0)
    columns = _round_up(max(lanes.columns_for(nbytes, members) for nbytes in longest), GRAIN // PACKET)
    pair_slots, lane_slots = (4 if spans_hosts else 2) * members, _slots_in_lane(members, spans_hosts, sums_by_host)
    tuning = TUNINGS[executor.name]
    across_hosts = min(SLOTS_BYTES, SLOTS_AND_RINGS_BYTES - members * SMALLEST_RINGS)
    largest, budget = (LARGEST_SLOT, across_hosts) if spans_hosts else (tuning.slot_bytes, tuning.slots_bytes)
    fields = {
        "lanes": lanes.count,
        "lane_bytes": lanes.lane_bytes,
        "one_shot_bytes": longest[0],
        "two_shot_bytes": longest[1],
        "columns": columns,
        "first_pair_slot": 2 * members * columns * PACKET,
        "pair_slot_bytes": _slot_bytes(PAIRS_BYTES // pair_slots, LARGEST_SLOT),
        "lane_slots": lane_slots,
        "slot_bytes": _slot_bytes(budget // (lanes.count * lane_slots), largest),
        "stride": _round_up(lib.GPUNETIO_TEAM_WORD_LANES + 8 * lanes.count, 16),
    }
    fields["first_slot"] = fields["first_pair_slot"] + pair_slots * fields["pair_slot_bytes"]
    return fields, fields["first_slot"] + lanes.count * lane_slots * fields["slot_bytes"]


def threads_for(executor: Executor, items: int) -> int:
    """One for each item, in whole warps."""
    return min(TUNINGS[executor.name].threads, _round_up(items, WARP))


def _slots_in_lane(members: int, spans_hosts: bool, sums_by_host: bool = True) -> int:
    """As Chunk in team/pipeline.cuh numbers them."""
    return 3 + (7 + 2 * sums_by_host if spans_hosts else 2) * members


def _slot_bytes(share: int, largest: int) -> int:
    return max(SMALLEST_SLOT, min(share // GRAIN * GRAIN, largest))


def _round_up(number: int, unit: int) -> int:
    return number + -number % unit
