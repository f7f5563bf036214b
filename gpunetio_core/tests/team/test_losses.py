"""Ranks that are killed, stopped and restarted. On a GPU their processes take turns, which only slows them."""

import importlib.util
import signal
import time

import pytest

import gpunetio

from .ranks import Process, ask
from .support import ERROR, OK, TIMEOUT, kernels, local

pytestmark = pytest.mark.slow

ALL, WITHOUT_1 = 0b1111, 0b1101


@pytest.fixture
def start(tmp_path, route, missing_tool):
    if not importlib.util.find_spec("torch"):
        missing_tool("pip install torch")
    with local(1, route) as (team,):  # compiles once for all
        kernels(team)
    started = []

    def start_ranks(ranks=range(4), timeout=30, wait=True, **keywords):
        new = [Process(str(tmp_path / "store"), rank, 4, route, timeout, **keywords) for rank in ranks]
        started.extend(new)
        for process in new if wait else ():
            process.answer()
        return new

    yield start_ranks
    for process in started:
        process.kill()


def test_after_a_kill_every_call_fails_until_the_survivors_shrink(start):
    ranks = start()
    assert ask(ranks, "sum") == [ALL] * 4
    ranks.pop(1).kill()
    assert [seen[:3] for seen in ask(ranks, "barriers", 3)] == [[ERROR] * 3] * 3
    assert ask(ranks, "blamed") == [(1,)] * 3
    end = time.monotonic() + 20
    while ask(ranks, "dead") != [[1]] * 3:  # a rank may hear of it from another before it notices
        assert time.monotonic() < end
    assert ask(ranks, "barriers", 1) == [[ERROR, 1, 0, 1, 1]] * 3
    assert ask(ranks, "put_to", 1) == [ERROR] * 3
    assert ask(ranks, "blamed") == [(1,)] * 3
    assert ask(ranks, "sum") == ask(ranks, "sum", "small") == [(1,)] * 3
    assert ask(ranks, "shrink") == [[0, 2, 3]] * 3
    assert ask(ranks, "barriers", 1) == [[OK, 1, 0, 1, 1]] * 3
    assert ask(ranks, "sum") == ask(ranks, "sum", "small") == [WITHOUT_1] * 3
    gathered, rows, counts, lost_root = ask(ranks, "others", 1)[1]
    assert (gathered, rows, counts, lost_root) == ([1, 3, 3, 4], [2, 22, 32, 0], [1, 0, 1, 1], (1,))


def test_host_calls_notice_a_kill_while_the_team_is_idle(start):
    ranks = start()
    ranks.pop(1).kill()
    ask(ranks, "alloc")
    assert ask(ranks, "dead") == [[1]] * 3


def test_a_rank_that_was_given_up_never_goes_on_alone(start):
    ranks = start(timeout=4)
    stopped = ranks.pop(1)
    stopped.signal(signal.SIGSTOP)
    assert ask(ranks, "sum") == [(1,)] * 3
    assert ask(ranks, "shrink") == [[0, 2, 3]] * 3
    stopped.signal(signal.SIGCONT)
    assert all(isinstance(ask([stopped], "sum", name)[0], tuple) for name in ("small", "large"))
    with pytest.raises(gpunetio.TeamError, match="Restart"):
        ask([stopped], "shrink")
    assert ask(ranks, "sum") == [WITHOUT_1] * 3


def test_a_job_that_is_suspended_whole_goes_on(start):
    ranks = start(timeout=5)
    for process in ranks[:3]:
        process.tell("sum")
    time.sleep(0.2)
    for how, seconds in [(signal.SIGSTOP, 7), (signal.SIGCONT, 0)]:
        for process in ranks:
            process.signal(how)
        time.sleep(seconds)
    assert [*ask(ranks[3:], "sum"), *(process.answer() for process in ranks[:3])] == [ALL] * 4


