"""eth-udp: the highest rate at which datagrams reach a kernel with none lost."""

import functools
import time
from collections.abc import Iterator

import gpunetio
from gpunetio_benchmarks.eth.udp_baseline import PythonLoop
from gpunetio_benchmarks.eth.udp_traffic import KERNELS, Best, Load, Trial, highest_lossless, listening, open_device
from gpunetio_benchmarks.harness import (
    Benchmark,
    Row,
    Session,
    not_run,
)

PAYLOADS = {"1,500 B": 1472, "8 KiB": 8192}  # the first fills an IPv4 packet of that size
IP_AND_UDP_BYTES = 28
GPU_SHAPE = 64, 128, 32  # blocks, threads in each, and threads on each packet
CPU_SHAPE = 1, 1, 1
UNIT = "k packets/s"


def run(session: Session) -> Iterator[Row]:
    for case, payload_bytes in PAYLOADS.items():
        try:
            for coalesce in (False, True):
                ours, python = _compare(session, payload_bytes, coalesce)
                name, note = case + ", coalesce" * coalesce, _note(ours, payload_bytes)
                yield Row(name, ours.rate / 1e3, UNIT, baseline=python.rate / 1e3, note=note)
        except (gpunetio.Unavailable, OSError) as error:
            yield not_run(error, case)


def _compare(session: Session, payload_bytes: int, coalesce: bool) -> tuple[Best, Best]:
    with listening() as holder:
        port = holder.getsockname()[1]
    with open_device(session, port, coalesce) as device:
        attempt = functools.partial(_into_a_kernel, device, gpunetio.compile(KERNELS, device), port)
        ours = highest_lossless(attempt, payload_bytes, session.quick)
        loop = PythonLoop(device, payload_bytes)
        return ours, highest_lossless(functools.partial(loop.attempt, coalesce=coalesce), payload_bytes, session.quick)


def _into_a_kernel(device: gpunetio.eth.Device, module: gpunetio.Module, port: int, load: Load) -> Trial:
    blocks, threads, lanes = GPU_SHAPE if device.info.executor == "cuda" else CPU_SHAPE
    with device.receiver(mtu=load.payload_bytes + IP_AND_UDP_BYTES) as rx, device.alloc(1, "uint64") as total:
        launch = module.add_payloads(blocks, threads, (rx, lanes, total), device.stream())
        try:
            with load.offered_to(port) as offer:
                offer.result()
            rx.stats()  # brings in what is still in the socket
        finally:
            rx.stop()
        launch.wait()
        end = time.monotonic_ns()
        return Trial(offer.result(), rx.stats().received, int(total.read()[0]), end)


def _note(best: Best, payload_bytes: int) -> str:
    if not best.rate:
        return "every rate tried lost packets"
    return f"{best.rate * payload_bytes * 8 / 1e9:.1f} Gbit/s" + "; the sender was the limit" * best.sender_was_limit


BENCHMARK = Benchmark(
    "eth-udp",
    "The highest rate over loopback at which a kernel adds up every payload and none is lost, timed to the last "
    "addition. Paced native threads send in bursts of 64 KB, by UDP_SEGMENT. With coalesce, each burst stays whole, "
    "as if a card's GRO had joined it.",
    "a Python recv_into loop with the same socket options, which feeds CuPy pinned batches of 2 MiB asynchronously "
    "(NumPy, on the cpu executor)",
    run,
    runs_on="eth/udp",
)
