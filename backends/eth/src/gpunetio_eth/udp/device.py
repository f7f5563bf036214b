"""A udp:// source: a socket for each sender, and for each port and group of a receiver."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import select
import time
from collections.abc import Iterator
from typing import Any

from gpunetio import Unavailable
from gpunetio.backend import Executor, HostThread, Poller, QueueRequest, eth
from gpunetio_eth._native import ffi, lib
from gpunetio_eth.host.device import CLOCK, MAX_DEPTH, SEND_PRECISION_NS, HostDevice
from gpunetio_eth.host.native import address_of, function
from gpunetio_eth.host.ring import slotted_ring
from gpunetio_eth.host.sender import HostSender
from gpunetio_eth.udp import sockets
from gpunetio_eth.udp.config import UdpConfig
from gpunetio_eth.udp.place import Endpoint, Place

DEFAULT_MTU, MAX_MTU = 9000, 65535
MOST_THREADS = 8  # that receive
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
        self._receivers: dict[HostThread, int] = {}  # how many each thread serves

    def complete(self, wanted: eth.Filter) -> eth.Filter:
        return self.place.complete(wanted)

    def receiver(self, request: QueueRequest, wanted: eth.Filter, mtu: int | None) -> UdpReceiver:
        return UdpReceiver(self, request, wanted, mtu or DEFAULT_MTU)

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
    def least_busy_thread(self) -> Iterator[HostThread]:
        """One core reads only so many datagrams, so receivers have a thread each while there are cores to spare."""
        most = max(min(len(os.sched_getaffinity(0)) // 3, MOST_THREADS), 1)
        if all(self._receivers.values()) and len(self._receivers) < most:
            self._receivers[self.at_close.enter_context(contextlib.closing(HostThread()))] = 0
        thread = min(self._receivers, key=self._receivers.__getitem__)
        self._receivers[thread] += 1
        try:
            yield thread
        finally:
            self._receivers[thread] -= 1

    @contextlib.contextmanager
    def replying_through(self, listeners: list[Any]) -> Iterator[None]:
        """Meanwhile, frames from those sockets' ports leave by them."""
        self._set_listeners([*self._listening, *listeners])
        try:
            yield
        finally:
            leaving = set(listeners)
            self._set_listeners([other for other in self._listening if other not in leaving])

    def _set_listeners(self, listeners: list[Any]) -> None:
        table = ffi.new("gpunetio_eth_udp_socket*[]", listeners)
        with self.sending_thread.paused() if self._has_sent else contextlib.nullcontext():
            self._listeners.sockets, self._listeners.count = table, len(listeners)
        self._listening = table


class UdpReceiver(eth.Receiver):
    def __init__(self, device: UdpDevice, request: QueueRequest, wanted: eth.Filter, mtu: int) -> None:
        self.mtu = mtu
        self._endpoints = endpoints = device.place.to_listen_on(wanted)
        self._dropped = 0
        with contextlib.ExitStack() as undo:
            self._thread = undo.enter_context(device.least_busy_thread())
            self._sockets = [undo.enter_context(sockets.listening(one, wanted, device.config)) for one in endpoints]
            self._ring, slot_bytes = slotted_ring(request, mtu)
            self._native = ffi.new("gpunetio_eth_udp_socket[]", [*map(sockets.native_fields, self._sockets, endpoints)])
            # Sockets have chosen by all else.
            self._filter = ffi.new("gpunetio_eth_filter*", wanted.fields()) if wanted.source else ffi.NULL
            watcher, count, longest = self._watch(undo), len(endpoints), mtu + eth.FRAME_OVERHEAD
            self._reader = lib.gpunetio_eth_udp_reader(
                self._ring.native,
                self._native,
                count,
                watcher,
                self._filter,
                slot_bytes,
                longest,
                device.config.coalesce,
            )
            if not self._reader:
                raise Unavailable("There is no memory for another receiver. Close one.")
            undo.callback(lib.gpunetio_eth_udp_free_reader, self._reader)
            undo.enter_context(device.replying_through([self._native + number for number in range(count)]))
            undo.callback(_wake, self._thread)
            read = address_of(function("gpunetio_eth_udp_read"))
            undo.callback(Poller(self._thread, context=address_of(self._reader), poll=read, wake_fd=watcher).close)
            self._close = undo.pop_all().close

    def state(self) -> bytes:
        return self._ring.state()

    def counts(self) -> eth.ReceiveCounts:
        read = lib.gpunetio_eth_udp_count(self._reader, self._thread.running)  # a forked child must take nothing
        self._dropped += (sum(map(sockets.drops, self._sockets)) - self._dropped) % 2**32
        return eth.ReceiveCounts(arrived=read.arrived, ring_full=read.ring_full + self._dropped, too_long=read.too_long)

    def describe(self, code: int) -> str:
        return f"{self._endpoints[0]} could not be read: {os.strerror(code)}. Reset the receiver"

    def close(self) -> None:
        self._close()

    def _watch(self, undo: contextlib.ExitStack) -> int:
        """A descriptor that is readable while any of the sockets is."""
        if len(self._sockets) == 1:
            return self._sockets[0].fileno()
        watcher = undo.enter_context(select.epoll())
        for one in self._sockets:
            watcher.register(one, select.EPOLLIN)
        return watcher.fileno()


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
