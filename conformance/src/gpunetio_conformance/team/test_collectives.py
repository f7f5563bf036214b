"""Guarantee 1: every collective from Python, on any memory, of any size and at any alignment."""

import itertools

import numpy
import pytest

from gpunetio_conformance.ranks.types import DTYPES, ONLY_MOVED
from gpunetio_conformance.team.forming import GROUPS, NETWORK, SCATTERED, Layout, MakeGroup, SharedGroup
from gpunetio_conformance.team.group import Group
from gpunetio_conformance.team.model import COLLECTIVES
from gpunetio_conformance.team.tensors import PLACES
from gpunetio_conformance.team.trials import Trial, UnevenTrial

pytestmark = pytest.mark.guarantee(1)

each_collective = pytest.mark.parametrize("name", COLLECTIVES)

# In bytes, on both sides of the sizes at which a team changes its algorithm.
SIZES = (0, 1, 3, 7, 8, 9, 63, 257, 1021, 1025, 4096, 5461, 16383, 16384, 16385, 70001, 174763, 524287, 524288, 524289)
LONG = (12 << 20) + 20  # bytes of a whole tensor, which takes several rounds
MIXED = ("view", "numpy", "shared", "array", "buffer")


def parts_of(name: str, group: Group) -> int:
    return 1 if name in ("all_reduce", "broadcast") else group.size


@each_collective
def test_any_number_of_bytes_at_any_alignment(group: Group, name: str) -> None:
    places = itertools.cycle(("view", "array", MIXED, "buffer", "numpy"))
    for step, (nbytes, place) in enumerate(zip(SIZES, places, strict=False)):
        leads = tuple((step * 5 + rank * 3) % 16 for rank in range(group.size))
        Trial(group, name, nbytes, "uint8", place, lead=leads, rank=step % group.size).run()


@each_collective
@pytest.mark.parametrize("count", [257, 40_003], ids=["short", "long"])
def test_each_kind_of_memory(group: Group, name: str, count: int) -> None:
    for step, place in enumerate((*PLACES, MIXED)):
        Trial(group, name, count, "float32", place, lead=step, rank=step % group.size).run()


@each_collective
def test_a_tensor_of_many_rounds(group: Group, name: str) -> None:
    for place in ("view", MIXED):
        Trial(group, name, LONG // 4 // parts_of(name, group), "int32", place, lead=1, rank=1).run()


@pytest.mark.parametrize("name", ["all_reduce", "reduce_scatter", "all_gather", "all_to_all"])
def test_out_gets_the_result_and_the_input_is_untouched(group: Group, name: str) -> None:
    pairs = [("view", "view"), ("view", "array"), ("numpy", "shared"), ("buffer", "numpy"), (MIXED, MIXED[::-1])]
    for (place, out), count in zip(pairs * 2, itertools.cycle((0, 33, 9_001, 150_001)), strict=False):
        Trial(group, name, count, "float32", place, out=out, lead=(0, 1, 3)).run()


@each_collective
def test_rows_of_several_dimensions_and_elements_off_their_alignment(group: Group, name: str) -> None:
    Trial(group, name, 5, "float64", MIXED, row=(3, 7), lead=1).run()
    for count, skew in ((11, 1), (20_001, 6)):
        Trial(group, name, count, "float64", "numpy", skew=skew).run()


@pytest.mark.parametrize("name", ["all_gather", "broadcast", "all_to_all"])
def test_every_type_is_moved_bit_for_bit(shared_group: SharedGroup, name: str) -> None:
    group = shared_group(NETWORK)
    for dtype in DTYPES:
        places = ("view", "numpy", "buffer") if dtype in (*ONLY_MOVED, "bfloat16") else ("array", "view", "numpy")
        Trial(group, name, 301, dtype, places, lead=1).run()


def test_each_rank_may_be_the_root(group: Group) -> None:
    for root, count in itertools.product(range(group.size), (5, 200_001)):
        Trial(group, "broadcast", count, "float32", MIXED, rank=root).run()


@pytest.mark.parametrize(("place", "counts_dtype"), [("view", "int32"), ("array", "int64"), (MIXED, "int32")], ids=str)
def test_an_all_to_all_with_counts_packs_its_rows_in_rank_order(group: Group, place: str, counts_dtype: str) -> None:
    shape = group.size, group.size
    one_receiver = numpy.zeros(shape, int)
    one_receiver[:, 1] = 300
    for counts, row in (
        (numpy.zeros(shape, int), (3,)),
        (group.random.integers(4, size=shape), ()),
        (group.random.integers(40, size=shape), (5, 7)),
        (one_receiver, (1001,)),
    ):
        UnevenTrial(group, counts, row, place, counts_dtype).start().succeeds()


def test_an_all_to_all_takes_its_counts_as_lists(group: Group) -> None:
    counts = group.random.integers(40, size=(group.size, group.size))
    UnevenTrial(group, counts).start(expected=counts).succeeds()


def test_many_calls_follow_each_other_with_no_wait_between(group: Group) -> None:
    counts = itertools.cycle((3, 150_000, 1, 5_000))
    trials = [Trial(group, name, count, "int32") for name, count in zip(COLLECTIVES * 2, counts, strict=False)]
    for rank in group.living:  # each is as far ahead of the next as it can be
        for trial in trials:
            trial.start([rank])
    for _ in trials:
        group.finish()
    for trial in trials:
        trial.expect_result()


@pytest.mark.one_host
@pytest.mark.parametrize("place", ["numpy", "array", "view"])
def test_a_result_can_be_read_with_no_wait(group: Group, place: str) -> None:
    """A host array's call has ended when the last rank's returns, and the caller's stream joins any other."""
    trial = Trial(group, "all_reduce", 300_000, "float32", place).start()
    trial.expect_result()
    group.finish()


def test_an_array_that_the_team_registered(make_group: MakeGroup) -> None:
    group = make_group(GROUPS)
    for name in COLLECTIVES:
        Trial(group, name, 30_001, "float32", "registered", lead=3).run()


@pytest.mark.parametrize("layout", [SCATTERED, Layout("two", 2, far=(1,))], ids=str)
def test_other_numbers_of_ranks_and_hosts(make_group: MakeGroup, layout: Layout) -> None:
    group = make_group(layout)
    for name, (count, place) in itertools.product(COLLECTIVES, ((3, "view"), (9_001, MIXED), (140_001, "view"))):
        Trial(group, name, count, "float32", place, rank=layout.size - 1).run()


@pytest.mark.guarantee(8)
def test_the_backend_joins_the_ranks_that_no_group_does_whatever_their_tensors(group: Group) -> None:
    Trial(group, "all_reduce", 1000, "float32", MIXED).run()
    groups = GROUPS.groups if group.size == GROUPS.size else ()
    for rank in group.living:
        found = group.describe(rank)
        assert (found.rank, found.size, found.dead) == (rank, group.size, [])
        for peer in set(group.living) - {rank}:
            near = any({rank, peer} <= set(one) for one in groups)
            assert found.routes[peer] == ("dma" if near else found.backend), f"The queue from rank {rank} to {peer}"
