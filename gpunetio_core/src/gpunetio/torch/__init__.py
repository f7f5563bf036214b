"""The torch.distributed backend "gpunetio", which importing this registers. docs/torch.md is its guide."""

from gpunetio.torch._backend import register, shrink, team

__all__ = ["register", "shrink", "team"]

register()
