"""Deaths, shrink() and subteams among ranks in one process, and how survivors agree."""

import itertools
import time

import numpy
import pytest

from gpunetio import TeamError, UsageError
from gpunetio.team import _survivors

from .support import assert_sums, errors, filled, finish, kernels, local, numbers, with_lanes


@pytest.mark.parametrize("route", ["p2p", "own", "hosts"])
@pytest.mark.parametrize("leave", [lambda team: team.close(), lambda team: team.device.abort()], ids=["close", "abort"])
def test_a_rank_that_leaves_fails_every_queued_call_with_one_error(route, leave, monkeypatch):
    with_lanes(monkeypatch, 3)
    with local(4, route, queues=2) as teams:
        buffers = [filled(team.alloc(5000, "float32"), 1) for team in teams]
        gone = teams.pop()
        launches = [team.all_reduce(buffers[team.rank]) for team in teams]
        barriers = [team.barrier() for team in teams]
        leave(gone)
        assert [error.ranks for error in errors([*barriers, *launches])] == [(3,)] * 6
        assert all(numpy.isnan(buffer.read()).all() for buffer in buffers[:3])
        assert [list(team.dead) for team in teams] == [[3]] * 3
        assert all(teams[0].queue(3, index).closed for index in range(2))
        errors(team.barrier() for team in teams)
        assert [team.shrink() for team in teams] == [[0, 1, 2]] * 3
        assert_sums(teams)


def test_shrink_frees_no_memory_that_a_slow_link_still_posts_to():
    with local(3, "own") as teams:
        teams.pop().close()
        errors(team.barrier() for team in teams)
        teams[0].queue(1).inject(delay=0.2)  # its last read of the heartbeat outlasts the ranks' agreement
        assert [team.shrink() for team in reversed(teams)] == [[0, 1]] * 2
        teams[0].queue(1).inject()
        assert_sums(teams)
        assert [list(team.dead) for team in teams] == [[2]] * 2


def test_memory_that_a_post_may_still_use_at_one_shrink_is_freed_at_the_next():
    with local(2, "own", queues=2) as teams:
        old, boxes = [team._workspace.staging.slots for team in teams], [team.alloc(1, "int32") for team in teams]
        stalled, post = teams[0].queue(1, 1), kernels(teams[0]).post_to
        stalled.inject(stall=True)
        post(1, 1, (teams[0], 1, 1, boxes[0], source := numbers(teams[0], [7]))).wait()
        assert [team.shrink() for team in teams] == [[0, 1]] * 2
        assert_sums(teams)
        assert not any(slots.closed for slots in old)
        stalled.inject()
        finish(team.barrier() for team in teams)
        assert boxes[1].read() == source.read()
        assert [team.shrink() for team in teams] == [[0, 1]] * 2
        assert_sums(teams)
        assert all(slots.closed for slots in old)


def test_half_of_the_ranks_go_on_only_if_told_to():
    with local(4) as teams:
        for _ in range(2):
            teams.pop(1).close()
        for team in teams:
            with pytest.raises(TeamError, match="only ranks 0, 3 of 4") as caught:
                team.shrink()
            assert caught.value.ranks == (1, 2)
        assert [team.shrink(minority=True) for team in teams] == [[0, 3]] * 2
        values = [numpy.array([3.0 + team.rank]) for team in teams]
        finish(team.all_reduce(own, "avg") for team, own in zip(teams, values, strict=True))
        assert [(team.size, own[0]) for team, own in zip(teams, values, strict=True)] == [(4, 4.5)] * 2


def test_of_two_ranks_that_have_lost_each_other_one_is_left_out():
    with local(3) as teams:
        teams[0]._workspace.connections.health.drop(1)
        errors(team.barrier() for team in teams)
        with pytest.raises(TeamError, match="left this rank out"):
            teams.pop(1).shrink()
        assert [team.shrink() for team in teams] == [[0, 2]] * 2
        assert_sums(teams)


