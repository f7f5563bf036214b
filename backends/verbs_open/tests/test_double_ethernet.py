"""The double's Ethernet, judged by a plain verbs program and a packet socket at the other end of its cable."""

import contextlib
import errno
import ipaddress
import json
import os
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

import pytest

import gpunetio
from gpunetio_eth.private_network import FAR, NEAR, private_network

from .double import Double, compiled, missing, roce

FOLDER = Path(__file__).with_name("double")
OK, LOCAL_LENGTH, LOCAL_OPERATION = range(3)  # enum ibv_wc_status
NORMAL, ALL_DEFAULT, SNIFFER, DONT_TRAP = 0, 1, 3, 2
SMALLER, CYCLIC_SMALLER = 3, 5
SECOND = 10**9
UNICAST, MULTICAST = bytes.fromhex("020000000001"), bytes.fromhex("01005e000001")


def frame(port=9, *, to="10.0.0.2", tags=(), size=20, fragment=0, mac=UNICAST):
    address = ipaddress.ip_address(to).packed
    udp = struct.pack("!4H", 1, port, 8 + size, 0) + os.urandom(size)
    if len(address) == 4:
        ip = struct.pack("!HBx3HBB6x", 0x0800, 0x45, 20 + len(udp), 0, fragment, 64, 17)
    else:
        ip = struct.pack("!HIHBB16x", 0x86DD, 6 << 28, len(udp), 17, 64)
    return mac + bytes(6) + b"".join(tag.to_bytes(4) for tag in tags) + ip + address + udp


def spec(kind, value, mask):
    body = bytes(2) + value + mask if kind in (0x30, 0x31) else value + mask + bytes(2)  # addresses are aligned
    return struct.pack("IH", kind, 6 + len(body)) + body


def eth(mac=bytes(6), ethertype=0, vlan=0, vlan_mask=0):
    mask = struct.pack("!6s6xHH", b"\xff" * 6 if any(mac) else b"", ethertype and 0xFFFF, vlan_mask)
    return spec(0x20, struct.pack("!6s6xHH", mac, ethertype, vlan), mask)


def ip(to):
    address = ipaddress.ip_address(to).packed
    source, rest = bytes(len(address)), bytes(8 * (len(address) == 16))
    return spec(0x31 if rest else 0x30, source + address + rest, source + b"\xff" * len(address) + rest)


def udp(port, mask=0xFFFF):
    return spec(0x41, struct.pack("!H2x", port), struct.pack("!H2x", mask))


def entry(opcode, body=b"", modifier=0):
    return struct.pack("!B2xB7xB4x", modifier, opcode, 0x08) + body


def wait(until, condition=CYCLIC_SMALLER):
    mask = 2**64 - 1 if condition == SMALLER else 2**35 - 1
    return entry(0x0F, struct.pack("!I12xQQ", condition, until, mask), modifier=2)


class Client:
    def __init__(self, double, process, far):
        self.double, self.process, self.far = double, process, far

    def __call__(self, *words):
        print(*(word.hex() if isinstance(word, bytes) else word for word in words), file=self.process.stdin, flush=True)
        answer = json.loads(self.process.stdout.readline())
        if isinstance(answer, dict):
            raise OSError(answer["errno"], os.strerror(answer["errno"]))
        return answer

    def flow(self, queue, *specs, kind=NORMAL, priority=0, flags=0):
        self("flow", queue, kind, priority, flags, len(specs), b"".join(specs))

    def receiver(self, *specs, depth=16, room=2048, **rule):
        queue = self("queue", depth, room)
        self.flow(queue, *specs, **rule)
        return queue

    def offer(self, *frames):
        for one in frames:
            self.far.send(one)
        self("clock")  # a command waits for the frames that came before it

    def frames(self, queue, least=0):
        return [status or bytes.fromhex(data) for status, _, data in self("poll", queue, least)]


@pytest.fixture(scope="module")
def why_no_network():
    """Moves this module's tests into one private network, if it can."""
    with contextlib.ExitStack() as made:
        try:
            made.enter_context(private_network())
        except gpunetio.Unavailable as error:
            yield str(error)
        else:
            yield None


