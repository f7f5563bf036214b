"""The core's half of the eth family, over the third party's backend in plugins/."""

import random

import numpy
import pytest

import gpunetio

SOURCE = r"""
#include <gpunetio/eth.cuh>
using namespace gpunetio;
#define ME (blockIdx.x * blockDim.x + threadIdx.x)

extern "C" __global__ void send(eth::Sender tx, unsigned count, bool in_turn, uint64_t first) {
    alignas(16) uint8_t bytes[40] = {};
    for (unsigned n = ME; n < count; n += gridDim.x * blockDim.x) {
        eth::Bytes frame(bytes + n % 3, 18 + n % 20);
        frame.set_be(14, n);
        if (in_turn) tx.in_turn(first + n).send(frame);
        else tx.send(frame, n % 2 ? Post::defer : Post::now);
    }
    tx.flush();
}

// Each thread leaves the loop after `quota` packets, and starts it again.
extern "C" __global__ void take(eth::Receiver rx, int scope, unsigned quota, uint64_t first,
                                unsigned* seen, unsigned* order) {
    for (Status status = Status::ok; status == Status::ok;) {
        unsigned taken = 0;
        auto packets = rx.each(Scope(scope), Timeout::never());
        for (eth::Packet p : packets) {
            unsigned n = p.frame().be<uint32_t>(14);
            atomicAdd(seen + n, p.frame().size() == 18 + n % 20);
            order[p.index() - first] = n;
            if (++taken == quota + (scope ? 0 : ME % 5)) break;
        }
        status = packets.status();
    }
}

extern "C" __global__ void misuse(eth::Sender tx, Buffer frame, size_t offset, size_t bytes, uint64_t turn) {
    tx.in_turn(turn).send(frame + offset, bytes);
}

extern "C" __global__ void listen(eth::Receiver rx, int* status) { *status = int(rx.receive().status()); }
"""


@pytest.fixture
def dev(install):
    install(backends={"mirror": "mirror_backend:Mirror"})
    with gpunetio.open("eth", source="anything", backend="mirror", timeout=20) as device:
        yield device


@pytest.mark.parametrize("seed", range(12))
def test_each_frame_is_taken_once_whatever_the_shapes(dev, seed):
    chance, count = random.Random(seed), 700
    scope, in_turn, first = seed % 3, seed % 4 < 2, chance.choice([0, 2**32 - 100, 2**61 - 5])
    threads, members = {0: (70, 1), 1: (64, 32), 2: (40, 40)}[scope]
    module = gpunetio.compile(SOURCE, dev)
    rx, tx = dev.receiver(first_index=first), dev.sender(first_index=first)
    seen, order = dev.alloc(count, "uint32", memory=dev._executor.own_memory), dev.alloc(count, "uint32")
    arguments = rx, scope, chance.choice([1, 7, 10**6]), first, seen, order
    taking = module.take(chance.randint(1, 3), threads, arguments, dev.stream())
    module.send(chance.randint(1, 2), chance.choice([1, 33, 96]), (tx, count, in_turn, first), dev.stream()).wait()
    rx.stop()
    taking.wait()
    assert (seen.read() == members).all()
    assert ((order.read() if in_turn else numpy.sort(order.read())) == numpy.arange(count)).all()
    assert (rx.stats().received, rx.stats().waiting, tx.stats().sent) == (count, 0, count)


@pytest.mark.parametrize(
    ("offset", "nbytes", "turn", "words"),
    [
        (0, 13, 1, "a frame of 13 bytes cannot be sent: this sender takes 14 to 128"),
        (0, 129, 1, "a frame of 129 bytes"),
        (250, 14, 1, "14 bytes at offset 250 are out of range"),
        (0, 14, 0, "turn 0 was used before"),
    ],
)
def test_a_bad_send_fails_the_sender_and_sends_nothing(dev, offset, nbytes, turn, words):
    module, tx, frame = gpunetio.compile(SOURCE, dev), dev.sender(), dev.alloc(256)
    module.misuse(1, 1, (tx, frame, 0, 14, 0)).wait()
    with pytest.raises(gpunetio.QueueError, match=f"Sender 0 on mirror/mirror failed in send: {words}"):
        module.misuse(1, 1, (tx, frame, offset, nbytes, turn)).wait()
    assert tx.stats().sent == 1


def test_an_abort_lasts_until_a_reset_and_a_stop_is_no_error(dev):
    module, rx, status = gpunetio.compile(SOURCE, dev), dev.receiver(), dev.alloc(1, "int32")
    listening = module.listen(1, 1, (rx, status))
    dev.abort()
    with pytest.raises(gpunetio.QueueError, match="aborted"):
        listening.wait()
    rx.reset()
    rx.stop()
    module.listen(1, 1, (rx, status)).wait()
    assert status.read()[0] == 4  # Status::closed
    rx.close()
    assert rx.stats().received == 0


@pytest.mark.parametrize(
    ("first", "second", "overlap"),
    [
        ({}, {"udp_port": 1}, True),
        ({"udp_port": 1}, {"udp_port": 2}, False),
        ({"udp_port": 1}, {"vlan": 2}, True),
        ({"udp_port": 1}, {"ethertype": 0x88F7}, False),
        ({"udp_port": 1}, {"ethertype": 0x86DD}, True),
        ({"group": "239.1.1.1"}, {"ethertype": 0x86DD}, False),
        ({"group": "239.1.1.1", "udp_port": 1}, {"group": "239.1.1.2", "udp_port": 1}, False),
        ({"vlan": 0}, {"vlan": 1}, False),
    ],
)
def test_live_filters_may_not_overlap(dev, first, second, overlap):
    earlier = dev.receiver(**first)
    if overlap:
        with pytest.raises(gpunetio.UsageError, match="each packet has one receiver"):
            dev.receiver(**second)
        earlier.close()
    assert not dev.receiver(**second).closed


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"udp_port": 65536}, "udp_port must be 0 to 65535"),
        ({"vlan": 4096}, "vlan must be 0 to 4095"),
        ({"ethertype": 0x8100}, "Use vlan="),
        ({"ethertype": 0x0806, "udp_port": 1}, "No packet can match"),
        ({"group": "10.0.0.1"}, "no multicast group"),
        ({"group": "sky"}, "must be a multicast address"),
        ({"mtu": 9000}, "at most 106"),
        ({"mtu": 10}, "68 or more"),
        ({"depth": 65}, "depth must be 1 to 64"),
    ],
)
def test_a_bad_receiver_is_refused(dev, keywords, words):
    with pytest.raises(gpunetio.Error, match=words):
        dev.receiver(**keywords)


def test_an_eth_device_needs_a_source_and_has_no_descriptors(dev, no_config):
    with pytest.raises(gpunetio.ConfigError, match="needs a source"):
        gpunetio.open("eth")
    with pytest.raises(gpunetio.UsageError, match="Only an rdma device"):
        dev.alloc(1).descriptor  # noqa: B018