@pytest.mark.parametrize("seed", range(200))
def test_no_two_groups_both_go_on_whatever_each_rank_hears(seed):
    """In each round a rank may take any others for dead, for good. It gives up if it waits for one that has left."""
    random = numpy.random.default_rng(seed)
    members = list(range(random.integers(2, 7)))
    dead, chance = {rank: set() for rank in members}, random.choice([0.03, 0.15, 0.4])
    runs = {r: _survivors.Agreement(r, members).reach(lambda r=r: dead[r], minority=False) for r in members}
    rounds, decided = {rank: next(run) for rank, run in runs.items()}, {}
    while rounds:
        posted, rounds = rounds, {}
        for rank, own in posted.items():
            dead[rank] |= {peer for peer in members if peer != rank and random.random() < chance}
            awaited = [peer for peer in own.ranks if peer not in own.dead()]
            try:
                if set(awaited) <= set(posted):
                    rounds[rank] = runs[rank].send({peer: (posted[peer].body, None) for peer in awaited})
            except StopIteration as end:
                if not isinstance(end.value, TeamError):
                    decided[rank] = end.value
    for rank, group in decided.items():
        assert rank in group
        assert 2 * len(group) > len(members)
    # A group can go on, or shrink again, only with more than half of its ranks.
    viable = {tuple(g) for g in decided.values() if 2 * sum(decided.get(rank) == g for rank in g) > len(g)}
    assert len(viable) <= 1
    if not any(dead.values()):
        assert decided == dict.fromkeys(members, members)


@pytest.mark.parametrize("route", ["p2p", "own", "hosts"])
def test_subteams_have_their_own_turns_and_deaths(route):
    with local(4, route) as teams:
        halves = [team.split(team.rank % 2, key=-team.rank) for team in teams]
        assert [(half.rank, half.size) for half in halves] == [(1, 2), (1, 2), (0, 2), (0, 2)]
        assert_sums(halves[::2])
        assert_sums(teams)
        teams[3].close()
        assert halves[3].closed
        assert errors([halves[1].barrier()])[0].ranks == (0,)
        assert list(halves[1].dead) == [0]
        assert_sums(halves[::2])
        with pytest.raises(TeamError, match="cannot have rank 3"):
            teams[1].subteam([1, 3])
        nested = [half.subteam([1, 0]) for half in halves[::2]]
        assert [team.rank for team in nested] == [0, 1]
        assert_sums(nested)


def test_a_subteam_that_closes_spares_its_parent_and_is_freed(route):
    with local(3, route) as teams:
        for _ in range(3):
            subteams = [team.subteam([2, 1, 0]) for team in teams]
            waiting = subteams[0].barrier()
            subteams[0].close()
            assert errors([waiting])[0].status == "aborted"
            raised = errors(team.all_reduce(team.device.alloc(100_000)) for team in subteams[1:])
            assert [error.ranks for error in raised] == [(2,)] * 2
            assert [team.shrink() for team in subteams[1:]] == [[0, 1]] * 2
            assert_sums(subteams[1:])
            for team in subteams[1:]:
                team.close()
            assert_sums(teams)
            with pytest.raises(UsageError, match="closed"):
                subteams[1].barrier()
        assert [team.dead for team in teams] == [{}] * 3
        assert max(len(team._retired) for team in teams) <= 1


@pytest.mark.parametrize("fault", [{"delay": 0.2}, {"stall": True}], ids=["slow", "stalled"])
def test_a_closed_subteam_keeps_its_memory_until_its_own_posts_have_ended(fault):
    with local(2, "own") as teams:
        subteams = [team.subteam([0, 1]) for team in teams]
        assert_sums(subteams)
        teams[0].queue(1).inject(**fault)
        waiting = subteams[0].barrier()
        time.sleep(0.1)  # it starts a read of the other's heartbeat
        subteams[1].close()
        errors([waiting])
        subteams[0].close()
        teams[0].queue(1).inject()
        assert_sums(teams)
        assert [team.dead for team in teams] == [{}] * 2
        assert_sums([team.subteam([0, 1]) for team in teams])
        assert [team._retired for team in teams] == [[]] * 2


def test_host_arrays_are_ready_once_overlapping_subteams_have_all_been_called():
    with local(3) as teams:
        pairs = {pair: [teams[rank].subteam(pair) for rank in pair] for pair in itertools.combinations(range(3), 2)}
        values = {(pair, rank): numpy.array([10**rank]) for pair in pairs for rank in pair}
        for rank in (2, 1, 0):
            for pair in (pair for pair in pairs if rank in pair):
                pairs[pair][pair.index(rank)].all_reduce(values[pair, rank])
        assert [int(value[0]) for value in values.values()] == [11, 11, 101, 101, 110, 110]
