"""One rank of a job in which rank 3 goes wrong. It takes the store's file, the rank, the size and the fault."""

import os
import signal
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

import gpunetio.torch

path, rank, size, fault = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
store, is_faulty, deadline = dist.FileStore(path, size), rank == 3, 4


def on_a_team():
    with gpunetio.open("rdma") as device, gpunetio.Team(device, store, rank=rank, size=size, timeout=200) as team:
        x = team.alloc(1024, "float32")
        team.deadline = 200
        team.barrier().wait()
        team.deadline = deadline
        for step in range(5):
            if not (is_faulty and step == 3 and fault == "skips"):
                team.all_reduce(x).wait()
            if is_faulty and step == 3 and fault == "dies":
                os.kill(os.getpid(), signal.SIGKILL)
            team.broadcast(x, 0).wait()
        while is_faulty and fault == "sleeps":
            time.sleep(0.1)  # asleep
        team.barrier().wait()


def under_torch():
    """Rank 3 leaves rank 2 waiting in their group, and so the others wait for both."""
    gpunetio.torch.register()
    dist.init_process_group("gpunetio", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=200))
    pair = dist.new_group([2, 3], timeout=timedelta(seconds=deadline))
    x = torch.ones(8, device="cuda" if os.environ.get("GPUNETIO_EXECUTOR") == "cuda" else "cpu")
    dist.all_reduce(x)
    while is_faulty:
        time.sleep(0.1)
    if rank == 2:
        dist.all_reduce(x, group=pair)
        x.sum().item()
        dist.barrier(pair)
    dist.broadcast(x, 0)
    x.sum().item()
    dist.barrier()


under_torch() if fault == "torch" else on_a_team()
