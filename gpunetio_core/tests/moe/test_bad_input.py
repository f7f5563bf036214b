"""A call that is wrong on one rank fails on all, names the cause, writes nothing, and leaves the exchange working."""

import numpy
import pytest
from gpunetio_core.tests.team.support import local

import gpunetio
from gpunetio import moe

from .support import SIZES, alone, dispatch_all, draw, exchanges, failure, fetch, give, layer, run_experts


@pytest.fixture(scope="module", params=["p2p", "hosts"])
def route(request):
    return request.param


@pytest.fixture
def made(teams, random):
    with exchanges(teams) as ranks:
        yield ranks
        layer(ranks, [draw(random, one) for one in ranks])
    for team in teams:
        team.check()


def assert_all_name(launches, words, rank):
    for launch in launches:
        error = failure(launch)
        assert words in str(error)
        assert (error.ranks, error.is_loss) == ((rank,), False)


@pytest.mark.parametrize(("bad", "dtype"), [(12, "int32"), (-2, "int32"), (2**32 + 1, "int64"), (-(2**63), "int64")])
def test_an_id_out_of_range(made, random, bad, dtype):
    batches = [draw(random, one, 7) for one in made]
    earlier = layer(made, batches)
    layer(made, batches)  # the next dispatch has the first one's memory
    before = [fetch(got.tokens).tobytes() for got in earlier]
    batches[2] = batches[2]._replace(ids=batches[2].ids.astype(dtype))
    batches[2].ids[5, 1] = bad
    gots = dispatch_all(made, [batch._replace(x=-batch.x) for batch in batches])
    assert_all_name((got.launch for got in gots), f"rank 2 is out of range: {bad}.", 2)
    assert [fetch(got.tokens).tobytes() for got in gots] == before
    assert not any(fetch(got.counts).any() for got in gots)
    outs = [one.combine(got.tokens, got) for one, got in zip(made, gots, strict=True)]
    for one, out in zip(made, outs, strict=True):
        assert "out of range" in str(failure(one.launch))
        assert numpy.isnan(fetch(out).astype("float32")).all()


def test_a_compact_dispatch_raises_where_its_result_is_first_used(made, random):
    batches = [draw(random, one, 2) for one in made]
    batches[0].ids[0, 0] = 99
    for got in dispatch_all(made, batches, compact=True):
        with pytest.raises(gpunetio.TeamError, match="out of range: 99"):
            len(got.tokens)


@pytest.mark.parametrize(
    ("change", "error", "own_words", "their_words"),
    [
        (lambda x, ids: (x.repeat(2, 0), ids.repeat(2, 0)), gpunetio.UsageError, "x has 8 tokens", "on rank 1: 8"),
        (lambda x, ids: (x[:, :64].copy(), ids), gpunetio.UsageError, r"shape \[tokens, 128\]", "wrong shape or type"),
        (lambda x, ids: (x, ids[:3]), gpunetio.UsageError, r"expert_ids must have the shape \[4, 3\]", "wrong shape"),
        (lambda x, ids: (x.view("float16"), ids), TypeError, "must hold bfloat16, not float16", "wrong shape or type"),
        (lambda x, ids: (x, ids.astype("float32")), TypeError, "int64 or int32, not float32", "wrong shape or type"),
        (lambda x, ids: (x, ids.T.copy().T), gpunetio.UsageError, "expert_ids cannot be used.*contiguous", "wrong"),
        (lambda x, ids: (x.repeat(2, 0).ravel()[4:516].reshape(4, 128), ids), gpunetio.UsageError, "16 bytes", "wrong"),
        (lambda x, ids: (x, [[0, 1, 2]] * 4), TypeError, "expert_ids must be an array", "wrong shape or type"),
        (lambda x, ids: (None, ids), TypeError, "x must be an array", "wrong shape or type"),
    ],
    ids=["tokens", "hidden", "ids", "type", "id_type", "strided", "misaligned", "list", "none"],
)
def test_arguments_that_python_refuses(made, random, change, error, own_words, their_words):
    batches = [draw(random, one, 4) for one in made]
    layer(made, batches)  # the same sizes have passed before
    given = [(give(one, batch.x), give(one, batch.ids)) for one, batch in zip(made, batches, strict=True)]
    x, ids = given[1]
    changed = change(x.view("uint16"), ids)
    changed = [one.view(x.dtype) if getattr(one, "dtype", None) == "uint16" else one for one in changed]
    gots = [made[rank].dispatch(*given[rank]) for rank in (0, 2)]
    with pytest.raises(error, match=own_words):
        made[1].dispatch(*changed)
    gots.append(made[3].dispatch(*given[3]))
    assert_all_name((got.launch for got in gots), their_words, 1)


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"capacity": 9}, "goes with compact"),
        ({"compact": True, "capacity": -1}, "capacity must be 0 to"),
        ({"fp8": True, "scale_format": "e8m0"}, "ue8m0"),
        ({"fp8": True, "scale_format": "ue8m0"}, "multiple of 512"),
        ({"scale_format": "power_of_two"}, "fp8=True"),
        ({"scales_in_columns": True}, "goes with fp8"),
    ],
)
def test_options_that_do_not_go_together(made, random, keywords, words):
    for one in made:
        with pytest.raises(gpunetio.UsageError, match=words):
            dispatch_all([one], [draw(random, one)] * 4, **keywords)