@pytest.mark.parametrize(("name", "delay"), [("small", 0.0007), ("small", 0.011), ("large", 0.002), ("large", 0.017)])
def test_a_kill_amid_collectives_fails_the_same_one_on_every_survivor(start, name, delay):
    ranks = start()
    for rank, process in enumerate(ranks):
        process.tell("sum_until_loss", name, delay if rank == 1 else None)
    del ranks[1]
    ((step, lost),) = {process.answer() for process in ranks}
    assert step >= 3
    assert lost == (1,)
    assert ask(ranks, "shrink") == [[0, 2, 3]] * 3
    assert ask(ranks, "sum", name) == [WITHOUT_1] * 3
    assert ask(ranks, "dead") == [[1]] * 3


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_a_rank_that_only_waited_on_the_dead_one_is_alive(start, how):
    ranks = start(timeout=4)
    ranks.pop(1).signal(how)
    seen = ask(ranks, "chain", True)
    assert [wait for wait, _ in seen] in ([OK, ERROR, TIMEOUT], [OK, TIMEOUT, TIMEOUT])
    assert [barrier for _, barrier in seen] == [ERROR] * 3
    assert ask(ranks, "dead") == [[1]] * 3
    assert ask(ranks, "shrink") == [[0, 2, 3]] * 3
    assert ask(ranks, "sum") == [WITHOUT_1] * 3


def test_a_stopped_rank_is_found_with_no_barrier_and_can_write_nothing_when_it_wakes(start):
    ranks = start(timeout=4)
    ranks[1].signal(signal.SIGSTOP)
    assert ask([ranks[2]], "chain", False) == [[TIMEOUT, -1]]
    assert ask([ranks[2]], "blamed") == [(1,)]
    assert ask([ranks[2]], "dead") == [[1]]
    ranks[1].signal(signal.SIGCONT)
    assert ask([ranks[1]], "put_to", 2) == [ERROR]
    assert ask([ranks[2]], "read") == [[0, 0, 0]]


def test_restarted_ranks_rejoin_one_by_one(start):
    ranks = start()
    for rank in (0, 2):
        ranks[rank].kill()
    living = [ranks[1], ranks[3]]
    assert ask(living, "sum") == [(0, 2)] * 2
    first, second = start([0, 2], wait=False)
    for newcomer, rank, dead, total in [(second, 2, [0], 0b1110), (first, 0, [], ALL)]:
        ask(living, "rejoin", rank)
        newcomer.answer()
        living.append(newcomer)
        assert ask(living, "dead") == [dead] * len(living)
        assert ask(living, "sum") == ask(living, "sum", "small") == [total] * len(living)
        assert {tuple(seen[:2]) for seen in ask(living, "barriers", 2)} == {(OK, OK)}
    assert {tuple(results[0]) for results in ask(living, "others", 0)} == {(1, 2, 3, 4)}


def test_a_rank_that_comes_back_with_other_buffers_stays_dead(start):
    ranks = start()
    ask(ranks, "alloc")
    ranks.pop(1).kill()
    (newcomer,) = start([1], wait=False)
    newcomer.tell("others", 0)  # its first call makes a buffer of another shape
    assert ask(ranks, "rejoin_in_vain", 1) == [(1,)] * 3
    assert ask(ranks, "dead") == [[1]] * 3
    assert ask(ranks, "sum") == [(1,)] * 3
    assert ask(ranks, "shrink") == [[0, 2, 3]] * 3
    assert ask(ranks, "sum") == [WITHOUT_1] * 3


def test_memory_that_p2p_cannot_map_moves_the_links_to_the_network(start, route, any_device):
    ranks, own = start(), any_device.info.backend
    assert ask(ranks, "register") == [("dma" if route == "p2p" else own, own, {10})] * 4
    assert ask(ranks, "sum") == [ALL] * 4


def test_ranks_of_different_versions_all_raise(start):
    for process in start([0, 1, 3], wait=False) + start([2], wait=False, version="99.0"):
        with pytest.raises(gpunetio.TeamError, match=r"version of gpunetio: .* on ranks 0, 1, 3; 99.0 on rank 2"):
            process.answer()
