"""What PyTorch calls to make a group, and what programs can ask of one."""

import atexit
import sys
import weakref
from typing import Any

import torch
import torch.distributed as dist

import gpunetio
from gpunetio.torch import _connecting, _operators
from gpunetio.torch._calls import Calls
from gpunetio.torch._failures import Place
from gpunetio.torch._group import NAME, Group
from gpunetio.torch._observers import hide_from_compiler, members_of
from gpunetio.torch._work import Work, join_background

_groups: weakref.WeakValueDictionary[int, Group] = weakref.WeakValueDictionary()


def register() -> None:
    """Makes "gpunetio" a backend of torch.distributed, for CPU and CUDA tensors."""
    hide_from_compiler([*vars(Calls).values(), Group.barrier, *members_of(Work)])  # it must trace a group's name
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])


def team(group: Any = None, device: Any = None) -> gpunetio.Team:
    """The team behind a group, by default the world, for kernels of your own. `device` is "cuda" or "cpu"; by default
    it is the GPU's team if there is one.

    The team's collectives and the group's take the same turns, so never let one of each run at once."""
    ours = _ours(group)
    is_cuda = bool(ours.cuda) if device is None else torch.device(device).type == "cuda"
    return ours.communicator(is_cuda).team


def shrink(group: Any = None, *, minority: bool = False) -> Any:
    """Destroys the group, and gives a new one of its living ranks, numbered from 0 in their order. All of them call it.

    By default that is the world: every other group is then destroyed too, and the global ranks change. It raises, and
    leaves the group as it was, unless more than half of the ranks take part. Pass `minority` only if you know that the
    others are dead."""
    old = _ours(group)
    rank, timeout, living = old.rank(), old.timeout, old.agree_on_survivors(minority)
    if old is not dist.group.WORLD:
        ranks = [old.place.global_ranks[survivor] for survivor in living]
        old.abort()
        dist.destroy_process_group(old)
        return dist.new_group(ranks, timeout, NAME, use_local_synchronization=True, group_desc=old.group_desc)
    store, gpu = dist.PrefixStore("shrunk", old.get_group_store()), old.cuda and old.cuda.device
    old.abort()
    dist.destroy_process_group()
    dist.init_process_group(
        NAME, store=store, rank=living.index(rank), world_size=len(living), timeout=timeout, device_id=gpu
    )
    return dist.group.WORLD


def _ours(group: Any) -> Group:
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, Group):
        raise TypeError(f'Expected a group of the backend "gpunetio" that has this rank, not {group!r:.60}.')
    return group


def _create(given: Any, options: object) -> Group:
    if options is not None:
        raise ValueError(
            f"gpunetio takes no pg_options, but got {type(options).__name__}. Leave them out, and use gpunetio.toml."
        )
    _operators.install()
    global_ranks = list(given.global_ranks_in_group) or list(range(given.group_size))
    place, world = Place(given.group_rank, global_ranks), dist.group.WORLD
    if isinstance(world, Group):
        communicators = _connecting.share(world.cpu, world.cuda, place, given.timeout)
        group = Group(given.store, place, given.timeout, *communicators, world.why_no_cuda)
    else:
        group = Group(given.store, place, given.timeout, *_connecting.connect(given.store, place, given.timeout))
    _groups[id(group)] = group
    return group


@atexit.register
def _end_groups() -> None:
    """A program that ends without destroy_process_group() may still have calls under way, which its peers need."""
    for group in reversed(list(_groups.values())):
        try:
            group.abort() if hasattr(sys, "last_value") else group.shutdown()
        except dist.DistError as error:
            print(f"Nobody collected this failure: {error}", file=sys.stderr)
    join_background(1)