def test_a_combine_with_a_stale_result_or_the_wrong_rows(made, random):
    batches = [draw(random, one, 3) for one in made]
    stale, _, fresh = (dispatch_all(made, batches) for _ in range(3))
    weights = give(made[0], batches[0].weights)
    wrong = [
        ((stale[3].tokens, stale[3], weights), gpunetio.UsageError, "stale", "stale result"),
        ((fresh[3].tokens[0], fresh[3], weights), gpunetio.UsageError, r"shape \[3, 28, 128\]", "wrong shape"),
        ((fresh[3].tokens, fresh[3], weights[:2]), gpunetio.UsageError, "weights must have", "wrong shape"),
        ((fresh[3].tokens, fresh[2], weights), gpunetio.UsageError, "another team or rank", "wrong shape"),
        ((fresh[3].tokens, None, weights), TypeError, "takes what dispatch", "wrong shape"),
    ]
    for arguments, error, own_words, their_words in wrong:
        outs = [one.combine(got.tokens, got, weights) for one, got in zip(made[:3], fresh, strict=False)]
        with pytest.raises(error, match=own_words):
            made[3].combine(*arguments)
        assert_all_name((one.launch for one in made[:3]), their_words, 3)
        assert all(numpy.isnan(fetch(out).astype("float32")).all() for out in outs)


def test_ranks_that_make_different_calls(made, random):
    batches = [draw(random, one, 3) for one in made]
    first, second = dispatch_all(made, batches), dispatch_all(made, batches)
    for one, got in zip(made, [*first[:3], second[3]], strict=True):
        one.combine(got.tokens, got)
    assert_all_name((one.launch for one in made[:3]), "result of another dispatch", 3)
    assert failure(made[3].launch).ranks == (0, 1, 2)

    for odd in (
        lambda: made[3].combine(second[3].tokens, second[3]),
        lambda: dispatch_all(made[3:], batches, fp8=True),
    ):
        gots = dispatch_all(made[:3], batches)
        odd()
        assert_all_name((got.launch for got in gots), "differs from that on rank 3", 3)
        assert failure(made[3].launch).ranks == (0, 1, 2)


def test_more_rows_than_the_capacity(made, random):
    batches = [draw(random, one, 3)._replace(ids=numpy.zeros((3, 3), "int32")) for one in made]
    gots = dispatch_all(made, batches, compact=True, capacity=11)
    assert_all_name([gots[0].launch], "12 rows, which is over its capacity", 0)
    for one, got in zip(made, gots, strict=True):
        one.combine(got.tokens, got)
    assert_all_name((one.launch for one in made[1:]), "had failed on rank 0", 0)
    for one, got in zip(made, dispatch_all(made, batches, compact=True, capacity=12), strict=True):
        got.launch.wait()
        run_experts(one, got, batches)


def test_a_failure_that_nobody_collected_is_raised_once(made, random):
    batches = [draw(random, one, 1) for one in made]
    batches[0].ids[0, 0] = 12
    for got in dispatch_all(made, batches):
        while not got.launch.done():
            pass
    with pytest.raises(gpunetio.TeamError, match="out of range"):
        made[0].team.check()
    for one in made[1:]:
        with pytest.raises(gpunetio.TeamError, match="out of range"):
            dispatch_all([one], batches)
    (got,) = dispatch_all(made[:1], [draw(random, made[0])])
    assert "raised an earlier failure on ranks 1, 2, 3" in str(failure(got.launch))


@pytest.mark.parametrize("other", [{"hidden": 256}, {"max_tokens": 8}, {"dtype": "float16"}, {"mask": True}])
def test_ranks_that_disagree_on_the_sizes_all_raise(random, other):
    with local(2) as teams:
        first = moe.Exchange(teams[0], **SIZES)
        for use in (
            lambda: moe.Exchange(teams[1], **SIZES | other),
            lambda: dispatch_all([first], [draw(random, first)]),
        ):
            with pytest.raises(gpunetio.TeamError, match=next(iter(other))):
                use()


def test_exchanges_on_an_arena_that_disagree_fail_their_call(teams, random):
    arenas = [moe.Arena(team, 1 << 20) for team in teams]
    with pytest.raises(gpunetio.UsageError, match="need an arena of"):
        moe.Exchange(arenas[0], **SIZES | {"max_tokens": 700})
    made = [moe.Exchange(arena, **SIZES | {"max_tokens": 7 + 9 * (rank == 1)}) for rank, arena in enumerate(arenas)]
    for got in dispatch_all(made, [draw(random, one) for one in made]):
        assert "differs" in str(failure(got.launch))


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"experts": 13}, gpunetio.UsageError, "do not divide among 4 ranks"),
        ({"experts": 4096}, gpunetio.UsageError, "experts must be 1 to 2,048"),
        ({"hidden": 100}, gpunetio.UsageError, "multiple of 8"),
        ({"top_k": 33}, gpunetio.UsageError, "top_k must be 1 to 32"),
        ({"max_tokens": 0}, gpunetio.UsageError, "max_tokens must be 1 to 65,536"),
        ({"max_tokens": 1.5}, TypeError, "max_tokens"),
        ({"dtype": "float32"}, TypeError, "bfloat16 or float16"),
        ({"sms": 0}, gpunetio.UsageError, "sms must be"),
        ({"sum_order": "node"}, gpunetio.UsageError, "sum_order"),
    ],
)
def test_sizes_that_no_exchange_takes(teams, change, error, words):
    with pytest.raises(error, match=words):
        moe.Exchange(teams[0], **SIZES | change)


def test_a_closed_exchange_says_so_and_its_results_stay(random):
    with alone(ranks=2) as made:
        batches = [draw(random, one) for one in made]
        gots = layer(made, batches)
        made[0].close()
        run_experts(made[0], gots[0], batches)
        with pytest.raises(gpunetio.UsageError, match="closed"):
            dispatch_all(made[:1], batches)
