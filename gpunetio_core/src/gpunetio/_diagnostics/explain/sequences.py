"""Compares the collectives that a team's ranks have made, by their numbers."""

import collections
from collections.abc import Iterator

from gpunetio._diagnostics.dumps.format import Collective
from gpunetio._diagnostics.explain.job import Finding, Team, name_all


def find_differences(team: Team) -> Iterator[Finding]:
    """At the first number where they differ. Those who made the commonest call are taken to be right."""
    made: dict[int, dict[int, Collective]] = collections.defaultdict(dict)
    for place, view in team.views.items():
        for one in view.collectives:
            made[one.number][place] = one
    for number, calls in sorted(made.items()):
        if len(groups := _group(calls)) < 2:
            continue
        following = made.get(number + 1, {})

        def is_ahead(
            places: list[int],
            of: list[int],
            calls: dict[int, Collective] = calls,
            following: dict[int, Collective] = following,
        ) -> bool:
            return any(_key(following[other]) == _key(calls[places[0]]) for other in of if other in following)

        most = max(map(len, groups))
        largest = [group for group in groups if len(group) == most]
        sound = [
            one
            for one in largest
            if not calls[one[0]].is_refused and not any(is_ahead(one, other) for other in groups if other is not one)
        ]
        usual = sound[0] if len(sound) == 1 else largest[0]
        is_clear = len(sound) == 1 or len(largest) == 1
        right, others = calls[usual[0]], name_all(team.members[place] for place in usual)
        call = f"collective {number} of {team.first.name} ({right.what}{_at(right)})"
        for places in (group for group in groups if group is not usual):
            own, ranks = calls[places[0]], [team.members[place] for place in places]
            if own.is_refused:
                yield Finding("differs", ranks, f"refused its arguments for {call}, or withdrew from it")
            elif is_clear and is_ahead(places, usual):
                yield Finding(
                    "skipped", ranks, f"skipped {call}", [f"It made the next call in its place ({own.what}{_at(own)})."]
                )
            else:
                instead = own.what + _at(own) + ", with another shape, type or tag" * (own.what == right.what)
                summary = f"made another call ({instead}) where {others} made {call}"
                if is_clear:
                    yield Finding("differs", ranks, summary, ["It may have skipped that call, or made one too many."])
                else:
                    both = [*ranks, *(team.members[place] for place in usual)]
                    yield Finding(
                        "differs", both, "disagree, with no majority", [f"{name_all(ranks).capitalize()} {summary}."]
                    )
        return


def _key(call: Collective) -> object:
    return call.is_refused or (call.what, call.shape)


def _group(calls: dict[int, Collective]) -> list[list[int]]:
    """A kernel's own call has no shape, and agrees with any."""
    shapes = {call.what: call.shape for call in calls.values() if call.shape}
    groups = collections.defaultdict(list)
    for place, call in sorted(calls.items()):
        groups[call.is_refused or (call.what, call.shape or shapes.get(call.what, 0))].append(place)
    return list(groups.values())


def _at(call: Collective) -> str:
    return f", at line {call.line}" if call.line else ""
