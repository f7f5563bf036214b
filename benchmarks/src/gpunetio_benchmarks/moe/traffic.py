"""experts-traffic."""

import contextlib
import os
import socket
import struct
from collections.abc import Iterator
from typing import Any, Literal

import gpunetio
from gpunetio import moe
from gpunetio_benchmarks.harness import Benchmark, Row, Session, not_run
from gpunetio_benchmarks.libfabric.writes import on_loopback
from gpunetio_benchmarks.moe.batch import FULL, Batch

HOSTS = [[0, 1], [2, 3]]
RANKS, TOKENS = 4, 128
BYTES_RECEIVED = struct.Struct("128xQ")  # tcpi_bytes_received, in Linux's tcp_info


def bytes_received() -> int:
    """By all of this process's TCP sockets, as Linux counts them."""
    total = 0
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:  # most are no TCP socket
            stack.callback((one := socket.socket(fileno=int(name))).detach)
            total += BYTES_RECEIVED.unpack(one.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, BYTES_RECEIVED.size))[0]
    return total


def _layer(exchanges: list[moe.Exchange], batch: Batch, by_rank: bool) -> tuple[int, int]:
    """The bytes of the dispatch, and of the combine."""

    def count() -> int:
        for exchange in exchanges:
            exchange.launch.wait()
        return bytes_received()

    start = bytes_received()
    given = zip(exchanges, batch.x, batch.ids, batch.weights, strict=True)
    gots = [one.dispatch(x, ids, compact=True, weights=weights) for one, x, ids, weights in given]
    middle = count()
    for rank, got in enumerate(gots):
        batch.check_rows(rank, got)
    for rank, (exchange, got) in enumerate(zip(exchanges, gots, strict=True)):
        weights = got.weights if by_rank else batch.weights[rank]
        exchange.combine(got.tokens, got, weights, by_rank=by_rank, out=batch.out[rank])
    end = count()
    batch.check_sums()
    return middle - start, end - middle


def _rows(teams: list[gpunetio.Team], batch: Batch) -> Iterator[Row]:
    reached = batch.places_reached(batch.local_experts * len(HOSTS[0]))
    crossings = sum(int(reached[ranks, :, 1 - host].sum()) for host, ranks in enumerate(HOSTS))
    sizes: dict[str, Any] = batch.model._asdict()
    orders: tuple[Literal["rank", "host"], ...] = "rank", "host"
    for order in orders:
        with contextlib.ExitStack() as stack:
            made = [moe.Exchange(team, **sizes, max_tokens=batch.tokens, sum_order=order) for team in teams]
            exchanges = list(map(stack.enter_context, made))
            _layer(exchanges, batch, False)  # opens the connections
            there, back = _layer(exchanges, batch, False)
            counted = {'combine with sum_order="host"': back}
            if order == "rank":
                counted = {"dispatch": there, "combine": back, "combine by rank": _layer(exchanges, batch, True)[1]}
        for case, nbytes in counted.items():
            yield Row(case, nbytes / 1e6, "MB", baseline=crossings * batch.row_bytes / 1e6)


def _run(session: Session) -> Iterator[Row]:
    try:
        keywords = on_loopback(session)
        with contextlib.ExitStack() as stack:
            teams = [stack.enter_context(team) for team in gpunetio.Team.local(RANKS, p2p=HOSTS, **keywords)]
            yield from _rows(teams, Batch(session.device.xp, FULL, RANKS, 16 if session.quick else TOKENS))
    except gpunetio.Unavailable as error:
        yield not_run(error)


BENCHMARK = Benchmark(
    "experts-traffic",
    "The bytes that an exchange sends between two hosts of two ranks, for bfloat16 tokens of 7,168 and the top 8 of "
    "256 experts. The hosts are parts of this process, joined by libfabric's tcp provider on loopback. Linux counts.",
    "each token's bytes, once for each other host that it chose",
    _run,
    runs_on="libfabric/tcp",
)
