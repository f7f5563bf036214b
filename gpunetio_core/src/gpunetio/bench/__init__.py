"""Benchmarks. Each verifies what it moved, and measures its baseline in the same run.

A backend adds benchmarks with `Benchmark`. With `Handshake`, it lets another program be one end of those that have two.
"""

from gpunetio.bench.ends import Requester, Target, Timing
from gpunetio.bench.pair import Handshake, Outcome, Side
from gpunetio.bench.plan import Flags, Kind, make_plan
from gpunetio.bench.session import Benchmark, Row, Session, WrongResult
from gpunetio.bench.sockets import Connection, PeerError

__all__ = [
    "Benchmark",
    "Connection",
    "Flags",
    "Handshake",
    "Kind",
    "Outcome",
    "PeerError",
    "Requester",
    "Row",
    "Session",
    "Side",
    "Target",
    "Timing",
    "WrongResult",
    "make_plan",
]