@pytest.fixture
def start(tmp_path, missing_tool, why_no_network):
    if remedy := missing() or why_no_network:
        missing_tool(remedy)
    if not Path("/usr/include/infiniband/mlx5dv.h").exists():
        missing_tool("needs rdma-core's headers: apt install libibverbs-dev")
    program = compiled("raw_client", [FOLDER / "raw_client.cpp"], "-O0", "-libverbs", "-lmlx5")
    with contextlib.ExitStack() as started:

        def start(**knobs):
            double = Double(tmp_path, {"mlx5_0": [roce(interface=NEAR)]}, **knobs)
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            process = started.enter_context(subprocess.Popen([program], env=os.environ | double.env, **pipes))
            return Client(double, process, far)

        far = started.enter_context(socket.socket(socket.AF_PACKET, socket.SOCK_RAW))
        far.bind((FAR, 3))  # every ethertype
        far.settimeout(10)
        yield start


@pytest.mark.parametrize("inline_header", [True, False])
def test_frames_leave_whole_padded_and_within_the_mtu(start, inline_header):
    client = start(inline_header=inline_header)
    queue, frames = client.receiver(), [frame(size=size) for size in (0, 1473 + 4, 1472, 100)]
    for one in frames:
        client("send", queue, one)
    assert client.frames(queue, 4) == [b""] * 4  # and none of them came back
    assert [client.far.recv(9999) for _ in range(3)] == [frames[0].ljust(60, b"\0"), *frames[2:]]
    assert ["MTU" in line["why"] for line in client.double.log("dropped")] == [True]


def test_a_burst_arrives_whole_and_in_order(start):
    client = start()
    queue = client.receiver(depth=8192, room=256)
    tags = [(), (0x8100_0000,), (0x8100_E005,), (0x88A8_0007, 0x8100_0005)]
    frames = [frame(tags=tags[index % 4], size=20 + index % 150) for index in range(5000)]
    client.offer(*frames)
    assert client.frames(queue) == frames


def test_frames_that_do_not_fit_are_counted(start):
    client = start()
    queue, frames = client.receiver(depth=4, room=100), [frame(size=size) for size in (58, 59, 20, 21, 22, 23, 24)]
    client.offer(*frames)
    assert client.frames(queue) == [frames[0], LOCAL_LENGTH, *frames[2:4]]
    assert client("count", queue) == 7
    assert (client.double.sysfs / "class/infiniband/mlx5_0/ports/1/hw_counters/out_of_buffer").read_text() == "3\n"
    client.offer(frames[4])
    assert client.frames(queue) == [frames[4]]


def test_rules_match_as_the_card_parses(start):
    client = start()
    frames = {
        "plain": frame(),
        "next port": frame(8),
        "tagged": frame(tags=[0x8100_2005]),
        "service tag": frame(tags=[0x88A8_0005, 0x8100_0006]),
        "later fragment": frame(fragment=1),
        "ipv6": frame(to="fd00::2"),
    }
    queue = client("queue", 16, 2048)
    for specs, expected in [
        ([udp(9)], ["plain", "tagged", "service tag", "ipv6"]),
        ([ip("10.0.0.2"), udp(8, mask=0xFFFE)], ["plain", "next port", "tagged", "service tag"]),
        ([ip("fd00::2")], ["ipv6"]),
        ([ip("10.0.0.3")], []),
        ([eth(vlan=5, vlan_mask=0xFFF)], ["tagged"]),
        ([eth(vlan=5, vlan_mask=0xFFFF)], []),
        ([eth(ethertype=0x8100)], []),
        ([eth(UNICAST, ethertype=0x86DD)], ["ipv6"]),
    ]:
        client.offer(frames["plain"])  # no rule takes it
        client.flow(queue, *specs)
        client.offer(*frames.values())
        assert client.frames(queue) == [frames[name] for name in expected]
        client("drop_flows", queue)


