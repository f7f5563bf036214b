"""What dispatch and combine give, on each kind of route."""

import itertools

import numpy
import pytest
from gpunetio_core.tests.team.support import local

from gpunetio import moe

from .support import (
    FP8,
    SIZES,
    Batch,
    alone,
    assert_same,
    by_expert,
    combined,
    dispatch_all,
    draw,
    exchanges,
    fetch,
    give,
    layer,
    rows_of,
    run_experts,
    senders,
)


def hosts_of(route):
    lists = (
        {"p2p": [range(4)], "own": [[0], [1], [2], [3]], "hosts": [[0, 1], [2, 3]]}[route]
        if isinstance(route, str)
        else route
    )
    return {rank: host for host, ranks in enumerate(lists) for rank in ranks}


@pytest.mark.parametrize("mask", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.usefixtures("like_a_gpu")
def test_each_form_gives_the_bits_of_a_plain_reference(teams, random, dtype, mask):
    with exchanges(teams, dtype=dtype, mask=mask, output_rows=84) as made:
        for compact, split, in_outputs in itertools.product((False, True), (False, True), ((), (0, 2, 3))):
            layer(made, [draw(random, one) for one in made], compact=compact, split=split, in_outputs=in_outputs)


@pytest.mark.parametrize(
    "sizes",
    [
        {"experts": 4, "hidden": 8, "top_k": 1, "max_tokens": 1},
        {"experts": 8, "hidden": 8200 + 1024, "top_k": 9, "max_tokens": 3},  # a row spans two entries of the ring
        {"experts": 2048, "hidden": 16, "top_k": 32, "max_tokens": 110},  # a manifest takes two batches
        {"experts": 8, "hidden": 24, "top_k": 2, "max_tokens": 1100},
    ],
    ids=lambda sizes: "-".join(map(str, sizes.values())),
)
def test_sizes_at_the_edges(teams, random, sizes):
    with exchanges(teams, **sizes) as made:
        layer(made, [draw(random, one, one.max_tokens // (1 + one.team.rank % 2)) for one in made], compact=True)


@pytest.mark.parametrize("compact", [False, True])
def test_no_tokens_repeated_ids_and_one_expert_for_all_are_ordinary(teams, random, compact):
    with exchanges(teams) as made:
        layer(made, [draw(random, one, 0) for one in made], compact=compact)
        full = [draw(random, one, one.max_tokens) for one in made]
        layer(made, [batch._replace(ids=numpy.full_like(batch.ids, -1)) for batch in full], compact=compact)
        gots = layer(made, [batch._replace(ids=numpy.full_like(batch.ids, 7)) for batch in full], compact=compact)
        assert [fetch(got.counts).tolist() for got in gots] == [[0, 0, 0], [0, 0, 0], [0, 28, 0], [0, 0, 0]]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["p2p", "hosts"])
def test_a_thousand_layers_back_to_back(random, way):
    """Nothing waits between the calls, and the experts pass their rows on as they are."""
    with alone(way, hidden=16) as made:
        batches = [[draw(random, one) for one in made] for _ in range(1000)]
        given = [
            [[give(one, array) for array in batch] for one, batch in zip(made, row, strict=True)] for row in batches
        ]
        outs = [[give(one, numpy.zeros_like(batch.x)) for one, batch in zip(made, row, strict=True)] for row in batches]
        streams = [one.team.device.stream() for one in made]
        for number, (arrays, results) in enumerate(zip(given, outs, strict=True)):
            for one, stream, (x, ids, weights), out in zip(made, streams, arrays, results, strict=True):
                got = one.dispatch(x, ids, stream=stream, split=number % 3 == 0)
                got = got if number % 3 else got.receive()
                one.combine(got.tokens, got, weights, out=out, stream=stream)
        for one in made:
            one.launch.wait()
            one.team.check()
        for batch, out in zip(itertools.chain(*batches), itertools.chain(*outs), strict=True):
            expected = numpy.zeros(batch.x.shape, "float32")
            for ids, weights in zip(batch.ids.T, batch.weights.T, strict=True):
                expected += numpy.where(ids >= 0, weights, 0)[:, None] * batch.x.astype("float32")
            assert_same(out, expected.astype(batch.x.dtype))


@pytest.mark.usefixtures("like_a_gpu")
def test_sums_by_host_round_each_far_hosts_part(teams, route, random):
    has_gateways = route not in ("p2p", "own")
    with exchanges(teams, sum_order="host", output_rows=84) as made:
        for split, in_outputs in itertools.product((False, True), ((), (0, 3))):
            batches = [draw(random, one) for one in made]
            layer(made, batches, split=split, in_outputs=in_outputs, host_of=hosts_of(route) if has_gateways else None)


@pytest.mark.parametrize("keywords", [{"hidden": 8200 + 1024}, {"mask": True}, {"sum_order": "host"}], ids=str)
@pytest.mark.usefixtures("like_a_gpu")
def test_sums_by_rank_round_each_owners_part(teams, random, keywords):
    with exchanges(teams, **keywords) as made:
        batches = [draw(random, one) for one in made]
        if "sum_order" in keywords:  # each host's part is rounded too, unless all is exact
            batches = [Batch(one.x * 0, one.ids % 8, numpy.sign(one.weights)) for one in batches]
        given = [[give(made[0], array) for array in batch] for batch in batches]
        gots = [one.dispatch(x, ids, weights=weights) for one, (x, ids, weights) in zip(made, given, strict=True)]
        for got in gots:
            got.launch.wait()
        ys = [run_experts(one, got, batches) for one, got in zip(made, gots, strict=True)]
        results = [
            one.combine(y, got, got.weights, by_rank=True, extras=got.weights)
            for one, y, got in zip(made, ys, gots, strict=True)
        ]
        for one, (out, sums), batch in zip(made, results, batches, strict=True):
            one.launch.wait()
            assert_same(out, combined(batch, one.local_experts, host_of=dict(enumerate(range(4)))))
            assert_same(sums, numpy.where(batch.ids >= 0, batch.weights, 0))


def cast(x, scale_format):
    groups = x.astype("float32").reshape(len(x), x.shape[1] // 128, 128)
    largest = numpy.maximum(abs(groups).max(2), numpy.float32(1e-4))
    scales, factors = largest / numpy.float32(448), numpy.float32(448) / largest
    if scale_format != "float32":
        scales = numpy.exp2(numpy.ceil(numpy.log2(scales.astype("float64")))).astype("float32")
        factors = 1 / scales
    data = (groups * factors[..., None]).clip(-448, 448).astype(FP8).reshape(x.shape)
    return data, (scales.view("uint32") >> 23).astype("uint8").view("int32") if scale_format == "ue8m0" else scales


@pytest.mark.parametrize("scale_format", ["float32", "power_of_two", "ue8m0", "given"])
@pytest.mark.usefixtures("like_a_gpu")
def test_fp8_rows_come_with_their_scales(teams, random, scale_format):
    with exchanges(teams, hidden=1536, dtype="float16" if scale_format == "ue8m0" else "bfloat16") as made:
        batches = [draw(random, one, 5) for one in made]
        batches[0].x[0, :128] = 0
        batches[1].x[:, 1::2] *= 2**-12  # these become fp8's subnormals
        data, scales = zip(*(cast(one.x, scale_format.replace("given", "float32")) for one in batches), strict=True)
        for options in ({}, {"compact": True}, {"scales_in_columns": True}):
            if scale_format == "given":
                given = [
                    [give(made[0], one) for one in row]
                    for row in zip(data, (b.ids for b in batches), scales, strict=True)
                ]
                gots = [one.dispatch(x, ids, scales=s, **options) for one, (x, ids, s) in zip(made, given, strict=True)]
            else:
                gots = dispatch_all(made, batches, fp8=True, scale_format=scale_format, **options)
            for one, got in zip(made, gots, strict=True):
                got.launch.wait()
                assert got.scales.strides[-2 if "scales_in_columns" in options else -1] == 4
                for number, rows in enumerate(by_expert(got), one.team.rank * one.local_experts):
                    assert_same(fetch(got.tokens)[rows], rows_of(data, senders(batches, number)))
                    assert_same(fetch(got.scales)[rows], rows_of(scales, senders(batches, number)))


def test_a_result_says_where_each_row_came_from(teams, random):
    with exchanges(teams) as made:
        batches = [draw(random, one, 6) for one in made]
        for one, got in zip(made, layer(made, batches, compact=True), strict=True):
            first = one.team.rank * one.local_experts
            pairs = [senders(batches, first + index) for index in range(one.local_experts)]
            assert got.sizes == fetch(got.counts).tolist() == list(map(len, pairs))
            assert fetch(got.sources).tolist() == [token for _, token in itertools.chain(*pairs)]
            for ranges, own in zip(fetch(got.ranges), pairs, strict=True):
                ranks = [rank for rank, _ in own]
                assert ranges.tolist() == [[ranks.count(r), sum(rank < r for rank in ranks)] for r in range(4)]
            arrivals = sorted(set(itertools.chain(*pairs)))
            assert fetch(got.from_ranks).tolist() == [sum(rank == r for rank, _ in arrivals) for r in range(4)]
            ids = rows_of([batch.ids.astype("int32") for batch in batches], arrivals) - first
            assert_same(got.expert_ids, numpy.where((ids >= 0) & (ids < one.local_experts), ids, -1))
            rows, tokens = fetch(got.rows), fetch(got.tokens)
            for arrival, choice in zip(*(rows >= 0).nonzero(), strict=True):
                assert_same(tokens[rows[arrival, choice]], batches[arrivals[arrival][0]].x[arrivals[arrival][1]])


@pytest.mark.parametrize("keywords", [{}, {"mask": True}, {"sum_order": "host"}], ids=["plain", "mask", "by_host"])
@pytest.mark.usefixtures("like_a_gpu")
def test_by_rank_gives_one_row_for_each_token_and_brings_its_weights_back(teams, random, keywords):
    with exchanges(teams, **keywords) as made:
        batches = [draw(random, one) for one in made]
        batches = [one._replace(x=random.integers(-8, 8, one.x.shape).astype(one.x.dtype)) for one in batches]
        given = [[give(made[0], array) for array in batch] for batch in batches]
        for capacity in (None, 30):
            gots = [
                one.dispatch(x, ids, weights=weights, by_rank=True, capacity=capacity)
                for one, (x, ids, weights) in zip(made, given, strict=True)
            ]
            for one, got in zip(made, gots, strict=True):
                got.launch.wait()
                owned = [batch.ids // one.local_experts == one.team.rank for batch in batches]
                pairs = [(rank, token) for rank in range(4) for token in owned[rank].any(1).nonzero()[0]]
                assert len(got.tokens) == (capacity or len(pairs))
                assert_same(fetch(got.tokens)[: len(pairs)], rows_of([batch.x for batch in batches], pairs))
                weights = [numpy.where(own, batch.weights, 0) for own, batch in zip(owned, batches, strict=True)]
                assert_same(fetch(got.weights)[: len(pairs)], rows_of(weights, pairs))
                assert (fetch(got.expert_ids)[len(pairs) :] == -1).all()
            results = [
                one.combine(got.tokens, got, extras=got.weights, add=[x, x])
                for one, got, (x, *_) in zip(made, gots, given, strict=True)
            ]
            made[-1].launch.wait()
            by_themselves = [one.combine(None, got, extras=got.weights) for one, got in zip(made, gots, strict=True)]
            for one, (out, sums), only, batch in zip(made, results, by_themselves, batches, strict=True):
                one.launch.wait()
                ranks = numpy.array([len(set(ids[ids >= 0] // one.local_experts)) for ids in batch.ids])
                assert_same(out, (batch.x.astype("float32") * (2 + ranks[:, None])).astype(batch.x.dtype))
                assert_same(sums, numpy.where(batch.ids >= 0, batch.weights, 0))
                assert_same(only, fetch(sums))


def test_a_result_outlasts_the_next_dispatch_and_a_compact_one_outlasts_all(teams, random):
    with exchanges(teams) as made:
        early, first, second = ([draw(random, one) for one in made] for _ in range(3))
        kept = dispatch_all(made, early, compact=True)
        given = [[give(made[0], array) for array in batch[:2]] for batch in (*first, *second)]
        sent = [one.dispatch(*arrays, split=True) for one, arrays in zip(made * 2, given, strict=True)]
        gots = [one.receive() for one in reversed(sent)][::-1]
        for batches, results in ((second, gots[4:]), (first, gots[:4]), (early, kept)):
            ys = [run_experts(one, got, batches) for one, got in zip(made, results, strict=True)]
            weights = [give(made[0], batch.weights) for batch in batches]
            outs = [one.combine(*arguments) for one, *arguments in zip(made, ys, results, weights, strict=True)]
            for one, out, batch in zip(made, outs, batches, strict=True):
                one.launch.wait()
                assert_same(out, combined(batch, one.local_experts))


def test_a_split_call_ends_before_any_other_rank_has_made_it(teams, random):
    with exchanges(teams) as made:
        batches, sent = [draw(random, one, 4) for one in made], []
        for one, batch in zip(made, batches, strict=True):
            sent.append(one.dispatch(give(one, batch.x), give(one, batch.ids), split=True))
            sent[-1].launch.wait(10)
        for one, got in zip(made, [pending.receive() for pending in sent], strict=True):
            got.launch.wait()
            run_experts(one, got, batches)


def test_exchanges_of_different_sizes_share_an_arena(teams, random):
    nbytes = moe.staging_bytes(4, **SIZES | {"hidden": 256})
    arenas = [moe.Arena(team, nbytes) for team in teams]
    with exchanges(arenas) as small, exchanges(arenas, hidden=256, top_k=2) as wide:
        for made in (small, wide, wide, small):
            layer(made, [draw(random, one) for one in made])
    for arena in arenas:
        arena.close()


def test_each_subteam_has_an_exchange_of_its_own(teams, random):
    halves = [team.split(team.rank % 2, -team.rank) for team in teams]
    for ranks in ((2, 0), (3, 1)):
        with exchanges([halves[rank] for rank in ranks]) as made:
            layer(made, [draw(random, one) for one in made])
    for half in halves:
        half.close()


@pytest.mark.thorough
@pytest.mark.parametrize("keywords", [{}, {"mask": True}], ids=["plain", "mask"])
def test_forty_ranks_on_hosts_of_unequal_size(random, keywords):
    with alone([range(8), range(8, 11), range(11, 32), range(32, 40)], 40, experts=80, top_k=8, **keywords) as made:
        for compact in (False, True):
            layer(made, [draw(random, one) for one in made], compact=compact)


def test_one_sm_is_enough_and_waits_are_counted(teams, random):
    with exchanges(teams, sms=1) as made:
        layer(made, batches := [draw(random, one) for one in made])
        waits = [give(one, numpy.zeros(4, "int64")) for one in made]
        given = [(give(one, batch.x), give(one, batch.ids)) for one, batch in zip(made, batches, strict=True)]
        gots = [one.dispatch(*arrays, waits=own) for one, arrays, own in zip(made[:3], given, waits, strict=False)]
        with pytest.raises(TimeoutError):
            gots[0].launch.wait(0.2)
        made[3].dispatch(*given[3]).launch.wait()
        gots[0].launch.wait()
        assert fetch(waits[0]).argmax() == 3
        assert fetch(waits[0])[3] > 1e8


def test_host_arrays_and_buffers_serve_on_either_executor(random):
    with local(1) as (team,), moe.Exchange(team, **SIZES) as exchange:
        batch = draw(random, exchange, 5)
        for compact in (False, True):
            got = exchange.dispatch(batch.x, batch.ids, compact=compact)
            assert isinstance(got.tokens, numpy.ndarray)
            out = exchange.combine(fetch(run_experts(exchange, got, [batch])), got, batch.weights)
            assert isinstance(out, numpy.ndarray)
            assert_same(out, combined(batch, 12))
        buffers = Batch(*(team.device.alloc(array.shape, array.dtype) for array in batch))
        for buffer, array in zip(buffers, batch, strict=True):
            buffer.write(array)
        got = exchange.dispatch(buffers.x, buffers.ids)
        got.launch.wait()
        exchange.combine(run_experts(exchange, got, [batch]), got, buffers.weights, out=buffers.x)
        assert_same(buffers.x.read(), combined(batch, 12))


def test_the_memory_is_as_the_manual_says(teams, route):
    def lines(nbytes):
        return -(-nbytes // 128) * 128

    ranks, local_experts, (_, hidden, top_k, tokens) = 4, 3, SIZES.values()
    manifest, cell = lines(48 + 4 * local_experts + 8 * tokens * (top_k + 1)), lines(2 * hidden + 4 * top_k)
    smallest = min(list(hosts_of(route).values()).count(host) for host in hosts_of(route).values())
    plain = 2 * ranks * manifest + tokens * max(top_k * cell, -(-ranks // smallest) * lines(2 * hidden))
    masked = ranks * (2 * manifest + tokens * min(top_k, local_experts) * cell)
    for slot, mask in ((plain, False), (masked, True)):
        assert moe.staging_bytes(ranks, **SIZES, mask=mask, ranks_per_host=smallest) == 2 * slot
        with exchanges(teams, mask=mask, output_rows=5) as made:
            assert made[0].arena.nbytes == 2 * slot + 4 * 5 * hidden + (32 << 20) * (route != "p2p")
