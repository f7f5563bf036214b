"""Every collective, against what PyTorch's own operations give."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor

import gpunetio.torch

from .ranks import SIZE, join, on_ranks
from .support import assert_same, assert_works, blank, everyone, strided, values

pytestmark = pytest.mark.slow

INTEGERS = torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2
OTHERS = torch.bool, torch.complex64, torch.complex128, torch.uint16, torch.uint32, torch.uint64
FOLDS = {"SUM": torch.add, "PRODUCT": torch.mul, "MIN": torch.minimum, "MAX": torch.maximum}
BITWISE = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}
COPIES = {"contiguous": torch.clone, "strided": strided}
LAYOUTS = pytest.mark.parametrize("layout", COPIES)
MODES = pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])


def run(call, *arguments, is_async=False, **keywords):
    if work := call(*arguments, async_op=is_async, **keywords):
        work.wait()
    assert bool(work) == is_async


def total(tensors):
    wide = torch.complex128 if tensors[0].is_complex() else torch.float64
    return sum(tensor.to(wide) for tensor in tensors).to(tensors[0].dtype)


@on_ranks
def test_every_operation_on_every_type(device):
    for dtype in (*INTEGERS, *FLOATS, *OTHERS):
        given, is_real = everyone((2, 7), dtype, device), dtype in (*INTEGERS, *FLOATS, torch.bool)
        folds = (FOLDS if is_real else {"SUM": torch.add}) | (BITWISE if dtype in (*INTEGERS, torch.bool) else {})
        wide = torch.float32 if dtype in FLOATS else dtype if is_real or dtype.is_complex else torch.int64
        for name, fold in folds.items():
            dist.all_reduce(x := given[dist.get_rank()].clone(), getattr(ReduceOp, name))
            assert_same(x, functools.reduce(fold, (one.to(wide) for one in given)).to(dtype))
        if dtype in FLOATS:
            dist.all_reduce(x := given[dist.get_rank()].clone(), ReduceOp.AVG)
            summed = sum(one.double() for one in given).cpu()
            assert_same(x, (summed / SIZE if dtype is torch.float64 else summed.float() / SIZE).to(dtype))


@on_ranks
def test_a_sum_scaled_first(device):
    given = everyone((SIZE, 4), device=device)
    for factor in (0.5, torch.tensor([0.5], device=device)):
        dist.all_reduce(x := given[dist.get_rank()].clone(), dist._make_nccl_premul_sum(factor))
        assert_same(x, total(given) / 2)
    dist.reduce_scatter_tensor(part := blank(x[0]), given[dist.get_rank()].view(-1), dist._make_nccl_premul_sum(0.5))
    assert_same(part, x[dist.get_rank()])
    assert_same(given, everyone((SIZE, 4), device=device))


@MODES
@LAYOUTS
@on_ranks
def test_each_collective(device, layout, is_async):
    rank, call, layout = dist.get_rank(), functools.partial(run, is_async=is_async), COPIES[layout]
    types = torch.float32, torch.bfloat16, torch.int8, torch.complex64, torch.bool, torch.float8_e4m3fn
    for seed, (dtype, rows) in enumerate(zip(types, (3, 0, 1, 40_001, 5, 2), strict=True)):
        given, root = everyone((SIZE, rows, 2), dtype, device, seed), seed % SIZE
        own, summed = layout(given[rank]), total(given)

        call(dist.all_reduce, x := layout(own))
        assert_same(x, summed)
        call(dist.reduce, x := layout(own), root)
        assert_same(x, summed if rank == root else own)
        call(dist.broadcast, x := layout(own), root)
        assert_same(x, given[root])

        call(dist.all_gather, each := [layout(blank(own)) for _ in given], own)
        assert_same(each, given)
        call(dist.all_gather_into_tensor, x := layout(blank(torch.cat(given))), own)
        assert_same(x, torch.cat(given))
        call(dist.gather, own, each := [layout(blank(own)) for _ in given] if rank == root else None, root)
        assert_same(each or [], given * (rank == root))
        call(dist.scatter, x := layout(blank(own)), list(map(layout, given)) if rank == root else None, root)
        assert_same(x, own)

        call(dist.reduce_scatter, x := layout(blank(own[0])), list(own))
        assert_same(x, summed[rank])
        call(dist.reduce_scatter_tensor, x := layout(blank(own[0])), own)
        assert_same(x, summed[rank])
        call(dist.all_to_all, each := [layout(blank(part)) for part in own], list(own))
        assert_same(each, [one[rank] for one in given])
        call(dist.all_to_all_single, x := layout(blank(own)), own)
        assert_same(x, torch.stack(each))
        assert_same(own, given[rank])


@LAYOUTS
@on_ranks
def test_parts_that_differ_in_size(device, layout):
    rank, layout = dist.get_rank(), COPIES[layout]
    rows = [[2, 0, 70_000], [1, 1, 1], [0, 0, 0]]  # from each rank to each
    parts = [[values(one, (n, 3), device=device, seed=to) for to, n in enumerate(rows[one])] for one in range(SIZE)]
    mine = [sent[rank] for sent in parts]
    received, sent = [len(part) for part in mine], rows[rank] if rank != 1 else None  # its parts are equal
    dist.all_to_all_single(x := layout(blank(torch.cat(mine))), layout(torch.cat(parts[rank])), received, sent)
    assert_same(x, torch.cat(mine))
    dist.all_to_all(each := [layout(blank(part)) for part in mine], list(map(layout, parts[rank])))
    assert_same(each, mine)
    dist.all_gather(each := [layout(blank(part)) for part in parts[0]], layout(parts[0][rank]))
    assert_same(each, parts[0])
    dist.reduce_scatter(x := layout(blank(parts[0][rank])), [layout(part * (rank + 1)) for part in parts[0]])
    assert_same(x, parts[0][rank] * sum(range(SIZE + 1)))


@on_ranks
def test_views_that_are_not_what_they_seem(device):
    given = everyone((2, 3, 4, 5), torch.complex64, device)
    own, group = given[dist.get_rank()], dist.group.WORLD
    group.allreduce([x := own.clone().conj()]).wait()
    assert_same(x.resolve_conj(), total(given).conj().resolve_conj())
    # The ranks lay the same shape out differently.
    dist.all_reduce(x := own.clone(memory_format=[torch.channels_last, torch.contiguous_format][dist.get_rank() % 2]))
    assert_same(x, total(given))
    dist.all_gather_into_tensor(x := torch.zeros(4 * SIZE, device=device), torch.ones(1, device=device).expand(4))
    assert x.tolist() == [1] * 4 * SIZE
    dist.all_reduce(scalar := torch.tensor(2.0, device=device))
    assert scalar.item() == 2 * SIZE
    x[4 * dist.get_rank()] = 7
    dist.all_gather_into_tensor(x, x.chunk(SIZE)[dist.get_rank()])
    assert x.tolist() == [7, 1, 1, 1] * SIZE


@MODES
@on_ranks
def test_autograd_sees_no_call(device, is_async):
    weight = torch.nn.Parameter(strided(torch.ones(3, 2, device=device)))
    loss = (weight * weight).sum()
    run(dist.all_reduce, weight, is_async=is_async)
    loss.backward()
    assert weight.tolist() == [[SIZE] * 2] * 3
    with torch.inference_mode():
        run(dist.all_reduce, x := strided(torch.ones(3, device=device)), is_async=is_async)
    assert x.tolist() == [SIZE] * 3


@MODES
@LAYOUTS
@on_ranks
def test_coalesced(device, layout, is_async):
    rank, layout = dist.get_rank(), COPIES[layout]
    given = [everyone(shape, device=device, seed=len(shape)) for shape in ((SIZE, 5), (0,), (2 * SIZE, 1, 3))]
    mixed = [*given, everyone((3,), torch.int8, device), everyone((1,), torch.float64, device)]

    def coalesced(call, *lists):
        with dist._coalescing_manager(device=torch.device(device), async_ops=is_async) as manager:
            for arguments in zip(*lists, strict=True):
                call(*arguments)
        manager.wait()
        return lists[0]

    assert_same(coalesced(dist.all_reduce, [layout(one[rank]) for one in given]), list(map(total, given)))
    wholes = [layout(blank(torch.cat(one))) for one in mixed]
    coalesced(dist.all_gather_into_tensor, wholes, [layout(one[rank]) for one in mixed])
    assert_same(wholes, list(map(torch.cat, mixed)))
    expected = [total(one).tensor_split(SIZE)[rank] for one in given]
    parts = [layout(blank(part)) for part in expected]
    assert_same(coalesced(dist.reduce_scatter_tensor, parts, [layout(one[rank]) for one in given]), expected)

    lists = [[layout(blank(one[0])) for one in given] for _ in range(SIZE)]
    dist.group.WORLD.allgather_coalesced(lists, [layout(one[rank]) for one in given]).wait()
    for source, got in enumerate(lists):
        assert_same(got, [one[source] for one in given])


@on_ranks
def test_functional_forms(device):
    rank, world, ops = dist.get_rank(), dist.group.WORLD, torch.ops._c10d_functional
    given = everyone((SIZE, 4), device=device)
    own, summed, whole = given[rank], total(given), torch.cat(given)
    assert_same(functional.all_reduce(own, "sum", world).wait(), summed)
    assert_same(functional.broadcast(own, 1, world).wait(), given[1])
    assert_same(functional.all_gather_tensor(own, 0, world).wait(), whole)
    assert_same(functional.reduce_scatter_tensor(own, "sum", 0, world).wait(), summed[rank : rank + 1])
    assert_same(functional.all_to_all_single(own, None, None, world).wait(), torch.stack([one[rank] for one in given]))
    assert_same([x.wait() for x in functional.all_reduce_coalesced([own, own], "sum", world)], [summed] * 2)
    assert_same([x.wait() for x in functional.all_gather_into_tensor_coalesced([own, own], world)], [whole] * 2)
    # Compiled code uses these, which reach the group by PyTorch's dispatcher.
    assert_same(ops.wait_tensor(ops.all_gather_into_tensor_out(own, SIZE, world.group_name, out=blank(whole))), whole)
    part = ops.reduce_scatter_tensor_out(own, "sum", SIZE, world.group_name, out=blank(own[:1]))
    assert_same(ops.wait_tensor(part), summed[rank : rank + 1])
    columns = torch.ops._dtensor.shard_dim_alltoall(own.t().contiguous(), 0, 1, world.group_name)
    assert_same(columns, torch.cat([one[rank] for one in given])[:, None])

    dist.all_reduce(unfinished := functional.all_reduce(own, "sum", world))
    assert_same(unfinished.wait(), summed * SIZE)


@on_ranks
def test_objects():
    rank = dist.get_rank()
    expected = [{"rank": one, "text": "x" * 1000 * one} for one in range(SIZE)]
    dist.all_gather_object(got := [None] * SIZE, expected[rank])
    assert got == expected
    dist.broadcast_object_list(got := expected[:] if rank == 2 else [None] * SIZE, 2)
    assert got == expected
    dist.gather_object(expected[rank], got := [None] * SIZE if rank == 1 else None, 1)
    assert got == (expected if rank == 1 else None)
    dist.scatter_object_list(got := [None], expected if rank == 0 else None)
    assert got == [expected[rank]]
    if rank == 0:
        dist.send_object_list(expected, 2)
    elif rank == 2:
        assert dist.recv_object_list(got := [None] * SIZE, 0) == 0
        assert got == expected


@on_ranks
def test_subgroups_have_turns_of_their_own(device):
    rank = dist.get_rank()
    first, second, alone = dist.new_group([0, 2]), dist.new_group([1, 2]), dist.new_group([1])
    works = [
        (dist.all_reduce(x := torch.full((3,), rank, device=device), group=group, async_op=True), x, expected)
        for group, expected in ((first, 2), (second, 3), (alone, 1))
        if group is not dist.GroupMember.NON_GROUP_MEMBER
    ]
    for work, x, expected in works:
        work.wait()
        assert x.tolist() == [expected] * 3
    dist.destroy_process_group(first)
    assert_works(device)
    if rank:
        assert (dist.get_backend(second), second.name(), second.rank()) == ("gpunetio", "gpunetio", rank - 1)
        assert_works(device, second)
        assert_works(device, dist.new_group([1, 2], use_local_synchronization=True))


@on_ranks(joins=False)
def test_a_subgroup_of_a_world_on_gloo_and_the_reverse(device):
    for world, other in (("gloo", "gpunetio"), ("gpunetio", "gloo")):
        join(60, world, backend=world)
        group = dist.new_group([0, 1], backend=other)
        for one in (dist.group.WORLD, group)[: 2 if dist.get_rank() < 2 else 1]:
            assert_works(device, one)
            out, ops = torch.zeros(one.size()), torch.ops._c10d_functional  # the dispatcher finds each one's own
            ops.all_gather_into_tensor_out(torch.ones(1), len(out), one.group_name, out=out)
            assert ops.wait_tensor(out).tolist() == [1] * len(out)
        dist.barrier()
        dist.destroy_process_group()


@on_ranks
def test_device_meshes_and_their_tensors(device):
    if device == "cuda":
        torch.cuda.set_device(gpunetio.torch.team().device.info.gpu)
    mesh = init_device_mesh(device, (1, SIZE), mesh_dim_names=("replicas", "shards"))["shards"]
    whole = values(0, (2 * SIZE + 1, SIZE), device=device)
    rows = distribute_tensor(whole, mesh, [Shard(0)])
    assert_same(rows.redistribute(placements=[Shard(1)]).to_local() + 0, whole[:, dist.get_rank(), None])
    assert_same(rows.redistribute(placements=[Replicate()]).to_local() + 0, whole)
    product = rows.t() @ rows
    assert product.placements == (Partial(),)
    assert_same(product.full_tensor() + 0, whole.t() @ whole)


@on_ranks
def test_the_team_behind_a_group(device):
    group = dist.new_group([2, 0, 1])
    team, world = gpunetio.torch.team(group, device), gpunetio.torch.team(device=device)
    assert (team.rank, team.size, team.device.info.executor) == (group.rank(), SIZE, device)
    assert team.device is world.device
    team.all_reduce(x := torch.ones(4, device=device)).wait()
    assert x.tolist() == [SIZE] * 4
    assert_works(device, group)
    with pytest.raises(TypeError, match='backend "gpunetio"'):
        gpunetio.torch.team(dist.new_group(backend="gloo"))
