"""eth-spead: the highest rate at which SPEAD packets fill blocks with none lost."""

import contextlib
import functools
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import gpunetio
from gpunetio import eth
from gpunetio_benchmarks.eth import spead_traffic
from gpunetio_benchmarks.eth.spead_baseline import Spead2
from gpunetio_benchmarks.eth.spead_traffic import BLOCK_PACKETS, BLOCKS, PAYLOAD_BYTES, Arrivals
from gpunetio_benchmarks.eth.udp_traffic import (
    START_DELAY_NS,
    Load,
    Offered,
    Trial,
    highest_lossless,
    listening,
    open_device,
)
from gpunetio_benchmarks.harness import Benchmark, Row, Session, not_run

UNIT = "Gbit/s"


class Side(Protocol):
    def listening(self) -> contextlib.AbstractContextManager[int]:
        """Gives its port."""

    def consume(self) -> Arrivals: ...

    def end(self) -> None: ...


def assembler_for(rx: eth.Receiver, packets: int = BLOCK_PACKETS) -> eth.Assembler:
    return eth.Assembler(rx, packets, PAYLOAD_BYTES, place=eth.placements.spead(PAYLOAD_BYTES), blocks=BLOCKS)


def consume(assembler: eth.Assembler) -> Arrivals:
    arrivals = Arrivals()
    for block in assembler:
        arrivals.add(block.data, block.present, BLOCK_PACKETS - block.missing)
    return arrivals


def free_port() -> int:
    with listening() as holder:
        return int(holder.getsockname()[1])


class Ours:
    def __init__(self, device: eth.Device) -> None:
        self._device = device

    @contextlib.contextmanager
    def listening(self) -> Iterator[int]:
        with (
            self._device.receiver(udp_port=(port := free_port())) as self._rx,
            assembler_for(self._rx) as self._assembler,
        ):
            yield port

    def consume(self) -> Arrivals:
        return consume(self._assembler)

    def end(self) -> None:
        self._rx.stats()  # brings in what is still in the socket
        self._rx.stop()


def _attempt(sides: Sequence[Side], load: Load) -> Trial:
    def send(side: Side, port: int) -> int:
        try:
            return spead_traffic.offer(port, start, load.seconds, load.rate and load.rate / len(sides))
        finally:
            side.end()

    with contextlib.ExitStack() as stack:
        ports = [stack.enter_context(side.listening()) for side in sides]
        pool = stack.enter_context(ThreadPoolExecutor(2 * len(sides)))
        consumers = [pool.submit(side.consume) for side in sides]
        start = time.monotonic_ns() + START_DELAY_NS
        sent, found = sum(pool.map(send, sides, ports)), [consumer.result() for consumer in consumers]
    for arrivals in found:
        arrivals.check()
    return Trial(Offered(sent, 0, start), sum(one.packets for one in found), 0, max(one.last_ns for one in found))


def _best(session: Session, sides: Sequence[Side]) -> tuple[float, str]:
    best = highest_lossless(functools.partial(_attempt, sides), PAYLOAD_BYTES, session.quick)
    return best.rate * PAYLOAD_BYTES * 8 / 1e9, "the senders were the limit" * best.sender_was_limit


def _rows(session: Session, streams: int) -> Iterator[Row]:
    baseline, said = None, ""
    for coalesce in (False, True):
        with open_device(session, free_port(), coalesce) as device:
            ours, note = _best(session, [Ours(device) for _ in range(streams)])
            if not coalesce:
                try:
                    baseline, limit = _best(session, [Spead2(device) for _ in range(streams)])
                    said = limit and f"for spead2, {limit}"
                except gpunetio.Unavailable as error:
                    said = f"no baseline: {error}"
        case = f"{streams} stream{'s' * (streams > 1)}{', coalesce' * coalesce}"
        yield Row(case, ours, UNIT, baseline=baseline, note="; ".join(filter(None, (note, said))))


def _run(session: Session) -> Iterator[Row]:
    try:
        for streams in (1, 4):
            yield from _rows(session, streams)
    except (gpunetio.Unavailable, OSError) as error:
        yield not_run(error)


BENCHMARK = Benchmark(
    "eth-spead",
    "The highest rate over loopback at which 8 KiB SPEAD packets fill an assembler's blocks of 1,024 and none is lost, "
    "timed until Python has the last block. Each stream has a native thread that sends bursts of 64 KB by UDP_SEGMENT.",
    "spead2's chunking receiver with the same socket buffer, UDP_GRO and a native placement, and a copy of each pinned "
    "chunk to the GPU",
    _run,
    runs_on="eth/udp",
)
