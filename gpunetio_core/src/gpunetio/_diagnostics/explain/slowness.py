"""Finds the rank that the others keep waiting for. It is the one that waits least itself."""

import statistics
from collections.abc import Iterator

from gpunetio._diagnostics.explain.job import Finding, Job, Rank

LEAST_SECONDS = 0.1
LEAST_SHARE = 0.02  # of the team's life


def find_slow_ranks(job: Job) -> Iterator[Finding]:
    found: set[Rank] = set()
    for team in sorted(job.teams.values(), key=lambda team: -len(team.members)):
        waited = {place: view.peers.waited for place, view in team.views.items() if view.peers}
        if len(waited) < 2:
            continue
        totals = {place: max(team.views[place].waited, *times) for place, times in waited.items()}
        usual, life = statistics.median_high(totals.values()), team.first.seconds
        for place, own in sorted(totals.items()):
            if 2 * own > usual or usual - own < max(LEAST_SECONDS, LEAST_SHARE * life) or team.members[place] in found:
                continue
            longest = max(times[place] for other, times in waited.items() if other != place)
            if 2 * longest >= usual - own:
                found.add(team.members[place])
                figures = (
                    f"In {life:.3g} s, most ranks of {team.first.name} waited {usual:.3g} s, and it only {own:.3g} s."
                )
                yield Finding(
                    "slow", [team.members[place]], "is slow", [figures, f"They waited up to {longest:.3g} s for it."]
                )
