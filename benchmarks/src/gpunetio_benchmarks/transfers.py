"""Rate, latency and bandwidth in loopback, on host buffers, through whichever backend was chosen."""

import contextlib
import statistics
from collections.abc import Iterator
from pathlib import Path

import numpy

import gpunetio
from gpunetio import rdma
from gpunetio_benchmarks.baselines import launch_times, memcpy_seconds
from gpunetio_benchmarks.harness import PERCENTILES, Benchmark, Row, Session, loopback, percentiles
from gpunetio_benchmarks.rig import Rig, distinct_words, verify_and_clear

SOURCE = Path(__file__).with_name("transfers.cu")
DEPTH = 4096
MESSAGE = 64
LATENCY_QUEUES = 8
BANDWIDTH_THREADS, BANDWIDTH_ROUNDS = 512, 2048


def _transfer(
    session: Session,
    rig: Rig,
    name: str,
    shape: tuple[int, int],
    dst: gpunetio.Buffer,
    src: gpunetio.Buffer,
    *more: int,
) -> float:
    """Seconds from the first thread's start to the last completion."""
    with loopback(session.device, DEPTH) as (queue, _):
        seconds = rig.seconds(rig.kernels[name], shape, queue, session.device.attach(dst.descriptor), src, *more)
    verify_and_clear(dst, numpy.from_dlpack(src).view("uint64"))
    return seconds


def rate(session: Session) -> Iterator[Row]:
    rig, launches = Rig(session, session.device, SOURCE), session.scaled(20_000, 100)

    def row(shape: tuple[int, int]) -> Row:
        count = session.scaled(2**22 if shape[1] > 32 else 2**19)
        with rig.host(distinct_words(count * MESSAGE)) as src, rig.host(src.nbytes // 8) as dst:
            rates = session.measure(
                {
                    "puts": lambda: count / _transfer(session, rig, "rate", shape, dst, src, MESSAGE) / 1e6,
                    "launches": lambda: 1e3 / launch_times(session.device, rig.kernels.empty, launches, False).mean(),
                }
            )
        return Row(f"{shape[0]}x{shape[1]}", rates["puts"], "M/s", baseline=rates["launches"])

    return map(row, ((1, 32), (1, 512), (4, 256), (16, 256)))


def latency(session: Session) -> Iterator[Row]:
    device, count = session.device, session.scaled(5_000, 1024)
    rig, words = Rig(session, device, SOURCE), distinct_words(1024 * MESSAGE)
    with contextlib.ExitStack() as stack, rig.host(words) as src, rig.host(words.size) as dst:
        # Where a queue's memory happens to lie moves its latency by a tenth.
        queues = [stack.enter_context(loopback(device, DEPTH))[0] for _ in range(LATENCY_QUEUES)]
        far, times = device.attach(dst.descriptor), rig.own(count)

        def through(queue: rdma.Queue) -> list[float]:
            rig.kernels.latency(1, 1, (queue, far, src, MESSAGE, count, times)).wait()
            verify_and_clear(dst, words)
            return percentiles(times.read())

        def puts() -> list[float]:
            return [statistics.fmean(values) for values in zip(*map(through, queues), strict=True)]

        found = session.measure_several(
            {"puts": puts, "launches": lambda: percentiles(launch_times(device, rig.kernels.empty, count, True))}
        )
    for case, put, launch in zip(PERCENTILES, found["puts"], found["launches"], strict=True):
        yield Row(case, put, "us", baseline=launch)


def bandwidth(session: Session) -> Iterator[Row]:
    rig, rounds = Rig(session, session.device, SOURCE), session.scaled(BANDWIDTH_ROUNDS)

    def row(size: int) -> Row:
        words, shape = distinct_words(size * BANDWIDTH_THREADS), (1, BANDWIDTH_THREADS)
        gigabytes = words.nbytes * rounds / 1e9
        with rig.host(words) as src, rig.host(words.size) as dst:

            def puts() -> float:
                return gigabytes / _transfer(session, rig, "bandwidth", shape, dst, src, size, rounds)

            def memcpy() -> float:
                seconds = memcpy_seconds(dst, src, size, rounds)
                verify_and_clear(dst, words)
                return gigabytes / seconds

            rates = session.measure({"puts": puts, "memcpy": memcpy})
        return Row(f"{size} B", rates["puts"], "GB/s", baseline=rates["memcpy"])

    return (row(2**power) for power in range(6, 13))


BENCHMARKS = (
    Benchmark(
        "rate",
        "64 B puts to one queue, end to end, by blocks x threads. Every message is checked.",
        "a kernel launch per message, back to back",
        rate,
    ),
    Benchmark(
        "latency",
        "One 64 B put and its completion, from one thread: the mean of eight queues.",
        "an empty launch and synchronise",
        latency,
    ),
    Benchmark(
        "bandwidth",
        "Writes on one queue, 512 threads each posting one a round, by message size.",
        "one core's memcpy of the same messages",
        bandwidth,
    ),
)
