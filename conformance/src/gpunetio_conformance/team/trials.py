"""One call on every rank, from its tensors to the check of its result against the model."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy

from gpunetio_conformance.ranks import orders
from gpunetio_conformance.team import model
from gpunetio_conformance.team.group import Group, require_failure
from gpunetio_conformance.team.model import Array
from gpunetio_conformance.team.tensors import Places, Tensor, drop, for_rank, make_tensors


class Trial:
    """A collective. Its tensors are made at once, so that nothing need be made beside a waiting kernel."""

    def __init__(
        self,
        group: Group,
        name: Any,
        count: int,
        dtype: str = "float32",
        place: Places = "view",
        *,
        out: Places | None = None,
        row: Sequence[int] = (),
        lead: int | tuple[int, ...] = 0,
        skew: int = 0,
        room: int = 0,
        inputs: Mapping[int, Array] | None = None,
        **fields: Any,
    ) -> None:
        """`count` is the rows of a part, where the call has parts. `out` is the place of the result, which by default
        is the input itself if the call allows. `fields` are those of `orders.Call`. A tuple is a choice for each rank.
        """
        self.group, self.name, self.fields = group, name, fields
        if name in ("reduce_scatter", "all_to_all"):
            out = out or place
        self.what = f"{name} of {count} {dtype}, in {place}{f' into {out}' if out else ''}, after {lead} rows, {fields}"
        given = group.size if name in ("reduce_scatter", "all_to_all") or (name == "all_gather" and not out) else 1
        taken = group.size if name in ("all_gather", "all_to_all") else 1
        self.inputs = make_tensors(group, inputs or self._random((given * count, *row), dtype), place, lead, skew, room)
        self.targets = self.inputs
        if out:
            other_lead = lead[::-1] if isinstance(lead, tuple) else lead
            self.targets = make_tensors(group, self._random((taken * count, *row), dtype), out, other_lead, skew, room)
        if fields.get("form", "python") != "python":
            group.compile()

    def start(self, ranks: Iterable[int] | None = None, **instead: Any) -> Self:
        for rank in self.group.living if ranks is None else ranks:
            fields = {name: for_rank(choices, rank) for name, choices in self.fields.items()}
            fields |= {"x": self.inputs[rank].number}
            fields |= {} if self.targets is self.inputs else {"out": self.targets[rank].number}
            self.group.call(rank, self.name, **fields | instead)
        return self

    def run(self) -> None:
        __tracebackhide__ = True
        self.start().succeeds()

    def succeeds(self) -> None:
        __tracebackhide__ = True
        self.group.finish(what=self.what)
        self.expect_result()
        self.drop()

    def expect_result(self) -> None:
        __tracebackhide__ = True
        group = self.group
        inputs, before = ({rank: one[rank].before for rank in group.living} for one in (self.inputs, self.targets))
        op, root = self.fields.get("op", "sum"), self.fields.get("rank", 0)
        for rank, values in model.results(self.name, inputs, before, group.size, op, root, group.hosts).items():
            self.targets[rank].expect(values, f"The result of {self.what},")
            self._expect_input(rank)

    def expect_unchanged(self, ranks: Iterable[int] | None = None) -> None:
        __tracebackhide__ = True
        for rank in self.group.living if ranks is None else ranks:
            self.targets[rank].expect(what=f"After a refused {self.what}, the target")
            self._expect_input(rank)

    def is_spoiled(self, ranks: Sequence[int], status: str = "error", naming: Sequence[int] = ()) -> None:
        """It failed on those ranks, by a death or a timeout, and left NaN where it must."""
        __tracebackhide__ = True
        require_failure(self.group.outcomes(ranks), status, naming)
        for rank in ranks:
            target, what = self.targets[rank], f"After a failed {self.what}, the target"
            filled = model.spoiled(self.name, rank, target.before, self.group.size, self.fields.get("rank", 0))
            values = target.before.copy()
            values[filled] = numpy.nan
            if self.name == "all_gather" and self.targets is not self.inputs:  # its own part may have been copied
                assert not numpy.isnan(target.read()[~filled]).any(), f"{what} has NaN in rank {rank}'s own part."
                target.expect(values, what, among=filled)
            else:
                target.expect(values, what)
            self._expect_input(rank)

    def drop(self) -> None:
        drop(self.group, self.inputs, self.targets)

    def _expect_input(self, rank: int) -> None:
        __tracebackhide__ = True
        if self.targets is not self.inputs:
            self.inputs[rank].expect(what=f"The input of {self.what},")

    def _random(self, shape: Sequence[int], dtype: str) -> dict[int, Array]:
        return {rank: model.random_values(self.group.random, shape, dtype) for rank in self.group.living}


class UnevenTrial:
    """An all-to-all with counts. Rank `r` gives `counts[r][s]` rows to rank `s`."""

    def __init__(
        self,
        group: Group,
        counts: Any,
        row: Sequence[int] = (3,),
        place: Places = "view",
        counts_dtype: str = "int32",
        room: int | None = None,
        form: orders.Form = "python",
    ) -> None:
        self.group, self._counts, self._form = group, numpy.array(counts, counts_dtype), form
        rows = max(int(self._counts.clip(0).sum(axis).max()) for axis in (0, 1)) + 1
        self._sources, self._targets = (
            make_tensors(
                group, {r: model.random_values(group.random, (n, *row), "float32") for r in group.living}, place
            )
            for n in (rows, rows if room is None else room)
        )
        self._sent = make_tensors(group, {rank: self._counts[rank] for rank in group.living}, "array")
        self._received = make_tensors(group, dict.fromkeys(group.living, numpy.full_like(self._counts[0], -1)), "array")
        if form != "python":
            group.compile()

    def start(self, expected: Any = None) -> Self:
        """With `expected`, counts are lists, and rank `s` expects `expected[r][s]` rows from rank `r`."""
        self._are_listed = expected is not None
        for rank in self.group.living:
            x, out, *counts = (some[rank].number for some in self._tensors)
            lists = (self._counts[rank].tolist(), expected[:, rank].tolist()) if self._are_listed else None
            self.group.call(
                rank, "all_to_all", form=self._form, x=x, out=out, counts=tuple(counts), listed_counts=lists
            )
        return self

    def succeeds(self) -> None:
        __tracebackhide__ = True
        group, counts = self.group, self._counts
        group.finish(what=f"an all-to-all of {counts.tolist()} rows")
        for rank in group.living:
            arrived = numpy.concatenate(
                [self._sources[one].before[counts[one, :rank].sum() :][: counts[one, rank]] for one in group.living]
            )
            target = self._targets[rank]
            target.expect(numpy.concatenate([arrived, target.before[len(arrived) :]]), "The rows that arrived")
            if not self._are_listed:
                came = counts[:, rank] * numpy.isin(range(group.size), group.living)
                self._received[rank].expect(came, "recv_counts")
            self._sources[rank].expect(what="The source")
        drop(group, *self._tensors)

    def expect_unchanged(self) -> None:
        __tracebackhide__ = True
        for target in self._targets.values():
            target.expect(what="After a refused all-to-all, the target")

    @property
    def _tensors(self) -> tuple[dict[int, Tensor], ...]:
        return self._sources, self._targets, self._sent, self._received


class Transfer:
    """A tensor on one rank, and room for it on another."""

    def __init__(
        self,
        group: Group,
        sender: int,
        receiver: int,
        count: int = 100,
        dtype: str = "float32",
        places: tuple[str, str] = ("buffer", "buffer"),
        tag: int = 0,
    ) -> None:
        self._group, self._tag = group, tag
        self._what = f"What rank {sender} sent with tag {tag}, {count} {dtype} between {places},"
        self.source, self.target = (
            make_tensors(group, {rank: model.random_values(group.random, count, dtype)}, place, lead)[rank]
            for rank, place, lead in zip((sender, receiver), places, (1, 2), strict=True)
        )
        self.as_send, self.as_recv = (self.source.number, receiver, tag), (self.target.number, sender, tag)

    def send(self, **fields: Any) -> Self:
        self._group.call(self.source.rank, "send", x=self.source.number, rank=self.target.rank, tag=self._tag, **fields)
        return self

    def recv(self, **fields: Any) -> Self:
        self._group.call(self.target.rank, "recv", x=self.target.number, rank=self.source.rank, tag=self._tag, **fields)
        return self

    def succeeds(self) -> None:
        __tracebackhide__ = True
        self._group.finish([self.source.rank, self.target.rank], "a send and its recv")
        self.expect_arrival()

    def expect_arrival(self) -> None:
        __tracebackhide__ = True
        self.target.expect(self.source.before, self._what)
        self.source.expect(what="The source of a send")
        drop(self._group, {0: self.source, 1: self.target})
