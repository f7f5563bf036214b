"""Mistakes raise on every rank, and change no byte."""

import pickle
import threading

import numpy
import pytest

import gpunetio
from gpunetio import TeamError, UsageError
from gpunetio._core.wording import name_ranks
from gpunetio.team import _bootstrap, _connections

from .support import ABORTED, ERROR, SHORT_DEADLINE, assert_sums, errors, filled, finish, kernels, local, numbers


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        (lambda team: team.alloc(9, "int32"), r"the shape: \(8,\) on ranks 0, 2; \(9,\) on rank 1"),
        (lambda team: team.alloc(8, "float32"), "the type: int32 on ranks 0, 2; float32 on rank 1"),
        (lambda team: team.signals(8), "the shape: .* on ranks 0, 2; missing on rank 1"),
    ],
    ids=["shape", "type", "kind"],
)
def test_ranks_that_disagree_on_memory_all_raise(teams, odd, words):
    early = [teams[0].alloc(8, "int32"), odd(teams[1])]
    with pytest.raises(TeamError, match=words) as caught:
        teams[2].alloc(8, "int32")
    assert caught.value.ranks == (1,)
    for shared in early:
        with pytest.raises(TeamError, match=words):
            shared.on(0)
    assert_sums(teams)


def test_one_rank_s_own_error_reaches_the_others(teams):
    early = teams[0].alloc(8)
    with pytest.raises(UsageError, match="negative"):
        teams[1].alloc(-8)
    with pytest.raises(TeamError, match=r"failed on rank 1: The shape .* negative"):
        teams[2].alloc(8)
    assert early.closed
    assert_sums(teams)


@pytest.mark.parametrize("count", [8, 9000])
@pytest.mark.parametrize(
    "odd",
    [
        lambda team, a, b: team.all_reduce(a, "max"),
        lambda team, a, b: team.all_reduce(b[1:]),
        lambda team, a, b: team.broadcast(a, 2),
        lambda team, a, b: team.all_gather(a),
    ],
    ids=["op", "shape", "broadcast", "gather"],
)
def test_collectives_that_differ_all_raise(teams, odd, count):
    a, b = ([filled(team.alloc((3, count), "int32"), team.rank + 1) for team in teams] for _ in range(2))
    raised = errors([teams[0].all_reduce(a[0]), teams[1].all_reduce(a[1]), odd(teams[2], a[2], b[2])])
    assert [error.ranks for error in raised] == [(2,), (2,), (0, 1)]
    assert all("differs" in str(error) for error in raised)
    assert [set(buffer.read().ravel()) for buffer in a + b] == [{1}, {2}, {3}] * 2
    assert_sums(teams)


@pytest.mark.parametrize(
    ("counts", "culprit", "words"),
    [
        ([[1, 1, 1], [1, -1, 1], [1, 1, 1]], 1, "negative"),
        ([[1, 1, 1], [1, 1, 1], [2, 2, 1]], 2, "more rows than its source"),
        ([[2**63 - 1, 2**63 - 1, 3], [1, 1, 1], [1, 1, 1]], 0, "more rows than its source"),
        ([[0, 2, 0], [0, 2, 0], [0, 1, 0]], 1, "more rows than its target"),
    ],
)
def test_counts_out_of_range_change_no_byte(teams, counts, culprit, words):
    targets = [team.alloc(4, "int32") for team in teams]
    received = [numbers(team, [-1] * 3) for team in teams]
    calls = [
        (targets[r], numbers(t, [7] * 4), numbers(t, counts[r], "int64"), received[r]) for r, t in enumerate(teams)
    ]
    raised = errors(team.all_to_all(*arguments) for team, arguments in zip(teams, calls, strict=True))
    assert words in str(raised.pop(culprit))
    assert [error.ranks for error in raised] == [(culprit,)] * 2
    assert not any(target.read().any() for target in targets)
    assert {int(count) for counts in received for count in counts.read()} == {-1}
    assert_sums(teams)


