"""Each of torch.distributed's collectives as one collective of a team.

Never as two: a rank that refuses a call then takes just one turn too, and the ranks stay in step."""

import functools
import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

import gpunetio
from gpunetio.torch._staging import Staging, Tensor, check_one_type

Step = Callable[..., gpunetio.Launch]
"""Takes `stream=`."""

_NAMES = {"SUM": "sum", "AVG": "avg", "PRODUCT": "prod", "MIN": "min", "MAX": "max"}
_NAMES |= {"BAND": "and", "BOR": "or", "BXOR": "xor"}
# By its hash, which takes a third of the time of asking a ReduceOp for its kind.
OPERATIONS: dict[int, Any] = {hash(dist.ReduceOp(getattr(dist.ReduceOp, name))): op for name, op in _NAMES.items()}


class Reduction:
    """What a team does not do itself: it scales no operand, and reduces no 8-bit floats."""

    def __init__(self, reduce_op: Any, dtype: Any) -> None:
        self.op: Any = OPERATIONS.get(hash(reduce_op))
        self._factor = None
        if not self.op:
            if reduce_op.op != dist.ReduceOp.PREMUL_SUM or not dtype.is_floating_point:
                raise ValueError(f"gpunetio cannot reduce {dtype} by {reduce_op.op}. Use another, such as SUM.")
            self.op, self._factor = "sum", reduce_op.__getstate__()[1]
        self.dtype = torch.float32 if dtype.itemsize == 1 and dtype.is_floating_point else dtype
        self.is_direct = self._factor is None and self.dtype is dtype

    def operand(self, staging: Staging, tensor: Tensor) -> Tensor:
        if self.is_direct:
            return staging.source(tensor)
        converted = staging.read(tensor).to(self.dtype)
        if self._factor is not None:
            converted = converted * torch.as_tensor(self._factor).reshape(())
        return staging.source(converted)


def all_reduce(team: gpunetio.Team, staging: Staging, tensors: Sequence[Tensor], reduce_op: Any) -> Step:
    check_one_type(tensors)
    first, reduction = tensors[0], Reduction(reduce_op, tensors[0].dtype)
    if len(tensors) > 1:
        x = reduction.operand(staging, staging.joined(tensors))
        out = staging.scattered(tensors, x.dtype, values=x if reduction.is_direct else None)
        return functools.partial(team.all_reduce, x, reduction.op, out=out, tag=_tag("all_reduce", *_forms(tensors)))
    if reduction.is_direct:
        return functools.partial(team.all_reduce, staging.in_place(first), reduction.op)
    x, out = reduction.operand(staging, first), staging.target(first, reduction.dtype)
    return functools.partial(team.all_reduce, x, reduction.op, out=out, tag=_tag("all_reduce", first.dtype))


def reduce(team: gpunetio.Team, staging: Staging, tensors: Sequence[Tensor], reduce_op: Any, root: int) -> Step:
    tensor = _only(tensors)
    reduction = Reduction(reduce_op, tensor.dtype)
    x, is_root = reduction.operand(staging, tensor), _is_root(team, root)
    out = staging.target(tensor, x.dtype) if is_root else staging.empty(x.shape, x.dtype)
    return functools.partial(team.all_reduce, x, reduction.op, out=out, tag=_tag("reduce", root, tensor.dtype))


def barrier(team: gpunetio.Team, staging: Staging) -> Step:
    """A team's own barrier takes other turns than its collectives, so it could not be checked against them."""
    return functools.partial(team.all_reduce, staging.empty(1, torch.float32), tag=_tag("barrier"))


def broadcast(team: gpunetio.Team, staging: Staging, tensors: Sequence[Tensor], root: int) -> Step:
    stage = staging.source if _is_root(team, root) else staging.in_place
    return functools.partial(team.broadcast, stage(_only(tensors)), root)


