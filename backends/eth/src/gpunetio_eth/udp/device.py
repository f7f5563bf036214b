"""A udp:// source: a socket for each receiver and each sender."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import time
from collections.abc import Iterator
from typing import Any

from gpunetio import Unavailable
from gpunetio.backend import Executor, HostThread, Poller, QueueRequest, eth
from gpunetio_eth._native import ffi, lib
from gpunetio_eth.host.device import CLOCK, MAX_DEPTH, SEND_PRECISION_NS, HostDevice
from gpunetio_eth.host.native import address_of, function
from gpunetio_eth.host.ring import HostRing
from gpunetio_eth.host.sender import HostSender
from gpunetio_eth.udp import sockets
from gpunetio_eth.udp.config import UdpConfig
from gpunetio_eth.udp.place import Endpoint, Place

DEFAULT_MTU, MAX_MTU = 9000, 65535
CACHE_LINE = 64
WAKING_SECONDS = 2

WHOLE_DATAGRAMS = "A udp:// source sends only whole UDP datagrams; an interface as the source sends any frame"
SEND_FAILURES = {
    lib.GPUNETIO_ETH_UDP_NOT_UDP: f"a frame holds no UDP over IPv4 or IPv6. {WHOLE_DATAGRAMS}",
    lib.GPUNETIO_ETH_UDP_FRAGMENT: f"a frame holds only a fragment of a UDP datagram. {WHOLE_DATAGRAMS}",
    lib.GPUNETIO_ETH_UDP_BAD_LENGTH: "a frame is cut short, or its IP and UDP lengths disagree. " + WHOLE_DATAGRAMS,
    lib.GPUNETIO_ETH_UDP_NO_PORT: "neither the URL nor a frame has a destination port. Put one in either",
}


class UdpDevice(HostDevice):
    def __init__(self, executor: Executor, place: Place, config: UdpConfig) -> None:
        super().__init__(executor)
        self.place, self.config = place, config
        self.limits = {"max_depth": MAX_DEPTH, "max_mtu": MAX_MTU, "send_precision_ns": SEND_PRECISION_NS}
        self.details = {"clock": CLOCK, "socket_buffer": str(sockets.buffer_bytes(config))}
        self._listeners = ffi.new("gpunetio_eth_udp_listeners*")
        self._listening = ffi.new("gpunetio_eth_udp_socket*[]", 0)
        self._has_sent = False

    def complete(self, wanted: eth.Filter) -> eth.Filter:
        return self.place.complete(wanted)

    def receiver(self, request: QueueRequest, wanted: eth.Filter, mtu: int | None) -> UdpReceiver:
        return UdpReceiver(self, request, self.place.to_listen_on(wanted), mtu or DEFAULT_MTU)

    def sender(self, request: QueueRequest, mtu: int | None) -> HostSender:
        thread, endpoint, resources = self.sending_thread, self.place.to_send_to(), contextlib.ExitStack()
        self._has_sent = True
        to_url = sockets.native_fields(resources.enter_context(sockets.sending(endpoint, self.config)), endpoint)
        return HostSender(
            request,
            thread,
            mtu or DEFAULT_MTU,
            transmit="gpunetio_eth_udp_transmit",
            context=ffi.new("gpunetio_eth_udp_writer*", {"to_url": to_url, "listeners": self._listeners}),
            describe=functools.partial(_send_failure, endpoint),
            resources=resources,
        )

    @contextlib.contextmanager
    def replying_through(self, listener: Any) -> Iterator[None]:
        """Meanwhile, frames from that socket's port leave by it."""
        self._set_listeners([*self._listening, listener])
        try:
            yield
        finally:
            self._set_listeners([other for other in self._listening if other != listener])

    def _set_listeners(self, listeners: list[Any]) -> None:
        table = ffi.new("gpunetio_eth_udp_socket*[]", listeners)
        with self.sending_thread.paused() if self._has_sent else contextlib.nullcontext():
            self._listeners.sockets, self._listeners.count = table, len(listeners)
        self._listening = table


class UdpReceiver(eth.Receiver):
    def __init__(self, device: UdpDevice, request: QueueRequest, endpoint: Endpoint, mtu: int) -> None:
        self.mtu = mtu
        self._endpoint, self._thread, self._dropped = endpoint, device.receiving_thread, 0
        longest = mtu + eth.FRAME_OVERHEAD
        # An odd number of lines, so that the slots' headers spread over the cache.
        slot_bytes = (-(-(longest + lib.GPUNETIO_ETH_UDP_SLOT_SLACK) // CACHE_LINE) | 1) * CACHE_LINE
        with contextlib.ExitStack() as undo:
            self._socket = undo.enter_context(sockets.listening(endpoint, device.config))
            self._ring = HostRing(request, request.allocate(request.depth * slot_bytes, "host").address)
            self._native = ffi.new("gpunetio_eth_udp_socket*", sockets.native_fields(self._socket, endpoint))
            self._reader = lib.gpunetio_eth_udp_reader(
                self._ring.native, self._native, slot_bytes, longest, device.config.coalesce
            )
            if not self._reader:
                raise Unavailable("There is no memory for another receiver. Close one.")
            undo.callback(lib.gpunetio_eth_udp_free_reader, self._reader)
            undo.enter_context(device.replying_through(self._native))
            undo.callback(_wake, self._thread)
            read = address_of(function("gpunetio_eth_udp_read"))
            undo.callback(
                Poller(self._thread, context=address_of(self._reader), poll=read, wake_fd=self._native.fd).close
            )
            self._close = undo.pop_all().close

    def state(self) -> bytes:
        return self._ring.state()

    def counts(self) -> eth.ReceiveCounts:
        read = lib.gpunetio_eth_udp_count(self._reader, self._thread.running)  # a forked child must take nothing
        self._dropped += (sockets.drops(self._socket) - self._dropped) % 2**32
        return eth.ReceiveCounts(arrived=read.arrived, ring_full=read.ring_full + self._dropped, too_long=read.too_long)

    def describe(self, code: int) -> str:
        return f"{self._endpoint} could not be read: {os.strerror(code)}. Reset the receiver"

    def close(self) -> None:
        self._close()


def _wake(thread: HostThread) -> None:
    """Waits for the thread's next pass. Asleep, it keeps open the sockets that it watches, and so their ports."""
    if not thread.running:
        return
    clock, deadline = ffi.new("gpunetio_eth_clock*"), time.monotonic() + WAKING_SECONDS
    tick = address_of(function("gpunetio_eth_tick"))
    with contextlib.closing(Poller(thread, context=address_of(clock), poll=tick)):
        while not clock.now and time.monotonic() < deadline:
            time.sleep(50e-6)


def _send_failure(endpoint: Endpoint, code: int) -> str:
    remedies = {
        errno.ENETUNREACH: sockets.NO_ROUTE,
        errno.EHOSTUNREACH: sockets.NO_ROUTE,
        errno.EMSGSIZE: "UDP over IPv4 carries at most 65507 bytes",
    }
    remedy = remedies.get(code, "Check the interface's state and addresses, and the firewall")
    return SEND_FAILURES.get(code) or f"Linux would not send to {endpoint}: {os.strerror(code)}. {remedy}"
