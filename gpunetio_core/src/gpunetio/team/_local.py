"""What the ranks of `Team.local` share, so that one thread can call each in turn."""

import collections
from collections.abc import Hashable

from gpunetio.team._connections import Connections
from gpunetio.team._exchange import Scheduler
from gpunetio.team._joining import Joiner


class LocalRanks:
    """Its ranks are those of the whole team, never a subteam's."""

    def __init__(self) -> None:
        self.connections: dict[int, Connections] = {}
        self.joiner = Joiner()
        self.schedulers: collections.defaultdict[Hashable, Scheduler] = collections.defaultdict(Scheduler)
        self.survivors: dict[Hashable, list[int]] = {}  # as the first rank to call each shrink() found them

    def is_living(self, rank: int) -> bool:
        return not self.connections[rank].heartbeat.has_left

    def drop_those_that_left(self) -> None:
        """No kernel need look for them."""
        left = [rank for rank in self.connections if not self.is_living(rank)]
        for rank in left:
            for own, connections in self.connections.items():
                if own not in left and rank not in connections.health.dead():
                    connections.health.drop(rank)