def all_gather(team: gpunetio.Team, staging: Staging, outputs: Sequence[Tensor], tensors: Sequence[Tensor]) -> Step:
    """Into a tensor for each rank. They may differ in shape."""
    tensor = _only(tensors)
    _check_one_each(team, outputs)
    _check_fit(outputs[team.rank], tensor)
    if len({output.shape for output in outputs}) == 1:
        return functools.partial(team.all_gather, staging.source(tensor), out=staging.scattered(outputs))
    check_one_type(outputs)
    rows = staging.empty((team.size, max(output.numel() for output in outputs)), tensor.dtype)
    for output, row in zip(outputs, rows, strict=True):
        staging.copy_out(output, row[: output.numel()])
    padded = staging.empty(rows.shape[1], tensor.dtype)
    padded[: tensor.numel()] = staging.read(tensor).reshape(-1)
    return functools.partial(team.all_gather, padded, out=rows, tag=_tag("all_gather", *_forms(outputs)))


def all_gather_flat(
    team: gpunetio.Team, staging: Staging, outputs: Sequence[Tensor], tensors: Sequence[Tensor]
) -> Step:
    """Each into one tensor."""
    _check_pairs(outputs, tensors, team.size)
    if len(tensors) == 1:
        return functools.partial(team.all_gather, staging.source(tensors[0]), out=staging.target(outputs[0]))
    x = staging.joined([_bytes(staging.source(tensor)) for tensor in tensors])  # as bytes, since their types may differ
    rows = staging.empty((team.size, x.numel()), torch.uint8)
    for output, columns in zip(outputs, rows.split([tensor.nbytes for tensor in tensors], dim=1), strict=True):
        staging.copy_out(_bytes(staging.target(output)).view(columns.shape), columns)
    return functools.partial(team.all_gather, x, out=rows, tag=_tag("all_gather_flat", *_forms(tensors)))


def all_gather_lists(
    team: gpunetio.Team, staging: Staging, outputs: Sequence[Sequence[Tensor]], tensors: Sequence[Tensor]
) -> Step:
    """Into a list like `tensors` for each rank."""
    _check_one_each(team, outputs)
    for of_rank in outputs:
        _check_pairs(of_rank, tensors, 1)
    out = staging.scattered([output for of_rank in outputs for output in of_rank])
    return functools.partial(team.all_gather, staging.joined(tensors), out=out, tag=_tag("lists", *_forms(tensors)))


def reduce_scatter(
    team: gpunetio.Team, staging: Staging, outputs: Sequence[Tensor], tensors: Sequence[Tensor], reduce_op: Any
) -> Step:
    """From a tensor for each rank. They may differ in shape."""
    output = _only(outputs)
    _check_one_each(team, tensors)
    _check_fit(output, tensors[team.rank])
    reduction, sizes = Reduction(reduce_op, output.dtype), [tensor.numel() for tensor in tensors]
    x, tag = reduction.operand(staging, staging.joined(tensors)), _tag("reduce_scatter", *_forms(tensors))
    if len(set(sizes)) == 1:
        return functools.partial(team.reduce_scatter, x, reduction.op, out=staging.target(output, x.dtype), tag=tag)
    out = staging.empty(x.shape, x.dtype)
    staging.copy_out(output, out.split(sizes)[team.rank])
    return functools.partial(team.all_reduce, x, reduction.op, out=out, tag=tag)


def reduce_scatter_flat(
    team: gpunetio.Team, staging: Staging, outputs: Sequence[Tensor], tensors: Sequence[Tensor], reduce_op: Any
) -> Step:
    """Each from one tensor."""
    _check_pairs(tensors, outputs, team.size)
    reduction = Reduction(reduce_op, tensors[0].dtype)
    if len(tensors) == 1:
        x, out = reduction.operand(staging, tensors[0]), staging.target(outputs[0], reduction.dtype)
    else:
        x = reduction.operand(staging, staging.joined(tensors, team.size))
        out = staging.scattered(outputs, reduction.dtype)
    tag = 0 if len(tensors) == 1 and reduction.is_direct else _tag("reduce_scatter_flat", *_forms(tensors))
    return functools.partial(team.reduce_scatter, x, reduction.op, out=out, tag=tag)


def gather(
    team: gpunetio.Team, staging: Staging, outputs: Sequence[Tensor], tensors: Sequence[Tensor], root: int
) -> Step:
    """Into a tensor for each rank, or one for all."""
    tensor = _only(tensors)
    own, every = _root_counts(team, outputs, tensor, root)
    out = staging.scattered(outputs) if team.rank == root else staging.empty(0, tensor.dtype)
    tag = _tag("gather", root, tensor.shape)
    return functools.partial(team.all_to_all, out, staging.source(tensor).view(-1), own, every, tag=tag)


