"""The buffer as engines call it, beside the reference that DeepSeek wrote for its own tests."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from gpunetio_core.tests.torch_backend.ranks import on_ranks

import gpunetio

from .support import (
    DEEPSEEK,
    EXPERTS,
    HIDDEN,
    TOP_K,
    assert_equal,
    buffer_on_gloo,
    deepseeks_reference,
    draw,
    routed,
    there,
    where,
)

pytestmark = pytest.mark.slow

LOCAL = EXPERTS // 2


@pytest.fixture
def reference(missing_tool):
    if not DEEPSEEK.exists():
        missing_tool("make tools")


@pytest.mark.usefixtures("reference")
@on_ranks(joins=False)
def test_the_normal_calls_match_deepseeks_reference():
    refs = deepseeks_reference()
    with buffer_on_gloo() as buffer:
        handles = []
        # The last makes one rank, and so all, outgrow their first exchange.
        for seed, tokens in enumerate([(9, 5), (0, 7), (3, 150)]):
            x, ids, weights = draw(tokens[buffer.rank], seed)
            rows, local_ids, all_weights, origins, from_ranks = refs.dispatch(x, ids, weights, 150, EXPERTS)
            given = dict(zip(("x", "topk_idx", "topk_weights"), there(x, ids, weights), strict=True))
            results = buffer.dispatch(
                **given, **routed(buffer, given["topk_idx"]), expert_alignment=4, async_finish=True
            )
            with results[-1]:
                got, got_ids, got_weights, counts, handle, _ = results
            assert_equal(got, rows)
            assert_equal(got_ids, local_ids)
            assert_equal(got_weights, all_weights * (local_ids >= 0))
            assert counts == [-(-int((local_ids == expert).sum()) // 4) * 4 for expert in range(LOCAL)]
            assert_equal(handle[0][:, buffer.rank], from_ranks.cumsum(0, dtype=torch.int32))
            assert_equal(handle[3], origins % 150)
            handles.append((handle, x, ids, weights, rows, origins, local_ids, got_weights))

        for handle, x, ids, weights, rows, origins, local_ids, got_weights in handles:
            assert_equal(buffer.dispatch(*there(-x), handle=handle)[0], -rows)
            made = refs.generate_pre_combine_data(origins, 150, TOP_K, HIDDEN) * (local_ids >= 0)[..., None]
            own = refs.generate_pre_combine_data(150 * buffer.rank + torch.arange(len(x)), 150, TOP_K, HIDDEN)
            out, sums, _ = buffer.combine(
                *there(refs.ordered_accumulate(made)), handle, got_weights, tuple(there(x, x))
            )
            assert_equal(sums, weights * (ids >= 0))
            if len(x):
                expected = refs.combine(own * (ids >= 0)[..., None], ids, 1, 2, EXPERTS, (x, x), True, False)
                torch.testing.assert_close(
                    out.cpu(), expected, rtol=2**-7, atol=1e-6
                )  # it adds the ranks in another order


@pytest.mark.usefixtures("reference")
@on_ranks(joins=False)
def test_fp8_a_routing_with_no_ids_and_the_form_with_no_wait():
    with buffer_on_gloo() as buffer:
        x, ids, weights = draw(6, 1)
        data, scales = x.to(torch.float8_e4m3fn), torch.rand(HIDDEN // 128, 6).T
        (rows, row_scales), local_ids, *_ = deepseeks_reference().dispatch(
            (data.view(torch.uint8), scales), ids, weights, 6, EXPERTS
        )
        pair, (ids,) = tuple(there(data, scales)), there(ids)
        (got, got_scales), got_ids, got_weights, counts, *_ = buffer.dispatch(pair, **routed(buffer, ids))
        assert_equal(got.view(torch.uint8), rows)
        assert_equal(got_scales, row_scales)
        assert (got_ids, got_weights, counts) == (None, None, [int((local_ids == e).sum()) for e in range(LOCAL)])

        (got, _), got_ids, _, counts, *_ = buffer.dispatch(
            pair, **routed(buffer, ids), topk_idx=ids, num_worst_tokens=300
        )
        assert (len(got), counts) == (300, [])
        assert_equal(got[: len(rows)].view(torch.uint8), rows)
        assert_equal(got_ids, torch.cat([local_ids, torch.full((300 - len(rows), TOP_K), -1)]))


def low_latency_layer(buffer, seed, present=(0, 1), hook=False, zero_copy=False, **cast):
    batches = [draw(4 + rank, seed, rank) for rank in range(2)]
    x, ids, weights = there(*batches[buffer.rank])
    totals = torch.ones(LOCAL, dtype=torch.int32, device=where())
    got, counts, handle, event, receive = buffer.low_latency_dispatch(
        x, ids, 8, EXPERTS, totals, async_finish=not hook, return_recv_hook=hook, **{"use_fp8": False} | cast
    )
    receive() if hook else event.current_stream_wait()
    if cast:
        data, scales = got
        assert scales.stride()[1:] == (1, 16)
        if cast.get("use_ue8m0"):
            scales = (scales.flatten().view(torch.uint8).int() << 23).view(torch.float32).view(LOCAL, 16, -1)
        got = (data.float() * scales.repeat_interleave(128, 2)).bfloat16()
    tolerance = {"rtol": 2**-4 + 2**-7, "atol": 1e-4} if cast else {"rtol": 0, "atol": 0}
    assert handle[2:] == (8, HIDDEN, EXPERTS)
    assert_equal(totals, counts + 1)
    for expert in range(LOCAL):
        for rank, (theirs, their_ids, _) in enumerate(batches):
            tokens = (their_ids == expert + LOCAL * buffer.rank).any(1).nonzero()[:, 0][: 8 * (rank in present)]
            first, count = divmod(int(handle[1][expert, rank]), 2**32)
            assert handle[0][expert, first : first + count].tolist() == tokens.tolist()
            torch.testing.assert_close(got[expert, first : first + count].cpu(), theirs[tokens], **tolerance)

    if zero_copy:
        buffer.get_next_low_latency_combine_buffer(handle).copy_(got)
        got = torch.zeros_like(got)
    ids[0, 0] = -1  # dropped since the dispatch
    out = torch.empty_like(x)
    result, _, receive = buffer.low_latency_combine(
        got, ids, weights, handle, zero_copy=zero_copy, return_recv_hook=hook, out=out
    )
    assert (result is out, receive is not None) == (True, hook)
    if hook:
        receive()
    counted = torch.isin(ids // LOCAL, torch.tensor(present, device=where()))
    expected = (x.float() * (weights * counted).sum(1, keepdim=True)).bfloat16()
    torch.testing.assert_close(out, expected, rtol=tolerance["rtol"] + 2**-7, atol=1e-3)


@on_ranks(joins=False)
def test_the_low_latency_calls_in_each_form():
    with buffer_on_gloo(8) as buffer:
        casts = [{}, {"use_fp8": True}, {"use_fp8": True, "round_scale": True, "use_ue8m0": True}]
        for seed in range(12):
            low_latency_layer(buffer, seed, hook=bool(seed & 1), zero_copy=bool(seed & 2), **casts[seed % 3])
        buffer.clean_low_latency_buffer(8, HIDDEN, EXPERTS)


@on_ranks(joins=False)
def test_a_rank_that_misses_the_first_call_is_masked_and_taken_back_as_vllm_does_it():
    def masks():
        buffer.low_latency_query_mask_buffer(status := torch.full((2,), 7, dtype=torch.int32, device=where()))
        return status.tolist()

    with buffer_on_gloo(8, enable_shrink=True) as buffer:
        if buffer.rank == 0:
            usual, buffer.team.deadline = buffer.team.deadline, 1
            low_latency_layer(buffer, 0, present=[0])
            assert masks() == [0, 1]
            buffer.team.deadline = usual
        dist.barrier()
        buffer.get_local_buffer_tensor(dtype=torch.int8, use_rdma_buffer=True).zero_()
        buffer.low_latency_clean_mask_buffer()
        assert masks() == [0, 0]
        low_latency_layer(buffer, 1)
        if buffer.rank == 0:
            buffer.low_latency_update_mask_buffer(1, True)
            low_latency_layer(buffer, 2, present=[0], hook=True)
        dist.barrier()
        buffer.low_latency_update_mask_buffer(1, False)
        low_latency_layer(buffer, 3)


@on_ranks(joins=False)
def test_it_says_what_it_is_and_what_it_lacks():
    import deep_ep
    from deep_ep.utils import EventHandle, EventOverlap

    assert "not DeepSeek's" in deep_ep.__doc__
    assert (EventHandle, EventOverlap) == (deep_ep.EventHandle, deep_ep.EventOverlap)
    with pytest.raises(AttributeError, match="ElasticBuffer is of DeepEP V2"):
        deep_ep.ElasticBuffer()
    with pytest.raises(ImportError, match="ElasticBuffer"):
        from deep_ep import ElasticBuffer  # noqa: F401
    with buffer_on_gloo(8) as buffer:
        x, ids, weights = there(*draw(4, 0))
        refusals = [
            (
                NotImplementedError,
                "lacks use_nvfp4",
                lambda: buffer.low_latency_dispatch(x, ids, 8, EXPERTS, use_nvfp4=True),
            ),
            (
                NotImplementedError,
                "lacks overlap",
                lambda: buffer.low_latency_combine(x, ids, weights, (), overlap=True),
            ),
            (TypeError, "the very one", lambda: buffer.low_latency_combine(x, ids, weights, (1, 2, 3, 4, 5))),
            (gpunetio.UsageError, "need an arena of", lambda: buffer.low_latency_dispatch(x, ids, 800, EXPERTS)),
            (gpunetio.UsageError, "enable_shrink", buffer.low_latency_clean_mask_buffer),
            (TypeError, "get_dispatch_layout", lambda: buffer.dispatch(x)),
            (TypeError, "one that dispatch", lambda: buffer.combine(x, None)),
            (
                gpunetio.TeamError,
                "out of range",
                lambda: buffer.dispatch(x, topk_idx=ids + 9, **routed(buffer, ids + 9)),
            ),
        ]
        for error, words, call in refusals:
            with pytest.raises(error, match=words):
                call()
        low_latency_layer(buffer, 0)


def test_it_is_a_distribution_of_its_own(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=Path(__file__).parents[1], check=True, capture_output=True)
    (wheel,) = tmp_path.glob("gpunetio_deep_ep-*.whl")
    assert {"deep_ep/__init__.py", "deep_ep/utils/__init__.py"} <= set(zipfile.ZipFile(wheel).namelist())
