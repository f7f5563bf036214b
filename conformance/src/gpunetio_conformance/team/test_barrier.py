"""Guarantee 3: nobody leaves a barrier until every rank has come, and every rank's puts have landed."""

import itertools

import numpy
import pytest

from gpunetio_conformance.link import SHORT
from gpunetio_conformance.ranks import orders
from gpunetio_conformance.team.forming import NETWORK, Layout, MakeGroup, each_layout
from gpunetio_conformance.team.group import Group
from gpunetio_conformance.team.model import random_values
from gpunetio_conformance.team.tensors import drop, make_tensors

pytestmark = pytest.mark.guarantee(3)

each_form = pytest.mark.parametrize("form", ["python", "pointers", "halves"], ids=["python", "kernel", "halves"])
TIMEOUT = 1  # as a Status


def overwrite_after_a_barrier(group: Group, form: str, first: int, second: int, owner: int, nbytes: int) -> None:
    """Two ranks put to a third, one before a barrier and one after it. The later put must stay on top.

    The streams are named, since in `Team.local` the caller's would order the ranks by itself."""
    group.compile()
    long, short = (random_values(group.random, size, "uint8") for size in (nbytes, 64))
    box = make_tensors(group, dict.fromkeys(group.living, numpy.zeros(nbytes, "uint8")), "shared")
    sources = make_tensors(group, {first: long, second: short}, "buffer")

    def put(rank: int, name: orders.CallName, form: str) -> None:
        group.call(rank, name, form=form, x=sources[rank].number, out=box[rank].number, rank=owner, stream=0)

    for putter in (first, second):
        for rank in group.living:
            if rank == putter and form != "python":
                put(rank, "barrier", form)
                continue
            if rank == putter:
                put(rank, "put", "pointers")
            group.call(rank, "barrier", form=form, stream=0)
    for _ in range(2):
        group.finish(what="a barrier")
    if form == "python":
        group.finish([first, second])
    box[owner].expect(numpy.concatenate([long[: -len(short)], short]), f"The puts of ranks {first} and then {second},")
    drop(group, box, sources)


@each_form
def test_a_put_to_a_third_rank_has_landed(group: Group, form: str) -> None:
    for first, second, owner in itertools.permutations((0, 1, 2)):
        overwrite_after_a_barrier(group, form, first, second, owner, 4 << 20)


@each_form
@pytest.mark.requires("fault_injection")
def test_a_put_to_a_third_rank_has_landed_though_its_link_lags(make_group: MakeGroup, form: str) -> None:
    group = make_group(NETWORK)
    group.tell_all(orders.Lag(rank=1, seconds=0.05), [0])
    overwrite_after_a_barrier(group, form, 0, 2, 1, 4096)


@pytest.mark.guarantee(4)
@each_layout
def test_nobody_leaves_early_and_an_explicit_timeout_fails_nothing(make_group: MakeGroup, layout: Layout) -> None:
    group = make_group(layout)
    group.compile()
    early = [rank for rank in group.living if rank != 1]
    for rank in early:
        group.call(rank, "barrier", form="pointers", timeout_ms=int(SHORT * 1000))
    assert [(one.numbers, one.error) for one in group.outcomes(early).values()] == [([TIMEOUT], None)] * len(early)
    group.call(1, "barrier")  # the others' arrivals still count
    for rank in group.living:
        group.call(rank, "barrier")
    group.finish()
    group.finish([1])
