"""Tests that PyTorch and torchft ship in their wheels."""

import importlib.util
import sys
from pathlib import Path

import pytest

from . import pytorch_suite

pytestmark = pytest.mark.slow

QUICK = """
    all_gather_coalesced_with_empty all_gather_object_subgroup all_reduce_coalesced_group_max
    all_to_all_single_unequal_split_complex batch_isend_irecv_gloo_tags reduce_group_product scatter_checks
    send_recv_any_source_autograd_profiler send_recv_torch_profiler destroy_group DistributedDataParallelCPU
    accumulate_gradients_no_sync_allreduce_with_then_hook
"""
GLOO_S_WORDS = "It expects the words of gloo's own errors, and before torch 2.14 PyTorch refuses any other backend."
# docs/torch.md lists these too.
PECULIAR_TO_GLOO = {
    "test_sparse_all_reduce_sum": "Sparse tensors are refused.",
    "test_sparse_all_reduce_sum_cuda": "Sparse tensors are refused.",
    "test_monitored_barrier_failure_order": GLOO_S_WORDS,
    "test_monitored_barrier_wait_all_ranks": GLOO_S_WORDS,
    "test_monitored_barrier_gloo": GLOO_S_WORDS,
    "test_monitored_barrier_gloo_subgroup": GLOO_S_WORDS,
    "test_monitored_barrier_gloo_rank_0_timeout": GLOO_S_WORDS,
}


@pytest.fixture(autouse=True)
def tools(missing_tool):
    if not all(map(importlib.util.find_spec, ["expecttest", "parameterized", "torchft"])):
        missing_tool("pip install expecttest parameterized torchft 'opentelemetry-exporter-otlp-proto-http==1.39.*'")


@pytest.fixture(scope="module")
def ranks():
    processes = pytorch_suite.start()
    yield processes
    processes.end()


@pytest.mark.parametrize("name", QUICK.split())
def test_a_part_of_pytorch_s_suite(ranks, name):
    assert pytorch_suite.outcome(ranks, f"test_{name}", "gpunetio") == "passed"


@pytest.mark.thorough
@pytest.mark.timeout(3600)
def test_all_of_pytorch_s_suite_that_gloo_passes():
    gloos, ours = (dict(pytorch_suite.outcomes(backend)) for backend in ("gloo", "gpunetio"))
    print(*(f"{sum(one == 'passed' for one in side.values())} passed" for side in (gloos, ours)), sep=" on gloo; ")
    expected = {name for name, outcome in gloos.items() if outcome == "passed"}
    assert len(expected) > 100
    assert {name: ours[name] for name in expected - PECULIAR_TO_GLOO.keys() if ours[name] != "passed"} == {}
    assert [name for name in expected & PECULIAR_TO_GLOO.keys() if ours[name] == "passed"] == []
    assert {name: outcome for name, outcome in ours.items() if name not in gloos and "failed" in outcome} == {}


def test_torchft(launch):
    printed = launch(
        sys.executable, "-m", "pytest", "-p", "no:cacheprovider", Path(__file__).with_name("torchft_suite.py")
    )
    assert " passed" in printed
