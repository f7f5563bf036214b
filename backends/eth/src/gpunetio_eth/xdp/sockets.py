"""AF_XDP sockets and their rings, as linux/if_xdp.h has them. Failures are OSErrors."""

import contextlib
import ctypes
import errno
import os
import socket
import struct
import time
from dataclasses import dataclass
from typing import Any

from gpunetio_eth._native import ffi
from gpunetio_eth.xdp.pages import Pages, libc

AF_XDP, SOL_XDP = 44, 283
MMAP_OFFSETS, UMEM_REG, STATISTICS = 1, 4, 7
SHARED_UMEM, COPY, USE_SG = 1, 2, 16
HEADROOM = 256  # Linux puts a received frame this far into its chunk
RELEASE_PATIENCE = 1.0  # seconds; Linux frees a closed socket's queue a little later


@dataclass(frozen=True)
class RingKind:
    option: int
    position: int  # among the offsets that MMAP_OFFSETS gives
    page_offset: int
    entry_bytes: int


RECEIVE = RingKind(2, 0, 0, 16)
TRANSMIT = RingKind(3, 1, 0x80000000, 16)
FILL = RingKind(5, 2, 0x100000000, 8)
COMPLETION = RingKind(6, 3, 0x180000000, 8)


@dataclass(frozen=True)
class Ring:
    pages: Pages
    size: int
    producer: int
    consumer: int
    entries: int

    def fields(self) -> dict[str, Any]:
        """Those of a gpunetio_xdp_ring."""
        addresses = {"producer": self.producer, "consumer": self.consumer, "entries": self.entries}
        return {"size": self.size} | {name: ffi.cast("void*", address) for name, address in addresses.items()}


class XdpSocket:
    def __init__(self) -> None:
        self._at_close = contextlib.ExitStack()
        self._socket = self._at_close.enter_context(socket.socket(AF_XDP, socket.SOCK_RAW))
        self.fd = self._socket.fileno()

    def register(self, frames: Pages, chunk_bytes: int) -> None:
        self._socket.setsockopt(SOL_XDP, UMEM_REG, struct.pack("QQI12x", frames.address, frames.nbytes, chunk_bytes))

    def ring(self, kind: RingKind, size: int, *, for_kernels: bool = False) -> Ring:
        self._socket.setsockopt(SOL_XDP, kind.option, size)
        offsets = list(struct.iter_unpack("QQQ8x", self._socket.getsockopt(SOL_XDP, MMAP_OFFSETS, 128)))
        producer, consumer, entries = offsets[kind.position]
        pages = Pages(entries + size * kind.entry_bytes, self.fd, kind.page_offset)
        self._at_close.callback(pages.let_go if for_kernels else pages.close)
        return Ring(pages, size, *(pages.address + offset for offset in (producer, consumer, entries)))

    def bind(self, interface: int, queue: int, sharing: "XdpSocket | None", multi_buffer: bool = False) -> None:
        """One that is `sharing` takes after the other."""
        flags = SHARED_UMEM if sharing else COPY | USE_SG * multi_buffer
        address = struct.pack("HHIII", AF_XDP, flags, interface, queue, sharing.fd if sharing else 0)
        deadline = time.monotonic() + RELEASE_PATIENCE
        while libc.bind(self.fd, address, len(address)):  # Python's own does not know this family
            if (code := ctypes.get_errno()) != errno.EBUSY or time.monotonic() > deadline:
                raise OSError(code, os.strerror(code))
            time.sleep(0.002)

    def drops(self) -> tuple[int, int]:
        """For want of room in its ring, and for any other reason."""
        other, ring_full = struct.unpack_from("Q16xQ", self._socket.getsockopt(SOL_XDP, STATISTICS, 48))
        return ring_full, other

    def take_error(self) -> int:
        """An errno, once, if its interface has gone."""
        return self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)

    def close(self) -> None:
        self._at_close.close()
