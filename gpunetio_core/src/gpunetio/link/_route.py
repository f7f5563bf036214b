"""A connected link as its kernels take it, and the shapes of its transfers."""

import struct
from collections.abc import Sequence
from typing import Any

from gpunetio import rdma
from gpunetio._core.buffer import Buffer
from gpunetio._core.handle import Guards, Handle
from gpunetio._core.pages import planning
from gpunetio._core.pages.layout import Layout, Span
from gpunetio._errors import UsageError, suggest
from gpunetio._native import ffi
from gpunetio.link import _inbox
from gpunetio.link._address import FarEnd
from gpunetio.link._hub import Hub

LONGEST_POST = 4 << 20  # bytes of neighbouring pages: a deadline sees progress as each post ends
MOST_SHAPES = 1024


class Route(Handle):
    _kernel_type = "@link::Route"
    _stamp_at = 8

    def __init__(
        self, hub: Hub, queue: rdma.Queue, own: dict[str, tuple[Buffer, Layout]], far: FarEnd, serial: int
    ) -> None:
        self.device = device = hub.device
        self.queue, self.far_status, self._own, self._serial = queue, far.status, own, serial
        self._far = {name: layout for name, (_, layout) in far.arrays.items()}
        self._copies = queue._driver.kernels_copy
        self.kernels = hub.kernels[self._copies]
        self._numbers = {name: number for number, name in enumerate(far.arrays)}
        self._arrays = device.table(own[name][0] for name in far.arrays)
        parts: list[Handle] = [
            queue,
            self._arrays,
            device.table(remote for remote, _ in far.arrays.values()),
            device.alloc(_inbox.LONGEST_RECORD, access="none"),
            device.alloc(1, "uint64", memory="host", access="none"),
            far.inbox,
            far.status,
            far.arrived,
        ]
        end = struct.pack("2Q", 0, _inbox.RING_BYTES) + b"".join(part.handle for part in parts)
        self._state = device._executor.allocate(len(end), device._executor.own_memory)
        self._state.write(end)
        self._kept: object = self._state, parts, [part._resources() for part in (*parts, far.lease)]
        self._shapes: dict[object, planning.Shape] = {}
        self._sent = 0  # bytes of notices, with any that a kernel then refused

    @property
    def handle(self) -> bytes:
        return struct.pack("2Q", self._state.address, 0)

    def close(self) -> None:
        """Once its queue is closed. A traceback may keep this object, which must not keep the peer's memory."""
        self.device._forget_arguments([self])
        self._kept = None

    def may_wait(self, record_bytes: int) -> bool:
        """Whether the next transfer, which has such a notice, may have to wait for the peer."""
        self._sent += record_bytes
        if not (self._copies and (status := self.far_status._mapped)):
            return True
        return bool(record_bytes and self._sent - ffi.cast("uint64_t*", status)[_inbox.TAKEN] > _inbox.RING_BYTES)

    def shape(self, is_put: bool, names: Any, part: tuple[Any, Any, Any]) -> planning.Shape:
        """`part` is the caller's nbytes, dst_offset and src_offset."""
        if names is not None:
            names = (names,) if isinstance(names, str) else tuple(names)
        key = is_put, names, part, type(part[0]), type(part[1]), type(part[2])  # 8.0 equals 8
        if (shape := self._shapes.get(key)) is None:
            if len(self._shapes) >= MOST_SHAPES:
                self._shapes.clear()
            shape = self._shapes[key] = self._make_shape(is_put, self._own if names is None else names, part)
        return shape

    def _make_shape(self, is_put: bool, names: Any, part: tuple[Any, Any, Any]) -> planning.Shape:
        spans, crosses_bus = [], False
        for name in dict.fromkeys(names):
            if name not in self._own:
                raise UsageError(f"The name {name!r:.60} is unknown to this link. {suggest(str(name), self._own)}")
            if name not in self._far:
                raise UsageError(f"The name {name!r} is unknown to the other end. Leave it out with names=[...].")
            (buffer, near), far = self._own[name], self._far[name]
            if buffer._readonly and not is_put:
                raise UsageError(f"The array {name!r} is read-only. Give the link a writable one.")
            dst, src = (far, near) if is_put else (near, far)
            spans.append(Span.between(repr(name), self._numbers[name], dst, src, part))
            crosses_bus |= buffer.memory == "host"
        grid = planning.POSTING if not self._copies else planning.OVER_THE_BUS if crosses_bus else planning.WITHIN_GPUS
        return planning.Shape(self.device._executor, spans, self._serial, grid, None if self._copies else LONGEST_POST)

    def _queues(self) -> Sequence[rdma.Queue]:
        return (self.queue,)

    def _resources(self) -> object:
        if (kept := self._kept) is None:
            raise UsageError("The link has ended. Make a new one.")
        return kept

    def _guards(self) -> Guards:
        return self._arrays._guards()