def test_counts_in_lists_are_checked_against_those_sent(teams):
    sources = [filled(team.device.alloc(6, "int32"), team.rank) for team in teams]
    targets = [filled(team.device.alloc(9, "int32"), -1) for team in teams]

    def swap(expected):
        return [t.all_to_all(targets[t.rank], sources[t.rank], [1, 2, 3], expected[t.rank]) for t in teams]

    raised = errors(swap([[1, 1, 1], (2, 2, 1), [3, 3, 3]]))
    assert [error.ranks for error in raised] == [(1,), (2,), (1,)]
    assert "another number of rows from rank 2" in str(raised[1])
    assert all(target.read().tolist() == [-1] * 9 for target in targets)
    finish(swap([[1, 1, 1], (2, 2, 2), [3, 3, 3]]))
    assert targets[1].read().tolist() == [0, 0, 1, 1, 2, 2, -1, -1, -1]


def test_collectives_with_other_tags_differ_and_a_withdrawal_fails_the_rest(teams):
    buffers = [filled(team.device.alloc(3, "int32"), 1) for team in teams]
    for _ in range(2):  # the second time, each has a plan
        raised = errors([team.all_reduce(buffers[team.rank], tag=team.rank // 2) for team in teams])
        assert [error.ranks for error in raised] == [(2,), (2,), (0, 1)]
    teams[0].withdraw()
    assert [error.ranks for error in errors([t.all_reduce(buffers[t.rank]) for t in teams[1:]])] == [(0,)] * 2
    assert_sums(teams)


def test_a_subteam_has_a_deadline_of_its_own(teams):
    pair = [team.subteam([0, 1]) for team in teams[:2]]
    with pair[0], pair[1]:
        assert pair[0].deadline == teams[0].deadline == teams[0].device.timeout
        with pytest.raises(UsageError, match="A deadline is over 0"):
            pair[0].deadline = 0
        pair[0].deadline = 0.25
        (error,) = errors([pair[0].all_reduce(teams[0].device.alloc(1))])
        assert "waited 0.25 s in vain for rank 1" in str(error)
    assert_sums(teams)


def test_an_all_to_all_in_place_is_refused(teams):
    buffers, counts = [team.alloc(3, "int32") for team in teams], [numbers(team, [1] * 3) for team in teams]
    raised = errors(t.all_to_all(buffers[r], buffers[r], counts[r], counts[r]) for r, t in enumerate(teams))
    assert all("overlap" in str(error) for error in raised)


@pytest.mark.parametrize(("offset", "count", "words"), [(4, 8, "more elements"), (0, 2**62, "more")])
def test_a_kernel_s_collective_out_of_range_is_refused(teams, offset, count, words):
    buffers = [filled(team.alloc(8, "int32"), 1) for team in teams]
    calls = [(kernels(t).reduce_part, (t, buffers[t.rank], offset, count, numbers(t, [-1]))) for t in teams]
    assert all(words in str(error) for error in errors(kernel(1, 32, arguments) for kernel, arguments in calls))
    assert [int(arguments[-1].read()[0]) for _, arguments in calls] == [ERROR] * 3
    assert all((buffer.read() == 1).all() for buffer in buffers)


@pytest.mark.parametrize(("rank", "index"), [(3, 0), (-1, 0), (0, 2), (1, -1)])
def test_a_kernel_that_names_no_rank_or_queue_raises(teams, rank, index):
    buffers, team = [team.alloc(1, "int32") for team in teams], teams[0]
    status = numbers(team, [-1])
    (error,) = errors([kernels(team).put_to(1, 1, (team, rank, index, buffers[0], numbers(team, [7]), 4, status))])
    assert "does not have" in str(error)
    assert status.read()[0] == ERROR
    assert not any(buffer.read().any() for buffer in buffers)


def test_an_oversized_put_is_this_rank_s_error_and_is_raised(route):
    with local(2, route) as teams:
        buffers, team = [team.alloc(1, "int32") for team in teams], teams[0]
        with pytest.raises(gpunetio.QueueError, match="out of range of the remote buffer"):
            kernels(team).put_to(1, 1, (team, 1, 0, buffers[0], numbers(team, [7, 7]), 8, numbers(team, [0]))).wait()
        assert not buffers[1].read().any()


REFUSED = {
    "float8": (TypeError, "cannot take float8_e5m2", lambda t, x: t.all_reduce(t.device.alloc(4, "float8_e5m2"))),
    "byte order": (TypeError, "cannot take >f4", lambda t, x: t.all_reduce(numpy.zeros(4, ">f4"))),
    "bool": (TypeError, '"avg" cannot take bool', lambda t, x: t.all_reduce(numpy.zeros(4, bool), "avg")),
    "list": (TypeError, "must be an array", lambda t, x: t.all_reduce([1, 2])),
    "none": (TypeError, "not NoneType", lambda t, x: t.all_reduce(None, out=x)),
    "op": (UsageError, "Did you mean 'max'", lambda t, x: t.all_reduce(x, "maximum")),
    "stream": (TypeError, "stream", lambda t, x: t.all_reduce(x, stream="default")),
    "strided": (UsageError, "not contiguous", lambda t, x: t.all_reduce(t.device.xp.zeros(8, "int32")[::2])),
    "read-only": (UsageError, "read-only", lambda t, x: t.all_reduce(numpy.frombuffer(bytes(16), "int32"))),
    "out's type": (UsageError, "one type", lambda t, x: t.all_reduce(x, out=numpy.zeros(4, "int64"))),
    "out's size": (UsageError, "must have 4 elements", lambda t, x: t.all_reduce(x, out=numpy.zeros(5, "int32"))),
    "parts": (UsageError, "no 3 equal parts", lambda t, x: t.all_gather(x)),
    "scatter": (UsageError, "must have 1 elements", lambda t, x: t.reduce_scatter(x[:3], out=x[:2])),
    "root": (UsageError, "no rank 3", lambda t, x: t.broadcast(x, 3)),
    "rows": (
        UsageError,
        "one shape and type",
        lambda t, x: t.all_to_all(x, numbers(t, [[0]]), *[numbers(t, [0] * 3)] * 2),
    ),
    "few counts": (UsageError, "each of the 3 ranks", lambda t, x: t.all_to_all(x, x, x, x)),
    "float counts": (TypeError, "int32 or int64", lambda t, x: t.all_to_all(x, x, numpy.zeros(3), x)),
    "bits of floats": (TypeError, "cannot take float32", lambda t, x: t.all_reduce(numpy.ones(1, "float32"), "xor")),
    "negative count": (UsageError, "0 or more rows", lambda t, x: t.all_to_all(x, x, [1, -1, 1], [0, 0, 0])),
    "tag": (UsageError, "A tag is", lambda t, x: t.broadcast(x, tag=2**32)),
    "one count": (TypeError, "recv_counts must be", lambda t, x: t.all_to_all(x, x, x[:3])),
}


@pytest.mark.parametrize(("error", "words", "call"), REFUSED.values(), ids=REFUSED)
def test_a_call_that_python_refuses_uses_its_turn_and_fails_on_every_rank(teams, error, words, call):
    buffers = [filled(team.alloc(4, "int32"), 1) for team in teams]
    with pytest.raises(error, match=words):
        call(teams[0], buffers[0])
    raised = errors(team.all_reduce(buffers[team.rank]) for team in teams[1:])
    assert [(error.ranks, "own error says why" in str(error)) for error in raised] == [((0,), True)] * 2
    assert all((buffer.read() == 1).all() for buffer in buffers)
    assert_sums(teams)


def test_a_barrier_that_raises_an_earlier_failure_fails_on_every_rank(teams):
    buffers = [team.alloc(4, "int32") for team in teams]
    launches = [team.all_reduce(buffers[team.rank], "min" if team.rank else "max") for team in teams]
    errors(launches[1:])
    while not launches[0].done():
        pass
    with pytest.raises(TeamError, match="differs"):
        teams[0].barrier()
    assert [error.ranks for error in errors(team.barrier() for team in teams[1:])] == [(0,)] * 2
    finish(team.barrier() for team in teams)


def test_python_refuses_at_once_what_takes_no_turn(teams):
    team, fine = teams[0], [t.alloc(4) for t in teams]
    for error, words, call in [
        (UsageError, "no rank -1", lambda: fine[0].on(-1)),
        (UsageError, "no queue 2", lambda: team.queue(1, 2)),
        (UsageError, "cannot be reset", lambda: team.queue(1).reset()),
        (UsageError, "only through a store", lambda: team.rejoin(1)),
        (UsageError, "include this one", lambda: team.subteam([1, 2])),
        (UsageError, "must differ", lambda: team.subteam([0, 1, 1])),
        (UsageError, "no rank 7", lambda: team.send(fine[0], 7)),
        (UsageError, "A tag is", lambda: team.recv(fine[0], 1, tag=-1)),
        (TypeError, "x, rank", lambda: team.exchange([fine[0]], [])),
        (UsageError, "takes 120", lambda: team.exchange([(fine[0], 1)] * 10**5, [])),
        (TypeError, "init_process_group", lambda: gpunetio.Team(team.device, None)),
        (TypeError, "rank= and size=", lambda: gpunetio.Team(team.device, _bootstrap.LocalStore())),
        (UsageError, "0 to 1, not 2", lambda: gpunetio.Team(team.device, _bootstrap.LocalStore(), rank=2, size=2)),
        (UsageError, "1 to 4096 ranks", lambda: gpunetio.Team.local(10**9)),
        (UsageError, "queues must be", lambda: gpunetio.Team.local(2, queues=0)),
        (UsageError, "once, and no other", lambda: gpunetio.Team.local(2, p2p=[[0, 1], [1]])),
        (TypeError, "lists of ranks", lambda: gpunetio.Team.local(2, p2p=[0, 1])),
        (UsageError, "'host'", lambda: gpunetio.Team.local(2, sum_order="hosts")),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert_sums(teams)


def test_another_rank_s_shared_memory_is_refused(teams):
    buffers = [team.alloc(4) for team in teams]
    with pytest.raises(UsageError, match="another team or rank"):
        teams[0].all_reduce(buffers[1])
    errors(team.all_reduce(buffers[team.rank]) for team in teams[1:])


def test_a_p2p_queue_s_send_names_what_does_work():
    with local(2, require=["send"]) as teams, pytest.raises(gpunetio.Unavailable, match=r"team.send.*p2p=False"):
        teams[0].queue(1).send(teams[0].device.alloc(4))


def test_ranks_on_two_hosts_with_no_network_are_told_of_libfabric(monkeypatch):
    names = iter("ab")
    monkeypatch.setattr(_connections, "_machine", lambda: next(names))
    with pytest.raises(gpunetio.Error, match=r"reaches only this host.*libfabric"):
        gpunetio.Team.local(2, backend="dma")


def test_a_collective_that_meets_a_barrier_changes_no_byte_and_halts_the_team(route):
    with local(2, route, timeout=1) as teams:
        buffers = [filled(team.alloc(4, "float32"), 1) for team in teams]
        assert "met a barrier" in str(errors([teams[0].all_reduce(buffers[0]), teams[1].barrier()])[0])
        assert buffers[0].read().tolist() == [1] * 4
        errors(team.all_reduce(buffers[team.rank]) for team in teams)
        assert [team.shrink() for team in teams] == [[0, 1]] * 2
        assert_sums(teams)


def test_two_collectives_at_once_halt_the_team():
    with local(2) as teams:
        buffers = [[team.alloc(4, "int32") for team in teams] for _ in range(2)]
        launches = [teams[0].all_reduce(own[0], stream=teams[0].device.stream()) for own in buffers]
        assert all("ran at once" in str(error) for error in errors(launches))
        assert errors([teams[1].all_reduce(buffers[0][1])])[0].ranks == (0,)
        assert [team.shrink() for team in teams] == [[0, 1]] * 2
        assert_sums(teams)


def in_threads(size, make):
    """What each rank raised."""
    store, raised = _bootstrap.LocalStore(), {}

    def run(rank):
        try:
            make(store, rank)
        except TeamError as error:
            raised[rank] = error

    threads = [threading.Thread(target=run, args=(rank,)) for rank in range(size)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    return [raised[rank] for rank in range(size)]


@pytest.mark.parametrize(
    ("opening", "making", "words"),
    [
        ({"backend": "dma"}, {}, "the wire protocol: soft on ranks 0, 1; p2p on rank 2"),
        ({}, {"queues": 3}, "queues to each peer: 1 on ranks 0, 1; 3 on rank 2"),
        ({}, {"sum_order": "host"}, "sum_order: rank on ranks 0, 1; host on rank 2"),
    ],
    ids=["protocol", "queues", "sum_order"],
)
def test_ranks_that_disagree_at_the_start_all_raise(opening, making, words):
    def make(store, rank):
        with gpunetio.open("rdma", **opening if rank == 2 else {}) as dev:
            gpunetio.Team(dev, store, rank=rank, size=3, **making if rank == 2 else {})

    assert [(words in str(error), error.ranks) for error in in_threads(3, make)] == [(True, (2,))] * 3


def test_a_rank_that_never_comes_is_named(teams):
    def make(store, rank):
        with gpunetio.open("rdma") as dev:
            try:
                gpunetio.Team(dev, store, rank=rank, size=3, timeout=2)
            finally:
                assert not dev._queues

    raised = in_threads(2, make)
    assert [(error.status, error.ranks) for error in raised] == [("timeout", (2,))] * 2
    assert "waited 2 s for rank 2" in str(raised[0])


def test_abort_ends_a_collective_and_kills_no_peer(route):
    with local(2, route) as teams:
        buffers = [team.alloc(1, "int32") for team in teams]
        status = numbers(teams[0], [-1])
        launch = kernels(teams[0]).reduce_part(1, 32, (teams[0], buffers[0], 0, 1, status))
        teams[0].device.abort()
        with pytest.raises(gpunetio.QueueError) as caught:
            launch.wait()
        assert (caught.value.status, status.read()[0], teams[0].dead) == ("aborted", ABORTED, {})


def test_close_ends_a_barrier_and_waits_for_no_peer(route):
    with local(2, route, timeout=1000) as teams:
        buffers = [team.alloc(1) for team in teams]
        launch = teams[0].barrier()
        teams[0].close()
        assert launch.done()
        assert buffers[0].closed
        assert teams[0].device.closed
        with pytest.raises(UsageError, match="closed"):
            teams[0].barrier()


@pytest.mark.slow
def test_a_late_rank_fails_the_call_everywhere_and_the_team_recovers(route):
    with local(3, route, timeout=SHORT_DEADLINE) as teams:
        buffers = [filled(team.alloc(9000, "int32"), 1) for team in teams]
        launches = [team.all_reduce(buffer) for _ in range(2) for team, buffer in zip(teams[:2], buffers, strict=False)]
        assert {(error.status, error.ranks) for error in errors(reversed(launches))} == {("timeout", (2,))}
        for _ in range(2):  # one at a time, since a call raises an earlier failure that nobody has collected
            assert [error.ranks for error in errors([teams[2].all_reduce(buffers[2])])] == [(0, 1)]
        assert all((buffer.read() == 1).all() for buffer in buffers[:2])
        errors(launches)  # each raises every time
        assert_sums(teams)


def test_errors_name_ranks_briefly_and_survive_pickling():
    assert [name_ranks(ranks) for ranks in ([2], [1, 0], [0, 4, 5, 6, 7, 9])] == [
        "rank 2",
        "ranks 0, 1",
        "ranks 0, 4-7, 9",
    ]
    assert len(name_ranks(range(0, 4096, 2))) < 80
    copy = pickle.loads(pickle.dumps(TeamError("words", "timeout", [2, 1])))
    assert (str(copy), copy.status, copy.ranks) == ("words", "timeout", (1, 2))
