"""A socket on each of the interface's queues. Kernels read the ring of a lone one; a host thread merges several,
and joins the chunks of jumbo frames."""

import contextlib
import os
import select
import warnings
import weakref
from typing import Any

import numpy

from gpunetio import FallbackWarning, Unavailable
from gpunetio.backend import Executor, HostThread, Memory, Poller, QueueRequest, eth
from gpunetio_eth._native import ffi, lib
from gpunetio_eth.host.native import address_of, function
from gpunetio_eth.host.ring import FRAME_OFFSET, HostRing, slotted_ring
from gpunetio_eth.xdp import sockets
from gpunetio_eth.xdp.failures import explained
from gpunetio_eth.xdp.pool import Leftovers, Pool
from gpunetio_eth.xdp.program import TIME_BYTES
from gpunetio_eth.xdp.sockets import XdpSocket
from gpunetio_eth.xdp.steering import Steering

MOST_CHUNKS = 4  # of one frame
JOINING_ENTRIES = 4096  # chunks that can wait for the host thread, at most


class XdpReceiver(eth.Receiver):
    """`frames` is the pool's memory, pinned; with None, frames are joined in slots of the receiver's own. `resources`
    is closed with the receiver, even if this fails."""

    def __init__(
        self,
        request: QueueRequest,
        wanted: eth.Filter,
        mtu: int,
        *,
        pool: Pool,
        frames: Memory | None,
        steering: Steering,
        thread: HostThread,
        resources: contextlib.ExitStack,
    ) -> None:
        self.mtu = mtu
        self._pool = pool
        self._steering = steering
        self._thread = thread
        self._first = request.first_index
        self._sockets: dict[int, XdpSocket] = {}
        with contextlib.ExitStack() as undo, explained(f"No socket can be opened on {pool.interface.name}"):
            undo.push(resources)
            request.executor.after_kernels(lambda: None)  # releases leftovers, if no kernel runs
            chunks = request.depth if frames else min(MOST_CHUNKS * request.depth, JOINING_ENTRIES, pool.most_chunks)
            pool.reserve(chunks, thread)
            undo.callback(pool.unreserve, chunks)

            self._open_rings(request, frames, chunks, undo)
            if frames:
                # A launch keeps its receiver's memory, so once that has gone no kernel holds a packet.
                undo.callback(self._leave_chunks, request.executor, weakref.ref(request.memory[-1]))
            else:
                undo.callback(self._serve_last)
            serve, wake = address_of(function("gpunetio_xdp_serve")), self._watch(undo) if self._native.merges else -1
            undo.callback(Poller(thread, context=address_of(self._native), poll=serve, wake_fd=wake).close)

            descriptors = {queue: bound.fd for queue, bound in self._sockets.items()}
            self._slot = steering.add(wanted, mtu + eth.FRAME_OVERHEAD, descriptors)
            undo.callback(steering.remove, self._slot)
            self._close = undo.pop_all().close

    def state(self) -> bytes:
        return self._ring.state()

    def counts(self) -> eth.ReceiveCounts:
        with self._thread.paused():
            self._catch_up()
            arrived, ring_full = self._produced() - self._first, self._native.ring_full
        too_long, nic_dropped = self._steering.counts(self._slot)
        for full, other in (bound.drops() for bound in self._sockets.values()):
            ring_full, nic_dropped = ring_full + full, nic_dropped + other
        return eth.ReceiveCounts(arrived=arrived, ring_full=ring_full, nic_dropped=nic_dropped, too_long=too_long)

    def check(self) -> int:
        with contextlib.suppress(OSError):  # the core also asks a closed receiver
            return self._sockets[self._pool.queues[0]].take_error()
        return 0

    def describe(self, code: int) -> str:
        return f"{self._pool.interface.name} has gone ({os.strerror(code)}). Open the device again once it is back"

    def close(self) -> None:
        self._close()

    def _open_rings(
        self, request: QueueRequest, frames: Memory | None, chunks: int, undo: contextlib.ExitStack
    ) -> None:
        merges = (
            not frames or len(self._pool.queues) > 1 or self._first % 2**32 != 0
        )  # a socket's own count starts at 0
        rings = []
        for queue in self._pool.queues:
            self._sockets[queue] = opened = undo.enter_context(contextlib.closing(XdpSocket()))
            rings.append(opened.ring(sockets.RECEIVE, self._pool.share or chunks, for_kernels=not merges))
            self._pool.bind(opened, queue)

        fields: dict[str, Any] = {}
        if not frames:
            self._ring, slot_bytes = slotted_ring(request, self.mtu)
            self._free_slots = ffi.new(
                "uint64_t[]", [FRAME_OFFSET + slot_bytes * n for n in reversed(range(request.depth))]
            )
            fields = {
                "slots": {"offsets": self._free_slots, "count": request.depth},
                "longest": self.mtu + eth.FRAME_OVERHEAD,
            }
        else:
            request.memory.append(frames)
            start = frames.address + TIME_BYTES  # Linux's entries take the time for a part of the frame
            if merges := merges or not _pin(request, rings[0]):
                self._ring = HostRing(request, start)
            else:
                self._ring = HostRing(request, start, entries=rings[0].entries, produced=rings[0].producer)
                self._ring.native.excess = TIME_BYTES
        self._rings = ffi.new("gpunetio_xdp_ring[]", [ring.fields() for ring in rings])
        fields |= {"pool": self._pool.native, "ring": self._ring.native[0], "sockets": self._rings}
        self._native = ffi.new("gpunetio_xdp_receiver*", fields | {"merges": merges, "recycled": self._first})

    def _watch(self, undo: contextlib.ExitStack) -> int:
        """A descriptor that is readable while any of the sockets has a packet."""
        watcher = undo.enter_context(select.epoll())
        for bound in self._sockets.values():
            watcher.register(bound.fd, select.EPOLLIN)
        return watcher.fileno()

    def _catch_up(self) -> None:
        if self._thread.running:  # a forked child must leave alone the rings that it shares with its parent
            lib.gpunetio_xdp_serve(self._native)

    def _produced(self) -> int:
        recycled: int = self._native.recycled
        return recycled + (int(ffi.cast("uint32_t*", self._native.ring.produced)[0]) - recycled) % 2**32

    def _serve_last(self) -> None:
        with self._thread.paused():
            self._catch_up()

    def _leave_chunks(self, executor: Executor, in_use: "weakref.ref[Memory]") -> None:
        self._serve_last()
        ring = self._native.ring
        entries = numpy.frombuffer(ffi.buffer(ffi.cast("char*", ring.entries), 16 * ring.depth), numpy.uint64)
        unreleased = self._native.recycled % ring.depth + numpy.arange(self._produced() - self._native.recycled)
        leftovers = Leftovers(entries[::2][unreleased % ring.depth])
        self._pool.keep(leftovers)
        executor.after_kernels(leftovers.release)
        if memory := in_use():
            weakref.finalize(memory, leftovers.release)


def _pin(request: QueueRequest, ring: sockets.Ring) -> bool:
    """Whether kernels can read it. Older Linux maps a socket's rings with remap_pfn_range, which cannot be pinned."""
    try:
        request.memory.append(ring.pages.pin(request.executor))
    except Unavailable as error:
        words = "Kernels cannot read the AF_XDP socket's ring, so a host thread will pass its packets on"
        warnings.warn(f"{words}. A newer Linux may allow it. {error}", FallbackWarning, stacklevel=2)
        return False
    return True
