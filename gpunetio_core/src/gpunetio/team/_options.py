"""The choices with which a team is made."""

import itertools
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, Self, get_args

from gpunetio._core.checks import check_choice, whole_number
from gpunetio._errors import UsageError

MOST_QUEUES = 64

P2p = bool | Iterable[Iterable[int]]
SumOrder = Literal["rank", "host"]


@dataclass(frozen=True)
class Options:
    queues: int
    depth: int | None
    p2p: tuple[tuple[int, ...], ...] | bool
    sum_order: SumOrder

    @classmethod
    def checked(cls, size: int, queues: int, depth: int | None, p2p: P2p, sum_order: SumOrder) -> Self:
        if not 1 <= whole_number(queues, "queues") <= MOST_QUEUES:
            raise UsageError(f"queues must be 1 to {MOST_QUEUES}, not {queues}.")
        check_choice("sum_order", sum_order, get_args(SumOrder))
        if not isinstance(p2p, Iterable):
            return cls(queues, depth, bool(p2p), sum_order)
        try:
            groups = tuple(tuple(map(operator.index, group)) for group in p2p)
        except TypeError:
            raise TypeError(
                f"p2p is True, False, or lists of ranks such as [[0, 1], [2, 3]], not {p2p!r:.60}."
            ) from None
        listed = list(itertools.chain(*groups))
        if len(set(listed)) < len(listed) or not set(listed) <= set(range(size)):
            raise UsageError(f"p2p's lists may name each of ranks 0 to {size - 1} once, and no other.")
        return cls(queues, depth, groups, sum_order)

    def allows_p2p(self, rank: int, peer: int) -> bool:
        return self.p2p if isinstance(self.p2p, bool) else any({rank, peer} <= set(group) for group in self.p2p)
