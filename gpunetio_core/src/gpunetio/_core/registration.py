"""Memory as every backend of a device has registered it."""

import contextlib
import json
import logging
import weakref
import zlib
from typing import Any, Literal

from gpunetio._core import wire
from gpunetio._core.device_state import DeviceState
from gpunetio._core.handle import Guards, Handle
from gpunetio._core.open_backend import OpenBackend
from gpunetio._errors import UsageError
from gpunetio._runtime.executor import Memory
from gpunetio._runtime.lifetimes import CONTROL
from gpunetio.backend import Access

LOG = logging.getLogger("gpunetio.memory")
_described: "weakref.WeakValueDictionary[str, Registration]" = weakref.WeakValueDictionary()


class Lease:
    """Held by a buffer and its views. The registration closes when the last of them goes."""


class Registration:
    def __init__(
        self,
        device: DeviceState,
        memory: Memory,
        access: Access,
        kind: Literal["buffer", "signals"],
        lease: Lease,
        tensor: Any = None,
        described: str = "",
    ) -> None:
        """`tensor` is PyTorch's, if it is the one that was registered. `described` is its shape and type."""
        self._device, self._kind, self._access = device, kind, access
        self.keys: tuple[int, ...] = ()
        self.handles: weakref.WeakSet[Handle] = weakref.WeakSet()  # those whose arguments name it
        self.guards: Guards = () if tensor is None or not memory.nbytes else ((tensor.data_ptr, memory.address),)
        self._routes: dict[str, dict[str, Any]] = {}
        self._memory: Memory | None = memory
        self._why_closed = f"The {kind} or its device was closed. Make a new one."
        self._deregistrations = contextlib.ExitStack()
        with CONTROL:
            device._check_open()
            self.close = device._scope.add(self._release).when_dropped(lease)
            try:
                if device._checker:
                    self._deregistrations.callback(device._checker.watch(memory, f"{described} {kind}".strip()))
                for port in device._ports:
                    self._extend(port)
            except BaseException:
                self.close()
                raise
            device._registered.add(self)
        LOG.debug("Registered %d bytes of %s memory with %s.", memory.nbytes, memory.kind, device._name)

    @staticmethod
    def behind(descriptor: wire.Descriptor) -> "Registration | None":
        """The open one of this process that it describes, if any."""
        found = _described.get(_identity(descriptor.device, descriptor.routes))
        return None if found is None or found.closed else found  # in a forked child, it is the parent's

    @property
    def short_identity(self) -> int:
        return short_identity(f"{self._device._id:016x}", self._routes)

    @property
    def closed(self) -> bool:
        return self._memory is None or self._device.closed

    @property
    def memory(self) -> Memory:
        """Every use of the memory comes through here, so a tensor that has moved is noticed."""
        self.check_place()
        if (memory := self._memory) is None or self._device.closed:
            raise UsageError(self._why_closed)
        return memory

    def check_place(self) -> None:
        if any(address_now() != address for address_now, address in self.guards):
            self._why_closed = (
                "The registered tensor has been given other memory, as share_memory_(), set_() and assigning to .data "
                "do, so its buffer is closed. Register it again, and send peers the new descriptor."
            )
            self.close()
            raise UsageError(self._why_closed)

    def descriptor(self, part: tuple[int, int] | None = None) -> bytes:
        """`part` is a view's offset and size."""
        nbytes, device = self.memory.nbytes, f"{self._device._id:016x}"
        if not self._routes:
            raise UsageError("Only an rdma device's memory has a descriptor. Register the array with one.")
        _described[_identity(device, self._routes)] = self
        version = wire.VIEWS_VERSION if part else wire.VERSION
        fields = {"gpunetio": self._kind, "version": version, "device": device, "nbytes": nbytes, "part": part}
        return wire.encode(wire.Descriptor.model_validate(fields | {"routes": self._routes}))

    def _extend(self, port: OpenBackend) -> None:
        """Registers it with the device's next backend."""
        if self._memory is None:
            return
        buffer = self._deregistrations.enter_context(
            contextlib.closing(port.driver.register(self._memory, self._access))
        )
        self.keys = (*self.keys, buffer.key)
        if port.protocol:
            self._routes[port.protocol] = buffer.descriptor().model_dump(mode="json")

    def _release(self) -> None:
        try:
            self._deregistrations.close()
        finally:  # the memory outlives its keys
            _described.pop(_identity(f"{self._device._id:016x}", self._routes), None)
            self._memory, self.guards = None, ()
            self._device._forget_arguments(list(self.handles))


def short_identity(device: str, routes: dict[str, dict[str, Any]]) -> int:
    """The same at the owner and at its peers, so a trace can match a signal with its waiter."""
    return zlib.crc32(_identity(device, routes).encode()) or 1


def _identity(device: str, routes: dict[str, dict[str, Any]]) -> str:
    """The first route stays the same when a device gains a backend."""
    return json.dumps([device, next(iter(routes.items()), None)], sort_keys=True)