def test_tables_are_searched_in_order(start):
    client = start()
    queues = {
        "leftovers": client.receiver(kind=ALL_DEFAULT),
        "multicast": client.receiver(eth(MULTICAST)),
        "second": client.receiver(udp(8, mask=0xFFFE), priority=1),
        "first": client.receiver(udp(9)),
        "twin": client.receiver(udp(9)),
        "copy": client.receiver(udp(8), flags=DONT_TRAP),
        "sniffer": client.receiver(kind=SNIFFER),
    }
    for offered, expected in [
        (frame(9, mac=MULTICAST), {"first", "twin"}),
        (frame(8), {"copy", "second"}),
        (frame(7, mac=MULTICAST), {"multicast"}),
        (frame(7), {"leftovers"}),
    ]:
        client.offer(offered)
        assert {name for name, queue in queues.items() if client.frames(queue)} == expected | {"sniffer"}


def test_bad_rules_moves_and_releases_are_refused(start):
    client = start()
    queue = client.receiver()
    for attempt, error in [
        (lambda: client.flow(queue, udp(9, mask=0xFF00)), errno.EINVAL),
        (lambda: client.flow(queue, eth(ethertype=0x86DD), ip("10.0.0.2")), errno.EINVAL),
        (lambda: client.flow(queue, priority=16), errno.ENOMEM),
        (lambda: client("move", queue, 3, 1 << 16), errno.EINVAL),
        (lambda: client("close", queue), errno.EBUSY),
    ]:
        with pytest.raises(OSError, match=os.strerror(error)):
            attempt()
    client("drop_flows", queue)
    client("close", queue)
    client.process.communicate(timeout=10)
    assert not client.double.leaks()


def test_raw_queues_need_the_capability(start):
    with pytest.raises(PermissionError):
        start(net_raw=False)("queue", 4, 64)


@pytest.mark.parametrize("condition", [SMALLER, CYCLIC_SMALLER])
@pytest.mark.parametrize("real_time", [False, True])
def test_the_clock_stamps_frames_and_holds_sends(start, real_time, condition):
    ahead = 37 * SECOND
    client = start(real_time=real_time, wait_on_time=True, clock_offset=ahead)
    queue = client.receiver()

    def stamps(count):
        return [(at >> 32) * SECOND + at % 2**32 if real_time else at for _, at, _ in client("poll", queue, count)]

    before = time.time_ns() + ahead
    client.offer(frame())
    (arrived,), (khz, cycles, now) = stamps(1), client("clock")
    assert before - 100 <= arrived <= now + 100 <= time.time_ns() + ahead + 200  # cycles are rounded
    due = now + SECOND // 20
    client("entry", queue, wait(due // SECOND << 32 | due % SECOND if real_time else cycles + khz * 50, condition))
    client("entry", queue, entry(0x00))
    client("send", queue, sent := frame())
    assert client.far.recv(9999) == sent
    assert time.time_ns() + ahead >= due
    assert [at >= due - 100 for at in stamps(3)] == [True] * 3


@pytest.mark.parametrize(
    ("knobs", "wrong"),
    [
        ({}, wait(0)),
        ({"wait_on_time": True}, wait(0, condition=4)),
        ({}, entry(0x0A, bytes(16) + struct.pack("!I", 1 << 31 | 28) + bytes(28))),
        ({}, entry(0x0A, struct.pack("!12xH2x", 19))),
        ({}, entry(0x08, bytes(16))),
    ],
    ids=["no waiting", "another condition", "no inline header", "header beyond the entry", "a write"],
)
def test_a_malformed_entry_fails_the_queue(start, knobs, wrong):
    client = start(**knobs)
    queue = client("queue", 4, 64)
    client("entry", queue, wrong)
    assert client.frames(queue, 1) == [LOCAL_OPERATION]


def test_a_command_runs_in_a_network_of_its_own(start):
    script = "cd $SYSFS_PATH/class/net/near; cat mtu; ls device/infiniband"
    command = [sys.executable, FOLDER / "run.py", "--network", "--network-mtu", "9000", "sh", "-c", script]
    assert subprocess.run(command, capture_output=True, text=True, timeout=60).stdout.split() == ["9000", "mlx5_0"]
