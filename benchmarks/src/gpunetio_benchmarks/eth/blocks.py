"""eth-blocks: an assembler's latency, and its rate by xdp."""

import socket
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import gpunetio
from gpunetio_benchmarks._native import ffi, lib
from gpunetio_benchmarks.eth import spead_traffic, xdp_link
from gpunetio_benchmarks.eth.spead_rate import assembler_for, consume, free_port
from gpunetio_benchmarks.eth.spead_traffic import PAYLOAD_BYTES
from gpunetio_benchmarks.eth.udp_traffic import HOST, open_device
from gpunetio_benchmarks.harness import PERCENTILES, Benchmark, Figure, Row, Session, not_run, percentiles, verify

SMALL_BLOCK, SETTLING_NS = 16, 300_000


def _latency(session: Session) -> Iterator[Row]:
    blocks = session.scaled(2000, 20)

    def send() -> list[int]:
        starts = []
        for first in range(0, blocks * SMALL_BLOCK, SMALL_BLOCK):
            for number in range(first, first + SMALL_BLOCK - 1):
                peer.send(spead_traffic.packet(number))
            last = spead_traffic.packet(first + SMALL_BLOCK - 1)
            when = time.monotonic_ns() + SETTLING_NS + first * 7919 % SETTLING_NS
            starts.append(lib.gpunetio_send_when(peer.fileno(), ffi.from_buffer(last), len(last), when))
            time.sleep(0.0005)
        rx.stop()
        return starts

    with (
        open_device(session, port := free_port()) as device,
        device.receiver() as rx,
        assembler_for(rx, SMALL_BLOCK) as assembler,
        socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as peer,
        ThreadPoolExecutor(1) as pool,
    ):
        peer.connect((HOST, port))
        sending = pool.submit(send)
        arrivals, seen = [], spead_traffic.Arrivals()
        for block in assembler:
            arrivals.append((time.monotonic_ns(), block.missing))
            seen.add(block.data, block.present, SMALL_BLOCK)
    seen.check()
    verify("packets missing from each block", [missing for _, missing in arrivals], [0] * blocks)
    delays = [end - start for (end, _), start in zip(arrivals, sending.result(), strict=True)]
    for name, value in zip(PERCENTILES, percentiles(delays), strict=True):
        yield Row(f"a block's last packet, {name}", value, "us", note="no baseline")


def _by_xdp(session: Session) -> Iterator[Row]:
    count = session.scaled(1 << 18, 2048)

    def offer() -> tuple[int, int]:
        try:
            start = time.monotonic_ns()
            xdp_link.check(lib.gpunetio_xdp_offer(traffic.native, 0, count))
            return start, time.monotonic_ns()
        finally:
            rx.stats()
            rx.stop()

    rates, offers, lost = [], [], 0
    with xdp_link.open_link(session, mtu=9000) as link, ThreadPoolExecutor(1) as pool:
        traffic = xdp_link.Traffic(link, spead_traffic.packet(), spead_traffic.COUNTER_END - xdp_link.NUMBER_BYTES)
        for _ in range(1 if session.quick else 5):
            with link.device.receiver(udp_port=xdp_link.PORT) as rx, assembler_for(rx) as assembler:
                offering = pool.submit(offer)
                arrivals = consume(assembler)
            arrivals.check()
            start, end = offering.result()
            rates.append(arrivals.packets * PAYLOAD_BYTES * 8 / (arrivals.last_ns - start))
            offers.append(count * PAYLOAD_BYTES * 8 / (end - start))
            lost += count - arrivals.packets
    note = f"{lost:,} of {count * len(rates):,} packets lost"
    yield Row("8 KiB packets by xdp", Figure.of(rates), "Gbit/s", baseline=Figure.of(offers), note=note)


def _run(session: Session) -> Iterator[Row]:
    for rows in (_latency, _by_xdp):
        try:
            yield from rows(session)
        except (gpunetio.Unavailable, OSError) as error:
            yield not_run(error)


BENCHMARK = Benchmark(
    "eth-blocks",
    "From just before a block's last 8 KiB SPEAD packet is sent over loopback until Python has the block. Then one "
    "core sends such packets flat out on a veth pair, and an assembler takes them by xdp.",
    "what that core offers meanwhile",
    _run,
    runs_on="eth/udp and eth/xdp",
)
