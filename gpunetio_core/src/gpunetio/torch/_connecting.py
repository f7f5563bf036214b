"""Makes a group's teams: one on the cpu executor, and one on this rank's GPU."""

import contextlib
import os
from datetime import timedelta
from typing import Any

import numpy
import torch
import torch.distributed as dist

import gpunetio
from gpunetio.torch._cpu import CpuCommunicator
from gpunetio.torch._cuda import CudaCommunicator
from gpunetio.torch._failures import Place, starting

LONGEST_TIMEOUT = 1e9  # seconds, as in the config


def seconds(timeout: timedelta) -> float:
    return min(timeout.total_seconds(), LONGEST_TIMEOUT)


def connect(store: Any, place: Place, timeout: timedelta) -> tuple[CpuCommunicator, CudaCommunicator | None, str]:
    """Also says why there is none for CUDA.

    Both are made now. A first send, or a subgroup's first call, could not bring all the ranks together."""
    with starting(place), contextlib.ExitStack() as undo:
        device = undo.enter_context(gpunetio.open("rdma", executor="cpu", timeout=seconds(timeout)))
        cpu = CpuCommunicator(_team(device, store, place), place, owns_device=True)
        cuda, why_not = connect_gpu(cpu, store, None)
        undo.pop_all()
    return cpu, cuda, why_not


def connect_gpu(cpu: CpuCommunicator, store: Any, gpu: int | None) -> tuple[CudaCommunicator | None, str]:
    """All ranks get one, or none does."""
    with contextlib.ExitStack() as undo:
        try:
            device, why_not = undo.enter_context(_open_gpu(gpu, cpu.place, cpu.team.deadline)), ""
        except gpunetio.Unavailable as error:
            device, why_not = None, str(error)
        lacking = ranks_where(cpu, device is None)
        if lacking or device is None:
            return None, why_not or f"Rank {lacking[0]} of the group has no GPU that gpunetio can use."
        cuda = CudaCommunicator(_team(device, store, cpu.place), cpu.place, owns_device=True)
        undo.pop_all()
    return cuda, ""


def share(
    cpu: CpuCommunicator, cuda: CudaCommunicator | None, place: Place, timeout: timedelta
) -> tuple[CpuCommunicator, CudaCommunicator | None]:
    """A subgroup's, on the world's connections."""

    def subteam(parent: gpunetio.Team) -> gpunetio.Team:
        usual, parent.timeout = parent.timeout, seconds(timeout)
        try:
            team = undo.enter_context(parent.subteam(place.global_ranks))
        finally:
            parent.timeout = usual
        team.deadline = team.timeout
        return team

    with starting(place), contextlib.ExitStack() as undo:
        made = CpuCommunicator(subteam(cpu.team), place), cuda and CudaCommunicator(subteam(cuda.team), place)
        undo.pop_all()
    return made


def ranks_where(cpu: CpuCommunicator, condition: bool) -> list[int]:
    flags = numpy.full(cpu.team.size, condition)
    cpu.team.all_gather(flags, cpu.stream).wait()
    return [int(rank) for rank in flags.nonzero()[0]]


def _team(device: Any, store: Any, place: Place) -> gpunetio.Team:
    own_keys = dist.PrefixStore(device.info.executor, store)
    team = gpunetio.Team(device, own_keys, rank=place.rank, size=len(place.global_ranks))
    team.label(f"PyTorch's {device.info.executor} group", place.global_ranks)
    return team


def _open_gpu(gpu: int | None, place: Place, timeout: float) -> Any:
    if not torch.cuda.is_available():
        raise gpunetio.Unavailable("PyTorch sees no GPU.")
    device = gpunetio.open("rdma", gpu=_likely_gpu(place) if gpu is None else gpu, timeout=timeout)
    if device.info.executor != "cuda":
        device.close()
        raise gpunetio.Unavailable('The config sets the executor to "cpu". Leave that out.')
    return device


def _likely_gpu(place: Place) -> int:
    """Many programs choose theirs only after init_process_group()."""
    current: int = torch.cuda.current_device()
    if current or torch._C._cuda_hasPrimaryContext(0):
        return current
    count: int = torch.cuda.device_count()
    return int(os.environ.get("LOCAL_RANK", place.global_ranks[place.rank])) % count
