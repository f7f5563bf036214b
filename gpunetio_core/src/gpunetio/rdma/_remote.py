"""A peer's memory, attached by its descriptor."""

import contextlib
import weakref
from typing import Self

from gpunetio._core import wire
from gpunetio._core.device_state import DeviceState
from gpunetio._core.handle import Guards, Handle, pack
from gpunetio._core.registration import Registration, short_identity
from gpunetio._errors import Unavailable, UsageError, WireError
from gpunetio.backend import Route

WORD = 8  # bytes of a signal


class _Attachment:
    """Its routes close when the last kernel or table that could use them has gone."""

    memory: object = None


class Remote(Handle):
    """From `dev.attach`. Kernels take it as `rdma::Remote`."""

    _kernel_type = "@rdma::Remote"
    _alias = 0  # its address here, if it is this process's own memory
    _link: str | None = None  # of the last queue that it was checked for
    nbytes: int
    """Its size in bytes."""
    backends: tuple[str, ...]
    """Those of the device that can reach it."""

    def __init__(self, device: DeviceState, descriptor: wire.Descriptor) -> None:
        self.device = device
        self._start, self.nbytes = descriptor.part or (0, descriptor.nbytes)
        self._peer, self._identity = int(descriptor.device, 16), object()
        self._signals = short_identity(descriptor.device, descriptor.routes) if descriptor.gpunetio == "signals" else 0
        attachment = _Attachment()
        with contextlib.ExitStack() as undo:
            self._routes = _attach(device, descriptor, undo)
            device._scope.add(undo.pop_all().close).when_dropped(attachment)
        ports = [port for port, route in zip(device._ports, self._routes, strict=True) if route]
        self.backends = tuple(dict.fromkeys(port.candidate.backend for port in ports))
        self._mapped = next((route.mapped for route in self._routes if route and route.mapped), 0)
        own = Registration.behind(descriptor)
        self._own = weakref.ref(own) if own else None
        if own:
            self._alias = own.memory.address + self._start
            own.handles.add(self)
            if self._mapped or any(port.driver.limits.get("max_processes") == 1 for port in ports):
                attachment.memory = own.memory  # kernels may be storing to it when its owner closes it
        self._attachment: _Attachment | None = attachment

    def __repr__(self) -> str:
        return f"<gpunetio.rdma.{type(self).__name__}, {self.nbytes} bytes>"

    @property
    def handle(self) -> bytes:
        """The kernel's argument, for launchers of your own. Its layout is private."""
        self._resources()
        routes = [
            ((route.base + self._start_for(port.nic_index)) % 2**64, route.key) if route else (0, 0)
            for port, route in zip(self.device._ports, self._routes, strict=False)  # it may have gained a backend
        ]
        return pack(
            "gpunetio_remote",
            bytes=self.nbytes,
            device=self.device._id,
            peer=self._peer,
            mapped=self._mapped and self._mapped + self._start,
            alias=self._alias,
            routed=sum(1 << slot for slot, route in enumerate(self._routes) if route),
            identity=self._signals,
            routes=routes,
        )

    def close(self) -> None:
        """Launches that have taken it keep it until they end."""
        self._attachment = None
        self.device._forget_arguments([self])
        self.device._executor.tidy()

    def _start_for(self, nic: int) -> int:
        return self._start

    def _part(self, start: int, nbytes: int) -> Self:
        part = type(self).__new__(type(self))
        vars(part).update(vars(self), _arguments={}, _identity=object(), _start=self._start + start, nbytes=nbytes)
        part._alias = self._alias and self._alias + start
        if own := self._own and self._own():
            own.handles.add(part)
        return part

    def _resources(self) -> object:
        if self._attachment is None or self.device.closed:
            raise UsageError("The attached memory or its device was closed. Attach the descriptor again.")
        if own := self._own and self._own():
            own.check_place()
        return self._attachment

    def _guards(self) -> Guards:
        return own.guards if (own := self._own and self._own()) else ()


class RemoteSignals(Remote):
    """From `dev.attach`. Kernels take them as `rdma::RemoteSignal`."""

    _kernel_type = "@rdma::RemoteSignal"

    def __len__(self) -> int:
        return self.nbytes // WORD

    def _start_for(self, nic: int) -> int:
        """Two NICs' adds to one word can lose each other, so each NIC raises a part of its own."""
        return self._start + nic * self.nbytes

    def _part(self, start: int, nbytes: int) -> Self:
        part = super()._part(start, nbytes)
        part._alias = self._alias  # the race checker knows a counter by its first part
        return part


def _attach(device: DeviceState, descriptor: wire.Descriptor, undo: contextlib.ExitStack) -> list[Route | None]:
    """A route for each of the device's backends, and at least one."""
    routes: list[Route | None] = []
    reasons = []
    for port in device._ports:
        fields = descriptor.routes.get(port.protocol)
        own = None if fields is None else wire.decode_fields(fields, port.driver.descriptor_model, "descriptor")
        try:
            route = None if own is None else port.driver.attach(own, descriptor.nbytes)
        except Unavailable as error:
            route = None
            reasons.append(f"{port.candidate.label} cannot reach that memory: {error}")
        routes.append(route)
        if route and route.close:
            undo.callback(route.close)
    if reasons and not any(routes):
        raise Unavailable(" ".join(reasons))
    if not any(routes):
        raise WireError(
            f"The descriptor is foreign: its memory is shared by the wire protocols {list(descriptor.routes)}, and "
            f"this device, which speaks {[port.protocol for port in device._ports]}, cannot reach it by any. "
            "Name the same driver at both ends."
        )
    return routes
