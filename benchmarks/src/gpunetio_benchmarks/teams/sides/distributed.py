"""One PyTorch program on each backend of torch.distributed: an all-reduce, and a training step."""

import ctypes
import functools
import os
import time
from collections.abc import Callable
from typing import Any

import numpy
import torch
import torch.distributed as dist

import gpunetio
import gpunetio.torch
from gpunetio_benchmarks.harness import WrongResult
from gpunetio_benchmarks.teams.sides.side import Case, Form, Operands
from gpunetio_benchmarks.teams.sides.with_torch import TorchSide

OLDEST_NCCL = 23000  # that lets ranks share a GPU
VOCABULARY, CHECKED_STEPS = 8192, 3


class Distributed(TorchSide):
    def _open(self) -> int:
        return self._join()

    def _all_reduce(self) -> Callable[[Any], object]:
        return dist.all_reduce  # type: ignore[no-any-return]

    def _forms(self, case: Case) -> dict[str, Form]:
        if case.exchange == "all-reduce":
            tensor = self._tensor(case)
            return {"eager": self._on_tensors(case, functools.partial(self._all_reduce(), tensor), tensor, tensor)}
        step, losses = self._trainer(case.exchange), list[float]()

        def trial() -> None:
            losses[:] = [step().item() for _ in range(CHECKED_STEPS)]

        return {"step": Form(step, lambda _: None, lambda: numpy.array(losses), trial=trial)}

    def microseconds(self, form: str) -> float:
        if (case := self._case).mode != "host":
            return super().microseconds(form)
        play, seconds = self._prepared[form].play, 0.0
        for _ in range(case.plays):
            start = time.perf_counter()
            play()
            seconds += time.perf_counter() - start
            self._synchronize()  # so that no call waits for room in the stream
        return seconds / case.plays / case.calls * 1e6

    def close(self) -> None:
        dist.destroy_process_group()

    def _verify(self, form: Form, operands: Operands) -> None:
        if self._case.exchange == "all-reduce":
            return super()._verify(form, operands)
        step = self._trainer(None)
        expected = [step().item() for _ in range(CHECKED_STEPS)]
        if not numpy.allclose(form.result(), expected, rtol=1e-4):
            raise WrongResult(f"The losses were {form.result()}, and one process's are {expected}.")
        return None

    def _trainer(self, wrapper: str | None) -> Callable[[], Any]:
        """Its step gives the loss on this rank's batch. With no wrapper, it takes every rank's batch in turn."""
        import transformers
        from torch.distributed.fsdp import fully_shard

        layers, width, batch, length = (6, 768, 8, 256) if self.on_gpu else (4, 256, 2, 64)
        sizes = {"vocab_size": VOCABULARY, "n_layer": layers, "n_embd": width, "n_head": width // 64}
        torch.manual_seed(0)
        with torch.device(self.where):
            model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, use_cache=False)).eval()
            batches = torch.randint(VOCABULARY, (self.place.size, batch, length))
        if wrapper == "DDP":
            model = torch.nn.parallel.DistributedDataParallel(model)
        elif wrapper:
            mesh = dist.device_mesh.DeviceMesh.from_group(self.group, torch.device(self.where).type)
            for module in (*model.transformer.h, model):
                fully_shard(module, mesh=mesh)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        ranks = [self.place.rank] if wrapper else range(self.place.size)

        def step() -> Any:
            optimizer.zero_grad()
            losses = {}
            for rank in ranks:
                losses[rank] = model(batches[rank], labels=batches[rank]).loss
                (losses[rank] / len(ranks)).backward()
            optimizer.step()
            return losses[self.place.rank]

        return step


class Ours(Distributed):
    backend, in_rank_order = "gpunetio", True

    def _open(self) -> int:
        os.environ["GPUNETIO_EXECUTOR"] = "cuda" if self.on_gpu else "cpu"
        return self._join()

    def _raise_failure(self) -> None:
        gpunetio.torch.team().check()


class Team(Ours):
    def _all_reduce(self) -> Callable[[Any], object]:
        return gpunetio.torch.team().all_reduce


class Gloo(Distributed):
    backend = "gloo"


class Nccl(Distributed):
    backend = "nccl"

    def _open(self) -> int:
        ctypes.CDLL("libnccl.so.2").ncclGetVersion(ctypes.byref(version := ctypes.c_int()))
        if version.value < OLDEST_NCCL:
            raise gpunetio.Unavailable(f"NCCL {version.value} refuses a shared GPU: pip install -U nvidia-nccl-cu13.")
        return self._join()
