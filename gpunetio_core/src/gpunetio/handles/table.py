"""An array of handles in the executor's memory."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from gpunetio.errors import UsageError
from gpunetio.handles.base import Handle, pack

if TYPE_CHECKING:
    from gpunetio.handles.device import Device
    from gpunetio.handles.queue import Queue

LARGEST_HANDLE = 128  # bytes; a table of only None must serve as a Span of anything


class Table(Handle):
    """From `dev.table`. Kernels take it as `Span<T>`."""

    def __init__(self, device: Device, handles: Iterable[Handle | None]) -> None:
        self.device = device
        self._items = tuple(handles)
        present = [item for item in self._items if item is not None]
        for item in present:
            if not isinstance(item, Handle) or item._kernel_type != present[0]._kernel_type:
                raise TypeError(f"A table holds handles of one kind, and None. It cannot take {item!r}.")
            if item.device is not device:
                raise UsageError(f"{item!r} belongs to another device. Make the table from that one.")
        self._kernel_type = "[" + (present[0]._kernel_type if present else "")
        absent = bytes(len(present[0].handle) if present else LARGEST_HANDLE)
        contents = b"".join(absent if item is None else item.handle for item in self._items)
        self._memory = device._executor.allocate(len(contents), device._executor.own_memory)
        self._memory.write(contents)
        self._kept = [item._resources() for item in present]
        self._all_queues = tuple(dict.fromkeys(queue for item in present for queue in item._queues()))
        self._handle = pack("gpunetio_span", items=self._memory.address, count=len(self._items))

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> Handle | None:
        return self._items[index]

    def __repr__(self) -> str:
        return f"<gpunetio.Table of {len(self)}>"

    @property
    def handle(self) -> bytes:
        self.device._check_open()
        return self._handle

    def _queues(self) -> Sequence[Queue]:
        return self._all_queues

    def _resources(self) -> object:
        return self._memory, self._kept
