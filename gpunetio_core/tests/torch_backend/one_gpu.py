"""Lets PyTorch's tests, which give each rank the GPU of its number, all use GPU 0."""

import functools
import sys

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode


def first(device):
    is_gpu = type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda"))
    return torch.device("cuda", 0) if is_gpu else device


class OnFirstGpu(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = {name: first(value) if name == "device" else value for name, value in (keywords or {}).items()}
        if getattr(function, "__name__", "") in ("cuda", "to"):
            arguments = arguments[0], *map(first, arguments[1:2]), *arguments[2:]
        return function(*arguments, **keywords)


@functools.cache
def pretend_to_have(count):
    real_count, real_init = torch.cuda.device_count, DistributedDataParallel.__init__

    def device_count():
        return count if sys._getframe(1).f_globals["__name__"].startswith("torch.testing") else real_count()

    def init(self, module, device_ids=None, output_device=None, *arguments, **keywords):
        real_init(self, module, device_ids and [0] * len(device_ids), first(output_device), *arguments, **keywords)

    torch.cuda.device_count, DistributedDataParallel.__init__ = device_count, init
    torch.cuda._get_device_index = lambda *_, **__: 0
    OnFirstGpu().__enter__()
