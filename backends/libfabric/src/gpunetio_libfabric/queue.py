import os
import secrets
import struct
from dataclasses import dataclass
from typing import Any

import numpy

from gpunetio import Unavailable, WireError
from gpunetio.backend import Drain, HostDoorbell, HostThread, Queue, QueueRequest, Ring
from gpunetio_libfabric import failures, library, wire
from gpunetio_libfabric._native import ffi, lib

_tokens: set[int] = set()  # of this process's queues
os.register_at_fork(after_in_child=_tokens.clear)


@dataclass
class Domain:
    """What a device's queues and buffers share."""

    native: Any
    thread: HostThread
    provider: str
    loopback: str
    copies_by_cuda: bool = False  # it has GPU buffers, which its thread reaches by CUDA calls


class FabricQueue(Queue):
    """Each has an endpoint of its own, so that a reset or a dead peer touches no other."""

    def __init__(self, domain: Domain, request: QueueRequest) -> None:
        self._domain, self._request = domain, request
        self._rings = Ring(request), Ring(request)  # of posts, and of receives
        self._doorbells = HostDoorbell(request), HostDoorbell(request)
        self.depth = self._rings[0].depth
        self._posts = request.allocate(self.depth * ffi.sizeof("gpunetio_ofi_post"), "host")
        self._receives = request.allocate(self.depth * ffi.sizeof("gpunetio_ofi_receive"), "host")
        self._progress = request.allocate(ffi.sizeof("gpunetio_ofi_progress"), "host")
        self._last_read = request.allocate(self.depth * 4)
        self._native: Any = None
        self._start()

    def state(self) -> bytes:
        places = (*self._doorbells, self._posts, self._receives, self._progress, self._last_read)
        return b"".join(ring.state() for ring in self._rings) + struct.pack("6Q", *(one.address for one in places))

    def address(self) -> wire.Address:
        return self._address

    def connect(self, peer: wire.Address) -> None:
        mine = self._address
        if peer.version != mine.version:
            raise WireError(
                f"The peer's libfabric backend speaks version {peer.version}, and this one version {mine.version}. "
                "Install the same gpunetio-libfabric at both ends."
            )
        if peer.provider != mine.provider:
            raise WireError(
                f"The peer uses the provider '{peer.provider}', and this end '{mine.provider}'. Set the same "
                "backends.libfabric.driver at both ends, on releases of libfabric that layer it alike."
            )
        if peer.loopback != mine.loopback:
            raise WireError(
                f"{'The peer' if peer.loopback else 'This end'} is on loopback, which the other end does not share. "
                "At both ends, set backends.libfabric.interface to one on the network that joins them."
            )
        if not self._native:
            raise Unavailable("The queue has no endpoint, since its last reset() failed. Reset it again.")
        name = bytes.fromhex(peer.name)
        if lib.gpunetio_ofi_connect(self._native, name, len(name), peer.token, peer.token in _tokens):
            raise WireError(
                f"libfabric refused the peer's address: {library.last_error()}. Pass it on unchanged, and use IPv4 "
                "at both ends or IPv6 at both."
            )

    def reset(self) -> None:
        self.close()
        for part in (*self._rings, *self._doorbells):
            part.reset()
        self._start()

    def close(self) -> None:
        if self._native and self._domain.thread.running:
            _tokens.discard(self._address.token)
            lib.gpunetio_ofi_wind_down(self._native)
            self._drain.close()
            lib.gpunetio_ofi_destroy(self._native)
        self._native = None

    def lost_posts(self) -> bool:
        with self._domain.thread.paused():
            posted = ffi.cast("uint32_t*", self._doorbells[0].host_address)[0]
            return bool(posted != ffi.cast("gpunetio_ofi_progress*", self._progress.address).posts % 2**32)

    def describe(self, code: int) -> str:
        return failures.describe(code)

    def stall_advice(self) -> str:
        return failures.BLOCKED_COPIES if self._domain.copies_by_cuda else ""

    def _start(self) -> None:
        request, domain = self._request, self._domain
        lap_before = (numpy.arange(self.depth) + (request.first_index - self.depth) % 2**32).astype(numpy.uint32)
        self._last_read.write(numpy.roll(lap_before, request.first_index % self.depth).tobytes())
        rings = {
            "posts": self._posts.address,
            "receives": self._receives.address,
            "progress": self._progress.address,
            "receive_doorbell": self._doorbells[1].host_address,
            "report": request.report,
            "depth": self.depth,
            "first_index": request.first_index,
        }
        token = secrets.randbelow(2**64 - 1) + 1
        if not (native := lib.gpunetio_ofi_create(domain.native, ffi.new("gpunetio_ofi_rings*", rings), token)):
            raise Unavailable(
                f"libfabric could not make an endpoint on {domain.provider} ({library.last_error()}). If it lacks "
                "room, close other queues, or raise the limit on open files (ulimit -n); FI_LOG_LEVEL=warn shows more."
            )
        post, poll = (_address(ffi.addressof(lib, f"gpunetio_ofi_{name}")) for name in ("post_entries", "poll"))
        try:
            self._drain = Drain(
                domain.thread, request, self._doorbells[0], context=_address(native), post=post, poll=poll
            )
        except BaseException:
            lib.gpunetio_ofi_destroy(native)
            raise
        self._native = native
        _tokens.add(token)
        name = ffi.new("char[]", lib.GPUNETIO_OFI_LONGEST_NAME)
        self._address = wire.Address(
            version=lib.GPUNETIO_OFI_PROTOCOL_VERSION,
            provider=domain.provider,
            loopback=domain.loopback,
            name=ffi.buffer(name, lib.gpunetio_ofi_name(native, name))[:].hex(),
            token=token,
        )


def _address(pointer: Any) -> int:
    return int(ffi.cast("uintptr_t", pointer))
