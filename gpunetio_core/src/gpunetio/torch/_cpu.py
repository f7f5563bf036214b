"""Calls on CPU tensors. As with gloo, waiting for one blocks the thread."""

import math
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch

import gpunetio
from gpunetio.torch._communicator import Communicator, Prepare
from gpunetio.torch._failures import Place
from gpunetio.torch._staging import Staging, Tensor
from gpunetio.torch._work import DONE, Call, Work, in_background


class CpuWork(Work):
    def __init__(
        self, communicator: Communicator, call: Call, staging: Staging, results: Sequence[Tensor], source: int | None
    ) -> None:
        super().__init__(results, source)
        self._communicator, self.call, self._staging = communicator, call, staging
        self._copying = threading.Lock()

    def is_completed(self) -> bool:
        if not self.call.launch.done():
            return False
        if self._staging.copies_out:
            self.finish_quietly()
        return True

    def finish(self, seconds: float = math.inf) -> None:
        self._communicator.await_call(self.call, seconds)
        with self._copying:
            self._staging.finish()

    def finish_quietly(self) -> None:
        """A failure is left for the program to collect."""
        if self._communicator.succeeds(self.call):
            self.finish()


class CpuCommunicator(Communicator):
    device = torch.device("cpu")

    def __init__(self, team: gpunetio.Team, place: Place, *, owns_device: bool = False) -> None:
        super().__init__(team, place, owns_device=owns_device)
        self.stream = team.device.stream()
        self._staged: weakref.WeakValueDictionary[int, CpuWork] = weakref.WeakValueDictionary()  # collectives

    def collective(self, what: str, prepare: Prepare, results: Sequence[Tensor], is_async: bool) -> Work:
        if is_async:
            return self._start(what, prepare, results, self.stream)[1]
        staging = Staging(self.device)
        self.last = self._issue(what, prepare, staging, self.stream, takes_turn=True)
        self.await_call(Call(what, self.last, self.stream))
        staging.finish()
        return DONE

    def _start(
        self, what: str, prepare: Prepare, results: Sequence[Tensor], stream: Any, source: int | None = None
    ) -> tuple[Call, Work]:
        staging, is_collective = Staging(self.device), stream is self.stream
        call = Call(what, self._issue(what, prepare, staging, stream, takes_turn=is_collective), stream)
        work = CpuWork(self, call, staging, results, source)
        if is_collective:
            self.last = call.launch
        if staging.copies_out:  # its result must arrive even if nobody waits for it
            in_background(work.finish_quietly)
            if is_collective:
                self._staged[id(work)] = work
        return call, work

    def _new_stream(self) -> gpunetio.Stream:
        return self.team.device.stream()

    def _await_copies(self) -> None:
        for work in list(self._staged.values()):
            work.finish_quietly()
