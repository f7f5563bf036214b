"""On which stream a call runs."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from deep_ep.utils import EventHandle, EventOverlap


class SideStream:
    """A normal call with `async_finish` runs on it, so that it can overlap the caller's work."""

    def __init__(self, on_gpu: bool) -> None:
        self.stream = torch.cuda.Stream(priority=-1) if on_gpu else None
        self._last: tuple[EventHandle, bool] | None = None  # the end of the last call, and whether a graph has it

    def run(
        self, call: Callable[[], tuple[Any, ...]], inputs: Iterable[Any], after: EventOverlap | None, async_finish: bool
    ) -> tuple[Any, ...]:
        """Gives what `call` does, and an event. It follows `after`, or else the current stream's work."""
        if self.stream is None:
            return *call(), EventOverlap(EventHandle() if async_finish else None)
        current, starts = torch.cuda.current_stream(), [after.event] if after and after.event else []
        if not starts or torch.cuda.is_current_stream_capturing():  # in a graph, that keeps it behind the last call
            starts.append(EventHandle())
        with torch.cuda.stream(self.stream if async_finish else current):
            for start in starts:
                start.current_stream_wait()
            self.follow()
            results = call()
            self._last = done, _ = EventHandle(), torch.cuda.is_current_stream_capturing()
        if not async_finish:
            return *results, EventOverlap()
        # PyTorch would otherwise reuse a tensor's memory in the order of the stream that made it.
        for tensor in _tensors(inputs):
            tensor.record_stream(self.stream)
        for tensor in _tensors(results):
            tensor.record_stream(current)
        return *results, EventOverlap(done)

    def follow(self) -> None:
        """Puts the current stream after the last call. Across a graph's edge, the caller orders them."""
        if self._last and not (self._last[1] or torch.cuda.is_current_stream_capturing()):
            self._last[0].current_stream_wait()
        elif self._last and self._last[1] and self.stream is not None and _is_capturing(self.stream):
            torch.cuda.current_stream().wait_stream(self.stream)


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


def _is_capturing(stream: Any) -> bool:
    with torch.cuda.stream(stream):
        return bool(torch.cuda.is_current_stream_capturing())


def _tensors(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, tuple):
            yield from _tensors(value)
        elif isinstance(value, torch.Tensor) and value.is_cuda:
            yield value
