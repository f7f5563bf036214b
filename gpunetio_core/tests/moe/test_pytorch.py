"""PyTorch's tensors, gradients and graphs."""

import contextlib
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import pytest
from gpunetio_core.tests.team.support import local
from gpunetio_core.tests.torch_backend.ranks import Ranks, on_ranks

import gpunetio
from gpunetio import moe

from .support import SIZES, draw, exchanges

pytestmark = pytest.mark.slow


@pytest.fixture
def torch(missing_tool):
    try:
        import torch
    except ImportError:
        missing_tool("pip install torch")
    return torch


def tensors(torch, exchange, batch):
    where = "cuda" if exchange.team.device.info.executor == "cuda" else "cpu"
    x = torch.from_numpy(batch.x.astype("float32")).to(where, getattr(torch, exchange.dtype))
    return x, torch.from_numpy(batch.ids).to(where), torch.from_numpy(batch.weights).to(where)


@contextlib.contextmanager
def on_its_own(torch):
    """A rank of a team with processes of its own makes each call by the quickest path."""
    store = torch.distributed.HashStore()
    with gpunetio.open("rdma") as device, gpunetio.Team(device, store, rank=0, size=1) as team:
        yield moe.Exchange(team, **SIZES)


def check_gradients(exchange, split, by_rank):
    """On each rank: two layers through the exchange, beside all ranks' in plain PyTorch."""
    import torch

    rank, count, random = exchange.team.rank, exchange.local_experts, numpy.random.default_rng(split + 2 * by_rank)
    batches = [draw(random, exchange, tokens) for tokens in (7, 0, 3, 5)[: exchange.team.size]]
    given = [tensors(torch, exchange, one._replace(x=random.standard_normal(one.x.shape))) for one in batches]
    gains, *targets = (
        torch.tensor(random.standard_normal(shape)).to(given[0][2])
        for shape in [(12, 32), *(one.x.shape for one in batches)]
    )

    def through_the_exchange(x, ids, weights, gains):
        got = exchange.dispatch(x, ids, compact=True, split=split, weights=weights if by_rank else None)
        got = got.receive() if split else got
        y = (got.tokens * gains[rank * count :][:count].repeat_interleave(got.counts, 0)).tanh().half()
        out = exchange.combine(y, got, got.weights if by_rank else weights, by_rank=by_rank, add=[x], split=split)
        out = out.receive() if split else out
        exchange.launch.wait()
        return out

    def plainly(x, ids, weights, gains):
        return (x + ((x[:, None] * gains[ids]).tanh() * (weights * (ids >= 0))[..., None]).sum(1)).half()

    def gradients(mix, rank):
        x, weights, own_gains = leaves = [one.clone().requires_grad_() for one in (*given[rank][::2], gains)]
        for _ in range(2):
            x = mix(x, given[rank][1], weights, own_gains)
        return torch.autograd.grad((x * targets[rank]).sum(), leaves)

    found, expected = gradients(through_the_exchange, rank), [gradients(plainly, one) for one in range(len(given))]
    torch.testing.assert_close(found[:2], expected[rank][:2], atol=0.05, rtol=0.02)
    own = slice(rank * count, (rank + 1) * count)
    torch.testing.assert_close(found[2][own], sum(one[2] for one in expected)[own], atol=0.05, rtol=0.02)


