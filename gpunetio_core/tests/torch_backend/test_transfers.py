"""Sends and receives."""

import random
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed import P2POp

from .ranks import SIZE, on_ranks
from .support import assert_same, assert_works, blank, everyone, strided, values

pytestmark = pytest.mark.slow

LONG = 600_001  # elements, which no staging memory holds


def neighbours():
    return (dist.get_rank() + 1) % SIZE, (dist.get_rank() - 1) % SIZE


def finish(works):
    for work in works:
        work.wait()


@on_ranks
def test_any_type_and_layout(device):
    for dtype in (torch.float32, torch.bfloat16, torch.bool, torch.complex64, torch.float8_e5m2):
        for layout in (torch.clone, strided):
            sent = values(0, (5, 3), dtype, device)
            if dist.get_rank() == 0:
                dist.send(layout(sent), 2)
            elif dist.get_rank() == 2:
                got = layout(blank(sent))
                assert dist.recv(got, 0) == 0
                assert_same(got, sent)


@pytest.mark.parametrize("sends_first", [True, False])
@on_ranks
def test_a_ring_of_separate_calls_does_not_deadlock(device, sends_first):
    (after, before), given = neighbours(), everyone((LONG,), device=device)
    got = blank(given[0])
    calls = [(dist.isend, given[dist.get_rank()], after), (dist.irecv, got, before)]
    finish([call(*arguments) for call, *arguments in calls[:: 1 if sends_first else -1]])
    assert_same(got, given[before])


@on_ranks
def test_tags_match_in_any_order_and_each_in_its_own(device):
    tags = [5, 0, 5, 7, 0]
    sent = [values(0, (LONG,), device=device, seed=seed) for seed in range(len(tags))]
    got = list(map(blank, sent))
    works = [dist.isend(x, 1, tag=tag) for x, tag in zip(sent, tags, strict=True) if dist.get_rank() == 0]
    if dist.get_rank() == 1:
        for index in (3, 1, 0, 4, 2):
            dist.recv(got[index], 0, tag=tags[index])
        assert_same(got, sent)
    finish(works)


@pytest.mark.parametrize("count", [2, 150])
@on_ranks
def test_a_batch_in_any_order(device, count):
    """The longer one needs several launches. Ranks send to themselves too."""
    draw, rank = random.Random(count), dist.get_rank()
    ends = [(one, (one + 1) % SIZE, 0) for one in range(SIZE)] * count
    ends += [(draw.randrange(SIZE), draw.randrange(SIZE), draw.randrange(3)) for _ in range(count)]
    sent = [values(0, (draw.choice([0, 3, 70_000]),), device=device, seed=seed) for seed in range(len(ends))]
    got, batch = [strided(blank(x)) if index % 5 else blank(x) for index, x in enumerate(sent)], []
    for (source, target, tag), x, into in zip(ends, sent, got, strict=True):
        batch += [P2POp(dist.isend, x, target, tag=tag)] * (source == rank)
        batch += [P2POp(dist.irecv, into, source, tag=tag)] * (target == rank)
    finish(dist.batch_isend_irecv(sorted(batch, key=lambda op: (op.op is dist.irecv, -op.tag * rank))))
    for (_, target, _), x, into in zip(ends, sent, got, strict=True):
        assert_same(into, x if target == rank else blank(x))


@on_ranks
def test_a_batch_in_a_subgroup_meets_separate_calls(device):
    group, sent = dist.new_group([1, 2]), values(0, (4,), torch.complex64, device)
    got = blank(sent)
    if dist.get_rank() == 1:
        finish(dist.batch_isend_irecv([P2POp(dist.irecv, got, 2, group), P2POp(dist.isend, sent, 2, group)]))
        assert_same(got, sent)
    elif dist.get_rank() == 2:
        dist.recv(got, 1, group)
        dist.send(got, 1, group)


@on_ranks
def test_a_batch_may_receive_into_what_it_sends_and_in_another_shape(device):
    (after, before), given = neighbours(), everyone((LONG,), device=device)
    x = given[dist.get_rank()].clone()
    finish(dist.batch_isend_irecv([P2POp(dist.irecv, x[None], before), P2POp(dist.isend, x, after)]))
    assert_same(x, given[before])


@on_ranks
def test_the_functional_batch(device):
    if hasattr(ops := torch.ops._c10d_functional, "batch_p2p_ops"):  # from torch 2.12
        (after, before), given = neighbours(), everyone((LONG,), device=device)
        tensors, name = [given[dist.get_rank()], blank(given[0])], dist.group.WORLD.group_name
        _, got = map(ops.wait_tensor, ops.batch_p2p_ops(["isend", "irecv"], [after, before], [0, 0], tensors, name))
        assert_same(got, given[before])
    else:
        assert torch.__version__ < "2.12"


@on_ranks
def test_a_receive_from_any_rank_takes_each_send_of_its_tag_once(device):
    rank, count = dist.get_rank(), 4
    if rank:
        other = dist.isend(torch.full((2,), -1, device=device), 0, tag=1)
        for number in range(count):
            dist.send(torch.tensor([rank, number], device=device), 0, tag=2)
        other.wait()
        return
    got = [torch.zeros(2, dtype=torch.int64, device=device) for _ in range(count * (SIZE - 1))]
    works = [dist.irecv(got[0], 1, tag=2), *(dist.irecv(x, tag=2) for x in got[1:4])]
    sources = [dist.recv(x, tag=2) for x in got[4:]]
    finish(works)
    assert [work._source_rank() for work in works] + sources == [int(x[0]) for x in got]
    assert sorted(x.tolist() for x in got) == [[one, number] for one in range(1, SIZE) for number in range(count)]
    assert sorted(dist.recv(x, tag=1) for x in got[: SIZE - 1]) == list(range(1, SIZE))


@on_ranks
def test_a_transfer_that_waits_holds_up_no_collective(device):
    x = torch.full((3,), float(dist.get_rank()), device=device)
    assert_works(device)  # so that a GPU has loaded its kernels
    work = dist.irecv(x, 1) if dist.get_rank() == 0 else None
    assert_works(device)
    if work:
        assert not work.is_completed()
    dist.barrier()
    if dist.get_rank() == 1:
        dist.send(x, 0)
    while work and not work.is_completed():
        time.sleep(0.001)
    assert x.tolist() == [max(dist.get_rank(), 1)] * 3
