"""The events by which a caller orders its streams with a buffer's. With no GPU they do nothing."""

from typing import Any, Self

import torch

__all__ = ["EventHandle", "EventOverlap"]


class EventHandle:
    """Marks the work so far on the current stream."""

    def __init__(self) -> None:
        self._event = torch.cuda.current_stream().record_event() if torch.cuda.is_available() else None

    def current_stream_wait(self) -> None:
        """Makes the current stream's later work come after it."""
        if self._event is not None:
            self._event.wait()


class EventOverlap:
    """What a call gives. After a `with` block, the current stream waits for it."""

    def __init__(self, event: EventHandle | None = None, extra_tensors: tuple[Any, ...] | None = None) -> None:
        """It keeps `extra_tensors` alive."""
        self.event, self.extra_tensors = event, extra_tensors

    def current_stream_wait(self) -> None:
        """A call with no `async_finish` gives no event, and the stream has waited for it already."""
        if self.event is not None:
            self.event.current_stream_wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.current_stream_wait()
