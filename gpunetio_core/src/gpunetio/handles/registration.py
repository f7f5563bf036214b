"""Memory as every backend of a device has registered it."""

from __future__ import annotations

import contextlib
import weakref
from typing import TYPE_CHECKING, Literal

from gpunetio.backend.device import Access
from gpunetio.errors import UsageError
from gpunetio.executors.activity import ACTIVITY
from gpunetio.executors.base import Memory
from gpunetio.handles import wire

if TYPE_CHECKING:
    from gpunetio.handles.device import Device


class Registration:
    def __init__(self, device: Device, memory: Memory, access: Access, kind: Literal["buffer", "signals"]) -> None:
        self._kind = kind
        self._memory: Memory | None = memory
        with device._open(), contextlib.ExitStack() as undo:
            undo.callback(lambda: memory)  # it outlives its keys
            buffers = [undo.enter_context(contextlib.closing(p.driver.register(memory, access))) for p in device._ports]
            self.keys = [buffer.key for buffer in buffers]
            routes = {
                port.protocol: buffer.descriptor().model_dump(mode="json")
                for port, buffer in zip(device._ports, buffers, strict=True)
                if port.protocol
            }
            fields = {
                "gpunetio": kind,
                "version": wire.VERSION,
                "device": f"{device._id:016x}",
                "nbytes": memory.nbytes,
            }
            self._descriptor = wire.Descriptor.model_validate(fields | {"routes": routes}) if routes else None
            self._deregister = device._until_closed(undo.pop_all().close)
            device._closeables.add(self)
        weakref.finalize(self, ACTIVITY.defer, self._deregister).atexit = False

    @property
    def closed(self) -> bool:
        return self._memory is None

    @property
    def memory(self) -> Memory:
        if self._memory is None:
            raise UsageError(f"The {self._kind} or its device was closed. Make a new one.")
        return self._memory

    @property
    def descriptor(self) -> bytes:
        self.memory  # noqa: B018 - raises once closed
        if self._descriptor is None:
            raise UsageError("Only an rdma device's memory has a descriptor. Register the array with one.")
        return wire.encode(self._descriptor)

    def close(self) -> None:
        self._deregister()
        self._memory = None
