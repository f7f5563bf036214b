"""Sends and receives."""

import time

import numpy
import pytest

from gpunetio import TeamError, UsageError

from .support import assert_sums, errors, filled, finish, local, with_lanes


@pytest.mark.parametrize("seed", range(3))
def test_random_exchanges_match_in_order_for_each_peer_and_tag(route, seed, monkeypatch):
    with_lanes(monkeypatch, 1, threads=1 + 31 * (seed % 2))
    random = numpy.random.default_rng(seed)
    with local(3, route) as teams:
        # More receives from one peer than it has notes for.
        messages = [(*random.integers(3, size=2) * (i % 2), int(random.integers(20))) for i in range(70)]
        sent = [numpy.frombuffer(random.bytes(random.choice([0, 5, 2048, 9001])), "uint8") for _ in messages]
        got = [numpy.zeros_like(data) for data in sent]
        numbered = list(enumerate(messages))
        for team in teams:
            sends = [(sent[i], int(to), tag) for i, (source, to, tag) in numbered if source == team.rank]
            recvs = [(got[i], int(source), tag) for i, (source, to, tag) in numbered if to == team.rank]
            team.exchange(sends, sorted(recvs, key=lambda recv: -recv[2]))
        assert [data.tobytes() for data in got] == [data.tobytes() for data in sent]


def test_tags_match_across_streams_and_take_no_turn(teams):
    first, second = (filled(teams[0].device.alloc(3, "int32"), value) for value in (1, 2))
    targets = [teams[1].device.alloc(3, "int32") for _ in range(2)]
    sends = [teams[0].send(x, 1, teams[0].device.stream(), tag=tag) for tag, x in enumerate((first, second))]
    assert_sums(teams)
    finish([teams[1].recv(targets[1], 0, tag=1), teams[1].recv(targets[0], 0), *sends])
    assert [target.read().tolist() for target in targets] == [[1] * 3, [2] * 3]


def test_probe_shows_each_send_from_when_it_waits_until_it_is_received(teams):
    """There are more sends than words to show them in."""
    tags, receiver = [*range(19), 2**32 - 1], teams[1]
    launches = [team.exchange([(team.device.alloc(1), 1, tag) for tag in tags], []) for team in teams[::2]]
    assert receiver.probe(99) == []
    for tag in tags:
        for senders in ([0, 2], [2]):
            end = time.monotonic() + 20
            while receiver.probe(tag) != senders:
                assert time.monotonic() < end
            receiver.recv(receiver.device.alloc(1), senders[0], receiver.device.stream(), tag=tag).wait()
        assert receiver.probe(tag) == []
    finish(launches)


def test_a_transfer_that_differs_or_is_refused_fails_at_both_ends_and_the_next_matches(teams):
    sender, receiver = teams[0], teams[2]
    source, target = filled(sender.device.alloc(4, "float32"), 1), filled(receiver.device.alloc(4, "float32"), 5)
    raised = errors([sender.send(source[:3], 2), receiver.recv(target, 0)])
    assert [(error.ranks, "differ in shape" in str(error)) for error in raised] == [((2,), True), ((0,), True)]
    with pytest.raises(TypeError, match="must be an array"):
        sender.send("text", 2)
    assert errors([receiver.recv(target, 0)])[0].ranks == (0,)
    with pytest.raises(UsageError, match="overlaps"):
        receiver.exchange([], [(target, 0), (target[3:], 0)])
    errors([sender.exchange([(source, 2), (source[3:], 2)], [])])
    assert target.read().tolist() == [5] * 4
    finish([sender.send(source, 2), receiver.recv(target, 0)])
    assert target.read().tolist() == [1] * 4


def test_a_transfer_that_times_out_is_never_matched_with_a_later_one(route):
    with local(2, route, timeout=1) as teams:
        source, target = (filled(team.device.alloc(4, "float32"), 1) for team in teams)
        (error,) = errors([teams[1].recv(target, 0)])
        assert (error.status, error.ranks) == ("timeout", (0,))
        assert numpy.isnan(target.read()).all()
        assert all("shrink" in str(error) for error in errors([teams[0].send(source, 1), teams[1].recv(target, 0)]))
        assert [team.shrink() for team in teams] == [[0, 1]] * 2
        finish([teams[0].send(source, 1), teams[1].recv(target, 0)])
        assert target.read().tolist() == [1] * 4


def test_only_the_peer_s_death_fails_a_transfer(route):
    with local(3, route) as teams:
        buffers = [filled(team.device.alloc(4), team.rank) for team in teams]
        waiting = teams[0].recv(buffers[0], 2)
        teams[2].close()
        with pytest.raises(TeamError, match="lost rank 2"):
            waiting.wait()
        finish([teams[0].recv(buffers[0], 1), teams[1].send(buffers[1], 0)])
        assert buffers[0].read().tolist() == [1] * 4
