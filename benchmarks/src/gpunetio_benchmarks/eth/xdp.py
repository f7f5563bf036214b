"""eth-xdp and eth-latency."""

import contextlib
import functools
import socket
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy

import gpunetio
from gpunetio_benchmarks._native import ffi, lib
from gpunetio_benchmarks.baselines import Cuda, cuda_function, gpu_address, host_address, launch_times, pointer
from gpunetio_benchmarks.eth.xdp_link import NEAR_ADDRESS, PORT, Link, Traffic, check, let_linux_receive, open_link
from gpunetio_benchmarks.harness import (
    PERCENTILES,
    Benchmark,
    Row,
    Session,
    not_run,
    percentiles,
    verify,
)
from gpunetio_benchmarks.rig import Words

RATE, DEPTH = "M packets/s", 16384
WARM_TRIPS = 20
SETTLING_SECONDS = 2.0


def _on_link(measure: Callable[[Session, Link], Iterator[Row]], session: Session) -> list[Row]:
    """A list, so that no caller finds itself in the private network between rows."""
    try:
        with open_link(session) as link:
            return list(measure(session, link))
    except (gpunetio.Unavailable, gpunetio.ConfigError, OSError) as error:
        return [not_run(error)]


def _rates(session: Session, link: Link) -> Iterator[Row]:
    count = session.scaled(600_000, least=2000)
    for size in (64, 1500):
        traffic = Traffic.of_size(link, size)
        take = functools.partial(_take, session, link, traffic, count, lost := list[int]())
        found = session.measure_several({"alone": functools.partial(_offer, traffic, count), "taken": take})
        (alone,), (taken, offered) = found.values()
        mode = link.device.info.details["mode"]
        note = f"{offered:.2f} offered; {sum(lost):,} of {count * len(lost):,} lost; {mode} mode"
        yield Row(f"{size:,} B", taken, RATE, baseline=alone, note=note)


def _offer(traffic: Traffic, count: int) -> list[float]:
    start = time.perf_counter()
    check(lib.gpunetio_xdp_offer(traffic.native, 1, count))
    return [count / (time.perf_counter() - start) / 1e6]


def _take(session: Session, link: Link, traffic: Traffic, count: int, lost: list[int]) -> list[float]:
    """The rates taken and offered. Adds to `lost` how many were."""
    device = link.device
    with (
        device.receiver(udp_port=PORT, depth=DEPTH) as rx,
        device.alloc(count + 1, "uint32", memory=session.own_memory) as seen,
    ):
        shape = (8, 128) if session.on_gpu else (1, 32)
        with _stopped_after(rx, link.kernels.take(*shape, (rx, traffic.sum, count + 1, seen), device.stream())):
            check(lib.gpunetio_xdp_offer(traffic.native, 0, 1))
            _settle(rx, 1)  # the kernel has started
            start = time.perf_counter()
            offered = _offer(traffic, count)
            _settle(rx, count + 1)
        seconds, received, times_seen = time.perf_counter() - start, rx.stats().received, seen.read()
    verify("number of distinct, whole packets", numpy.count_nonzero(times_seen), received)
    lost.append(count + 1 - received)
    return [(received - 1) / seconds / 1e6, *offered]


def _settle(rx: gpunetio.eth.Receiver, sent: int) -> None:
    """Waits until each packet has been taken or dropped."""
    deadline = time.monotonic() + SETTLING_SECONDS
    while time.monotonic() < deadline:
        stats = rx.stats()
        if stats.received + stats.ring_full + stats.nic_dropped >= sent:
            return
        time.sleep(0.0001)


@contextlib.contextmanager
def _stopped_after(rx: gpunetio.eth.Receiver, launch: gpunetio.Launch) -> Iterator[None]:
    try:
        yield
    finally:
        rx.stop()
        launch.wait()


def _latencies(session: Session, link: Link) -> Iterator[Row]:
    device, traffic, count = link.device, Traffic.of_size(link, 64), session.scaled(10_000, least=100)
    staging, answer = device.alloc(64, memory="host"), device.alloc(1, "uint32", memory="host")
    answer_at, usual = host_address(answer), {"staging": ffi.cast("void*", host_address(staging)), "staging_bytes": 64}
    if session.on_gpu:
        cuda, on_gpu = Cuda(device), device.alloc(64, memory="gpu")
        function = cuda_function(link.kernels.answer_one)
        usual |= {"cuda": cuda.native, "function": function, "on_gpu": gpu_address(on_gpu), "answer": answer_at}
    let_linux_receive()

    def trips(baseline: Any, awaited: int) -> Words:
        times = numpy.zeros(WARM_TRIPS + count, numpy.uint64)
        pointers = ffi.cast("uint32_t*", awaited), pointer(times)
        check(lib.gpunetio_xdp_time_trips(traffic.native, baseline, *pointers, len(times)))
        return times[WARM_TRIPS:]

    def by_socket() -> list[float]:
        with socket.socket(type=socket.SOCK_DGRAM) as near:
            near.bind((NEAR_ADDRESS, PORT))
            baseline = ffi.new("gpunetio_xdp_baseline*", usual | {"fd": near.fileno()})
            if session.on_gpu:
                return percentiles(trips(baseline, answer_at))
            return percentiles(trips(baseline, 0) + launch_times(device, link.kernels.empty, count, synchronise=True))

    def by_xdp() -> list[float]:
        with (
            device.receiver(udp_port=PORT) as rx,
            _stopped_after(rx, link.kernels.answer_each(1, 1, (rx, answer), device.stream())),
        ):
            return percentiles(trips(ffi.NULL, answer_at))

    found = session.measure_several({"socket": by_socket, "xdp": by_xdp})
    note = "" if session.on_gpu else "the baseline adds a launch, timed apart, to a send and recv; it has no copy"
    for case, value, baseline in zip(PERCENTILES, found["xdp"], found["socket"], strict=True):
        yield Row(case, value, "us", baseline=baseline, note=note if case == "median" else "")


BENCHMARKS = (
    Benchmark(
        "eth-xdp",
        "Packets that a kernel takes and reads whole, of all that one core can send over a veth pair with sendmmsg. "
        "On veth that core also runs the XDP program and copies each frame, which a card would leave to another.",
        "What the same core sends when nothing receives",
        functools.partial(_on_link, _rates),
        runs_on="eth/xdp",
    ),
    Benchmark(
        "eth-latency",
        "From just before the call that sends a 64 B frame over a veth pair, to a waiting kernel that stores the "
        "payload's number in host memory, to the sender seeing it there.",
        "The same send, then recv on a UDP socket, a copy to the GPU, a launch and a synchronise, in native code",
        functools.partial(_on_link, _latencies),
        runs_on="eth/xdp",
    ),
)
