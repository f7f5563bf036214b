"""Ranks in processes of their own, which are killed, stopped and restarted."""

import importlib.util
import itertools
import signal

import numpy
import pytest
from gpunetio_core.tests.team.ranks import Process, ask

import gpunetio
from gpunetio import moe

from .support import SIZES, alone, draw, give, layer

pytestmark = pytest.mark.slow

RANKS = 3


class Rank:
    def __init__(self, path, rank, route, mask, timeout, max_tokens):
        from torch.distributed import FileStore

        device = gpunetio.open("rdma", also=["dma"], timeout=timeout)
        self.team = gpunetio.Team(device, FileStore(path, -1), rank=rank, size=RANKS, timeout=100, p2p=route == "p2p")
        self.exchange = moe.Exchange(self.team, **SIZES | {"max_tokens": max_tokens}, mask=mask)

    def layers(self, count, without=(), compact=False):
        """The ranks that were masked, or that a failure named."""
        random = numpy.random.default_rng(count)
        try:
            for _ in range(count):
                batches = [draw(random, self.exchange) for _ in range(RANKS)]
                layer([self.exchange], batches, without=without, compact=compact)
        except gpunetio.TeamError as error:
            return error.ranks, error.is_loss
        return self.exchange.masked

    def until_one_is_masked(self, die_after):
        """Every sum is of all the token's choices, or of all but the masked rank's."""
        exchange, xp = self.exchange, self.team.device.xp
        x = xp.full((7, 128), 0x3F80, "uint16").view("bfloat16")  # ones
        ids, weights = xp.asarray([[0, 4, 8]] * 7), xp.asarray([[1, 2, 4]] * 7, "float32")
        for step in itertools.count():
            if step == 3 and die_after:
                signal.setitimer(signal.ITIMER_REAL, die_after)  # its signal kills
            got = exchange.dispatch(x, ids)
            out = exchange.combine(got.tokens, got, weights).view("uint16")
            exchange.launch.wait()
            assert (out == (0x40A0 if exchange.masked else 0x40E0)).all()  # 5 or 7
            if exchange.masked:
                break
        return exchange.masked

    def flood(self):
        """Rank 0 has more for rank 1 than their queue holds, and the others have nothing."""
        exchange = self.exchange
        batch = draw(numpy.random.default_rng(0), exchange, exchange.max_tokens * (self.team.rank == 0))
        exchange.dispatch(give(exchange, batch.x), give(exchange, batch.ids * 0 + 4)).launch.wait(60)
        return exchange.masked

    def set_deadline(self, seconds):
        self.team.deadline = seconds

    def rejoin(self, rank):
        self.team.rejoin(rank)

    def close(self):
        self.exchange.close()


@pytest.fixture(params=["p2p", "own"])
def start(request, tmp_path, missing_tool):
    if not importlib.util.find_spec("torch"):
        missing_tool("pip install torch")
    started = []

    def start_ranks(mask, ranks=range(RANKS), timeout=30, max_tokens=7):
        with alone(request.param, RANKS, mask=mask):  # compiles once for all
            new = [
                Process(str(tmp_path / "store"), rank, request.param, mask, timeout, max_tokens, kind=Rank)
                for rank in ranks
            ]
        started.extend(new)
        if len(new) == RANKS:
            assert [one.answer() for one in new] == [None] * RANKS
            assert ask(new, "layers", 2) == [[]] * RANKS
            ask(new, "set_deadline", 3)
        return new

    yield start_ranks
    for process in started:
        process.kill()


def restart(start, survivors, mask):
    (new,) = start(mask, [1])
    ask(survivors, "rejoin", 1)
    new.answer()
    return [survivors[0], new, survivors[1]]


def test_a_killed_rank_is_masked_while_the_rest_go_on_and_rejoins(start):
    ranks = start(mask=True)
    for rank, one in enumerate(ranks):
        one.tell("until_one_is_masked", 0.02 * (rank == 1))
    ranks.pop(1).join()
    assert [one.answer() for one in ranks] == [[1]] * 2
    assert ask(ranks, "layers", 5, [1]) == ask(ranks, "layers", 5, [1], True) == [[1]] * 2
    assert ask(restart(start, ranks, mask=True), "layers", 5) == [[]] * RANKS


@pytest.mark.thorough
def test_without_masks_a_killed_rank_fails_the_call_until_it_rejoins(start):
    ranks = start(mask=False)
    ranks.pop(1).kill()
    assert ask(ranks, "layers", 1) == ask(ranks, "layers", 1, (), True) == [((1,), True)] * 2
    assert ask(restart(start, ranks, mask=False), "layers", 5) == [[]] * RANKS


@pytest.mark.thorough
def test_a_frozen_rank_is_masked_and_the_rest_close_without_it(start):
    ranks = start(mask=True, timeout=3, max_tokens=2000)
    ranks.pop(1).signal(signal.SIGSTOP)
    assert ask(ranks, "flood") == [[1]] * 2
    assert ask(ranks, "layers", 3, [1]) == [[1]] * 2
    assert ask(ranks, "close") == [None] * 2
