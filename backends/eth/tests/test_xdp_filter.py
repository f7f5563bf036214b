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
from gpunetio_eth._native import ffi
from gpunetio_eth.private_network import FAR, NEAR
from gpunetio_eth.xdp import steering

SOURCE = r"""
#include <gpunetio/eth.cuh>
using namespace gpunetio;

extern "C" __global__ void judge(gpunetio_eth_filter filter, uint8_t* frames, unsigned* sizes, uint8_t* matched) {
    for (unsigned i = 0; i < COUNT; ++i) matched[i] = eth::matches(filter, frames + i * ROOM, sizes[i]);
}

// Each frame's source address is its number.
extern "C" __global__ void take(eth::Receiver rx, unsigned last, uint8_t* taken) {
    for (eth::Packet p : rx.each()) {
        unsigned number = p.frame().be<uint32_t>(8);
        ++taken[number];
        if (number == last) break;
    }
}
"""
ROOM, COUNT = 512, 3000
GROUP4, GROUP6 = "239.1.2.3", "ff05:203::7"
PORT, VLAN = 0x8307, 0x905
FILTERS = [
    {},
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
    fields = mostly(chance, 4, 5, 6, 3) << 4 | words, chance.choice([0, 28, 2000]), fragment, mostly(chance, 17, 6, 44)
    destination = address(chance, GROUP4, "239.255.255.255")
    return struct.pack("!BxH2xHxB6x", *fields) + destination + bytes(max(words - 5, 0) * 4)


def ipv6(chance):
    kinds = [chance.choice([0, 43, 44, 51, 60]) for _ in range(chance.choice([0, 0, 1, 2, 3, 7, 8, 9]))]
    kinds.append(mostly(chance, 17, 6, 59, 135))
    packet = struct.pack("!B5xB17x", mostly(chance, 0x6F, 0x40, 0x70), kinds[0]) + address(chance, GROUP6)
    for kind, following in itertools.pairwise(kinds):
        length = chance.randrange(4)
        size = {44: 8, 51: 4 * (length + 2)}.get(kind, 8 * (length + 1))
        header = struct.pack("!BBH", following, length, mostly(chance, 0, 1, 7, 8, 0x8000))
        packet += header.ljust(size, b"\0")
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
                wanted = bytes(ffi.buffer(ffi.new("gpunetio_eth_filter*", rx.filter.fields())))
                module.judge(1, 1, (wanted, laid_out, sizes, matched)).wait()
                expected, taken = matched.read(), dev.alloc(COUNT + 1)
                assert expected.sum() > 10
                matching = frames[expected.argmax()]
                for frame in [*frames, struct.pack("!8xI", COUNT) + matching[12:]]:
                    far.send(frame)
                module.take(1, 1, (rx, COUNT, taken)).wait()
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
        dev.receiver(depth=64)
