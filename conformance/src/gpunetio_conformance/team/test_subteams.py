"""Guarantee 7, for subteam and split: the ranks chosen, their numbers, and turns of their own."""

import pytest

from gpunetio_conformance.ranks import orders
from gpunetio_conformance.team.forming import GROUPS, SHORT_DEADLINE, Layout, MakeGroup, each_layout
from gpunetio_conformance.team.group import Group, require_success
from gpunetio_conformance.team.model import COLLECTIVES
from gpunetio_conformance.team.trials import Transfer, Trial

pytestmark = pytest.mark.guarantee(7)


def assert_numbered(group: Group) -> None:
    assert [(one.rank, one.size) for one in map(group.describe, group.living)] == [
        (r, group.size) for r in group.living
    ]


@each_layout
@pytest.mark.guarantee(1, 2)
def test_a_subteam_is_a_team_of_its_ranks_in_the_order_given(make_group: MakeGroup, layout: Layout) -> None:
    whole = make_group(layout)
    group = whole.subteam([2, 0, 1])
    assert_numbered(group)
    for name in COLLECTIVES:
        Trial(group, name, 101, place=("array", "numpy"), rank=1).run()
        Trial(group, name, 140_001, place="view").run()
    Trial(group, "all_reduce", 1_001, form="pointers").run()
    Transfer(group, 0, 2).send().recv().succeeds()
    inner = group.subteam([2, 0])
    Trial(inner, "all_gather", 5).run()
    Trial(whole.subteam([1]), "all_reduce", 5, op="avg").run()
    Trial(whole, "all_gather", 5).run()


@each_layout
def test_teams_that_share_ranks_take_no_turns_or_sends_of_each_other_s(make_group: MakeGroup, layout: Layout) -> None:
    whole = make_group(layout)
    left, right = whole.subteam([0, 1]), whole.subteam([1, 2])
    waiting, passing = Trial(left, "all_reduce", 50_000), Trial(right, "all_reduce", 50_000)
    outer, inner = Transfer(whole, 0, 1), Transfer(left, 0, 1)
    waiting.start([0])
    passing.run()
    waiting.start([1]).succeeds()
    outer.send(stream=0)
    inner.send(stream=1).recv()
    whole.finish([1])
    outer.recv().succeeds()
    whole.finish([0])
    inner.expect_arrival()


def split(whole: Group, colors: list[int | None], keys: list[int | None]) -> tuple[int, list[bool]]:
    """The new teams' number, and whether each rank got one."""
    new = next(whole.ranks.team_numbers)
    calls = {rank: orders.Split(team=0, new=new, color=colors[rank], key=keys[rank]) for rank in whole.living}
    return new, [bool(answer.numbers) for answer in require_success(whole.ask(calls), "split").values()]


def test_split_groups_by_colour_and_numbers_by_key_then_rank(make_group: MakeGroup) -> None:
    whole = make_group(GROUPS)
    new, got = split(whole, [5, 9, 5, 9], [None] * 4)
    halves = [whole.part(ranks, new) for ranks in ([0, 2], [1, 3])]
    assert got == [True] * 4
    for trial in [Trial(half, "all_gather", 1_001) for half in halves]:
        trial.run()
    new, got = split(whole, [0, None, 0, 0], [7, 0, 7, -1])
    assert got == [True, False, True, True]
    assert_numbered(three := whole.part([3, 0, 2], new))
    Trial(three, "all_to_all", 1_001).run()


@pytest.mark.guarantee(4)
def test_only_a_member_s_death_fails_a_subteam(make_group: MakeGroup) -> None:
    whole = make_group(GROUPS, timeout=SHORT_DEADLINE)
    spared, struck = whole.subteam([0, 2]), whole.subteam([3, 1, 2])
    doomed = Trial(struck, "all_reduce", 1_001)
    whole.end(3, "close")
    doomed.start([1, 2]).is_spoiled([1, 2], naming=[0])
    Trial(spared, "all_reduce", 1_001).run()
    struck.shrink([1, 2])
    Trial(struck, "all_reduce", 1_001, op="avg").run()
