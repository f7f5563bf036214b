"""Guarantee 1, in kernels: each form by one block, alone and meeting other ranks' calls from Python."""

import itertools

import pytest

from gpunetio_conformance.team import model
from gpunetio_conformance.team.group import Group
from gpunetio_conformance.team.trials import Transfer, Trial, UnevenTrial

pytestmark = pytest.mark.guarantee(1)

COUNTS = (0, 1, 1_023, 9_001, 140_001)
THREADS = (32, 256, 1, 100)  # the ranks' blocks need not be alike
PLACES = ("view", "array", "buffer")


def out_for(name: str) -> tuple[str, ...] | None:
    return PLACES[::-1] if name == "all_gather" else None


@pytest.mark.parametrize("name", model.COLLECTIVES)
def test_on_pointers(group: Group, name: str) -> None:
    for step, count in enumerate(COUNTS):
        trial = Trial(group, name, count, place=PLACES, out=out_for(name), lead=step, form="pointers", threads=THREADS)
        trial.run()


@pytest.mark.parametrize("name", ["all_reduce", "reduce_scatter", "all_gather", "broadcast"])
def test_on_shared_memory(group: Group, name: str) -> None:
    out = "buffer" if name == "reduce_scatter" else None
    for step, (count, place) in enumerate(zip(COUNTS, itertools.cycle(("view", "shared")), strict=False)):
        Trial(group, name, count, place=place, out=out, lead=step, form="shared", threads=64, rank=1).run()


def test_an_all_to_all_with_counts(group: Group) -> None:
    for most, row in ((3, ()), (30, (1001,))):
        counts = group.random.integers(most, size=(group.size, group.size))
        UnevenTrial(group, counts, row, form="shared").start().succeeds()


@pytest.mark.guarantee(2)
@pytest.mark.parametrize("op", model.UFUNCS)
def test_every_operation(group: Group, op: str) -> None:
    Trial(group, "all_reduce", 301, "float32", PLACES, out="buffer", op=op, form="pointers").run()
    Trial(group, "all_reduce", 301, "bfloat16", "buffer", op=op, form="pointers", lead=1).run()
    Trial(group, "reduce_scatter", 5_001, op=op, form="shared").run()


@pytest.mark.guarantee(2)
@pytest.mark.parametrize("name", model.COLLECTIVES)
def test_kernels_meet_calls_from_python(group: Group, name: str) -> None:
    forms = itertools.cycle((("pointers", "python"), ("python", "python", "pointers")))
    for count, form in zip((5, 9_001, 300_001), forms, strict=False):
        Trial(group, name, count, "float32", PLACES, out=out_for(name), form=form, threads=128).run()


@pytest.mark.guarantee(5)
@pytest.mark.parametrize(("sending", "receiving"), [("pointers",) * 2, ("pointers", "python"), ("python", "pointers")])
def test_send_and_recv(group: Group, sending: str, receiving: str) -> None:
    group.compile()
    for count, receiver in zip((0, 7, 300_001, 5_001), itertools.cycle((1, 2)), strict=False):
        transfer = Transfer(group, 0, receiver, count, places=("array", "view"), tag=count % 5)
        transfer.send(form=sending, threads=96).recv(form=receiving).succeeds()
