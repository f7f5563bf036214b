"""One process's pool and sides, and calls of its methods from this process or another."""

import contextlib
import json
import os
import sys
import time
from typing import Any

import numpy

import gpunetio
from gpunetio import rdma
from gpunetio_benchmarks.child import Child
from gpunetio_benchmarks.harness import WrongResult
from gpunetio_benchmarks.pages.pool import Indices, milliseconds, numbered, scattered, verify_moved
from gpunetio_benchmarks.pages.sides import PATIENCE, BareKernel, Nixl, Ours

OURS, BARE, COPY = "gpunetio", "a bare kernel", "one plain copy"
NIXL, POLLED_NIXL = "NIXL", "NIXL with no progress thread"


class End:
    """Its `number` is 0 or 1. Its methods take and give only what JSON holds."""

    def __init__(self, device: rdma.Device, number: int) -> None:
        self._device, self._number, self._xp = device, number, device.xp
        self._lists: dict[int, tuple[Indices, Indices]] = {}
        self._earlier: list[object] = []  # NIXL cannot outlive the memory that it has registered

    def open(self, pages: int, page_bytes: int, is_nixl: bool) -> dict[str, list[str]]:
        device, gpu, shape = self._device, self._device.info.gpu, (pages, page_bytes // 8)
        # UCX shares only what cudaMalloc gave, and p2p only host memory that is its own.
        pool = device.alloc(shape, "uint64") if gpu is None else device.register(self._xp.empty(shape, "uint64"))
        self._array, self._lists = pool.array, {}
        self._sides: dict[str, Any]
        if is_nixl:
            self._sides = {name: Nixl(self._array, gpu, has_thread=name == NIXL) for name in (NIXL, POLLED_NIXL)}
        else:
            self._sides = {OURS: Ours(device, pool), BARE: BareKernel(device, pool)}
        self._earlier.append((pool, self._sides))
        self.fill()
        return {name: side.address for name, side in self._sides.items()}

    def connect(self, addresses: dict[str, list[str]]) -> None:
        for name, side in self._sides.items():
            side.connect(addresses[name])

    def fill(self) -> None:
        self._array[...] = numbered(self._xp, self._array.shape, self._number)
        self._finish()

    def check(self, count: int) -> None:
        """And refills, so that no later run can pass on this one's pages."""
        verify_moved(self._xp, self._array, self._number, 1 - self._number, *self._chosen(count))
        self.fill()

    def time_move(self, name: str, count: int, is_put: bool) -> float:
        if name == COPY:
            return milliseconds(self._copy, count)()
        return milliseconds(self._sides[name].move, is_put, *self._chosen(count))()

    def put(self, name: str, count: int, notice: str) -> int:
        """Gives when it began, by a clock that all processes share."""
        move, lists, start = self._sides[name].move, self._chosen(count), time.monotonic_ns()
        move(True, *lists, notice.encode())
        return start

    def next_notice(self, name: str) -> tuple[int, str]:
        look, end = self._sides[name].notices, time.monotonic() + PATIENCE
        while not (notices := look()) and time.monotonic() < end:
            pass
        return time.monotonic_ns(), b"".join(notices).decode()

    def _chosen(self, count: int) -> tuple[Indices, Indices]:
        if count not in self._lists:
            self._lists[count] = scattered(len(self._array), count)
        return self._lists[count]

    def _copy(self, count: int) -> None:
        self._array[:count] = self._array[-count:]
        self._finish()

    def _finish(self) -> None:
        if self._xp is not numpy:
            self._xp.cuda.get_current_stream().synchronize()


def serve(where: dict[str, Any], number: int) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # NIXL logs to standard output
    with gpunetio.open("rdma", backend="dma", also=(), require=(), nic="auto", **where) as device:
        if device.info.gpu is not None:
            device.xp.cuda.Device(device.info.gpu).use()
        end = End(device, number)
        for method, *arguments in map(json.loads, sys.stdin):
            print(file=answers)  # it has begun
            try:
                print(json.dumps([getattr(end, method)(*arguments), None]), file=answers)
            except WrongResult as error:
                print(json.dumps([None, str(error)]), file=answers)


class Far(Child):
    """An end in a process of its own."""

    def __init__(self, stack: contextlib.ExitStack, where: dict[str, Any], number: int) -> None:
        super().__init__(stack, f"from {__name__} import serve; serve({where}, {number})")

    def begin(self, *call: object) -> None:
        self.tell(json.dumps(call).encode())
        self.read()

    def answer(self) -> Any:
        result, wrong = json.loads(self.read())
        if wrong:
            raise WrongResult(wrong)
        return result

    def __call__(self, *call: object) -> Any:
        self.begin(*call)
        return self.answer()
