"""PyTorch's tensors, gradients and graphs."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

import gpunetio
from gpunetio import moe

from .support import SIZES, alone, draw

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


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("route", ["p2p", "hosts"])
def test_gradients_match_those_of_one_process(torch, random, route, split):
    with alone(route, dtype="float16", hidden=32) as made:
        batches = [draw(random, one, tokens) for one, tokens in zip(made, (7, 0, 3, 5), strict=True)]
        batches = [one._replace(x=random.standard_normal(one.x.shape).astype("float16")) for one in batches]
        given = [tensors(torch, one, batch) for one, batch in zip(made, batches, strict=True)]
        where = given[0][0].device
        gains, targets = torch.randn(12, 32, device=where), [torch.randn_like(x) for x, *_ in given]

        def leaves():
            return [[one.clone().requires_grad_() for one in (x, weights, gains)] for x, _, weights in given]

        def two_layers(rank, x, weights, gains, mix):
            for _ in range(2):
                x = mix(rank, x, weights, gains)
            (x * targets[rank]).sum().backward()

        def through_the_exchange(rank, x, weights, gains):
            got = made[rank].dispatch(x, given[rank][1], compact=True, split=split, stream=streams[rank])
            got = got.receive() if split else got
            factors = gains[3 * rank : 3 * rank + 3].repeat_interleave(got.counts, 0, output_size=len(got.tokens))
            y = (got.tokens * factors).tanh().half()
            out = made[rank].combine(y, got, weights, add=[x], split=split, stream=streams[rank])
            out = out.receive() if split else out
            made[rank].launch.wait()
            return out

        def plainly(rank, x, weights, gains):
            ids = given[rank][1].long()
            return (x + ((x[:, None] * gains[ids]).tanh() * (weights * (ids >= 0))[..., None]).sum(1)).half()

        def run(rank):
            with torch.cuda.stream(streams[rank]):
                two_layers(rank, *found[rank], through_the_exchange)

        def warm_up():  # a kernel's first use would wait for the other ranks' kernels
            with on_its_own(torch) as one:
                x, ids, weights = tensors(torch, one, draw(random, one, 4))
                got = one.dispatch(x.requires_grad_(), ids, compact=True)
                one.combine(got.tokens, got, weights.requires_grad_()).sum().backward()

        streams = [torch.cuda.Stream() if where.type == "cuda" else None for _ in made]
        found, expected = leaves(), leaves()
        for rank in range(4):
            two_layers(rank, *expected[rank], plainly)
        warm_up()
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(run, range(4)))
        for one in made:
            one.launch.wait()
        for ours, theirs in zip(found, expected, strict=True):
            for index in (0, 1):
                torch.testing.assert_close(ours[index].grad, theirs[index].grad, atol=0.05, rtol=0.02)
        totals = [sum(gains.grad for *_, gains in each) for each in (found, expected)]
        torch.testing.assert_close(*totals, atol=0.1, rtol=0.02)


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
            torch.testing.assert_close(out, (2 * x.float()[:, None] * (weights * (ids >= 0))[..., None]).sum(1).bfloat16())
        ids[0, 0] = 12
        graph.replay()
        assert out.isnan().all()
        with pytest.raises(gpunetio.TeamError, match="out of range"):
            exchange.team.check()
