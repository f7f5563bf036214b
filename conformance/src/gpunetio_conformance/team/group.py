"""A team or a subteam, as a test sees it: all of its ranks at once, wherever they are."""

import collections
import itertools
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy
import pytest

from gpunetio_conformance.ranks import orders
from gpunetio_conformance.ranks.host import AnyHost, Blow
from gpunetio_conformance.ranks.orders import Answer, Answered, Order
from gpunetio_conformance.script import PATIENCE

LONGEST_ORDER = 5 * PATIENCE  # seconds. One may compile kernels


class Ranks:
    """Carries orders to the ranks of the whole team, by its numbers."""

    def __init__(self, hosts: Mapping[int, AnyHost]) -> None:
        self.hosts = hosts
        self.tensors: list[int] = []
        self.tensor_numbers, self.team_numbers = itertools.count(), itertools.count(1)
        self.compiled = False
        self._unanswered: dict[int, collections.deque[Order]] = {rank: collections.deque() for rank in hosts}

    def start(self, rank: int, order: Order, data: bytes = b"") -> None:
        self.hosts[rank].start(rank, order, data)
        self._unanswered[rank].append(order)

    def latest_answers(self, ranks: Iterable[int]) -> dict[int, Answered]:
        """Those to earlier orders must hold no error."""
        __tracebackhide__ = True
        answers: dict[int, Answered] = {}
        for rank in sorted(ranks, key=list(self.hosts).index):
            while self._unanswered[rank]:
                order, deadline = self._unanswered[rank].popleft(), time.monotonic() + LONGEST_ORDER
                while not (answered := self.hosts[rank].collect(rank, 1.0)):
                    if time.monotonic() > deadline:
                        pytest.fail(f"Rank {rank} did not finish {order!r} in {LONGEST_ORDER:g} s.")
                if self._unanswered[rank]:
                    require_success({rank: answered[0]}, order.order)
                answers[rank] = answered
        return answers


class Group:
    def __init__(
        self, ranks: Ranks, members: Iterable[int], hosts: Sequence[Sequence[int]] = (), number: int = 0
    ) -> None:
        """`members` are its ranks' numbers in the whole team, and so are `hosts`, within which sums are made first."""
        self.ranks, self.members, self.number, self._hosts = ranks, list(members), number, hosts
        self.size = len(self.members)
        self.living = list(range(self.size))  # as of the last shrink
        self.hosts = [[self.members.index(rank) for rank in host if rank in self.members] for host in hosts]
        self.random = numpy.random.default_rng(number)

    def start(self, rank: int, order: Order, data: bytes = b"") -> None:
        self.ranks.start(self.members[rank], order, data)

    def answers(self, ranks: Iterable[int]) -> dict[int, Answered]:
        """To the latest order of each."""
        __tracebackhide__ = True
        chosen = {rank: self.members[rank] for rank in ranks}
        answers = self.ranks.latest_answers(chosen.values())
        return {rank: answers[member] for rank, member in chosen.items()}

    def ask(self, orders_: Mapping[int, Order]) -> dict[int, Answer]:
        """Every rank gets its order before any is awaited. The answers may hold errors."""
        __tracebackhide__ = True
        for rank, order in orders_.items():
            self.start(rank, order)
        return {rank: answer for rank, (answer, _) in self.answers(orders_).items()}

    def tell_all(self, order: Order, ranks: Iterable[int] | None = None) -> dict[int, Answer]:
        __tracebackhide__ = True
        return require_success(self.ask(dict.fromkeys(self._or_living(ranks), order)), order.order)

    def fetch(self, rank: int, order: Order) -> bytes:
        __tracebackhide__ = True
        self.start(rank, order)
        answer, data = self.answers([rank])[rank]
        require_success({rank: answer}, order.order)
        return data

    def call(self, rank: int, name: orders.CallName, /, **fields: Any) -> None:
        self.start(rank, orders.Call(team=self.number, name=name, **fields))

    def outcomes(self, ranks: Iterable[int] | None = None) -> dict[int, Answer]:
        """Waits for the oldest launch of each."""
        __tracebackhide__ = True
        return self.ask(dict.fromkeys(self._or_living(ranks), orders.Finish()))

    def finish(self, ranks: Iterable[int] | None = None, what: str = "a call") -> None:
        __tracebackhide__ = True
        for rank, answer in require_success(self.outcomes(ranks), what).items():
            assert answer.numbers in ([], [0]), f"The statuses that rank {rank}'s threads got from {what}"

    def compile(self) -> None:
        """Before any kernel waits, since CUDA cannot load a module beside one. It includes the whole team."""
        if not self.ranks.compiled:
            Group(self.ranks, range(len(self.ranks.hosts))).tell_all(orders.Compile())
            self.ranks.compiled = True

    def describe(self, rank: int) -> orders.Description:
        return orders.Description.model_validate_json(self.fetch(rank, orders.Describe(team=self.number)))

    def subteam(self, ranks: Sequence[int]) -> Self:
        new = next(self.ranks.team_numbers)
        self.tell_all(orders.Subteam(team=self.number, new=new, ranks=list(ranks)), ranks)
        return self.part(ranks, new)

    def part(self, ranks: Sequence[int], number: int) -> Self:
        """Stands for a subteam that those ranks have made."""
        return type(self)(self.ranks, [self.members[rank] for rank in ranks], self._hosts, number)

    def end(self, rank: int, how: Any) -> None:
        """Closes, aborts, kills or stops that rank."""
        if how in ("close", "abort"):
            self.tell_all(orders.Plain(order=how, team=0), [rank])
        else:
            self.strike(rank, how)

    def strike(self, rank: int, blow: Blow) -> None:
        self.ranks.hosts[self.members[rank]].strike(self.members[rank], blow)

    def shrink(self, survivors: Sequence[int], minority: bool = False) -> None:
        __tracebackhide__ = True
        for rank, answer in self.tell_all(orders.Shrink(team=self.number, minority=minority), survivors).items():
            assert answer.numbers == list(survivors), f"The living ranks, by rank {rank}'s shrink()"
        self.living = list(survivors)

    def tidy(self) -> None:
        """Frees every tensor, and checks that no failure was left uncollected."""
        self.tell_all(orders.Drop(tensors=self.ranks.tensors))
        self.ranks.tensors = []
        self.tell_all(orders.Plain(order="check", team=self.number))
        self.random = numpy.random.default_rng(self.number)  # a test's data is the same whichever ran before it

    def _or_living(self, ranks: Iterable[int] | None) -> Iterable[int]:
        return self.living if ranks is None else ranks


def require_success(answers: dict[int, Answer], what: str) -> dict[int, Answer]:
    __tracebackhide__ = True
    errors = [f"{one.error.kind} on rank {rank}: {one.error.message}" for rank, one in answers.items() if one.error]
    if errors:
        pytest.fail(f"Expected {what} to succeed, got " + "\n".join(errors))
    return answers


def require_failure(answers: Mapping[int, Answer], status: str = "error", naming: Sequence[int] = ()) -> None:
    """Each is a `TeamError` of that status. With `naming`, those are its ranks."""
    __tracebackhide__ = True
    for rank, answer in answers.items():
        if not (error := answer.error):
            pytest.fail(f"On rank {rank}: expected a TeamError, got success.")
        assert (error.kind, error.status) == ("TeamError", status), f"On rank {rank}: {error.message}"
        assert not naming or error.ranks == list(naming), f"On rank {rank}: {error.message}"
        assert len(answer.numbers) <= 1, f"The threads of rank {rank} got different statuses."
        assert 0 not in answer.numbers, f"The launch of rank {rank} failed, but its kernel saw ok."
