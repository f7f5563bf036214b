"""What an asynchronous call returns."""

import math
import threading
import weakref
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import WorkResult

import gpunetio
from gpunetio.torch._staging import Tensor

_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


def in_background(action: Callable[[], object]) -> None:
    """A thread each, since a future's callback may wait for another future."""
    thread = threading.Thread(target=action, name="gpunetio-work", daemon=True)
    thread.start()
    _threads.add(thread)


def join_background(seconds: float) -> None:
    """One that is inside PyTorch while Python exits would crash the process."""
    for thread in list(_threads):
        thread.join(seconds)


@dataclass(eq=False)
class Call:
    """One that was started. It keeps no tensor."""

    what: str
    launch: gpunetio.Launch
    stream: Any
    event: Any = None  # on a GPU, after the copies that follow the launch
    is_captured: bool = False
    is_needed: bool = True  # false for a receive that nobody has waited for
    was_waited: bool = False

    def is_pending(self) -> bool:
        """A captured one has joined its caller's stream once it was waited for."""
        return not (self.was_waited if self.is_captured else self.launch.done())


class Work(dist.Work):
    """Unless a subclass does better, its caller waits on the host."""

    def __init__(self, results: Sequence[Tensor], source: int | None = None) -> None:
        super().__init__()
        self._results, self._source = list(results), source
        self._future: Any = None

    @abstractmethod
    def is_completed(self) -> bool:
        """Whether it has ended, well or not."""

    @abstractmethod
    def finish(self, seconds: float = math.inf) -> None:
        """Blocks until it has ended, and raises each time if it failed."""

    def wait(self, timeout: timedelta | None = None) -> bool:
        self.finish(timeout.total_seconds() if timeout else math.inf)
        return True

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    def exception(self) -> Exception | None:
        try:
            if self.is_completed():
                self.finish()
        except RuntimeError as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[Tensor]:
        self.wait()
        return self._results

    def source_rank(self) -> int:
        if self._source is None:
            raise RuntimeError("Only a receive has a source rank.")
        return self._source

    def _source_rank(self) -> int:
        return self.source_rank()

    def get_future(self) -> Any:
        if self._future is None:
            self._future = self._new_future()
        return self._future

    def get_future_result(self) -> Any:
        def outcome() -> int:
            try:
                self.finish()
            except RuntimeError as error:
                is_late = getattr(error.__cause__, "status", None) == "timeout"
                return int(WorkResult.TIMEOUT if is_late else WorkResult.COMM_ERROR)
            return int(WorkResult.SUCCESS)

        return self._future_of(outcome)

    def _new_future(self) -> Any:
        return self._future_of(self.result)

    def _future_of(self, value: Callable[[], object]) -> Any:
        """Only a callback that raises can fail a future in a way that C++ sees: DDP would take the error of
        set_exception() for a result."""
        start = torch.futures.Future()
        future = start.then(lambda _: value())
        if self.is_completed():
            start.set_result(None)
        else:
            in_background(lambda: start.set_result(None))
        return future


class Several(Work):
    def __init__(self, works: Sequence[Work]) -> None:
        super().__init__([result for work in works for result in work._results])
        self._works = works

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def finish(self, seconds: float = math.inf) -> None:
        for work in self._works:
            work.finish(seconds)

    def wait(self, timeout: timedelta | None = None) -> bool:
        for work in self._works:
            work.wait(timeout)
        return True

    def _new_future(self) -> Any:
        if not (gpus := {result.device for result in self._results if result.is_cuda}):
            return super()._new_future()
        future = torch.futures.Future(devices=list(gpus))
        future.set_result(self.result())
        return future


class Done(Several):
    """Stands for a synchronous call, which leaves nothing to wait for."""

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True


DONE = Done([])
