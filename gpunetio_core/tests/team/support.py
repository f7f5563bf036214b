import contextlib
from pathlib import Path

import numpy
import pytest

import gpunetio
from gpunetio.team import _geometry

KERNELS = Path(__file__).with_name("kernels.cu")
OK, TIMEOUT, ABORTED, ERROR = range(4)
# For tests that sit one out. Half of it must outlast a first use of the queues, which over libfabric has taken 0.7 s.
SHORT_DEADLINE = 3


@contextlib.contextmanager
def local(n, route="p2p", **keywords):
    """The other routes are the device's "own" backend, and "hosts" of two ranks, or of the ranks in given lists. All
    have both backends, and so share compiled kernels."""
    pairs = [range(first, min(first + 2, n)) for first in range(0, n, 2)]
    p2p = {"p2p": True, "own": False, "hosts": pairs}[route] if isinstance(route, str) else route
    with contextlib.ExitStack() as stack:
        teams = gpunetio.Team.local(n, p2p=p2p, also=["dma"], **{"depth": 64} | keywords)
        yield [stack.enter_context(team) for team in teams]


def with_lanes(monkeypatch, lanes, *, threads=32):
    """Gives the cpu executor a GPU's blocks and threads, and either one so little staging that chunks are many."""
    monkeypatch.setattr(_geometry, "most_lanes", lambda *_: lanes)
    for name in list(_geometry.TUNINGS):
        tuning = _geometry.Tuning(512, 2048, 8192, slot_bytes=2048, slots_bytes=1 << 20, threads=threads)
        monkeypatch.setitem(_geometry.TUNINGS, name, tuning)
    monkeypatch.setattr(_geometry, "LARGEST_SLOT", 2048)
    monkeypatch.setattr(_geometry, "NETWORK_LANE_BYTES", 512)


def kernels(team):
    return gpunetio.compile(KERNELS, team.device)


def filled(shared, values):
    shared.write(values)
    return shared


def numbers(team, values, dtype="int32"):
    values = numpy.asarray(values, dtype)
    return filled(team.device.alloc(values.shape, dtype, memory="host"), values)


def finish(launches):
    for launch in list(launches):
        launch.wait()


def errors(launches):
    """Each must raise."""
    raised = []
    for launch in list(launches):
        with pytest.raises(gpunetio.TeamError) as caught:
            launch.wait()
        raised.append(caught.value)
    return raised


def assert_sums(teams):
    buffers = [filled(team.alloc(3, "int64"), 1 << team.rank % 50) for team in teams]
    finish(team.all_reduce(buffer) for team, buffer in zip(teams, buffers, strict=True))
    for buffer in buffers:
        assert buffer.read().tolist() == [sum(1 << team.rank % 50 for team in teams)] * 3
        buffer.close()


def to_bfloat16(floats):
    """By comparing the two neighbours, which is not how the kernels do it."""
    bits = numpy.asarray(floats, "float32").view("uint32")
    down, rest = bits >> 16, bits & 0xFFFF
    up = (rest > 0x8000) | ((rest == 0x8000) & (down % 2 == 1))
    return numpy.where(numpy.isnan(floats), 0x7FFF, down + up).astype("uint16")


def from_bfloat16(bits):
    return (bits.astype("uint32") << 16).view("float32")
