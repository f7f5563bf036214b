"""An interface's frame memory. Linux allows one to each queue, so all of a device's receivers and senders share it."""

import contextlib
import errno
from collections.abc import Sequence
from dataclasses import dataclass

import numpy
from numpy.typing import NDArray

from gpunetio import Unavailable
from gpunetio.backend import HostThread
from gpunetio_eth._native import ffi, lib
from gpunetio_eth.sources import Interface
from gpunetio_eth.xdp import sockets
from gpunetio_eth.xdp.failures import explained
from gpunetio_eth.xdp.pages import Pages
from gpunetio_eth.xdp.sockets import XdpSocket

SENDING_CHUNKS = 1024  # frames that the NIC has yet to finish with
SPARE_CHUNKS = 256  # Linux takes one before it finds that a ring is full, and tells us of those it took a little late


@dataclass(eq=False)
class Leftovers:
    """The packets that a closed receiver had not released. They are kept while a kernel might hold one."""

    offsets: NDArray[numpy.uint64]
    held: bool = True

    def release(self) -> None:
        self.held = False


class Pool:
    """Receivers may hold `frames` chunks between them. Each reserves its depth, so that none can starve another."""

    def __init__(
        self, interface: Interface, queues: Sequence[int], frames: int, chunk_bytes: int, multi_buffer: bool
    ) -> None:
        self._multi_buffer = multi_buffer
        self.interface = interface
        self.queues = queues
        self._frames = frames
        self.most_chunks = 1 << frames.bit_length() - 1  # in one ring
        self._reserved = 0
        self._leftovers: list[Leftovers] = []
        # One queue is stocked for all that its receivers have room for. Of several, each has a share to itself.
        self.share = 0 if len(queues) == 1 else 4096 if len(queues) <= 8 else 1024
        receiving = frames + SPARE_CHUNKS + self.share * len(queues)
        self._offsets = numpy.arange(SENDING_CHUNKS + receiving, dtype=numpy.uint64) * numpy.uint64(chunk_bytes)

        with contextlib.ExitStack() as undo:
            self._holders: list[XdpSocket] = []
            self._register(undo, len(self._offsets) * chunk_bytes, chunk_bytes)
            rings = [self._hold(undo, queue, self.share or 1 << (receiving - 1).bit_length()) for queue in queues]
            self.close = undo.pop_all().close

        self._fills = ffi.new("gpunetio_xdp_ring[]", [fill.fields() for fill, _ in rings])
        offsets = ffi.from_buffer("uint64_t[]", self._offsets)
        fields = {
            "frames": ffi.cast("uint8_t*", self.pages.address),
            "chunk_bytes": chunk_bytes,
            "for_sending": {"offsets": offsets, "count": SENDING_CHUNKS},
            "completions": rings[0][1].fields(),
            "for_receiving": {"offsets": offsets + SENDING_CHUNKS, "count": receiving},
            "fills": self._fills,
            "queues": len(queues),
        }
        self.native = ffi.new("gpunetio_xdp_pool*", fields)

    def bind(self, joining: XdpSocket, queue: int) -> None:
        joining.bind(self.interface.index, queue, self._holders[self.queues.index(queue)])

    def reserve(self, depth: int, thread: HostThread) -> None:
        with thread.paused():
            for leftovers in [kept for kept in self._leftovers if not kept.held]:
                self._leftovers.remove(leftovers)
                self._restock(leftovers.offsets)
            kept = sum(len(leftovers.offsets) for leftovers in self._leftovers)
            if self._reserved + kept + depth > self._frames:
                closed = f", and {kept} are closed receivers' until their kernels end" if kept else ""
                raise Unavailable(
                    f"A receiver of depth {depth} does not fit: of the {self._frames} frames on {self.interface.name}, "
                    f"other receivers have {self._reserved}{closed}. Ask for less, or raise [backends.eth.xdp] frames."
                )
            self._reserved += depth
            self.native.stock = self.share or self._reserved + SPARE_CHUNKS
            self._restock(numpy.zeros(0, numpy.uint64))

    def unreserve(self, depth: int) -> None:
        self._reserved -= depth

    def keep(self, leftovers: Leftovers) -> None:
        self._leftovers.append(leftovers)

    def _restock(self, offsets: NDArray[numpy.uint64]) -> None:
        lib.gpunetio_xdp_restock(self.native, ffi.from_buffer("uint64_t[]", offsets), len(offsets))

    def _register(self, undo: contextlib.ExitStack, nbytes: int, chunk_bytes: int) -> None:
        limit = "Raise the locked-memory limit (ulimit -l), grant CAP_IPC_LOCK, or lower [backends.eth.xdp] frames."
        with explained(f"{nbytes >> 20} MiB of frames cannot be locked in memory", {errno.ENOBUFS: limit}):
            self.pages = Pages(nbytes)
            self.pages.prefer_huge()
            self._holders.append(undo.enter_context(contextlib.closing(XdpSocket())))
            self._holders[0].register(self.pages, chunk_bytes)

    def _hold(self, undo: contextlib.ExitStack, queue: int, fill_size: int) -> tuple[sockets.Ring, sockets.Ring]:
        """Binds a socket that carries no traffic, so that the queue's two rings outlast any receiver or sender."""
        in_use = (
            "Another AF_XDP socket has it, perhaps another gpunetio device's. Close that, or make all receivers and "
            "senders from one device."
        )
        with explained(f"Queue {queue} of {self.interface.name} cannot be bound", {errno.EBUSY: in_use}):
            if sharing := None if queue == self.queues[0] else self._holders[0]:
                self._holders.append(undo.enter_context(contextlib.closing(XdpSocket())))
            holder = self._holders[-1]
            holder.ring(sockets.RECEIVE, 1)  # Linux binds no socket without one
            rings = holder.ring(sockets.FILL, fill_size), holder.ring(sockets.COMPLETION, SENDING_CHUNKS)
            holder.bind(self.interface.index, queue, sharing, self._multi_buffer)
            return rings
