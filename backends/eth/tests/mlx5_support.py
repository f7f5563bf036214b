"""A process on the ConnectX double whose port is the end `near` of a veth pair, and what tests do in that process."""

import contextlib
import functools
import os
import socket
import struct
import warnings
from ipaddress import ip_address
from pathlib import Path

import numpy
import pytest
from backends.verbs_open.tests import double
from backends.verbs_open.tests.cards import Lab

import gpunetio
from gpunetio_eth.private_network import FAR, NEAR, private_network

KERNELS = Path(__file__).with_name("mlx5.cu")
MTU = 9000
PATIENCE = 20
SO_RCVBUFFORCE, SO_TIMESTAMPNS, ETH_P_ALL = 33, 35, 3
MACS = bytes.fromhex("020000000001 020000000002")
PLAIN = 0x88B5  # an ethertype for experiments


class Card(Lab):
    def machine(self, devices=None, **knobs):
        super().machine({"mlx5_0": [double.roce(interface=NEAR)]} if devices is None else devices, **knobs)

    def knobs(self, **knobs):
        """Changes them and leaves the rest of the machine, which is quicker."""
        self._variables |= {f"DOUBLE_{name.upper()}": str(value) for name, value in knobs.items()}

    def run(self, work, *arguments, executor="cpu", driver="mlx5", **settings):
        """Calls `work` there with an End and the arguments. `settings` is [backends.eth.mlx5]."""
        return self.call(_run, work, arguments, executor, {"driver": driver, "mlx5": settings})


@pytest.fixture(scope="module")
def shared_card(tmp_path_factory):
    """A Card, or why there can be none."""
    with contextlib.ExitStack() as made:
        try:
            made.enter_context(private_network(mtu=MTU))
        except gpunetio.Unavailable as error:
            yield str(error)
            return
        if not (card := double.missing()):
            card = Card(tmp_path_factory.mktemp("card"))
            made.callback(card.process.kill)
        yield card


@pytest.fixture
def card(shared_card, missing_tool):
    if isinstance(shared_card, str):
        missing_tool(shared_card)
    shared_card.machine()
    yield shared_card
    assert shared_card.double.leaks() == []
    assert shared_card.double.log("stray_doorbell") == []


def plain(size=64, ethertype=PLAIN, tags=()):
    head = MACS + b"".join(tag.to_bytes(4) for tag in tags) + ethertype.to_bytes(2)
    return head + os.urandom(size - len(head))


def datagram(port, to="10.0.0.2", *, tags=(), protocol=17, fragment=0):
    address, udp = ip_address(to).packed, struct.pack("!4H", 1, port, 40, 0) + os.urandom(32)
    if len(address) == 4:
        kind, ip = 0x0800, struct.pack("!Bx3HBB6x", 0x45, 60, 0, fragment, 64, protocol)
    else:
        kind, ip = 0x86DD, struct.pack("!IHBB16x", 6 << 28, 40, protocol, 64)
    return plain(14 + 4 * len(tags), kind, tags) + ip + address + udp


class End:
    """An open device, and a packet socket at the other end of its cable."""

    def __init__(self, dev, far, warned):
        self.dev, self.far, self.warned = dev, far, warned
        self._turns = {}

    @functools.cached_property
    def kernels(self):
        return gpunetio.compile(KERNELS, self.dev)

    def offer(self, frames):
        for frame in frames:
            self.far.send(frame)

    def take(self, rx, count=None):
        """The bytes, size on the wire and time of each packet; by default, of all that are waiting."""
        count = rx.stats().waiting if count is None else count
        frames, notes = self.dev.alloc(count * (MTU + 22) + 1), self.dev.alloc((count + 1, 3), "uint64")
        self.kernels.take(1, 1, (rx, count, frames, notes)).wait()
        sizes, wire_sizes, times = notes.read()[:count].T.tolist()
        pieces = numpy.split(frames.read(), numpy.cumsum(sizes, dtype=int))[:count]
        return [piece.tobytes() for piece in pieces], wire_sizes, times

    def send(self, tx, frames, times=None, *, copied=False, memory="auto"):
        """Returns the buffer that held them."""
        data, plan = (
            self.dev.alloc(sum(map(len, frames)) + 1, memory=memory),
            self.dev.alloc((len(frames), 2), "uint64"),
        )
        data.write(b"".join(frames) + b".")
        plan.write(numpy.array([list(map(len, frames)), times or [0] * len(frames)], "uint64").T.copy())
        first = self._turns.get(tx, 0)
        self._turns[tx] = first + len(frames)
        self.kernels.send(1, 1, (tx, first, len(frames), data, plan, copied)).wait()
        return data

    def hear(self, count):
        """The bytes of that many frames, and their times on CLOCK_REALTIME."""
        heard = [self.far.recvmsg(MTU + 100, 64) for _ in range(count)]
        stamps = (struct.unpack("ll", extras[0][2]) for _, extras, _, _ in heard)
        return [frame for frame, *_ in heard], [seconds * 10**9 + ns for seconds, ns in stamps]


def describe(end):
    return end.dev.info.driver, dict(end.dev.info.details), end.dev.info.capabilities, end.warned


def carry(end, memory="auto"):
    """Also says whether frames cross intact in both directions."""
    rx, tx, frames = end.dev.receiver(ethertype=PLAIN, depth=64), end.dev.sender(64), [plain(64), plain(5000)]
    end.offer(frames)
    end.send(tx, frames, memory=memory)
    end.send(tx, frames, [1, 0], copied=True)
    intact = (end.take(rx, 2)[0], end.hear(4)[0]) == (frames, 2 * frames)
    return *describe(end), intact and (rx.stats().received, tx.stats().sent) == (2, 4)


def _run(work, arguments, executor, config):
    with contextlib.ExitStack() as made:
        far = made.enter_context(socket.socket(socket.AF_PACKET, socket.SOCK_RAW))
        far.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 1 << 27)
        far.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
        far.settimeout(PATIENCE)
        far.bind((FAR, ETH_P_ALL))
        with warnings.catch_warnings(record=True, action="always") as caught:
            keywords = {"source": NEAR, "executor": executor, "timeout": PATIENCE, "backends": {"eth": config}}
            dev = made.enter_context(gpunetio.open("eth", **keywords))
        warned = "\n".join(str(one.message) for one in caught if one.category is gpunetio.FallbackWarning)
        return work(End(dev, far, warned), *arguments)
