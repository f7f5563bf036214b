"""Calls that differ, bad input, and ranks that are late or dead."""

import functools
import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import gpunetio.torch

from .ranks import SIZE, join, leave, on_ranks
from .support import assert_works, failure_of

pytestmark = pytest.mark.slow

LONG_TIMEOUT = 1000  # a test that sat it out would fail for want of an answer
SHORT_TIMEOUT = timedelta(seconds=4)  # half of it must outlast a stall of a busy host


def gather(x, root=0):
    dist.gather(x, [torch.empty_like(x) for _ in range(SIZE)] if dist.get_rank() == root else None, root)


def coalesced(*tensors):
    dist.group.WORLD.allreduce_coalesced(list(tensors)).wait()


# What most ranks do, and what the last does.
DIFFERENCES = {
    "size": (dist.all_reduce, lambda x: dist.all_reduce(x[:1])),
    "shape": (dist.all_reduce, lambda x: dist.all_reduce(x.view(-1))),
    "type": (dist.all_reduce, lambda x: dist.all_reduce(x.view(torch.int32))),
    "8-bit type": (dist.all_reduce, lambda x: dist.all_reduce(x.to(torch.float8_e4m3fn))),
    "operation": (dist.all_reduce, lambda x: dist.all_reduce(x, dist.ReduceOp.MAX)),
    "broadcast": (dist.all_reduce, lambda x: dist.broadcast(x, 0)),
    "reduce": (dist.all_reduce, lambda x: dist.reduce(x, 0)),
    "barrier": (dist.all_reduce, lambda x: dist.barrier()),
    "root": (lambda x: dist.reduce(x, 0), lambda x: dist.reduce(x, 1)),
    "gather's root": (gather, lambda x: gather(x, 1)),
    "gather's shape": (gather, lambda x: gather(x.view(-1))),
    "coalesced": (lambda x: coalesced(x[:1], x[1:]), lambda x: coalesced(x[:2], x[2:])),
    "a list's shapes": (
        lambda x: dist.all_gather(list(x), x[dist.get_rank()]),
        lambda x: dist.all_gather(list(x[:, :1]), x[0, :1]),
    ),
    "strided": (lambda x: dist.reduce(x[:, 0], 0), lambda x: dist.reduce(x[:2, 0], 0)),
    "counts": (
        lambda x: dist.all_to_all_single(x.clone(), x),
        lambda x: dist.all_to_all_single(x.clone(), x, [2, 0, 1]),
    ),
}


@on_ranks(timeout=LONG_TIMEOUT)
def test_ranks_that_differ_each_name_the_others_and_go_on(device):
    rank, odd = dist.get_rank(), SIZE - 1
    assert_works(device)
    for name, calls in DIFFERENCES.items():
        x = torch.ones(SIZE, 2, device=device)
        error = failure_of(lambda: calls[rank == odd](x))  # noqa: B023
        assert set(error.ranks) <= {0, 1} if rank == odd else error.ranks == (odd,), name
        assert str(error.ranks[0]) in str(error).partition(f"failed on rank {rank}.")[2], name
        assert x.tolist() == [[1] * 2] * SIZE, name
        if device == "cuda":
            resume()
        assert_works(device)


def resume():
    """Ranks hear of a failure on a GPU at different calls."""
    for _ in range(2):
        try:
            return dist.barrier()
        except dist.DistBackendError:
            pass
    raise AssertionError("A barrier did not put the ranks in step again.")


@on_ranks(timeout=LONG_TIMEOUT)
def test_a_subgroup_s_error_gives_global_ranks(device):
    group = dist.new_group([1, 2])
    if rank := dist.get_rank():
        error = failure_of(lambda: dist.all_reduce(torch.ones(rank, device=device), group=group), group)
        assert error.ranks == (3 - rank,)
        assert f"Rank {2 - rank} is global rank {3 - rank}" in str(error)


class Marked(torch.Tensor):
    pass


def resized(x, nbytes):
    x.untyped_storage().resize_(nbytes)
    return x


UNLIKE = {
    "class": lambda x: x.as_subclass(Marked),
    "type": lambda x: x.view(torch.float64),
    "shape": lambda x: x.view(-1),
    "strides": lambda x: x.T,
    "negation": torch._neg_view,
    "conjugation": torch.conj,
    "freed": lambda x: resized(x, 0),
    "shrunk": lambda x: resized(x, x.nbytes - 1),
    "alignment": lambda x: x.new_ones(5)[1:].view(2, 2),
    "place": lambda x: x.to("cpu" if x.is_cuda else "meta"),
    "layout": lambda x: x.to_sparse(),
    "no tensor": lambda x: None,
}


