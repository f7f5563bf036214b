"""The XDP program against `matches`, which defines the filters, on seeded frames of every shape."""

import ipaddress
import itertools
import random
import socket
import struct

import numpy
import pytest

import gpunetio
from gpunetio.backend import eth
from gpunetio_conformance.script import eventually
from gpunetio_eth._native import ffi
from gpunetio_eth.private_network import FAR, NEAR
from gpunetio_eth.xdp import steering

SOURCE = r"""
#include <gpunetio/eth.cuh>
using namespace gpunetio;

extern "C" __global__ void judge(gpunetio_eth_filter* filter, uint8_t* frames, unsigned* sizes, uint8_t* matched) {
    for (unsigned i = 0; i < COUNT; ++i) matched[i] = eth::matches(*filter, frames + i * ROOM, sizes[i]);
}

// Each frame's source address is its number.
extern "C" __global__ void take(eth::Receiver rx, uint8_t* taken) {
    for (eth::Packet p : rx.each()) ++taken[p.frame().be<uint32_t>(8)];
}
"""
ROOM, COUNT = 512, 3000
GROUP4, GROUP6 = "239.1.2.3", "ff05:203::7"
PORT, VLAN = 0x8307, 0x905
FILTERS = [
    {"everything": True},
    {"udp_port": PORT},
    {"udp_port": 0},
    {"vlan": VLAN},
    {"vlan": 0},
    {"ethertype": 0x88F7},
    {"ethertype": 0xFFFF},
    {"ethertype": eth.IPV6},
    {"group": GROUP4},
    {"group": "239.255.255.255"},
    {"group": GROUP6},
    {"group": GROUP6, "udp_port": PORT, "vlan": VLAN},
    {"udp_port": [range(3), range(0x783, 0x8307)], "vlan": range(1, 4096)},
    {"ethertype": [0x88F7, range(0xFF00, 0x10000)]},
    {"group": [GROUP6, "239.1.2.0/30", "239.255.255.254"]},
    {"source": ["0.0.0.0/1", "::/127"]},
    {"source": "128.0.0.1"},
    {"mac": "00:00:00:00:00:00", "source_mac": [bytes([0, 0, 0, 0, n, m]) for n in range(9) for m in range(3, 99)]},
]


def mostly(chance, usual, *others):
    return usual if chance.random() < 0.8 else chance.choice(others)


def address(chance, *groups):
    packed = bytearray(ipaddress.ip_address(chance.choice(groups)).packed)
    packed[chance.randrange(len(packed))] ^= mostly(chance, 0, 1, 0x80)
    return bytes(packed)


def ipv4(chance):
    words = mostly(chance, 5, 0, 4, 6, 15)
    fragment = mostly(chance, 0, 0x4000, 0x2000, 1, 0x1000, 0x2100)
    fields = (
        mostly(chance, 4, 5, 6, 3) << 4 | words,
        chance.choice([0, 28, 2000]),
        chance.getrandbits(16),
        fragment,
        mostly(chance, 17, 6, 44),
    )
    destination = address(chance, GROUP4, "239.255.255.255")
    source = chance.choice([bytes(4), b"\x80\0\0\1"])
    return struct.pack("!BxHHHxB2x", *fields) + source + destination + bytes(max(words - 5, 0) * 4)


def ipv6(chance):
    kinds = [chance.choice([0, 43, 44, 51, 60]) for _ in range(chance.choice([0, 0, 1, 2, 3, 7, 8, 9]))]
    kinds.append(mostly(chance, 17, 6, 59, 135))
    packet = struct.pack("!B5xB17x", mostly(chance, 0x6F, 0x40, 0x70), kinds[0]) + address(chance, GROUP6)
    for kind, following in itertools.pairwise(kinds):
        length = chance.randrange(4)
        size = {44: 8, 51: 4 * (length + 2)}.get(kind, 8 * (length + 1))
        header = struct.pack("!BBH", following, length, mostly(chance, 0, 1, 7, 8, 0x8000))
        packet += (header + chance.randbytes(4)).ljust(size, b"\0")
    return packet


