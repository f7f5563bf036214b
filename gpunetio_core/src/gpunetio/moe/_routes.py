"""Which ranks load from each other, and through which gateway a token reaches each other host."""

import collections
from collections.abc import Sequence

from gpunetio.moe._sizes import areas_for


class Routes:
    """A host's ranks take the far ranks' tokens in turn. Area 0 of a rank holds its own.

    With masks there are no gateways, so that a rank's loss costs no other rank its tokens. Each rank's tokens then lie
    in the area of its own number."""

    def __init__(self, rank: int, hosts: Sequence[int], *, mask: bool) -> None:
        """`hosts` has each rank's, numbered from 0."""
        self._rank, self.hosts, self._mask = rank, tuple(hosts), mask
        self._members: collections.defaultdict[int, list[int]] = collections.defaultdict(list)
        for other, host in enumerate(hosts):
            self._members[host].append(other)
        sizes = [len(members) for members in self._members.values()]
        self.spans_hosts = len(sizes) > 1
        self.has_gateways = self.spans_hosts and max(sizes) > 1 and not mask
        self.areas = areas_for(len(hosts), min(sizes))
        own = hosts[rank]
        far = [other for other, host in enumerate(hosts) if host != own and not mask]
        self.relayed = [other for other in far if self._place(other, rank)[0] == rank]

    def is_near(self, rank: int) -> bool:
        return self.hosts[rank] == self.hosts[self._rank]

    def links(self) -> list[dict[str, int]]:
        """Fields of a gpunetio_moe_link for each rank."""
        links = []
        for other, host in enumerate(self.hosts):
            (gateway, area_there), (relay, area) = self._place(self._rank, other), self._place(other, self._rank)
            links.append(
                {
                    "host": host,
                    "is_near": self.is_near(other),
                    "gateway": gateway,
                    "area_there": area_there,
                    "relay": relay,
                    "area": area,
                    "relayed_source": self.relayed[other - 1] if 0 < other <= len(self.relayed) else 0,
                }
            )
        return links

    def _place(self, source: int, target: int) -> tuple[int, int]:
        """The rank and the area from which `target` loads the tokens of `source`."""
        members = self._members[self.hosts[target]]
        if self.hosts[source] == self.hosts[target]:
            return source, source * self._mask
        if self._mask:
            return target, source
        area, turn = divmod(source - sum(member < source for member in members), len(members))
        return members[turn], 1 + area
