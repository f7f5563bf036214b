"""How the living ranks agree who goes on.

Each says whom it has lost, works out the survivors from all that it hears, and proposes them. A proposal stands once
every rank in it has made the same one. Two majorities share a rank, and a rank that has proposed one only ever proposes
a part of it, so no two groups both go on."""

import collections
from collections.abc import Callable, Collection, Mapping, Sequence

from gpunetio._core.wording import name_ranks
from gpunetio._errors import TeamError
from gpunetio.backend import Wire
from gpunetio.team._exchange import Steps, all_gather

MOST_ATTEMPTS = 4


class Ranks(Wire):
    ranks: tuple[int, ...]


def choose(lost: Mapping[int, Collection[int]]) -> list[int]:
    """Of the ranks that were heard, with whom each has lost: as many as have all their links. Where two have lost each
    other, the one with more broken links goes, or else the higher."""
    broken = {
        frozenset((rank, peer)) for rank, peers in lost.items() for peer in peers if peer in lost and peer != rank
    }
    kept = set(lost)
    while broken:
        counts = collections.Counter(rank for link in broken for rank in link)
        kept.remove(worst := max(counts, key=lambda rank: (counts[rank], rank)))
        broken = {link for link in broken if worst not in link}
    return sorted(kept)


def settle(rank: int, survivors: list[int], members: Sequence[int], *, minority: bool) -> list[int]:
    """Raises unless this rank may go on with them."""
    if minority:
        return survivors if rank in survivors else [rank]
    if rank not in survivors:
        raise TeamError(
            f"shrink() left this rank out, since {name_ranks(survivors)} cannot all reach it. Restart it, and have the "
            "others rejoin() it.",
            ranks=[rank],
        )
    if 2 * len(survivors) <= len(members):
        raise TeamError(
            f"shrink() reached only {name_ranks(survivors)} of {len(members)}, and the others may be going on without "
            "this rank. Restart it; or pass minority=True, if you know that they are dead.",
            ranks=set(members).difference(survivors),
        )
    return survivors


class Agreement:
    """One rank's side, for one set of members."""

    def __init__(self, rank: int, members: Sequence[int]) -> None:
        self._rank, self._members = rank, members
        self._candidates = list(members)

    def reach(self, dead: Callable[[], Collection[int]], *, minority: bool) -> Steps[list[int] | TeamError]:
        """Two rounds, unless a rank dies meanwhile. A refusal is returned: raised, it would fail the others' too."""
        for _ in range(MOST_ATTEMPTS):
            survivors = choose((yield from self._hear_losses(dead, minority)))
            if self._rank in survivors and 2 * len(survivors) > len(self._members):
                self._candidates = survivors
            proposals = yield from self._propose(survivors, dead)
            try:
                settled = settle(self._rank, survivors, self._members, minority=minority)
            except TeamError as refusal:
                return refusal
            if settled != survivors or all(proposals.get(rank) == survivors for rank in survivors):
                return settled
        return TeamError(f"shrink() found other ranks dead in each of {MOST_ATTEMPTS} attempts. Call it again.")

    def _hear_losses(self, dead: Callable[[], Collection[int]], minority: bool) -> Steps[dict[int, Collection[int]]]:
        def absent() -> set[int]:
            return {*dead(), *set(self._members).difference(self._candidates)}

        own = Ranks(ranks=tuple(sorted(absent())))
        heard = yield from all_gather(self._members, own, facts={"minority": minority}, dead=absent)
        return {rank: theirs.ranks for rank, theirs in heard.items()}

    def _propose(self, survivors: list[int], dead: Callable[[], Collection[int]]) -> Steps[dict[int, list[int]]]:
        left_out = set(self._members).difference(survivors if self._rank in survivors else [self._rank])
        heard = yield from all_gather(self._members, Ranks(ranks=tuple(survivors)), dead=lambda: {*dead(), *left_out})
        return {rank: list(theirs.ranks) for rank, theirs in heard.items()}