def scatter(
    team: gpunetio.Team, staging: Staging, outputs: Sequence[Tensor], tensors: Sequence[Tensor], root: int
) -> Step:
    output = _only(outputs)
    own, every = _root_counts(team, tensors, output, root)
    x = staging.joined(tensors) if team.rank == root else staging.empty(0, output.dtype)
    tag = _tag("scatter", root, output.shape)
    return functools.partial(team.all_to_all, staging.target(output).view(-1), x, every, own, tag=tag)


def all_to_all(team: gpunetio.Team, staging: Staging, outputs: Sequence[Tensor], tensors: Sequence[Tensor]) -> Step:
    _check_one_each(team, outputs)
    _check_one_each(team, tensors)
    counts = ([tensor.numel() for tensor in side] for side in (tensors, outputs))
    return functools.partial(team.all_to_all, staging.scattered(outputs), staging.joined(tensors), *counts)


def all_to_all_flat(
    team: gpunetio.Team, staging: Staging, output: Tensor, tensor: Tensor, received: Sequence[int], sent: Sequence[int]
) -> Step:
    """Always with counts: a rank whose parts happen to be equal may give none, while another does."""
    counts = _counts(team, tensor, sent, "input"), _counts(team, output, received, "output")
    return functools.partial(team.all_to_all, staging.target(output).view(-1), staging.source(tensor).view(-1), *counts)


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.data.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _counts(team: gpunetio.Team, tensor: Tensor, rows: Sequence[int], name: str) -> list[int]:
    """In elements."""
    length = tensor.shape[0] if tensor.dim() else 1
    parts = list(rows) or [length // team.size] * team.size
    if len(parts) != team.size or min(parts) < 0 or sum(parts) != length:
        raise ValueError(
            f"The {name} has {length} rows, which do not split into {list(rows) or 'equal parts'} for {team.size} "
            f"ranks. Give {name}_split_sizes that add up to them."
        )
    row = math.prod(tensor.shape[1:])
    return [int(part) * row for part in parts]


def _root_counts(team: gpunetio.Team, at_root: Sequence[Tensor], own: Tensor, root: int) -> tuple[list[int], list[int]]:
    """Those that go with this rank's own tensor, and with the root's tensors."""
    if is_root := _is_root(team, root):
        if len(at_root) != 1:
            _check_one_each(team, at_root)
        for tensor in at_root:
            _check_fit(tensor, own, team.size // len(at_root))
    return [own.numel() * (rank == root) for rank in range(team.size)], [own.numel() * is_root] * team.size


def _is_root(team: gpunetio.Team, root: int) -> bool:
    if not 0 <= root < team.size:
        raise ValueError(f"There is no root rank {root}: the group has 0 to {team.size - 1}.")
    return team.rank == root


def _only(tensors: Sequence[Tensor]) -> Tensor:
    if len(tensors) != 1:
        raise ValueError(f"gpunetio takes one tensor from each rank here, not {len(tensors)}. Make a call for each.")
    return tensors[0]


def _check_one_each(team: gpunetio.Team, items: Sequence[object]) -> None:
    if len(items) != team.size:
        raise ValueError(f"The list needs one item for each of the group's {team.size} ranks, but has {len(items)}.")


def _check_pairs(wholes: Sequence[Tensor], parts: Sequence[Tensor], times: int) -> None:
    if len(wholes) != len(parts) or not parts:
        raise ValueError(f"Give as many outputs as inputs, and one at least. There are {len(wholes)} and {len(parts)}.")
    for whole, part in zip(wholes, parts, strict=True):
        _check_fit(whole, part, times)


def _check_fit(whole: Tensor, part: Tensor, times: int = 1) -> None:
    if whole.dtype != part.dtype or whole.numel() != times * part.numel():
        raise ValueError(
            f"A tensor of {tuple(whole.shape)} {whole.dtype} does not go with one of {tuple(part.shape)} {part.dtype}. "
            f"Give it the same type, and {times * part.numel()} elements."
        )


def _forms(tensors: Sequence[Tensor]) -> list[object]:
    return [(tuple(tensor.shape), tensor.dtype) for tensor in tensors]


def _tag(*facts: object) -> int:
    """Of what the ranks must agree on, beyond what the team's call shows."""
    return zlib.crc32(repr(facts).encode())
