"""torchrun --nproc-per-node 2 hello.py"""

import torch
import torch.distributed as dist

import gpunetio.torch  # noqa: F401 - it registers the backend

dist.init_process_group("gpunetio")
x = torch.ones(3)  # or on a GPU
dist.all_reduce(x)
print(x)
dist.destroy_process_group()
