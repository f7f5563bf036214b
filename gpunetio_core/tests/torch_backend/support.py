import functools

import pytest
import torch
import torch.distributed as dist


def values(rank, shape, dtype=torch.float32, device="cpu", seed=0):
    """What that rank brings, which every rank can work out. They are small, so that sums are exact in every type."""
    numbers = torch.randint(1, 4, shape, generator=torch.Generator().manual_seed(1000 * seed + rank))
    numbers = numbers - 1 if dtype is torch.bool else numbers + 1j * numbers.flip(-1) if dtype.is_complex else numbers
    return numbers.to(dtype).to(device)


def everyone(shape, dtype=torch.float32, device="cpu", seed=0):
    return [values(rank, shape, dtype, device, seed) for rank in range(dist.get_world_size())]


def strided(tensor):
    """A copy with gaps between its elements."""
    return torch.empty((*tensor.shape, 2), dtype=tensor.dtype, device=tensor.device)[..., 1].copy_(tensor)


def blank(like):
    return torch.zeros(like.shape, device=like.device).to(like.dtype)


def assert_same(got, expected):
    if isinstance(got, torch.Tensor):
        got, expected = [got], [expected]
    for one, other in zip(got, expected, strict=True):
        assert one.dtype == other.dtype
        assert one.shape == other.shape
        assert torch.equal(*(side.cpu().to(torch.complex128) for side in (one, other))), f"{one} is not {other}"


def assert_works(device, group=None):
    ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
    total = torch.full((5,), 2.0 ** dist.get_rank(), device=device)
    dist.all_reduce(total, group=group)
    assert total.tolist() == [sum(2**rank for rank in ranks)] * 5


def failure_of(call, group=None):
    """A call on a GPU fails later, so a barrier follows it there."""

    @functools.wraps(call)
    def settle():
        call()
        dist.barrier(group)

    with pytest.raises(dist.DistBackendError) as caught:
        settle()
    return caught.value
