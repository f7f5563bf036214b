"""The interface of DeepEP's V1 `Buffer`, on gpunetio. This is not DeepSeek's DeepEP, and has none of its code."""

from typing import NoReturn

import torch

from deep_ep._buffer import Buffer
from deep_ep._config import Config
from deep_ep.utils import EventHandle, EventOverlap

__all__ = ["Buffer", "Config", "EventHandle", "EventOverlap", "topk_idx_t"]
__version__ = "0.1.0"

topk_idx_t = torch.int64

_LATER = ("ElasticBuffer", "EPHandle", "EPBuffer", "get_physical_domain_size", "get_logical_domain_size")


def __getattr__(name: str) -> NoReturn:
    """Engines find out whether they have V2 by looking for its names, so those must be missing."""
    if name in _LATER:
        raise AttributeError(
            f"deep_ep.{name} is of DeepEP V2. This deep_ep is gpunetio-deep-ep, which has only V1's Buffer. Choose the "
            "engine's V1 backend, or install DeepSeek's DeepEP in its place."
        )
    raise AttributeError(f"module 'deep_ep' (from gpunetio-deep-ep) has no attribute {name!r}")
