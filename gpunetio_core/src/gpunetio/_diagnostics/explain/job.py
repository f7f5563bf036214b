"""A run's dumps, by rank and by team."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from gpunetio._core.wording import name_ranks
from gpunetio._diagnostics.dumps import format

MOST_NAMED = 4


@dataclass(eq=False)
class Rank:
    """Or a device of no team. Under PyTorch it has a dump for each of its devices, and one that died may have none."""

    number: int | None
    device: str = ""
    dumps: list[format.Dump] = field(default_factory=list)

    @property
    def name(self) -> str:
        return f"device {self.device[:8]}" if self.number is None else f"rank {self.number}"

    @property
    def latest(self) -> format.Dump:
        return max(self.dumps, key=lambda dump: dump.time)

    @property
    def has_closed(self) -> bool:
        return bool(self.dumps) and all(dump.reason == "closing" for dump in self.dumps)


@dataclass
class Team:
    first: format.Team  # any member's view
    views: dict[int, format.Team] = field(default_factory=dict)  # by rank in this team
    members: dict[int, Rank] = field(default_factory=dict)

    def entered(self, rank: int, kind: str) -> int | None:
        """How many barriers or collectives, if its dump says."""
        if (view := self.views.get(rank)) is None or view.barriers is None:
            return None
        return view.barriers if kind == "barrier" else view.collectives[-1].number if view.collectives else 0


class Job:
    def __init__(self, dumps: Sequence[format.Dump]) -> None:
        owners: dict[str, Rank] = {}
        self._devices: dict[str, Rank] = {}
        self.teams: dict[str, Team] = {}
        for dump in dumps:
            rank = self._devices[dump.device] = owners.setdefault(dump.owner, Rank(dump.rank, dump.device))
            rank.dumps.append(dump)
            for view in dump.teams:
                team = self.teams.setdefault(view.id, Team(view))
                if len(view.ranks) == len(team.first.ranks):
                    team.views[view.rank], team.members[view.rank] = view, rank
        self.ranks = list(owners.values())
        by_number = {rank.number: rank for rank in self.ranks}
        for team in self.teams.values():
            for place in set(range(len(team.first.ranks))).difference(team.members, team.first.left_out):
                number = team.first.ranks[place]
                if number not in by_number:  # else its dump is from before the team was made
                    self.ranks.append(by_number.setdefault(number, Rank(number)))
                team.members[place] = by_number[number]

    def awaited_by(self, call: format.Call) -> list[Rank]:
        if team := self.teams.get(call.team):
            return [team.members[place] for place in call.ranks if place in team.members]
        if call.team or not call.peer:  # the members have changed since
            return []
        if call.peer not in self._devices:
            self.ranks.append(self._devices.setdefault(call.peer, Rank(None, call.peer)))
        return [self._devices[call.peer]]


def name_all(ranks: Iterable[Rank]) -> str:
    every = list(ranks)
    numbers = {one.number for one in every if one.number is not None}
    devices = sorted(one.name for one in every if one.number is None)
    more = [f"{len(devices) - MOST_NAMED} more"] * (len(devices) > MOST_NAMED)
    return ", ".join([name_ranks(numbers)] * bool(numbers) + devices[:MOST_NAMED] + more)


@dataclass
class Finding:
    kind: str  # "skipped", "differs", "absent", "failed", "circle", "slow" or "waited"
    ranks: list[Rank]
    summary: str  # what follows their names
    details: list[str] = field(default_factory=list)
