"""SPEAD heaps of one packet each, as radio telescopes send them, and the check of the blocks that they fill."""

import os
import socket
import time
from typing import Any

import numpy

from gpunetio_benchmarks._native import ffi, lib
from gpunetio_benchmarks.eth.udp_traffic import HOST, TRAIN_BYTES
from gpunetio_benchmarks.harness import verify
from gpunetio_eth.udp import sockets

PAYLOAD_BYTES, BLOCK_PACKETS, BLOCKS = 8192, 1024, 8
PAYLOAD = numpy.random.default_rng(0).integers(256, size=PAYLOAD_BYTES, dtype="uint8")
COUNTER_END = 16  # in a packet


def packet(number: int = 0) -> bytes:
    """Its items are the heap's counter and size, the packet's offset and length, and the samples."""
    immediates = {1: number, 2: PAYLOAD_BYTES, 3: 0, 4: PAYLOAD_BYTES}
    items = [(0x8000 | name) << 48 | value for name, value in immediates.items()]
    return numpy.array([0x5304020600000005, *items, 0x3300 << 48], ">u8").tobytes() + PAYLOAD.tobytes()


def offer(port: int, start_ns: int, seconds: float, rate: float | None) -> int:
    """Sends from this thread, in bursts of 64 KB, and gives the count."""
    size = len(packet())
    count = TRAIN_BYTES // size
    train = ffi.new("uint8_t[]", packet() * count)
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sending:
        sending.setsockopt(socket.IPPROTO_UDP, sockets.UDP_SEGMENT, size)
        sending.connect((HOST, port))
        what = {"fd": sending.fileno(), "train": train, "payload_bytes": size, "count": count, "is_spead": 1}
        when = {
            "start": start_ns,
            "end": start_ns + int(seconds * 1e9),
            "interval_ns": int(count * 1e9 / (rate or 1e12)),
        }
        sent: int = lib.gpunetio_eth_udp_make_offer(ffi.new("gpunetio_eth_udp_offer*", what | when))
    if sent < 0:
        raise OSError(-sent, os.strerror(-sent))
    return sent


class Arrivals:
    """What one stream's consumer has seen. It keeps the last block, whose memory nothing reuses."""

    def __init__(self) -> None:
        self.packets, self.last_ns = 0, time.monotonic_ns()
        self._last: tuple[Any, Any] | None = None

    def add(self, data: Any, present: Any, count: int) -> None:
        self.packets += count
        self._last, self.last_ns = (data, present), time.monotonic_ns()

    def check(self) -> None:
        if self._last:
            data, present = (array.get() if hasattr(array, "get") else array for array in self._last)
            rows = data[present.astype(bool)]
            verify("last block's payloads", rows, numpy.broadcast_to(PAYLOAD, rows.shape))
