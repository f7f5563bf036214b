"""A counter in parts is their sum, to every kind of reader."""

import pytest

import gpunetio
from gpunetio import Signals, UsageError, WaitTimeout

COUNT, INDEX = 3, 1
SOURCE = """
#include <gpunetio/rdma.cuh>
using namespace gpunetio;

extern "C" __global__ void look(rdma::Queue q, Signal signals, uint64_t* out) {
    out[0] = signals.size();
    for (size_t i = 0; i < signals.size(); ++i) out[1 + i] = q.read_signal(signals[i]);
}
extern "C" __global__ void await(rdma::Queue q, Signal signals, size_t index, uint64_t at_least, uint64_t ms,
                                 bool* came) {
    *came = q.wait_signal(signals[index], at_least, Timeout::ms(ms)) == Status::ok;
}
"""


@pytest.fixture(scope="module")
def dev():
    with gpunetio.open("rdma", also=["dma"]) as device:
        yield device


@pytest.fixture(scope="module")
def module(dev):
    return gpunetio.compile(SOURCE, dev)


class Counters:
    """Even parts are raised through the NIC, and odd ones over p2p."""

    def __init__(self, dev, parts, memory):
        self.parts = parts
        self.signals = Signals(dev, dev._allocate_signals(parts * COUNT, memory), parts)
        self.remote = dev.attach(self.signals.descriptor)
        self.ends = [[dev.queue(backend=backend) for _ in range(2)] for backend in (None, "dma")]
        for a, b in self.ends:
            a.connect(b.address)
            b.connect(a.address)
        self.queue = self.ends[0][1]

    def add(self, part, amount, index=INDEX):
        remote = self.remote._part(part * COUNT * 8, COUNT * 8)
        self.ends[part % 2][0].signal(remote, index=index, add=amount).wait()

    def add_to_each(self):
        for part in range(self.parts):
            self.add(part, 10**part)
        return int("1" * self.parts)


@pytest.fixture(params=[(1, "auto"), (2, "auto"), (3, "auto"), (2, "host")], ids=str)
def counters(request, dev):
    return Counters(dev, *request.param)


def test_the_host_reads_and_awaits_the_sum(counters):
    total, signals = counters.add_to_each(), counters.signals
    counters.add(counters.parts - 1, 7, index=2)
    assert (len(signals), signals.read().tolist(), signals.read().dtype) == (COUNT, [0, total, 7], "uint64")
    assert signals.wait(INDEX, total) == total
    with pytest.raises(WaitTimeout, match=f"only {total} of"):
        signals.wait(INDEX, total + 1, timeout=0.01)
    with pytest.raises(UsageError, match="no signal 3"):
        signals.wait(COUNT, 0)


def test_kernels_read_and_await_the_sum(dev, module, counters):
    total, out, came = counters.add_to_each(), dev.alloc(1 + COUNT, "uint64"), dev.alloc(1, "bool")
    module.look(1, 1, (counters.queue, counters.signals, out)).wait()
    assert out.read().tolist() == [COUNT, 0, total, 0]
    for at_least in (total, total + 1):
        module["await"](1, 1, (counters.queue, counters.signals, INDEX, at_least, 5, came)).wait()
        assert came.read()[0] == (at_least == total)


def test_a_long_wait_ends_when_the_last_part_rises(dev, counters):
    """By then a counter in host memory is read through its mirror."""
    total = counters.add_to_each()
    hold = counters.signals.wait(INDEX, total + 1, stream=dev.stream())
    with pytest.raises(WaitTimeout, match="still running"):
        hold.wait(0.05)
    counters.add(counters.parts - 1, 1)
    hold.wait()


@pytest.mark.parametrize("parts", [0, 2])
def test_the_words_must_divide_into_the_parts(dev, parts):
    with pytest.raises(UsageError, match="equal parts"):
        Signals(dev, dev._allocate_signals(3, "auto"), parts)
