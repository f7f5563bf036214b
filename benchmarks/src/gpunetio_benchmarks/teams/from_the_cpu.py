"""The baseline's ranks: a PyTorch stream each, which the CPU orders with events."""

import contextlib
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from numpy.typing import NDArray

from gpunetio_benchmarks.harness import (
    Session,
    verify,
)
from gpunetio_benchmarks.teams.ranks import RANKS

BASELINE = "the same exchange driven from the CPU with PyTorch copies and events, in the fastest of its forms"

Copy = Callable[[Sequence[Any], Sequence[Any]], object]  # to each of the first tensors, from each of the second


def can_run(session: Session) -> bool:
    if not importlib.util.find_spec("torch"):
        return False
    import torch

    return not session.on_gpu or bool(torch.cuda.is_available())


class Conductor:
    """Without a GPU, operations just run in turn."""

    def __init__(self, session: Session) -> None:
        import torch

        self.torch, self._on_gpu = torch, session.on_gpu
        self.device = torch.device("cuda", session.device.info.gpu) if session.on_gpu else torch.device("cpu")
        self._streams = [torch.cuda.Stream(self.device) for _ in range(RANKS * session.on_gpu)]
        self._events = [torch.cuda.Event() for _ in self._streams]
        self.copiers: dict[str, Copy] = {"copy_": _copy_each, "_foreach_copy_": torch._foreach_copy_}

    def tensor(self, values: NDArray[Any], dtype: Any = None) -> Any:
        return self.torch.from_numpy(values).to(self.device, dtype, copy=True)

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> list[Any]:
        return [self.torch.zeros(shape, dtype=dtype, device=self.device) for _ in range(RANKS)]

    def ranks(self) -> Iterator[int]:
        """Each in turn, with its stream current."""
        for rank in range(RANKS):
            if self._on_gpu:
                self.torch.cuda.set_stream(self._streams[rank])
            yield rank

    def gather(self) -> None:
        """Rank 0 waits for the others."""
        for stream, event in zip(self._streams[1:], self._events[1:], strict=True):
            event.record(stream)
            event.wait(self._streams[0])

    def release(self) -> None:
        """The others wait for rank 0."""
        if self._on_gpu:
            self._events[0].record(self._streams[0])
        for stream in self._streams[1:]:
            self._events[0].wait(stream)

    def meet(self) -> None:
        self.gather()
        self.release()

    def require_equal(self, actual: Any, expected: Any) -> None:
        if not self.torch.equal(actual, expected):  # on the GPU, which is quicker
            verify("value in the baseline's result", actual.float().cpu().numpy(), expected.float().cpu().numpy())

    def eagerly(self, step: Callable[[], object], repeats: int, plays: int) -> None:
        with self._alone():
            for _ in range(repeats * plays):
                step()

    def capture(self, step: Callable[[], object], repeats: int) -> Callable[[int], None]:
        """One graph for all ranks, in which the events become edges."""
        graph = self.torch.cuda.CUDAGraph()
        with self._alone(), self.torch.cuda.graph(graph, stream=self._streams[0], capture_error_mode="thread_local"):
            self.release()
            try:
                for _ in range(repeats):
                    step()
            finally:
                self.gather()
                self.torch.cuda.set_stream(self._streams[0])  # a capture must end where it began

        def play(plays: int) -> None:
            with self._alone():
                for _ in range(plays):
                    graph.replay()

        return play

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """After all earlier work, and before all later."""
        if not self._on_gpu:
            yield
            return
        self.torch.cuda.synchronize(self.device)
        with self.torch.cuda.stream(self._streams[0]):
            yield
        self.torch.cuda.synchronize(self.device)


def _copy_each(targets: Sequence[Any], sources: Sequence[Any]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
