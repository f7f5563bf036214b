"""Guarantee 6: a call that ranks disagree on, or that one refuses, fails on all, changes no byte and uses its turn."""

from typing import Any

import numpy
import pytest

from gpunetio_conformance.link import promptly
from gpunetio_conformance.ranks import orders
from gpunetio_conformance.team.group import Group, require_failure
from gpunetio_conformance.team.trials import Trial, UnevenTrial

pytestmark = pytest.mark.guarantee(6)

SHORT, LONG = 12, 240_000  # elements

# What most ranks call, and what the odd one calls in its place.
DIFFERENCES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "call": ({}, {"name": "broadcast"}),
    "type": ({}, {"dtype": "int32"}),
    "moved_type": ({"name": "all_gather", "dtype": "float8_e4m3fn"}, {"dtype": "float8_e5m2"}),
    "shape": ({"row": (2, 3)}, {"row": (3, 2)}),
    "operation": ({"name": "reduce_scatter"}, {"op": "avg"}),
    "root": ({"name": "broadcast"}, {"rank": 2}),
    "tag": ({"tag": 7}, {"tag": 7 + 2**30}),
    "tag_of_a_move": ({"name": "all_gather"}, {"tag": 1}),
    "in_a_kernel": ({"form": "pointers"}, {"op": "max"}),
}
# Likewise, where Python refuses the odd one's.
REFUSALS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "unknown_operation": ({}, {"op": "mean"}),
    "no_such_root": ({"name": "broadcast"}, {"rank": 99}),
    "not_contiguous": ({}, {"place": "strided"}),
    "read_only": ({}, {"place": "read_only"}),
    "sum_of_fp8": ({"dtype": "uint8"}, {"dtype": "float8_e4m3fn"}),
    "xor_of_floats": ({}, {"op": "xor"}),
    "average_of_bools": ({"dtype": "bool"}, {"op": "avg"}),
}


def trial_of(group: Group, name: str = "all_reduce", **fields: Any) -> Trial:
    return Trial(group, name, **fields)


def fails_everywhere(group: Group, usual: Trial, odd: Trial, odd_rank: int, refused: bool = False, **more: Any) -> None:
    others = [rank for rank in group.living if rank != odd_rank]
    with promptly():
        odd.start([odd_rank], **more)
        usual.start(others)
        outcomes = group.outcomes()
    if refused:
        error = outcomes.pop(odd_rank).error
        assert error, f"Rank {odd_rank} did not refuse {odd.what}."
        assert (error.by_the_call, error.kind in ("UsageError", "ConfigError", "TypeError")) == (True, True), error
    require_failure(outcomes)
    usual.expect_unchanged(others)
    odd.expect_unchanged([odd_rank])
    usual.run()  # the ranks are still in step
    odd.drop()


@pytest.mark.parametrize("what", DIFFERENCES)
def test_ranks_that_differ(group: Group, what: str) -> None:
    usual, odd = DIFFERENCES[what]
    for odd_rank, count in enumerate((SHORT, LONG // 6), 1):
        trials = trial_of(group, count=count, **usual), trial_of(group, count=count, **usual | odd)
        fails_everywhere(group, *trials, odd_rank)


@pytest.mark.parametrize("name", ["all_reduce", "all_gather", "all_to_all", "broadcast"])
def test_ranks_that_differ_in_size_though_that_changes_the_algorithm(group: Group, name: str) -> None:
    for step, counts in enumerate(((SHORT, SHORT + 1), (SHORT, LONG), (LONG, SHORT), (LONG, LONG - 1), (SHORT, 0))):
        usual, odd = (Trial(group, name, count, place=("view", "array")) for count in counts)
        fails_everywhere(group, usual, odd, step % group.size)


@pytest.mark.parametrize("what", REFUSALS)
def test_a_call_that_python_refuses_on_one_rank(group: Group, what: str) -> None:
    usual, odd = REFUSALS[what]
    for odd_rank, count in enumerate((SHORT, LONG)):
        trials = trial_of(group, count=count, **usual), trial_of(group, count=count, **usual | odd)
        fails_everywhere(group, *trials, odd_rank, refused=True)


@pytest.mark.parametrize("name", ["all_reduce", "reduce_scatter", "all_gather", "all_to_all"])
def test_no_tensor_or_an_out_of_the_wrong_size_on_one_rank(group: Group, name: str) -> None:
    usual, longer = (Trial(group, name, count, out="view") for count in (SHORT, SHORT + 1))
    fails_everywhere(group, usual, longer, 1, refused=True, x=usual.inputs[1].number)
    usual, same = (Trial(group, name, SHORT, out="view") for _ in range(2))
    fails_everywhere(group, usual, same, 2, refused=True, x=None)


@pytest.mark.parametrize(("count", "room"), [(-1, None), (9, 8)], ids=["negative", "no_room"])
def test_counts_that_one_rank_cannot_honour(group: Group, count: int, room: int | None) -> None:
    counts = numpy.ones((group.size, group.size), int)
    counts[1, 2] = count
    trial = UnevenTrial(group, counts, room=room).start()
    require_failure(group.outcomes())
    trial.expect_unchanged()
    Trial(group, "all_reduce", SHORT).run()


def test_a_list_of_counts_that_is_not_what_comes(group: Group) -> None:
    counts = numpy.full((group.size, group.size), 2)
    expected = counts.copy()
    expected[:2, 2] = 1, 3  # the same rows in all
    trial = UnevenTrial(group, counts).start(expected)
    require_failure(group.outcomes())
    trial.expect_unchanged()
    trial.start(counts).succeeds()


def test_a_rank_that_withdraws(group: Group) -> None:
    for odd_rank, count in enumerate((SHORT, LONG)):
        trial, others = Trial(group, "all_reduce", count), [rank for rank in group.living if rank != odd_rank]
        with promptly():
            trial.start(others)
            group.tell_all(orders.Plain(order="withdraw", team=group.number), [odd_rank])
            require_failure(group.outcomes(others), naming=[odd_rank])
        trial.expect_unchanged()
        trial.run()  # the ranks are still in step
