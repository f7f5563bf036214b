"""How messages name ranks and devices."""

import itertools
from collections.abc import Iterable

MOST_RUNS = 16


def name_ranks(ranks: Iterable[int]) -> str:
    """As in "rank 2" or "ranks 0, 1, 4-9"."""
    ordered = sorted(ranks)
    runs: list[str] = []
    for _, pairs in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [rank for _, rank in pairs]
        runs += [f"{run[0]}-{run[-1]}"] if len(run) > 3 else map(str, run)
    more = ", ..." if len(runs) > MOST_RUNS else ""
    return f"rank{'s' * (len(ordered) != 1)} {', '.join(runs[:MOST_RUNS])}{more}"


def name_device(device: int) -> str:
    """By the start of its id, as in its addresses and the name of its dump."""
    return f"device {device >> 32:08x}"
