"""Guarantee 2: every operation on every type, in an order that neither the size nor the memory changes."""

import dataclasses
import itertools

import numpy
import pytest

from gpunetio_conformance.ranks.types import DTYPES, FLOATS, REDUCED
from gpunetio_conformance.team import model
from gpunetio_conformance.team.forming import GROUPS, NETWORK, Layout, MakeGroup, SharedGroup
from gpunetio_conformance.team.group import Group
from gpunetio_conformance.team.trials import Trial

pytestmark = pytest.mark.guarantee(2)

PLACES = ("view", "buffer", "numpy")  # CuPy lacks some of the types
BY_HOST = dataclasses.replace(GROUPS, name="by_host", sum_order="host")
SCATTERED_BY_HOST = Layout("scattered_by_host", 5, far=(1, 3, 4), groups=((0, 2), (1, 3, 4)), sum_order="host")


@pytest.mark.parametrize("dtype", REDUCED)
def test_every_operation(group: Group, dtype: str) -> None:
    """Integers wrap, their average rounds toward zero, and 16-bit floats are rounded once."""
    ops = [op for op in model.UFUNCS if (op, dtype) != ("avg", "bool")]
    long = 40_001 // DTYPES[dtype].itemsize
    for step, op in enumerate(ops):
        Trial(group, "all_reduce", 131, dtype, PLACES, op=op, lead=step).run()
        Trial(group, ("all_reduce", "reduce_scatter")[step % 2], long, dtype, "view", op=op, lead=step).run()


def test_bitwise_operations(group: Group) -> None:
    for op, dtypes in zip(model.BITWISE, (("bool", "int64"), ("uint8", "int32"), ("bool", "int16")), strict=True):
        Trial(group, "all_reduce", 131, dtypes[0], PLACES, op=op, lead=1).run()
        Trial(group, "reduce_scatter" if op == "or" else "all_reduce", 20_001, dtypes[1], op=op).run()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_element_s_sum_is_the_same_whatever_the_size_and_its_place(group: Group, dtype: str) -> None:
    """Each tensor repeats the same 97 elements, so each meets every part of every algorithm."""
    motifs = {rank: model.random_values(group.random, 97, dtype) for rank in group.living}
    for step, (one, other) in enumerate(itertools.combinations(group.living, 2)):
        some = slice(10 * step, 10 * step + 10)
        motifs[one][some] *= 2**20
        motifs[other][some] = -motifs[one][some]  # what is left of the other ranks then depends on the order
    backwards = {-rank: motif for rank, motif in motifs.items()}
    assert (model.combine(motifs, "sum") != model.combine(backwards, "sum")).any()
    cases = itertools.product((97, 1_500, 30_001, 400_001), (("all_reduce", "view"), ("reduce_scatter", PLACES)))
    for count, (name, place) in cases:
        whole = count * (group.size if name == "reduce_scatter" else 1)
        inputs = {rank: numpy.resize(motif, whole) for rank, motif in motifs.items()}
        Trial(group, name, count, dtype, place, inputs=inputs, lead=(0, 1, 2)).run()


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_nan_spreads_and_infinities_follow_the_usual_rules(shared_group: SharedGroup, dtype: str) -> None:
    group = shared_group(NETWORK)
    specials = numpy.array(list(itertools.product([numpy.nan, numpy.inf, -numpy.inf, 1.5], repeat=group.size)))
    inputs = {rank: specials[:, rank].astype(DTYPES[dtype]) for rank in group.living}
    for op in model.UFUNCS:
        Trial(group, "all_reduce", len(specials), dtype, inputs=inputs, op=op).run()


def test_no_value_is_mistaken_for_a_flag(group: Group) -> None:
    """Short messages carry their flags among their data."""
    patterns = numpy.array([0, -1, -(2**31), *range(1, 1000)], "int32")
    for shift in range(4):
        inputs = {rank: numpy.roll(patterns, shift) * (rank == shift % group.size) for rank in group.living}
        Trial(group, "all_reduce", len(patterns), "int32", inputs=inputs).run()


@pytest.mark.parametrize("layout", [BY_HOST, SCATTERED_BY_HOST], ids=str)
def test_sum_order_host_adds_within_each_host_first_at_every_size(make_group: MakeGroup, layout: Layout) -> None:
    group = make_group(layout)
    for count, dtype in itertools.product((1, 1_001, 30_001, 300_001), ("float32", "float16")):
        Trial(group, "all_reduce", count, dtype, "view").run()
        Trial(group, "reduce_scatter", count, dtype, PLACES, op="avg").run()
    Trial(group, "all_reduce", 2_500_001, "float32", PLACES).run()
    for op in model.UFUNCS:
        Trial(group, "all_reduce", 9_001, "int16", op=op).run()
    Trial(group, "all_reduce", 1_001, form=("pointers", "python")).run()
