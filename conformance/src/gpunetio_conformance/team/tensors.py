"""A tensor on a rank, as a test sees it: what it started with, and the check of what it holds now."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy
from numpy.typing import NDArray

from gpunetio_conformance.link import assert_same
from gpunetio_conformance.ranks import orders
from gpunetio_conformance.ranks.types import FLOATS
from gpunetio_conformance.team.group import Group, require_success
from gpunetio_conformance.team.model import Array

Places = Sequence[str]  # one, or a tuple with a choice for each rank

# "shared" is all of a team.alloc and "view" some rows of one. The others are as in `orders.Memory`.
PLACES = ("shared", "view", "buffer", "array", "numpy")
MARGIN = 64  # bytes at least, behind a tensor
FILLING = 0xA5


@dataclass(frozen=True)
class Tensor:
    group: Group
    rank: int
    number: int
    whole: Array  # as it started, margins included
    rows: slice

    @property
    def before(self) -> Array:
        return self.whole[self.rows]

    def read(self) -> Array:
        return self._read_whole()[self.rows]

    def expect(self, values: Array | None = None, what: str = "A tensor", among: Any = ...) -> None:
        """Checks its bits, and that its margins are untouched. With no `values`, it must be as it started.

        One NaN is as good as another. `among` is a mask of the elements that matter."""
        __tracebackhide__ = True
        actual, expected = self._read_whole(), self.whole.copy()
        if values is not None:
            wanted = actual[self.rows].copy()
            wanted[among] = values.reshape(wanted.shape)[among]
            expected[self.rows] = wanted
        if not numpy.array_equal(_bits(actual), _bits(expected)):
            if actual.dtype.name in FLOATS:
                expected = numpy.where(numpy.isnan(actual) & numpy.isnan(expected), actual, expected)
            first = self.rows.start * math.prod(self.whole.shape[1:])
            where = f"on rank {self.rank}, as the bits of {self.before.size} elements from index {first}"
            assert_same(_bits(actual), _bits(expected), f"{what} {where}")

    def _read_whole(self) -> Array:
        data = self.group.fetch(self.rank, orders.Read(tensor=self.number))
        return numpy.frombuffer(data, self.whole.dtype).reshape(self.whole.shape)


def for_rank(choices: Any, rank: int) -> Any:
    """Ranks take their turns at a tuple of choices."""
    return choices[rank % len(choices)] if isinstance(choices, tuple) else choices


def make_tensors(
    group: Group,
    values: Mapping[int, Array],
    place: Places,
    lead: int | tuple[int, ...] = 0,
    skew: int = 0,
    room: int = 0,
) -> dict[int, Tensor]:
    """One for each rank of `values`, with `lead` rows before it, in `room` bytes at least. Ranks that want the same
    shared memory get one."""
    longest_lead = max(lead) if isinstance(lead, tuple) else lead
    wishes: dict[str, dict[int, tuple[Array, orders.Make]]] = {}
    for rank, array in values.items():
        own_place, own_lead = for_rank(place, rank), for_rank(lead, rank)
        whole, rows = _with_margins(array, own_place, own_lead, longest_lead, room)
        fields: dict[str, Any] = {"memory": "shared" if own_place == "view" else own_place, "dtype": array.dtype.name}
        order = orders.Make(team=group.number, tensor=0, shape=list(whole.shape), rows=rows, skew=skew, **fields)
        wishes.setdefault(f"{order.memory} {order.dtype} {order.shape}", {})[rank] = whole, order
    tensors: dict[int, Tensor] = {}
    for wish in wishes.values():
        group.ranks.tensors.append(number := next(group.ranks.tensor_numbers))
        first = next(iter(wish.values()))
        makers: Sequence[int] = group.living if first[1].memory in ("shared", "registered") else list(wish)
        for rank in makers:
            whole, order = wish.get(rank, first)
            group.start(rank, order.model_copy(update={"tensor": number}), whole.tobytes())
        require_success({rank: answer for rank, (answer, _) in group.answers(makers).items()}, "making a tensor")
        tensors |= {rank: Tensor(group, rank, number, whole, slice(*one.rows)) for rank, (whole, one) in wish.items()}
    return dict(sorted(tensors.items()))


def drop(group: Group, *tensors: Mapping[int, Tensor]) -> None:
    numbers = {tensor.number for some in tensors for tensor in some.values()}
    group.tell_all(orders.Drop(tensors=list(numbers)))
    group.ranks.tensors = [number for number in group.ranks.tensors if number not in numbers]


def _with_margins(array: Array, place: str, lead: int, longest_lead: int, room: int) -> tuple[Array, tuple[int, int]]:
    if place == "shared":
        return array, (0, len(array))
    row_bytes = math.prod(array.shape[1:]) * array.itemsize
    shape = max(longest_lead + len(array) + math.ceil(MARGIN / row_bytes), room // row_bytes), *array.shape[1:]
    filling = numpy.full(shape[0] * row_bytes, 1 if array.dtype == bool else FILLING, numpy.uint8)
    whole = filling.view(array.dtype).reshape(shape)
    whole[lead : lead + len(array)] = array
    return whole, (lead, lead + len(array))


def _bits(array: Array) -> NDArray[numpy.unsignedinteger[Any]]:
    return array.view(f"u{array.itemsize}")
