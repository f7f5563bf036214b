"""One interface. Its queues are bound from the first receiver or sender until it closes."""

import contextlib
import errno
import functools
import os
import re

from gpunetio import Unavailable, UsageError
from gpunetio.backend import Executor, Memory, QueueRequest, eth
from gpunetio_eth import interfaces
from gpunetio_eth._native import ffi, lib
from gpunetio_eth.host.device import CLOCK, MAX_DEPTH, SEND_PRECISION_NS, HostDevice
from gpunetio_eth.host.sender import HostSender
from gpunetio_eth.sources import Interface
from gpunetio_eth.xdp import sockets
from gpunetio_eth.xdp.config import XdpConfig
from gpunetio_eth.xdp.failures import explained
from gpunetio_eth.xdp.pool import Pool
from gpunetio_eth.xdp.program import TIME_BYTES
from gpunetio_eth.xdp.receiver import MOST_CHUNKS, XdpReceiver
from gpunetio_eth.xdp.steering import Steering

SMALL_CHUNK, LARGE_CHUNK = 2048, 4096  # the only sizes that Linux takes everywhere
MULTI_BUFFER_SINCE = 6, 6  # the first Linux whose sockets take a frame in several chunks
TRANSMIT_ENTRIES = 64  # one frame's are in use at a time, but Linux may be slow to say that it has dropped some


def _largest_mtu(chunk_bytes: int, chunks: int = 1) -> int:
    return chunks * (chunk_bytes - sockets.HEADROOM) - TIME_BYTES - eth.FRAME_OVERHEAD


def _linux_version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))


def _namespace() -> int:
    return os.stat("/proc/thread-self/ns/net").st_ino


class XdpDevice(HostDevice):
    diverts = True

    def __init__(self, executor: Executor, interface: Interface, config: XdpConfig) -> None:
        super().__init__(executor)
        self._interface = interface
        self._config = config
        self._namespace = _namespace()
        facts = interfaces.facts(interface)
        self._queues = range(facts.receive_queues) if config.queue is None else [config.queue]
        self._chunk_bytes = SMALL_CHUNK if facts.mtu <= _largest_mtu(SMALL_CHUNK) else LARGE_CHUNK
        self._multi_buffer = facts.mtu > _largest_mtu(LARGE_CHUNK) and _linux_version() >= MULTI_BUFFER_SINCE
        self.limits = {
            "max_depth": min(1 << config.frames.bit_length() - 1, MAX_DEPTH),
            "max_mtu": min(facts.mtu, _largest_mtu(self._chunk_bytes, MOST_CHUNKS if self._multi_buffer else 1)),
            "send_precision_ns": SEND_PRECISION_NS,
        }
        merged = f"all {facts.receive_queues}, merged by a host thread"
        direct = f"{self._queues[0]} of {facts.receive_queues}, whose ring kernels read"
        self.details = self._details = {
            "clock": CLOCK,
            "mode": "native if the first receiver can have it, else generic" if config.mode == "auto" else config.mode,
            "queues": merged if len(self._queues) > 1 else direct,
        }

    def receiver(self, request: QueueRequest, wanted: eth.Filter, mtu: int | None) -> XdpReceiver:
        self._check_namespace()
        if wanted.vlan is not None:
            self._check_tags_arrive()
        mtu = mtu or self.limits["max_mtu"]
        with contextlib.ExitStack() as memberships:
            steering, pool = self._steering, self._pool
            frames = self._pinned_frames if mtu <= _largest_mtu(self._chunk_bytes) else None
            interfaces.subscribe(self._interface, wanted, memberships)
            if self._config.promiscuous:
                memberships.enter_context(interfaces.go_promiscuous(self._interface))
            return XdpReceiver(
                request,
                wanted,
                mtu,
                pool=pool,
                frames=frames,
                steering=steering,
                thread=self.receiving_thread,
                resources=memberships.pop_all(),
            )

    def sender(self, request: QueueRequest, mtu: int | None) -> HostSender:
        self._check_namespace()
        pool, thread = self._pool, self.sending_thread
        with contextlib.ExitStack() as resources, explained(f"No socket can be opened on {self._interface.name}"):
            opened = resources.enter_context(contextlib.closing(sockets.XdpSocket()))
            ring = opened.ring(sockets.TRANSMIT, TRANSMIT_ENTRIES)
            pool.bind(opened, self._queues[0])
            wire = ffi.new("gpunetio_xdp_sender*", {"pool": pool.native, "ring": ring.fields(), "fd": opened.fd})

            @resources.callback
            def withdraw() -> None:
                with thread.paused():
                    lib.gpunetio_xdp_withdraw(wire)

            return HostSender(
                request,
                thread,
                mtu or self.limits["max_mtu"],
                transmit="gpunetio_xdp_transmit",
                context=wire,
                describe=functools.partial(_describe_send_failure, self._interface.name),
                resources=resources.pop_all(),
            )

    def close(self) -> None:
        super().close()
        for made in ("_pinned_frames", "_pool"):  # the memory goes now, though the user may keep the device
            vars(self).pop(made, None)

    @functools.cached_property
    def _pool(self) -> Pool:
        pool = Pool(self._interface, self._queues, self._config.frames, self._chunk_bytes, self._multi_buffer)
        self.at_close.callback(pool.close)
        return pool

    @functools.cached_property
    def _pinned_frames(self) -> Memory:
        return self._pool.pages.pin(self.executor)

    @functools.cached_property
    def _steering(self) -> Steering:
        attached = functools.partial(self._details.__setitem__, "mode")
        queues, mode = self._queues[-1] + 1, self._config.mode
        steering = Steering(self._interface, queues, mode, self._multi_buffer, self.receiving_thread, attached)
        self.at_close.callback(steering.close)
        return steering

    def _check_namespace(self) -> None:
        """In another, the interface's index would name some other interface."""
        if _namespace() != self._namespace:
            raise UsageError(
                f"{self._interface.name} was opened in another network namespace than this thread's. "
                "Make and reset its receivers and senders from there."
            )

    def _check_tags_arrive(self) -> None:
        facts, name = interfaces.facts(self._interface), self._interface.name
        if facts.strips_vlan and facts.driver != "veth":  # which claims to, but leaves a frame's own tags alone
            raise Unavailable(
                f"{name} takes VLAN tags off before XDP sees them, so vlan= would never match. "
                f"Stop that: ethtool -K {name} rxvlan off."
            )


def _describe_send_failure(name: str, code: int) -> str:
    if code == errno.EBUSY:
        return f"{name} keeps dropping a frame. Check that it has a carrier, and that the frame fits the link's MTU"
    if code == errno.ENETDOWN:
        return f"{name} is down. Bring it up (ip link set {name} up), and reset the sender"
    return f"{name} refused a frame: {os.strerror(code)}. Check that `ip link` still shows it"
