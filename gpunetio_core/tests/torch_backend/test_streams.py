"""What NCCL promises of streams, the caching allocator and graphs, under each of the settings that programs use."""

import time
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.distributed import P2POp

from .ranks import SIZE, Ranks, on_ranks
from .support import assert_same, assert_works, blank, everyone, strided

pytestmark = [pytest.mark.slow, pytest.mark.gpu]

SETTINGS = {
    "usual": {},
    "one connection, expandable segments": {
        "CUDA_DEVICE_MAX_CONNECTIONS": "1",
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
    },
}
COUNT = 1 << 20
DELAY_CYCLES = 100_000_000  # long beside a launch


@pytest.fixture(scope="module", params=SETTINGS)
def ranks(request):
    processes = Ranks(**SETTINGS[request.param])
    yield processes
    processes.end()


def ones(count=COUNT):
    return torch.ones(count, device="cuda")


def warm_up():
    """A first use of a kernel waits for the running ones."""
    dist.all_reduce(ones().fill_(2).mul_(2).clone())
    dist.all_reduce(strided(ones()), async_op=True).wait()
    torch.cuda._sleep(1)
    dist.barrier()


@on_ranks
def test_an_asynchronous_call_overlaps_and_waiting_holds_only_the_stream():
    warm_up()
    store, x, other = dist.group.WORLD.get_group_store(), ones(), ones()
    if dist.get_rank():
        store.wait(["checked"])
        dist.all_reduce(x)
    else:
        work = dist.all_reduce(x, async_op=True)
        other.mul_(2)
        torch.cuda.current_stream().synchronize()
        assert work.get_future().done()
        work.wait()
        assert not work.is_completed()
        assert not torch.cuda.current_stream().query()
        store.set("checked", "yes")
    assert x.mul_(2).eq(2 * SIZE).all()


@pytest.mark.parametrize("way", ["sync", "wait", "future", "callback"])
@on_ranks
def test_a_call_comes_after_the_caller_s_work_and_before_the_next(way):
    warm_up()
    for x in (ones(), strided(ones())):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            stream.wait_stream(torch.cuda.default_stream())
            torch.cuda._sleep(DELAY_CYCLES * (1 + dist.get_rank()))
            work = dist.all_reduce(x.fill_(2), async_op=way != "sync")
            if way == "callback":
                result = work.get_future().then(lambda done: done.value()[0].clone()).wait()
            else:
                work.get_future().wait() if way == "future" else work and work.wait()
                result = x.clone()
            assert result.eq(2 * SIZE).all()


@on_ranks
def test_calls_on_many_streams_run_one_after_another():
    warm_up()
    streams, tensors, works = [torch.cuda.Stream() for _ in range(3)], [ones(n) for n in (COUNT, 64) * 6], []
    torch.cuda.synchronize()
    for number, x in enumerate(tensors):
        with torch.cuda.stream(streams[number % 3]):
            if number % SIZE == dist.get_rank():
                torch.cuda._sleep(DELAY_CYCLES // 10)
            works.append(dist.all_reduce(x, async_op=number % 4 == 3))
    torch.cuda.synchronize()
    assert all(x.eq(SIZE).all() for x in tensors)
    dist.barrier()


@pytest.mark.parametrize("is_strided", [False, True])
@on_ranks
def test_the_allocator_does_not_reuse_the_memory_of_a_call_under_way(is_strided):
    warm_up()
    out = torch.zeros(SIZE * COUNT, device="cuda")
    time.sleep(0.2 * dist.get_rank())
    dist.broadcast(ones(), SIZE - 1, async_op=True)  # which keeps the next from starting
    dist.all_gather_into_tensor(out, strided(ones()) if is_strided else ones(), async_op=True)
    scribbles = [ones(count).fill_(7) for count in (COUNT, 2 * COUNT) * 3]
    dist.barrier()
    assert out.eq(1).all()
    assert all(x.eq(7).all() for x in scribbles)


@on_ranks
def test_a_call_keeps_no_tensor_once_the_stream_is_behind_it():
    warm_up()
    torch.cuda._sleep(DELAY_CYCLES)
    for call in (dist.all_reduce, lambda x: dist.broadcast(x, 0), lambda x: dist.all_reduce(x, async_op=True).wait()):
        for _ in range(2):
            call(x := ones())
            kept = weakref.ref(x)
            del x
            assert kept() is None


@on_ranks
def test_a_graph_replays_every_kind_of_call():
    warm_up()
    rank, (after, before) = dist.get_rank(), [(dist.get_rank() + step) % SIZE for step in (1, -1)]
    x = torch.zeros(SIZE, 5000, device="cuda")

    def calls():
        summed, maximum, gathered, swapped, passed = x.clone(), strided(x), blank(x.repeat(SIZE, 1)), blank(x), blank(x)
        work = dist.all_reduce(maximum, dist.ReduceOp.MAX, async_op=True)
        dist.all_reduce(summed)
        future = dist.all_gather_into_tensor(gathered, x, async_op=True).get_future()
        dist.all_to_all_single(swapped, x)
        works = dist.batch_isend_irecv([P2POp(dist.isend, x, after), P2POp(dist.irecv, passed, before)])
        for each in (work, future, *works):
            each.wait()
        return [result.clone() for result in (summed, maximum, gathered, swapped, passed)]

    calls()
    graphs = [torch.cuda.CUDAGraph() for _ in range(2)]
    results = []
    for graph in graphs:
        with torch.cuda.graph(graph):
            results.append(calls())
    for seed in range(4):
        given = everyone(x.shape, device="cuda", seed=seed)
        x.copy_(given[rank])
        graphs[seed % 2].replay()
        stacked = torch.stack(given)
        expected = [stacked.sum(0), stacked.amax(0), torch.cat(given), stacked[:, rank], given[before]]
        assert_same(results[seed % 2], expected)
        assert_same(calls(), expected)
    dist.barrier()


@on_ranks
def test_a_ring_of_several_tensors():
    rank, given = dist.get_rank(), [everyone((COUNT,), device="cuda", seed=seed) for seed in range(3)]
    after, before = (rank + 1) % SIZE, (rank - 1) % SIZE
    got = [blank(one[0]) for one in given]
    batch = [P2POp(dist.isend, one[rank], after) for one in given] + [P2POp(dist.irecv, x, before) for x in got]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert_same(got, [one[before] for one in given])
    for work in [dist.isend(given[0][rank], after), dist.irecv(got[1], before)]:
        work.wait()
    assert_same(got[1], given[0][before])
    assert_works("cuda")
