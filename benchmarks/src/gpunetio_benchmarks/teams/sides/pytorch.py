"""PyTorch's all-reduces: on its symmetric memory, and by gloo."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed
from torch.distributed import _symmetric_memory

from gpunetio_benchmarks.teams.sides.side import MIB, Case, Form
from gpunetio_benchmarks.teams.sides.with_torch import TorchSide

MOST_FOR_ONE_SHOT = 4 * MIB  # every rank reads all of every operand, which has lost well before this size


class SymmetricMemory(TorchSide):
    def _open(self) -> int:
        self._symmetric = functools.cache(self._allocate)
        return self._join()

    def _allocate(self, count: int) -> Any:
        tensor = _symmetric_memory.empty(count, dtype=torch.float32, device=self.where).zero_()
        _symmetric_memory.rendezvous(tensor, self.group.group_name)
        return tensor

    def _forms(self, case: Case) -> dict[str, Form]:
        shared, own, group = self._symmetric(case.count), self._tensor(case), self.group.group_name
        ops, call = torch.ops.symm_mem, functools.partial
        two_shot = call(ops.two_shot_all_reduce_.default, shared, "sum", group)
        two_shot_out = call(ops.two_shot_all_reduce_out.default, shared, "sum", group, own)

        calls: dict[str, tuple[Callable[[], object], Any, Any]]  # with the operand and the result
        if case.plain:
            one_shot = call(ops.one_shot_all_reduce_copy_out.default, shared, own, "sum", group, own)
            calls = {
                "one-shot": (one_shot, own, own),  # its kernel does both copies
                "two-shot, then a copy": (lambda: (shared.copy_(own), two_shot(), own.copy_(shared)), own, own),
                "two-shot, into the tensor": (lambda: (shared.copy_(own), two_shot_out()), own, own),
            }
        else:
            one_shot = call(ops.one_shot_all_reduce_out.default, shared, "sum", group, own)
            calls = {"one-shot": (one_shot, shared, own), "two-shot": (two_shot, shared, shared)}
        if case.nbytes > MOST_FOR_ONE_SHOT:
            del calls["one-shot"]
        return {name: self._on_tensors(case, *parts) for name, parts in calls.items()}


class Gloo(TorchSide):
    def _open(self) -> int:
        return self._join()

    def _forms(self, case: Case) -> dict[str, Form]:
        tensor = self._tensor(case)
        return {"all_reduce": self._on_tensors(case, lambda: torch.distributed.all_reduce(tensor), tensor, tensor)}