@on_ranks(timeout=LONG_TIMEOUT)
def test_a_team_repeats_only_a_like_call_and_takes_no_turn_for_another(device):
    team = gpunetio.torch.team(device=device)
    stream = torch.cuda.current_stream() if device == "cuda" else team.device.stream()

    def ones():
        return torch.ones(2, 2, dtype=torch.complex64, device=device)

    def assert_repeats():
        team.all_reduce(ones(), "sum", stream).wait()
        team.try_all_reduce(x := ones(), "sum", stream).wait()
        team.all_reduce(x, "sum", stream).wait()
        assert x.tolist() == [[SIZE**2] * 2] * 2

    def settle():
        while team.device._executor.launcher.poll():
            time.sleep(0.01)

    assert team.try_all_reduce(ones(), "sum", stream) is None
    assert_repeats()
    if dist.get_rank():
        for name, spoil in UNLIKE.items():
            assert team.try_all_reduce(spoil(ones()), "sum", stream) is None, name
        assert team.try_all_reduce(ones(), "avg", stream) is None
    assert_repeats()

    for refused in (lambda: team.try_all_reduce(ones(), "sum", "no stream"), lambda: team.all_reduce(ones().T)):
        if dist.get_rank():
            with pytest.raises(gpunetio.TeamError, match="failed on rank 0"):
                team.try_all_reduce(ones(), "sum", stream).wait()
        else:
            with pytest.raises((TypeError, ValueError), match=r"stream=|not contiguous"):
                refused()
            settle()
        assert_repeats()

    team.all_reduce(ones(), "sum", stream, tag=dist.get_rank())
    settle()
    assert team.try_all_reduce(ones(), "sum", stream) is None
    with pytest.raises(gpunetio.TeamError, match="differs"):
        team.check()
    assert_repeats()

    team.shrink()
    assert team.try_all_reduce(ones(), "sum", stream) is None
    assert_repeats()
    dist.barrier()
    team.close()
    with pytest.raises(gpunetio.UsageError, match="closed"):
        team.try_all_reduce(ones(), "sum", stream)


REFUSALS = [
    (TypeError, "no sparse_coo tensor", lambda x: dist.all_reduce(x.to_sparse())),
    (TypeError, "no nested tensor", lambda x: dist.all_reduce(torch.nested.nested_tensor([x, x[:1]]))),
    (TypeError, '"and" cannot take float32', lambda x: dist.all_reduce(x, dist.ReduceOp.BAND)),
    (TypeError, '"avg" cannot take bool', lambda x: dist.all_reduce(x.bool(), dist.ReduceOp.AVG)),
    (ValueError, "PREMUL_SUM", lambda x: dist.all_reduce(x.int(), dist._make_nccl_premul_sum(2.0))),
    (ValueError, "expanded", lambda x: dist.all_reduce(x[:1].expand(3))),
    (ValueError, "one item for each", lambda x: dist.all_gather([x], x)),
    (ValueError, "9 elements", lambda x: dist.all_gather_into_tensor(x.clone(), x)),
    (ValueError, "input_split_sizes", lambda x: dist.all_to_all_single(x.clone(), x, None, [1, 1, 2])),
    (ValueError, "on meta", lambda x: dist.all_to_all_single(x.to("meta"), x)),
    (ValueError, "no root rank 9", lambda x: dist.group.WORLD.broadcast(x, 9)),
    (TypeError, "one type", lambda x: coalesced(x, x.double())),
]


@on_ranks(timeout=LONG_TIMEOUT)
def test_a_call_that_one_rank_refuses_fails_on_the_others_and_all_go_on(device):
    x = torch.ones(SIZE, device=device)
    assert_works(device)
    for kind, words, call in REFUSALS:
        if dist.get_rank() == 1:
            with pytest.raises(kind, match=words):
                call(x)
        else:
            work = dist.all_reduce(x, async_op=True)
            with pytest.raises(dist.DistBackendError, match="failed on rank 1, whose own error"):
                work.wait(timedelta(seconds=LONG_TIMEOUT))
        assert_works(device)


