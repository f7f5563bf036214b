"""Random batches, and what an exchange must make of them, worked out one token at a time."""

import contextlib
from typing import NamedTuple

import ml_dtypes
import numpy
import pytest
from gpunetio_core.tests.team.support import local

import gpunetio
from gpunetio import moe

FP8 = ml_dtypes.float8_e4m3fn
TYPES = {"bfloat16": ml_dtypes.bfloat16, "float16": numpy.float16}
SIZES = {"experts": 12, "hidden": 128, "top_k": 3, "max_tokens": 7}
UNEVEN_HOSTS = [[0, 1, 3], [2]]


class Batch(NamedTuple):
    x: numpy.ndarray
    ids: numpy.ndarray
    weights: numpy.ndarray


def bits(array):
    return array.view(f"u{array.dtype.itemsize}")


def give(exchange, array):
    """As the executor's own array."""
    return exchange.team.device.xp.asarray(bits(numpy.ascontiguousarray(array))).view(array.dtype)


def fetch(array):
    return array.copy() if isinstance(array, numpy.ndarray) else bits(array).get().view(array.dtype)


def assert_same(found, expected):
    found = fetch(found)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    numpy.testing.assert_array_equal(bits(found), bits(expected))


@contextlib.contextmanager
def exchanges(teams, **keywords):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(moe.Exchange(team, **SIZES | keywords)) for team in teams]


@contextlib.contextmanager
def alone(route="p2p", ranks=4, deadline=None, **keywords):
    """On a team of their own, for tests that may spoil it."""
    with local(ranks, route) as teams, exchanges(teams, **keywords) as made:
        if deadline:
            layer(made, [draw(numpy.random.default_rng(0), one) for one in made])  # the first use of a queue is slow
            for team in teams:
                team.deadline = deadline
        yield made


def draw(random, exchange, tokens=None):
    """With unused choices, repeated ones, and favourite experts."""
    tokens = random.integers(exchange.max_tokens + 1) if tokens is None else tokens
    odds = random.dirichlet(numpy.full(exchange.experts + 1, random.choice([0.2, 5])))
    ids = random.choice(exchange.experts + 1, (tokens, exchange.top_k), p=odds) - 1
    x = random.standard_normal((tokens, exchange.hidden)) * 10 ** random.uniform(-2, 2, (tokens, 1))
    weights = random.standard_normal(ids.shape, "float32")
    return Batch(x.astype(TYPES[exchange.dtype]), ids.astype(random.choice(["int32", "int64"])), weights)


def expert(number, rows):
    """Each gives something else."""
    return (rows.astype("float32") * numpy.float32(1 + number / 8) + numpy.float32(number)).astype(rows.dtype)


def senders(batches, number, without=()):
    """The rank and token of each of that expert's rows."""
    return [
        (rank, token)
        for rank, batch in enumerate(batches)
        if rank not in without
        for token in (batch.ids == number).any(1).nonzero()[0]
    ]


def rows_of(arrays, pairs):
    return numpy.array([arrays[rank][token] for rank, token in pairs], arrays[0].dtype).reshape(-1, arrays[0].shape[1])


def combined(batch, local_experts, without=(), host_of=None, own_host=None):
    """With `host_of`, each other host's terms are first added and rounded."""
    out = numpy.zeros(batch.x.shape, "float32")
    for token, (row, ids, weights) in enumerate(zip(*batch, strict=True)):
        terms = [
            (host_of[number // local_experts] if host_of else own_host, weight * expert(number, row).astype("float32"))
            for number, weight in zip(ids, weights, strict=True)
            if number >= 0 and number // local_experts not in without
        ]
        summed = set()
        for host, term in terms:
            if host == own_host:
                out[token] += term
            elif host not in summed:
                summed.add(host)
                part = sum((other for where, other in terms if where == host), numpy.zeros_like(term))
                out[token] += part.astype(row.dtype).astype("float32")
    return out.astype(batch.x.dtype)


def by_expert(got):
    """Each expert's rows, as a slice or an index."""
    counts = fetch(got.counts)
    if got.tokens.ndim == 3:
        return [(index, slice(count)) for index, count in enumerate(counts)]
    return [slice(end - count, end) for count, end in zip(counts, counts.cumsum(), strict=True)]


def run_experts(exchange, got, batches, without=()):
    """Checks the rows too."""
    tokens, first = fetch(got.tokens), exchange.team.rank * exchange.local_experts
    y = numpy.full_like(tokens, numpy.nan)
    for number, rows in enumerate(by_expert(got), first):
        assert_same(tokens[rows], rows_of([batch.x for batch in batches], senders(batches, number, without)))
        y[rows] = expert(number, tokens[rows])
    return give(exchange, y)


def dispatch_all(made, batches, **keywords):
    given = [(give(one, batches[one.team.rank].x), give(one, batches[one.team.rank].ids)) for one in made]
    gots = [one.dispatch(*arrays, **keywords) for one, arrays in zip(made, given, strict=True)]
    return [one.receive() for one in gots] if keywords.get("split") else gots


def layer(made, batches, *, split=False, in_outputs=(), without=(), host_of=None, **keywords):
    """Runs one on these ranks, and checks all that it gives. `batches` has every rank's."""
    gots = dispatch_all(made, batches, split=split, **keywords)
    for got in gots:
        got.launch.wait()
    ys = [run_experts(one, got, batches, without) for one, got in zip(made, gots, strict=True)]
    for index in in_outputs:
        bits(gots[index].outputs)[...] = bits(ys[index])
        ys[index] = gots[index].outputs
    weights = [give(one, batches[one.team.rank].weights) for one in made]
    outs = [one.combine(*given, split=split) for one, *given in zip(made, ys, gots, weights, strict=True)]
    outs = [out.receive() for out in outs] if split else outs
    for one, out in zip(made, outs, strict=True):
        one.launch.wait()
        own_host = host_of and host_of[one.team.rank]
        assert_same(out, combined(batches[one.team.rank], one.local_experts, without, host_of, own_host))
    return gots


def failure(launch):
    with pytest.raises(gpunetio.TeamError) as caught:
        launch.wait()
    return caught.value