def make_frame(chance, number):
    frame = struct.pack("!8xI", number)
    for _ in range(chance.choice([0, 0, 1, 1, 2, 4, 5])):
        tag = chance.choice([VLAN, VLAN | 0xF000, 0, 5])
        frame += struct.pack("!HH", mostly(chance, 0x8100, 0x88A8, 0x9100, 0x9200), tag)
    kind = mostly(chance, chance.choice([eth.IPV4, eth.IPV6]), 0x88F7, 0xFFFF, 46)
    frame += kind.to_bytes(2) + (ipv6 if mostly(chance, kind == eth.IPV6, True, False) else ipv4)(chance)
    frame += struct.pack("!4H", chance.choice([PORT, 1]), mostly(chance, PORT, 0, 0x0783), 8, 0)
    return frame[: mostly(chance, ROOM, -1, chance.randint(14, 42), chance.randint(14, len(frame)))]


@pytest.fixture
def dev(make_network, missing_tool, request):
    make_network()
    settings = {"eth": {"driver": "xdp", "xdp": {"mode": request.param, "frames": 16384}}}
    try:
        device = gpunetio.open("eth", source=NEAR, backends=settings, timeout=10)
    except gpunetio.Error as error:
        missing_tool(str(error))
    with device:
        yield device


@pytest.mark.parametrize("dev", ["native", pytest.param("generic", marks=pytest.mark.slow)], indirect=True)
def test_the_program_takes_just_what_matches(dev):
    chance = random.Random(dev.info.details["mode"])
    frames = [make_frame(chance, number) for number in range(COUNT)]
    module = gpunetio.compile(SOURCE, dev, defines={"ROOM": ROOM, "COUNT": COUNT})
    laid_out, sizes, matched = dev.alloc(COUNT * ROOM), dev.alloc(COUNT, "uint32"), dev.alloc(COUNT)
    laid_out.write(b"".join(frame.ljust(ROOM, b"\0") for frame in frames))
    sizes.write([len(frame) for frame in frames])
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as far:
        far.bind((FAR, 0))
        for keywords in FILTERS:
            with dev.receiver(**keywords) as rx:
                packed = bytes(ffi.buffer(ffi.new("gpunetio_eth_filter*", rx.filter.fields())))
                (wanted := dev.alloc(len(packed))).write(packed)
                module.judge(1, 1, (wanted, laid_out, sizes, matched)).wait()
                expected, taken = matched.read(), dev.alloc(COUNT + 1)
                assert expected.sum() > 10
                for frame in frames:
                    far.send(frame)
                eventually(lambda: rx.stats().waiting >= expected.sum(), "the frames")  # noqa: B023
                rx.stop()
                module.take(1, 1, (rx, taken)).wait()
            differing = numpy.flatnonzero(taken.read()[:COUNT] != expected)
            assert not [frames[number].hex() for number in differing], keywords


@pytest.mark.slow
@pytest.mark.parametrize("dev", ["native"], indirect=True)
def test_linux_accepts_the_largest_program(dev):
    driver = dev._ports[0].driver._steering
    wanted = [eth.Filter(udp_port=n, vlan=n, group=ipaddress.ip_address(f"ff05::{n:x}")) for n in range(256)]
    driver._rules = {n: steering.program.Rule(n, wanted[n], 1522) for n in range(steering.MAX_RECEIVERS - 1)}
    assert driver.add(wanted[-1], 1522, {}) == steering.MAX_RECEIVERS - 1
    with pytest.raises(gpunetio.Unavailable, match="256 receivers at most"):
        dev.receiver(udp_port=999, depth=64)


@pytest.mark.parametrize("dev", ["native"], indirect=True)
def test_linux_accepts_the_longest_lists_and_more_are_refused_by_name(dev):
    sources = [f"fd00::{2 * n:x}" for n in range(1024)]
    dev.receiver(udp_port=range(0, 2048, 2), source=sources, depth=64)
    dev.receiver(udp_port=1, source=sources, depth=64)
    with pytest.raises(gpunetio.Unavailable, match="too many values"):
        dev.receiver(udp_port=3, source=sources, depth=64)