@pytest.mark.parametrize(("split", "by_rank"), [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize("route", ["p2p", "hosts"])
def test_gradients_match_those_of_one_process(torch, route, split, by_rank):
    with (
        local(4, route, executor="cpu") as teams,
        exchanges(teams, dtype="float16", hidden=32) as made,
        ThreadPoolExecutor(4) as pool,
    ):
        list(pool.map(lambda one: check_gradients(one, split, by_rank), made))


@pytest.fixture
def ranks():
    processes = Ranks(PYTHONPATH=os.pathsep.join([str(Path(__file__).parents[3]), *sys.path]))
    yield processes
    processes.end()


@pytest.mark.gpu
@on_ranks
def test_gradients_on_a_gpu_with_a_process_for_each_rank():
    import gpunetio.torch

    with moe.Exchange(gpunetio.torch.team(), **SIZES | {"dtype": "float16", "hidden": 32}) as exchange:
        assert exchange.team.device.info.executor == "cuda"
        for split, by_rank in ((False, False), (True, True)):
            check_gradients(exchange, split, by_rank)


def test_a_call_with_no_gradient_refuses_tensors_that_want_one(torch, random):
    with on_its_own(torch) as exchange:
        x, ids, weights = tensors(torch, exchange, draw(random, exchange, 3))
        for keywords in ({}, {"compact": True, "fp8": True}):
            with pytest.raises(gpunetio.UsageError, match="no_grad"):
                exchange.dispatch(x.requires_grad_(), ids, **keywords)
        with torch.no_grad():
            got = exchange.dispatch(x, ids)
        with pytest.raises(gpunetio.UsageError, match="no_grad"):
            exchange.combine(got.tokens, got, weights.requires_grad_())


def test_results_are_tensors_and_repeated_calls_are_checked_like_the_first(torch, random):
    with on_its_own(torch) as exchange:
        batch = draw(random, exchange, 4)
        x, ids, weights = tensors(torch, exchange, batch)
        expected = (x.float()[:, None] * (weights * (ids >= 0))[..., None]).sum(1).bfloat16()
        for turn in range(4):
            with torch.inference_mode(not turn):
                got = exchange.dispatch(x, ids)
                got.tokens.mul_(1)
                torch.testing.assert_close(exchange.combine(got.tokens, got, weights), expected)
        with pytest.raises(gpunetio.UsageError, match=r"x cannot be used.*contiguous"):
            exchange.dispatch(x.T.contiguous().T, ids)
        with pytest.raises(gpunetio.UsageError, match=r"weights cannot be used.*contiguous"):
            exchange.combine(got.tokens, got, weights.T.contiguous().T)
        got = exchange.dispatch(x, ids, fp8=True)
        assert (got.tokens.dtype, got.scales.shape, got.counts.device) == (torch.float8_e4m3fn, (12, 7, 1), x.device)
        with pytest.raises(gpunetio.TeamError, match="out of range"):
            exchange.dispatch(x, ids + 13, compact=True)
        exchange.team.check()


@pytest.mark.gpu
def test_a_host_that_runs_ahead_holds_no_layers_rows(torch, random):
    with on_its_own(torch) as exchange:
        x, ids, weights = tensors(torch, exchange, draw(random, exchange, 7))
        before = torch.cuda.memory_allocated()
        torch.cuda._sleep(10**9)
        for _ in range(20):
            got = exchange.dispatch(x, ids, compact=True, capacity=1 << 16)
            exchange.combine(got.tokens.clone(), got, weights)
        assert torch.cuda.memory_allocated() - before < 3 * got.tokens.nbytes


@pytest.mark.gpu
def test_a_graph_replays_with_new_routing_and_reports_a_bad_id(torch, random):
    with on_its_own(torch) as exchange:
        x, ids, weights = tensors(torch, exchange, draw(random, exchange, 7))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            got = exchange.dispatch(x, ids, split=True).receive()
            out = exchange.combine(got.tokens * 2, got, weights)
            with pytest.raises(gpunetio.UsageError, match="Pass capacity="):
                exchange.dispatch(x, ids, compact=True)
        for _ in range(5):
            for static, new in zip((x, ids, weights), tensors(torch, exchange, draw(random, exchange, 7)), strict=True):
                static.copy_(new)
            graph.replay()
            torch.testing.assert_close(
                out, (2 * x.float()[:, None] * (weights * (ids >= 0))[..., None]).sum(1).bfloat16()
            )
        ids[0, 0] = 12
        graph.replay()
        assert out.isnan().all()
        with pytest.raises(gpunetio.TeamError, match="out of range"):
            exchange.team.check()
