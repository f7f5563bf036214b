"""Paced traffic over loopback, and the search for the highest rate at which a reader loses none of it."""

import contextlib
import os
import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from ipaddress import IPv4Address
from pathlib import Path

import numpy

import gpunetio
from gpunetio.backend import eth
from gpunetio_benchmarks._native import ffi, lib
from gpunetio_benchmarks.harness import (
    Session,
    verify,
)
from gpunetio_eth.udp import sockets
from gpunetio_eth.udp.config import UdpConfig
from gpunetio_eth.udp.place import Endpoint

KERNELS = Path(__file__).with_name("udp.cu")
HOST = "127.0.0.1"
TRAIN_BYTES = 65507
START_DELAY_NS = 10**7  # for the reader and the senders' threads to get going


@dataclass(frozen=True)
class Offered:
    count: int
    total: int  # of all the payloads' 64-bit words, modulo 2**64
    start_ns: int


@dataclass(frozen=True)
class Trial:
    offered: Offered
    received: int
    total: int
    end_ns: int

    @property
    def lossless(self) -> bool:
        if self.received == self.offered.count:
            verify("sum of the datagrams' words", numpy.uint64(self.total), numpy.uint64(self.offered.total))
        return self.received == self.offered.count

    @property
    def rate(self) -> float:
        """Up to the moment when the last payload had been added, so no buffer can hide a slow reader."""
        return self.received * 1e9 / (self.end_ns - self.offered.start_ns)


@dataclass(frozen=True)
class Load:
    payload_bytes: int
    seconds: float
    rate: float | None = None  # datagrams a second; None for flat out

    @contextlib.contextmanager
    def offered_to(self, port: int, then: Callable[[], object] = lambda: None) -> Iterator[Future[Offered]]:
        """Sends in the background, and calls `then` at the end, whatever happens."""

        def run() -> Offered:
            try:
                start = time.monotonic_ns() + START_DELAY_NS
                parts = list(pool.map(lambda rank: self._send(port, start, rank, senders), range(senders)))
                return Offered(sum(part.count for part in parts), sum(part.total for part in parts) % 2**64, start)
            finally:
                then()

        senders = sender_threads()
        with ThreadPoolExecutor(senders) as pool, ThreadPoolExecutor(1) as director:
            yield director.submit(run)

    def _send(self, port: int, start: int, rank: int, senders: int) -> Offered:
        count = TRAIN_BYTES // self.payload_bytes
        payload = numpy.random.default_rng().integers(2**64, size=self.payload_bytes // 8, dtype="uint64")
        train = numpy.tile(payload, count)
        interval = int(count * senders * 1e9 / self.rate) if self.rate else 0
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sending:
            sending.setsockopt(socket.IPPROTO_UDP, sockets.UDP_SEGMENT, self.payload_bytes)
            sending.connect((HOST, port))
            what = {
                "train": ffi.cast("uint8_t*", train.ctypes.data),
                "payload_bytes": self.payload_bytes,
                "count": count,
            }
            when = {
                "start": start + interval * rank // senders,
                "end": start + int(self.seconds * 1e9),
                "interval_ns": interval,
            }
            sent = lib.gpunetio_eth_udp_make_offer(
                ffi.new("gpunetio_eth_udp_offer*", {"fd": sending.fileno()} | what | when)
            )
        if sent < 0:
            raise OSError(-sent, os.strerror(-sent))
        return Offered(sent, sent * int(payload[1:].sum()) + sent * (sent - 1) // 2, start)


@dataclass(frozen=True)
class Best:
    rate: float  # 0 if every trial lost some
    sender_was_limit: bool = False


def highest_lossless(attempt: Callable[[Load], Trial], payload_bytes: int, quick: bool) -> Best:
    seconds, steps = (0.01, 1) if quick else (0.25, 6)
    flood = attempt(Load(payload_bytes, seconds))
    flood_rate = flood.offered.count / seconds
    if flood.lossless:
        return Best(flood.rate, sender_was_limit=flood.rate > 0.95 * flood_rate)
    best, low, high, rate = 0.0, 0.0, flood_rate, max(flood.rate, 1000)
    for step in range(steps + 4):
        if step >= steps and best:
            break
        trial = attempt(Load(payload_bytes, seconds, rate))
        if trial.lossless:
            best, low = max(best, trial.rate), rate
        else:
            high = rate
        rate = min((low + high) / 2, 1.5 * rate)
    return Best(best)


def sender_threads() -> int:
    return min(max(len(os.sched_getaffinity(0)) // 4, 1), 3)


def listening(coalesce: bool = False) -> socket.socket:
    """On a free port, with the buffer that the driver's own sockets get."""
    return sockets.listening(Endpoint(IPv4Address(HOST), 0, 0), eth.Filter(), UdpConfig(coalesce=coalesce))


def open_device(session: Session, port: int, coalesce: bool = False) -> gpunetio.eth.Device:
    settings = {"eth": {"driver": "udp", "udp": {"coalesce": coalesce}}}
    return gpunetio.open("eth", source=f"udp://{HOST}:{port}", backend="eth", backends=settings, **session.where)
