"""On which stream a call runs."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from deep_ep.utils import EventHandle, EventOverlap


class SideStream:
    """The normal calls run on it, so that they can overlap the caller's work."""

    def __init__(self, on_gpu: bool) -> None:
        self.stream = torch.cuda.Stream(priority=-1) if on_gpu else None

    def run(
        self, call: Callable[[], tuple[Any, ...]], inputs: Iterable[Any], after: EventOverlap | None, async_finish: bool
    ) -> tuple[Any, ...]:
        """Gives what `call` does, and an event. It starts `after` that event, or else after the current stream's work."""
        if self.stream is None:
            return *call(), EventOverlap(EventHandle() if async_finish else None)
        current, start = torch.cuda.current_stream(), (after and after.event) or EventHandle()
        with torch.cuda.stream(self.stream):
            start.current_stream_wait()
            results = call()
            done = EventHandle()
        # PyTorch would otherwise reuse a tensor's memory in the order of the stream that made it.
        for tensor in _tensors(inputs):
            tensor.record_stream(self.stream)
        for tensor in _tensors(results):
            tensor.record_stream(current)
        if not async_finish:
            done.current_stream_wait()
        return *results, EventOverlap(done if async_finish else None)


class CallersStreams:
    """The low-latency calls run on the current stream, and must keep their order if that changes."""

    def __init__(self, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self._last: Any = None
        self._was_capturing = False

    def follow(self) -> None:
        if not self._on_gpu:
            return
        current, is_capturing = torch.cuda.current_stream(), torch.cuda.is_current_stream_capturing()
        if self._last not in (None, current) and not (is_capturing or self._was_capturing):  # a graph has its own order
            current.wait_stream(self._last)
        self._last, self._was_capturing = current, is_capturing


def _tensors(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, tuple):
            yield from _tensors(value)
        elif isinstance(value, torch.Tensor) and value.is_cuda:
            yield value