@on_ranks
def test_what_is_unsupported_is_refused_by_name():
    with pytest.raises(ValueError, match="no pg_options, but got _Options"):
        dist.new_group(pg_options=dist.ProcessGroupGloo._Options())
    with pytest.raises(NotImplementedError, match=r"gpunetio\.torch\.shrink"):
        dist.shrink_group([(dist.get_rank() + 1) % SIZE])
    with pytest.raises(ValueError, match="A tag is 0 to"):
        dist.irecv(torch.ones(1), tag=-1)
    assert_works("cpu")


@on_ranks(timeout=LONG_TIMEOUT)
def test_a_send_that_differs_from_its_receive(device):
    if (rank := dist.get_rank()) < 2:
        work = (dist.isend, dist.irecv)[rank](torch.ones(3 + rank, device=device), 1 - rank)
        with pytest.raises(dist.DistBackendError, match=f"between rank {rank} and rank {1 - rank}"):
            work.wait(timedelta(seconds=LONG_TIMEOUT))
        if rank == 0:  # the other's going does not hide the cause
            assert dist.irecv(torch.ones(1, device=device), 1).get_future_result().wait()
            assert "differ in shape" in str(work.exception())


@on_ranks(timeout=LONG_TIMEOUT)
def test_a_work_and_its_futures_tell_the_outcome(device):
    good = dist.all_reduce(x := torch.ones(2, device=device), async_op=True)
    assert good.get_future().then(lambda done: done.value()[0] * 2).wait().tolist() == [2 * SIZE] * 2
    assert (good.get_future_result().wait(), good.is_completed(), good.exception()) == (0, True, None)
    assert good.result()[0] is x

    bad = dist.all_reduce(torch.ones(1 + (dist.get_rank() == 0), device=device), async_op=True)
    assert bad.get_future_result().wait() == int(torch._C._distributed_c10d.WorkResult.COMM_ERROR)
    assert not bad.is_success()
    assert isinstance(bad.exception(), dist.DistBackendError)
    with pytest.raises(dist.DistBackendError, match=r"all_reduce of \([12],\) float32 failed"):
        bad.wait()
    if device == "cpu":
        with pytest.raises(RuntimeError, match="differs from that on rank"):
            bad.get_future().wait()


@on_ranks(timeout=LONG_TIMEOUT)
def test_a_failure_that_nobody_saw_is_raised_by_destroying_the_group(device):
    dist.all_reduce(torch.ones(1 + (dist.get_rank() == 0), 2, device=device)[:, 0], async_op=True)
    with pytest.raises(dist.DistBackendError, match="An earlier call failed"):
        dist.destroy_process_group()
    dist.destroy_process_group()


@on_ranks(timeout=LONG_TIMEOUT)
def test_destroying_only_warns_of_a_rank_that_went_first(device):
    if dist.get_rank() == 0:
        dist.all_reduce(x := torch.ones(2, device=device), async_op=True)
        with pytest.warns(RuntimeWarning, match="The group lost rank"):
            dist.destroy_process_group()
        assert x.isnan().all()


@on_ranks(joins=False)
def test_a_rank_that_never_starts_is_named():
    join(60, "first")  # so that the others are not late for want of compiled kernels
    dist.destroy_process_group()
    if os.environ["RANK"] != "2":
        with pytest.raises(dist.DistBackendError, match="waited 2 s for rank 2 in vain") as caught:
            join(2)
        assert caught.value.ranks == (2,)


@on_ranks(timeout=LONG_TIMEOUT)
def test_a_late_rank_is_named_at_its_group_s_timeout(device):
    group, rank = dist.new_group(timeout=timedelta(seconds=10)), dist.get_rank()
    group.set_timeout(SHORT_TIMEOUT)
    if rank < 2:
        work = dist.all_reduce(x := torch.ones(2, device=device), group=group, async_op=True)
        with pytest.raises(dist.DistBackendError, match=r"timed out after 0\.01 s"):
            work.wait(timedelta(seconds=0.01))
        with pytest.raises(dist.DistBackendError, match="waited 4 s in vain for rank 2"):
            work.wait(timedelta(seconds=LONG_TIMEOUT))
        assert x.isnan().all()
    assert_works(device)
    store = dist.group.WORLD.get_group_store()
    if rank < 2:
        with pytest.raises(dist.DistBackendError, match="waited 3 s in vain for rank 2"):
            dist.group.WORLD.monitored_barrier(timedelta(seconds=3))
        store.set(f"{rank} gave up", "")
    else:
        with pytest.raises(dist.DistBackendError, match="No rank sent with the tag 4 in 4 s"):
            dist.recv(torch.ones(1, device=device), group=group, tag=4)
        store.wait(["0 gave up", "1 gave up"])
        with pytest.raises(dist.DistBackendError, match="came too late"):
            dist.barrier()
    assert_works(device)


