"""The functional collectives whose C++ kernels cannot call a group that is written in Python. Compiled code uses them.

Other backends' groups still get PyTorch's own kernels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _register_work, _resolve_process_group

from gpunetio.torch._group import Group
from gpunetio.torch._routes import Route
from gpunetio.torch._staging import Tensor
from gpunetio.torch._transfers import Transfer

NAMESPACE = "_c10d_functional"


def _all_gather_into_tensor_out(group: Group, tensor: Tensor, size: int, *, out: Tensor) -> Tensor:
    _register_work(out, group.all_gather_single(out, tensor))
    return out


def _reduce_scatter_tensor_out(group: Group, tensor: Tensor, op: str, size: int, *, out: Tensor) -> Tensor:
    _register_work(out, group.reduce_scatter_single(out, tensor, getattr(dist.ReduceOp, op.upper())))
    return out


def _batch_p2p_ops(
    group: Group, calls: Sequence[str], peers: Sequence[int], tags: Sequence[int], tensors: Sequence[Tensor]
) -> list[Tensor]:
    routes = [Route(peer, tag, call == "isend") for call, peer, tag in zip(calls, peers, tags, strict=True)]
    transfers = [Transfer(*pair) for pair in zip(tensors, routes, strict=True)]
    results = [tensor.new_empty(0) if route.is_send else tensor for tensor, route in transfers]
    for work in group.start_transfers(transfers):
        for result in results:
            _register_work(result, work)
    return results


def _choose(operator: Any, ours: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    *rest, name = arguments
    group = _resolve_process_group(name) if isinstance(name, str) else name
    if isinstance(group, Group):
        return ours(group, *rest, **keywords)
    return operator._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *arguments, **keywords)


@functools.cache
def install() -> object:
    """They last as long as the library that this gives."""
    library = torch.library.Library(NAMESPACE, "IMPL")
    for ours in (_all_gather_into_tensor_out, _reduce_scatter_tensor_out, _batch_p2p_ops):
        if packet := getattr(getattr(torch.ops, NAMESPACE), name := ours.__name__[1:], None):  # 2.11 has no batch
            for key in ("CPU", "CUDA"):
                library.impl(name, functools.partial(_choose, packet.default, ours), key)
    return library
