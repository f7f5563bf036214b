import contextlib
from pathlib import Path

import numpy
import pytest

import gpunetio

KERNELS = Path(__file__).with_name("kernels.cu")
OK, TIMEOUT, ABORTED, ERROR = range(4)
# For tests that sit one out. Half of it must outlast a first use of the queues, which over libfabric has taken 0.7 s.
SHORT_DEADLINE = 3


@contextlib.contextmanager
def local(n, route="p2p", **keywords):
    """The other route is the device's "own" backend. Both have both backends, and so share compiled kernels."""
    with contextlib.ExitStack() as stack:
        teams = gpunetio.Team.local(n, p2p=route == "p2p", also=["dma"], **{"depth": 64} | keywords)
        yield [stack.enter_context(team) for team in teams]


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
    buffers = [filled(team.alloc(3, "int64"), 1 << team.rank) for team in teams]
    finish(team.all_reduce(buffer) for team, buffer in zip(teams, buffers, strict=True))
    for buffer in buffers:
        assert buffer.read().tolist() == [sum(1 << team.rank for team in teams)] * 3
        buffer.close()


def to_bfloat16(floats):
    """By comparing the two neighbours, which is not how the kernels do it."""
    bits = numpy.asarray(floats, "float32").view("uint32")
    down, rest = bits >> 16, bits & 0xFFFF
    up = (rest > 0x8000) | ((rest == 0x8000) & (down % 2 == 1))
    return numpy.where(numpy.isnan(floats), 0x7FFF, down + up).astype("uint16")


def from_bfloat16(bits):
    return (bits.astype("uint32") << 16).view("float32")
