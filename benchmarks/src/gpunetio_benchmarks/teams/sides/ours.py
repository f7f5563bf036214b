"""Our side of the races."""

import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy

import gpunetio
from gpunetio_benchmarks.teams.sides.side import Case, Floats, Form
from gpunetio_benchmarks.teams.sides.with_torch import TorchSide

WARP = 32
GPU_TIMEOUT, CPU_TIMEOUT = 5, 60  # seconds, for a kernel's waits
HOST_TIMEOUT = 200


def open_device(on_gpu: bool) -> gpunetio.rdma.Device:
    if on_gpu:
        return gpunetio.open("rdma", executor="cuda", gpu=0, timeout=GPU_TIMEOUT)
    return gpunetio.open("rdma", executor="cpu", timeout=CPU_TIMEOUT)


class Ours(TorchSide):
    in_rank_order = True

    def close(self) -> None:
        self._team.close()
        self._team.device.close()

    def _open(self, kernels: str) -> int:
        sms = self._join()
        self._team = team = gpunetio.Team(open_device(self.on_gpu), self.group, timeout=HOST_TIMEOUT)
        if (backend := team.queue((team.rank + 1) % team.size).backend) != "dma":
            raise gpunetio.Unavailable(f"The ranks are joined by {backend}, not p2p. `gpunetio info` says why.")
        self._kernels = functools.cache(lambda: gpunetio.compile(Path(kernels), team.device))
        self._shared = functools.cache(lambda count: team.alloc(count, "float32"))
        return sms

    def _raise_failure(self) -> None:
        self._team.check()

    def _forms(self, case: Case) -> dict[str, Form]:
        if case.mode != "kernel":
            return {"all_reduce": self._from_python(case)}
        if case.exchange == "all-reduce":
            return self._all_reduces(case)
        return self._round_trips(case) if case.exchange == "round trip" else self._barriers(case)

    def _from_python(self, case: Case) -> Form:
        data = self._tensor(case) if case.plain else self._shared(case.count)
        call = self._queued(functools.partial(self._team.all_reduce, data, "sum", self.stream))
        if case.plain:
            return self._on_tensors(case, call, data, data)
        return Form(self._repeated(case, call), data.write, data.read)

    def _all_reduces(self, case: Case) -> dict[str, Form]:
        data = self._shared(case.count)
        return {
            f"a block, {threads} threads": Form(
                self._launcher("all_reduces", threads, data, case.count, case.calls), data.write, data.read
            )
            for threads in ((128, 256, 512) if self.on_gpu else (WARP,))
        }

    def _barriers(self, case: Case) -> dict[str, Form]:
        inbox, mine, seen = (self._team.alloc(case.count, "float32") for _ in range(3))
        with_puts = self._launcher("puts_and_barriers", WARP, inbox, mine, seen, case.calls)
        play = self._launcher("barriers", WARP, case.calls) if case.exchange == "barrier" else with_puts
        return {"a block": Form(play, functools.partial(_reset, mine, inbox), seen.read, trial=with_puts)}

    def _round_trips(self, case: Case) -> dict[str, Form]:
        inbox, mine = (self._team.alloc(case.count, "float32") for _ in range(2))
        arrivals, earlier = self._team.signals(1), itertools.count(0, case.calls)

        def form(kernel: str, threads: int) -> Form:
            def play() -> None:
                self._launcher(kernel, threads, inbox, mine, arrivals, next(earlier), case.calls)()

            return Form(play, functools.partial(_reset, mine, inbox), inbox.read)

        return {"a thread": form("thread_trips", 1), "a warp": form("warp_trips", WARP)}

    def _launcher(self, kernel: str, threads: int, *arguments: Any) -> Callable[[], object]:
        launch = getattr(self._kernels(), kernel)
        return self._queued(functools.partial(launch, 1, threads, (self._team, *arguments), self.stream))

    def _queued(self, launch: Callable[[], gpunetio.Launch]) -> Callable[[], object]:
        """On the cpu executor each call is waited for, as gloo's is."""
        return launch if self.on_gpu else lambda: launch().wait()


def _reset(mine: gpunetio.Buffer, inbox: gpunetio.Buffer, values: Floats) -> None:
    mine.write(values)
    inbox.write(numpy.ones_like(values))