@pytest.mark.parametrize("is_world", [True, False], ids=["world", "subgroup"])
@on_ranks(timeout=LONG_TIMEOUT)
def test_abort_ends_a_wait_on_every_rank(device, is_world):
    group = dist.group.WORLD if is_world else dist.new_group()
    assert_works(device, group)
    dist.barrier()
    x, rank = torch.ones(2, device=device), dist.get_rank()
    work = dist.irecv(x, 0, group) if rank == 2 else dist.all_reduce(x, group=group, async_op=True)
    aborting = threading.Timer(0.3, group.abort)
    if rank == 0:
        aborting.start()
    with pytest.raises(dist.DistBackendError, match="rank 0" if rank else "aborted"):
        work.wait(timedelta(seconds=LONG_TIMEOUT))
    if rank == 0:
        aborting.join()
        calls = dist.all_reduce, functools.partial(dist.send, dst=1), dist.recv, lambda _, group: dist.barrier(group)
        for call in calls:
            with pytest.raises(dist.DistBackendError, match="aborted or destroyed"):
                call(x, group=group)
    if not is_world:
        assert_works(device)


@on_ranks(timeout=LONG_TIMEOUT)
def test_destroying_lets_calls_end_but_waits_for_no_open_receive(device):
    x, never = torch.ones(300_000, device=device), torch.ones(1, device=device)
    dist.irecv(never, (dist.get_rank() + 1) % SIZE)
    time.sleep(0.2 * dist.get_rank())
    dist.all_reduce(x, async_op=True)
    dist.destroy_process_group()
    assert x.eq(SIZE).all()


@pytest.mark.parametrize("how", ["killed", "stopped"])
@on_ranks(timeout=LONG_TIMEOUT, loses=[1])
def test_the_living_name_a_dead_rank_and_shrink_the_world(device, how):
    model = torch.nn.Linear(4, 1, device=device)
    wrapped, rank, x = DistributedDataParallel(model), dist.get_rank(), torch.ones(4, device=device)
    apart = dist.new_group([0, 2])
    dist.barrier()
    if how == "stopped":
        dist.group.WORLD.set_timeout(timedelta(seconds=5))
    if rank == 1:
        leave() if how == "killed" else os.kill(os.getpid(), signal.SIGSTOP)
    with pytest.raises(RuntimeError, match="lost rank 1"):  # noqa: PT012 - a GPU's failure comes later
        wrapped(x).sum().backward()
        dist.barrier()
    assert failure_of(lambda: dist.all_reduce(x)).ranks == (1,)
    assert_works(device, apart)
    del wrapped

    dist.group.WORLD.set_timeout(timedelta(seconds=60))
    assert gpunetio.torch.shrink() is dist.group.WORLD
    assert (dist.get_rank(), dist.get_world_size()) == (rank // 2, 2)
    model.zero_grad()
    wrapped = DistributedDataParallel(model)
    wrapped(torch.full((4,), float(rank), device=device)).sum().backward()
    assert model.weight.grad.tolist() == [[1] * 4]
    assert_works(device, dist.new_group())


@on_ranks(timeout=LONG_TIMEOUT, loses=[0])
def test_a_subgroup_shrinks_and_a_minority_must_ask_to(device):
    every, pair = dist.new_group(), dist.new_group([0, 1])
    dist.barrier()
    if dist.get_rank() == 0:
        leave()
    assert failure_of(lambda: dist.all_reduce(torch.ones(1, device=device), group=every), every).ranks == (0,)
    smaller = gpunetio.torch.shrink(every)
    assert dist.get_process_group_ranks(smaller) == [1, 2]
    assert_works(device, smaller)
    if dist.get_rank() == 1:
        with pytest.raises(dist.DistBackendError, match="minority=True"):
            gpunetio.torch.shrink(pair)
        assert_works(device, gpunetio.torch.shrink(pair, minority=True))
