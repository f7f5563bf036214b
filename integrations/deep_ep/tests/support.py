"""What the ranks' processes share."""

import contextlib
import importlib
import sys
import types
from pathlib import Path

import torch
import torch.distributed as dist
from gpunetio_core.tests.torch_backend.ranks import join

DEEPSEEK = Path(sys.prefix, "deepseek/deep_ep/utils")
EXPERTS, HIDDEN, TOP_K = 8, 512, 3


def where():
    return "cuda" if torch.cuda.is_available() else "cpu"


@contextlib.contextmanager
def buffer_on_gloo(low_latency_tokens=0, **keywords):
    import deep_ep

    join(60, backend="gloo")
    if low_latency_tokens:
        hint = deep_ep.Buffer.get_low_latency_rdma_size_hint(low_latency_tokens, HIDDEN, dist.get_world_size(), EXPERTS)
        keywords |= {"num_rdma_bytes": hint, "low_latency_mode": True}
    buffer = deep_ep.Buffer(dist.group.WORLD, 1024, explicitly_destroy=True, **keywords)
    try:
        yield buffer
    finally:
        buffer.destroy()


def deepseeks_reference():
    """Its file alone: the package around it needs a GPU, and its imports are two small functions."""
    modules = {
        "deepseek": {"__path__": [str(DEEPSEEK)]},
        "deepseek.envs": {"get_global_seed": lambda: 0},
        "deepseek.math": {"ceil_div": lambda count, unit: -(-count // unit)},
    }
    for name, contents in modules.items():
        vars(sys.modules.setdefault(name, types.ModuleType(name))).update(contents)
    return importlib.import_module("deepseek.refs")


def draw(tokens, seed, rank=None):
    """On the CPU."""
    generator = torch.Generator().manual_seed(10 * seed + (dist.get_rank() if rank is None else rank))
    x, weights = (
        torch.randn(tokens, HIDDEN, generator=generator).bfloat16(),
        torch.rand(tokens, TOP_K, generator=generator),
    )
    ids = torch.rand(tokens, EXPERTS, generator=generator).topk(TOP_K).indices
    return x, ids.where(torch.rand(ids.shape, generator=generator) > 0.2, -1), weights


def there(*tensors):
    return [tensor.to(where()) for tensor in tensors]


def routed(buffer, ids):
    by_rank, by_node, by_expert, reached, _ = buffer.get_dispatch_layout(ids, EXPERTS)
    names = "num_tokens_per_rank", "num_tokens_per_rdma_rank", "num_tokens_per_expert", "is_token_in_rank"
    return dict(zip(names, (by_rank, by_node, by_expert, reached), strict=True))


def assert_equal(found, expected):
    torch.testing.assert_close(found.cpu(), expected.cpu(), rtol=0, atol=0)
