"""Guarantees 4 and 7: dead and late ranks, and shrink."""

import itertools

import numpy
import pytest

from gpunetio_conformance.ranks import orders
from gpunetio_conformance.team.forming import GROUPS, NETWORK, P2P, SHORT_DEADLINE, Layout, MakeGroup, each_layout
from gpunetio_conformance.team.group import Group, require_failure
from gpunetio_conformance.team.model import COLLECTIVES
from gpunetio_conformance.team.trials import Transfer, Trial, UnevenTrial

pytestmark = pytest.mark.guarantee(4, 7)


def without(group: Group, *ranks: int) -> list[int]:
    return [rank for rank in group.living if rank not in ranks]


def goes_nowhere(group: Group, rank: int, missed: Trial, trial: Trial) -> None:
    """A rank that the others gave up neither finishes a call alone nor becomes a team of its own."""
    for call in (missed, trial):
        call.start([rank])
        assert group.outcomes([rank])[rank].error, "A rank that was given up finished a collective."
    group.call(rank, "barrier")
    assert group.outcomes([rank])[rank].error, "A rank that was given up passed a barrier."
    assert group.ask({rank: orders.Shrink(team=0)})[rank].error, "A rank that was given up shrank to a team of its own."


@pytest.mark.parametrize(
    ("layout", "how"),
    [(GROUPS, "abort"), (GROUPS, "kill"), *itertools.product((NETWORK, P2P), ("close", "abort", "kill", "stop"))],
    ids=str,
)
def test_a_death_fails_every_call_until_the_survivors_shrink(make_group: MakeGroup, layout: Layout, how: str) -> None:
    victim = layout.far[0]
    group = make_group(layout, timeout=SHORT_DEADLINE, apart=[victim] if how in ("kill", "stop") else [])
    survivors = without(group, victim)
    first, second, own = (Trial(group, "all_reduce", count) for count in (1_001, 200_000, 1_001))
    Trial(group, "all_reduce", 1_001, place="numpy").run()
    first.start(survivors)
    group.end(victim, how)
    first.is_spoiled(survivors, naming=[victim])
    second.start(survivors).is_spoiled(survivors, naming=[victim])
    for rank in survivors:
        group.call(rank, "barrier")
    require_failure(group.outcomes(survivors), naming=[victim])
    assert [group.describe(rank).dead for rank in survivors] == [[victim]] * len(survivors)
    group.shrink(survivors)
    Trial(group, "all_reduce", 1_001, op="avg").run()
    if how == "stop":
        group.strike(victim, "resume")
    if how in ("stop", "abort"):
        goes_nowhere(group, victim, first, own)
        own.expect_unchanged()
        Trial(group, "all_reduce", 200_000).run()


@each_layout
def test_a_failed_collective_leaves_nan_but_spares_what_the_rank_gave(make_group: MakeGroup, layout: Layout) -> None:
    group = make_group(layout, timeout=SHORT_DEADLINE)
    survivors = without(group, 1)
    trials = [Trial(group, name, 101, "float32", ("view", "numpy", "array")) for name in COLLECTIVES]
    trials += [Trial(group, name, 70_001, "bfloat16", "buffer", out="view") for name in ("all_reduce", "all_gather")]
    trials += [Trial(group, "all_reduce", 33, dtype) for dtype in ("float16", "float64")]
    trials += [Trial(group, "broadcast", 70_001, rank=1), Trial(group, "all_reduce", 5_001, form="pointers")]
    group.end(1, "close")
    for trial in trials:
        trial.start(survivors).is_spoiled(survivors, naming=[1])


@each_layout
@pytest.mark.guarantee(1, 2)
def test_after_a_shrink_ranks_keep_their_numbers_and_parts(make_group: MakeGroup, layout: Layout) -> None:
    group = make_group(layout, timeout=SHORT_DEADLINE)
    group.compile()
    group.end(0, "close")
    group.shrink(without(group, 0))
    assert [(one.size, one.dead) for one in map(group.describe, group.living)] == [(group.size, [0])] * (group.size - 1)
    for name in COLLECTIVES:
        Trial(group, name, 101, op="avg", rank=2).run()
        Trial(group, name, 140_001, place=("view", "array"), rank=1).run()
    Trial(group, "all_reduce", 5_001, op="avg", form="pointers").run()
    UnevenTrial(group, numpy.full((group.size, group.size), 2)).start().succeeds()
    Transfer(group, 1, 2).send().recv().succeeds()
    for rank in group.living:
        group.call(rank, "barrier")
    group.finish()


def test_a_call_that_needs_a_dead_rank_fails_after_a_shrink_too(make_group: MakeGroup) -> None:
    group = make_group(NETWORK, timeout=SHORT_DEADLINE)
    to_the_dead, from_the_dead = Transfer(group, 0, 1, 300_000), Transfer(group, 1, 2).recv()
    group.end(1, "close")
    require_failure(group.outcomes([2]), naming=[1])
    group.shrink([0, 2])
    to_the_dead.send()
    require_failure(group.outcomes([0]), naming=[1])
    from_the_dead.recv()
    require_failure(group.outcomes([2]), naming=[1])
    Trial(group, "broadcast", 101, rank=1).start()
    require_failure(group.outcomes(), naming=[1])
    Trial(group, "all_reduce", 101).run()


def test_shrink_needs_more_than_half_of_the_ranks_that_were_living(make_group: MakeGroup) -> None:
    group = make_group(GROUPS, timeout=SHORT_DEADLINE)
    trial = Trial(group, "all_reduce", 101)
    for victim in (0, 3):
        group.end(victim, "close")
    require_failure(group.ask(dict.fromkeys([1, 2], orders.Shrink(team=0))))
    trial.start([1, 2]).is_spoiled([1, 2])
    group.shrink([1, 2], minority=True)
    Trial(group, "all_reduce", 101, op="avg").run()


def test_each_shrink_counts_its_majority_anew(make_group: MakeGroup) -> None:
    group = make_group(GROUPS, timeout=SHORT_DEADLINE)
    group.shrink(group.living)  # with nobody dead
    for victim in (3, 0):
        Trial(group, "all_gather", 101).run()
        group.end(victim, "close")
        group.shrink(without(group, victim))
    Trial(group, "all_reduce", 101).run()
    group.end(1, "close")
    require_failure(group.ask({2: orders.Shrink(team=0)}))


@each_layout
def test_a_late_rank_fails_only_the_calls_that_it_missed(make_group: MakeGroup, layout: Layout) -> None:
    group = make_group(layout, timeout=SHORT_DEADLINE)
    punctual, missed = without(group, 1), Trial(group, "all_reduce", 1_001 if layout is NETWORK else 200_000)
    missed.start(punctual).is_spoiled(punctual, "timeout", [1])
    assert [group.describe(rank).dead for rank in group.living] == [[]] * group.size
    missed.start([1])
    assert group.outcomes([1])[1].error, "The late rank finished a collective that had failed on the others."
    for count in (1_001, 200_000):
        Trial(group, "all_reduce", count).run()
