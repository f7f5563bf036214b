"""Queues, signals and the barrier among ranks that are all alive."""

import numpy
import pytest

import gpunetio
from gpunetio._native import lib

from .support import OK, SHORT_DEADLINE, TIMEOUT, assert_sums, errors, finish, kernels, local, numbers


@pytest.mark.parametrize(("threads", "split"), [(1, False), (64, False), (33, True)])
def test_after_a_barrier_every_put_of_every_queue_has_landed(teams, threads, split):
    inboxes = [team.alloc((2, 3, threads), "uint32") for team in teams]
    wrong = [team.device.alloc(1, "uint32", memory=team.device._executor.own_memory) for team in teams]
    calls = [(kernels(t).swap_words, (t, inboxes[t.rank], 12, split, wrong[t.rank])) for t in teams]
    finish(kernel(1, threads, arguments) for kernel, arguments in calls)
    assert [int(count.read()[0]) for count in wrong] == [0, 0, 0]
    assert inboxes[1].read()[0, :, 0].tolist() == [12000, 12001, 12002]


def test_each_peer_has_its_queues_on_the_route_asked_for(teams, route):
    queues = {teams[0].queue(rank, index) for rank in range(3) for index in range(2)}
    assert len(queues) == 6
    assert {queue.backend for queue in queues} == {"dma" if route == "p2p" else teams[0].device.info.backend}


def test_shared_signals_reach_the_rank_named(teams):
    tokens = [team.signals(2) for team in teams]
    calls = [(kernels(t).chain, (t, tokens[t.rank], 1, True, numbers(t, [-1, -1]))) for t in teams]
    finish(kernel(1, 32, arguments) for kernel, arguments in calls)
    assert [token.read().tolist() for token in tokens] == [[0, 0], [0, 1], [0, 1]]
    assert {int(status) for _, arguments in calls for status in arguments[-1].read()} == {OK}


def test_an_explicit_timeout_fails_nothing_and_the_wait_can_go_on(teams):
    first, seen = teams[0], numbers(teams[0], [-1] * 4)
    barriers = kernels(first).barriers
    barriers(1, 32, (first, 1, 30, False, seen)).wait()
    assert seen.read().tolist() == [TIMEOUT, 1, 1, 1]
    finish([barriers(1, 32, (first, 1, 0, True, seen)), teams[1].barrier(), teams[2].barrier()])
    assert seen.read().tolist() == [OK, 1, 1, 1]
    assert_sums(teams)


def test_a_rank_that_never_arrives_is_named_and_stays_alive(route):
    with local(3, route, timeout=SHORT_DEADLINE) as teams:
        seen = numbers(teams[0], [-1] * 1003)
        # A thousand deadlines would outlast the test: after the first, the waits end at once.
        (error,) = errors([kernels(teams[0]).barriers(1, 32, (teams[0], 1000, 0, False, seen))])
        assert (error.status, error.ranks) == ("timeout", (1, 2))
        assert "ranks 1, 2, still alive" in str(error)
        assert seen.read().tolist() == [TIMEOUT] * 1000 + [1, 1, 1]
        assert [team.dead for team in teams] == [{}] * 3
        assert teams[0].queue(1).error is None
        teams[0].device.check()
        assert_sums(teams)


def test_a_wait_for_a_live_peer_s_signal_raises_and_fails_no_queue(route):
    with local(2, route, timeout=SHORT_DEADLINE) as teams:
        tokens, seen = [team.signals(2) for team in teams], [numbers(team, [-1, -1]) for team in teams]
        chains = [kernels(team).chain for team in teams]
        (error,) = errors([chains[1](1, 1, (teams[1], tokens[1], 1000, False, seen[1]))])
        assert (error.status, error.ranks, teams[1].dead) == ("timeout", (0,), {})
        finish(chains[r](1, 1, (teams[r], tokens[r], 1, True, seen[r])) for r in (1, 0))
        assert seen[1].read().tolist() == [OK, OK]


def test_a_put_to_a_third_rank_has_landed_for_whoever_leaves_the_barrier():
    with local(3, "own") as teams:
        boxes, seen = [team.alloc(8, "int32") for team in teams], [numbers(team, [0]) for team in teams]
        calls = [(kernels(t).read_third, (t, boxes[t.rank], numbers(t, [7] * 8), seen[t.rank])) for t in teams]
        teams[0].queue(2).inject(delay=0.2)
        finish(kernel(1, 32, arguments) for kernel, arguments in calls)
        assert seen[1].read().tolist() == [7]


def test_ranks_on_p2p_and_on_the_network_raise_different_words_of_a_counter():
    with local(3, "hosts") as teams:
        counters = [team.signals(1) for team in teams]
        calls = [(kernels(t).raise_first, (t, counters[t.rank], 10**t.rank)) for t in teams]
        finish(kernel(1, 32, arguments) for kernel, arguments in calls)
        assert counters[0].read().tolist() == [111 * 32]
        assert counters[0]._registration.memory.read().view("uint64").tolist() == [100 * 32, 11 * 32]


@pytest.mark.slow
def test_a_large_team_passes_the_news_on_in_rounds():
    """So many ranks' kernels would not run side by side on a GPU."""
    with local(67, executor="cpu") as teams:
        early = [team.barrier() for team in teams[:-1]]
        with pytest.raises(gpunetio.WaitTimeout):
            early[30].wait(0.3)
        assert not any(launch.done() for launch in early)
        finish([*early, teams[-1].barrier()])
        staging = teams[0]._workspace.staging
        words = staging.words.read().view("uint64").reshape(67, -1)
        assert numpy.count_nonzero(words[1:, lib.GPUNETIO_TEAM_WORD_BARRIER + 1]) == 7 + 7 + 1
        assert_sums(teams)
        teams.pop(40).close()
        assert {error.ranks for error in errors([team.barrier() for team in teams])} == {(40,)}
