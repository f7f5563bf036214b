"""Ranks of one process that leave, or come late."""

import numpy
import pytest
from gpunetio_core.tests.team.support import assert_sums

import gpunetio
from gpunetio import moe

from .support import SIZES, alone, assert_same, combined, dispatch_all, draw, failure, fetch, give, layer, run_experts

DEADLINE = 1


@pytest.fixture(params=["p2p", "hosts"])
def route(request):
    return request.param


def full(random, made):
    return [draw(random, one, one.max_tokens) for one in made]


def meet(launches):
    for launch in list(launches):
        launch.wait()


@pytest.mark.parametrize("compact", [False, True])
def test_a_rank_that_leaves_fails_every_call_by_name(route, random, compact):
    with alone(route) as made:
        batches = full(random, made)
        gots = layer(made, batches, compact=compact)
        made[1].team.close()
        living = [made[rank] for rank in (0, 2, 3)]
        outs = [one.combine(gots[one.team.rank].tokens, gots[one.team.rank]) for one in living]
        for one, out in zip(living, outs, strict=True):
            error = failure(one.launch)
            assert (error.ranks, error.is_loss) == ((1,), True)
            assert numpy.isnan(fetch(out).astype("float32")).all()
        for got in dispatch_all(living, batches, compact=compact):
            with pytest.raises(gpunetio.TeamError, match="lost rank 1"):
                got.launch.wait()


@pytest.mark.parametrize("route", ["own", "hosts"])
@pytest.mark.parametrize("order", [1, -1], ids=["sender-first", "sender-last"])
def test_a_rank_may_close_its_exchange_once_its_own_call_has_ended(route, order, random):
    with alone(route) as made:
        teams = [one.team for one in made]
        for rank in (2, 3):
            teams[0].queue(rank).inject(delay=0.01)
        gots = dispatch_all(made, full(random, made))
        for one, got in zip(made, gots, strict=True):
            one.combine(got.tokens, got)
        for one in made[::order]:
            one.close()
        assert_sums(teams)
        assert [team.dead for team in teams] == [{}] * 4


@pytest.mark.usefixtures("like_a_gpu")
def test_a_late_rank_fails_the_call_until_all_resume(route, random):
    with alone(route, deadline=DEADLINE) as made:
        batches = full(random, made)
        for got in dispatch_all(made[:3], batches):
            error = failure(got.launch)
            assert (error.ranks, error.status, error.is_loss) == ((3,), "timeout", False)
        with pytest.raises(gpunetio.TeamError, match="came too late"):  # noqa: PT012 - either call may be the one
            for _ in range(2):
                dispatch_all(made[3:], batches)[0].launch.wait()
        meet(one.resume() for one in made)
        layer(made, batches)


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.usefixtures("like_a_gpu")
def test_with_masks_the_rest_go_on_without_a_rank_that_leaves(route, random, compact):
    with alone(route, mask=True) as made:
        batches = full(random, made)
        gots = dispatch_all(made, batches, compact=compact)
        meet(got.launch for got in gots)
        made[1].team.close()
        living = [made[rank] for rank in (0, 2, 3)]
        given = [(run_experts(one, gots[one.team.rank], batches), gots[one.team.rank]) for one in living]
        weights = [give(one, batches[one.team.rank].weights) for one in living]
        outs = [one.combine(*arrays, own) for one, arrays, own in zip(living, given, weights, strict=True)]
        for one, out in zip(living, outs, strict=True):
            one.launch.wait()
            assert_same(out, combined(batches[one.team.rank], 3, without=[1]))
            assert one.masked == fetch(one.arena.mask_flags).nonzero()[0].tolist() == [1]
        for split in (False, True):
            layer(living, full(random, made), without=[1], compact=compact, split=split)


def test_a_late_rank_is_masked_harms_nobody_and_is_taken_back(route, random):
    with alone(route, mask=True, deadline=DEADLINE) as made:
        batches = full(random, made)
        early = dispatch_all(made, batches)
        for one, got in zip(made[:3], early, strict=False):
            one.combine(got.tokens, got)
        meet(one.launch for one in made[:3])
        assert [one.masked for one in made] == [[3], [3], [3], []]

        # Its rows land in the slot of a call that the others have sent and not yet received.
        gots = dispatch_all(made[:3], batches)
        meet(got.launch for got in gots)
        given = [(run_experts(one, got, batches, [3]), got) for one, got in zip(made, gots, strict=False)]
        weights = [give(made[0], batch.weights) for batch in batches]
        sent = [one.combine(*arrays, own, split=True) for one, arrays, own in zip(made, given, weights, strict=False)]
        meet(one.launch for one in sent)
        made[3].combine(early[3].tokens, early[3])
        assert "came too late: ranks 0, 1, 2" in str(failure(made[3].launch))
        for one, out, batch in zip(made, [one.receive() for one in sent], batches, strict=False):
            one.launch.wait()
            assert_same(out, combined(batch, 3, without=[3]))

        meet(one.unmask(None if one is made[3] else 3) for one in made)
        assert [one.masked for one in made] == [[]] * 4
        layer(made, full(random, made))


def test_ranks_masked_by_hand_come_back_one_at_a_time(route, random):
    with alone(route, mask=True) as made:
        for one in made[:2]:
            meet([one.mask(2), one.mask(3)])
        layer(made[:2], full(random, made), without=[2, 3])
        made[2].mask(3)
        meet([made[0].unmask(2), made[1].unmask(2), made[2].unmask(0)])
        layer(made[:3], full(random, made), without=[3])
        meet(one.unmask() for one in made)
        layer(made, full(random, made))
        with pytest.raises(gpunetio.UsageError, match="Only another rank"):
            made[0].mask(0)


def test_one_rank_that_masks_another_loses_only_that_one(random):
    with alone(mask=True) as made:
        made[0].mask(3).wait()
        batches = full(random, made)
        gots = dispatch_all(made, batches)
        for one, got, without in zip(made, gots, ([3], [], [], [0]), strict=True):
            got.launch.wait()
            assert one.masked == without
            run_experts(one, got, batches, without)


def test_a_repeat_keeps_the_rows_of_a_rank_masked_since_as_zeros(random):
    with alone(mask=True) as made:
        batches = full(random, made)
        gots = dispatch_all(made, batches, compact=True)
        expected = [fetch(got.tokens) for got in gots]
        meet(one.mask(0) for one in made[1:])
        given = [give(made[0], batch.x) for batch in batches]
        again = [made[rank].repeat(given[rank], gots[rank]) for rank in (1, 2, 3)]
        for got, rows in zip(again, expected[1:], strict=True):
            got.launch.wait()
            for start, (count, _) in zip(
                fetch(got.counts).cumsum() - fetch(got.counts), fetch(got.ranges)[:, 0], strict=True
            ):
                rows[start : start + count] = 0
            assert_same(got.tokens, rows)


def test_on_a_team_that_has_shrunk_only_masks_serve(random):
    with alone() as made:
        made[2].team.close()
        teams = [made[rank].team for rank in (0, 1, 3)]
        assert [team.shrink() for team in teams] == [[0, 1, 3]] * 3
        with pytest.raises(gpunetio.TeamError, match="Pass mask=True"):
            moe.Exchange(teams[0], **SIZES)
        layer([moe.Exchange(team, **SIZES, mask=True) for team in teams], full(random, made), without=[2])


def test_an_abort_ends_a_call_that_waits(random):
    with alone(ranks=2, mask=True) as made:
        (got,) = dispatch_all(made[:1], full(random, made))
        made[0].team.device.abort()
        assert failure(got.launch).status == "aborted"
