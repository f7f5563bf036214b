"""The xdp driver on a veth pair, with packet sockets at the far end."""

import contextlib
import gc
import itertools
import os
import random
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest

import gpunetio
from gpunetio_eth.private_network import FAR, NEAR, ip, private_network
from gpunetio_eth.xdp import device, libbpf
from gpunetio_eth.xdp.pages import Pages

from .pcap_support import fragments

SOURCE = r"""
#include <gpunetio/eth.cuh>
using namespace gpunetio;

extern "C" __global__ void take(eth::Receiver rx, unsigned count, uint64_t* seen) {
    for (unsigned i = 0; i < count; ++i) {
        eth::HeldPacket p = rx.receive();
        if (!p) return;
        seen[3 * i] = p.udp_payload().be<uint32_t>(0), seen[3 * i + 1] = p.frame().size(), seen[3 * i + 2] = p.time();
    }
}

// Holds one packet until the host sets words[1], and then reads it again.
extern "C" __global__ void hold(eth::Receiver rx, uint32_t* words) {
    eth::HeldPacket p = rx.receive();
    platform::store<platform::system>(words, p.udp_payload().be<uint32_t>(0));
    for (uint64_t end = platform::now_ns() + 20000000000; platform::now_ns() < end;)
        if (platform::load<platform::system>(words + 1)) break;
        else platform::pause(100000);
    platform::fence<platform::system>();  // so that the packet is really read again
    words[2] = p.udp_payload().be<uint32_t>(0);
}

extern "C" __global__ void listen(eth::Receiver rx) {
    for (eth::Packet p : rx.each(Timeout::never())) (void)p;
}

extern "C" __global__ void send(eth::Sender tx, Buffer frames, unsigned bytes, unsigned count) {
    for (unsigned i = 0; i < count; ++i) tx.send(frames + size_t(i) * bytes, bytes);
    tx.flush();
}
"""
ETHERTYPE_IPV4 = 0x0800


def frame(number, port=5000, size=64):
    udp = struct.pack("!HHHHI", 1024 + number % 64, port, size - 34, 0, number).ljust(size - 34, b"\0")
    header = struct.pack("!BxH4xBB2x4B4B", 0x45, size - 14, 64, 17, 10, 9, 0, 2, 10, 9, 0, 1)
    checksum = -sum(struct.unpack("!10H", header)) % 0xFFFF
    return b"\2\0\0\0\0\1\2\0\0\0\0\2\x08\0" + header[:10] + checksum.to_bytes(2) + header[12:] + udp


def until(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def accounted(rx):
    return sum(vars(rx.stats()).values())


def attached(name=NEAR):
    shown = subprocess.run(["ip", "link", "show", name], capture_output=True, text=True, check=True).stdout.split()
    return {"xdp": "native", "xdpgeneric": "generic"}.get(next((word for word in shown if word[:3] == "xdp"), None))


def open_xdp(source=NEAR, **settings):
    backends = {"eth": {"driver": "xdp", "xdp": {"frames": 1024} | settings}}
    return gpunetio.open("eth", source=source, backends=backends, timeout=10)


class Link:
    """A device on the near end, and a packet socket on the far one."""

    def __init__(self, stack, **settings):
        self.dev = stack.enter_context(open_xdp(**settings))
        self.module = gpunetio.compile(SOURCE, self.dev)
        self.far = stack.enter_context(socket.socket(socket.AF_PACKET, socket.SOCK_RAW))
        self.far.bind((FAR, ETHERTYPE_IPV4))
        self.far.settimeout(10)

    def offer(self, rx, numbers, size=64):
        """Returns once the receiver has accounted for them."""
        expected = accounted(rx) + len(numbers)
        for number in numbers:
            self.far.send(frame(number, rx.filter.udp_port or 5000, size))
        until(lambda: accounted(rx) >= expected)

    def take(self, rx, count):
        """Each packet's number, size and time."""
        seen = self.dev.alloc((count, 3), "uint64", memory="host")
        self.module.take(1, 1, (rx, count, seen), self.dev.stream()).wait()
        return seen.read().T.tolist()

    def send(self, tx, frames):
        buffer = self.dev.alloc(sum(map(len, frames)))
        buffer.write(b"".join(frames))
        self.module.send(1, 1, (tx, buffer, len(frames[0]), len(frames))).wait()


@pytest.fixture
def link(make_network, missing_tool):
    with contextlib.ExitStack() as stack:

        def make(mtu=1500, queues=1, **settings):
            make_network(mtu=mtu, queues=queues)
            try:
                libbpf.load()
            except gpunetio.Unavailable as error:
                missing_tool(str(error))
            return Link(stack, **settings)

        yield make


def test_a_host_thread_passes_packets_on_where_the_socket_s_ring_cannot_be_pinned(link, monkeypatch):
    def refuse(pages, executor):
        raise gpunetio.Unavailable("The array cannot be pinned for the GPU.")

    link = link(frames=64)
    link.dev.receiver(udp_port=5000, depth=64).close()  # the frames are pinned now
    monkeypatch.setattr(Pages, "pin", refuse)
    with pytest.warns(gpunetio.FallbackWarning, match="host thread will pass its packets on.*cannot be pinned"):
        rx = link.dev.receiver(udp_port=5000, depth=64)
    for first in range(0, 200, 50):
        link.offer(rx, numbers := range(first, first + 50))
        assert link.take(rx, 50)[:2] == [list(numbers), [64] * 50]


@pytest.mark.parametrize(
    ("mode", "queues", "first"), [("native", 1, 0), ("generic", 1, 0), ("native", 4, 0), ("native", 1, 2**32 - 70)]
)
def test_packets_go_round_the_pool_many_times_with_their_arrival_times(link, mode, queues, first):
    link = link(queues=queues, mode=mode, frames=64)
    assert attached() is None
    rx = link.dev.receiver(udp_port=5000, depth=64, first_index=first)
    assert attached() == link.dev.info.details["mode"] == mode
    assert ("merged" in link.dev.info.details["queues"]) == (queues > 1)
    for lap in range(20):
        numbers, before = range(64 * lap, 64 * lap + 64), time.time_ns()
        link.offer(rx, numbers, 61 + lap)
        after = time.time_ns()
        seen, sizes, times = link.take(rx, 64)
        assert (seen if queues == 1 else sorted(seen)) == list(numbers)
        assert set(sizes) == {61 + lap}
        assert before - 10_000 <= min(times) <= max(times) <= after + 10_000
    assert rx.stats().received == accounted(rx) == 1280
    rx.close()
    assert attached() is None


@pytest.mark.parametrize("queues", [1, 3])
def test_a_stalled_receiver_keeps_its_depth_and_starves_no_other(link, queues):
    link = link(queues=queues, frames=128)
    stalled, lively = (link.dev.receiver(udp_port=port, depth=64) for port in (1, 2))
    link.offer(stalled, range(64))
    link.offer(stalled, range(64, 600))
    for lap in range(8):
        link.offer(lively, range(lap, lap + 64))
        assert sorted(link.take(lively, 64)[0]) == list(range(lap, lap + 64))
    assert (stalled.stats().waiting, stalled.stats().ring_full) == (64, 536)
    assert sorted(link.take(stalled, 64)[0]) == list(range(64))
    with pytest.raises(gpunetio.Unavailable, match=r"other receivers have 128.*raise \[backends.eth.xdp\] frames"):
        link.dev.receiver(udp_port=3, depth=64)


@pytest.mark.parametrize("mode", ["native", "generic"])
def test_other_traffic_stays_with_linux(link, mode):
    link = link(mode=mode)
    ip(f"link set {NEAR} address 02:00:00:00:00:01", f"address add 10.9.0.1/24 dev {NEAR}")
    with socket.socket(type=socket.SOCK_DGRAM) as ours, socket.socket(type=socket.SOCK_DGRAM) as other:
        for beside, port in ((ours, 5000), (other, 5001)):
            beside.bind(("10.9.0.1", port))
            beside.settimeout(10)
        with link.dev.receiver(udp_port=5000, depth=64) as rx:
            link.far.send(frame(1, 5001))
            link.offer(rx, [2])
            assert other.recv(4) == (1).to_bytes(4)
            assert accounted(rx) == 1
        link.far.send(frame(3))
        assert ours.recv(4) == (3).to_bytes(4)


@pytest.mark.parametrize(("mode", "queues"), [("native", 1), ("generic", 1), ("native", 4)])
def test_jumbo_frames_cross_whole_both_ways(link, mode, queues):
    if device._linux_version() < device.MULTI_BUFFER_SINCE:
        pytest.skip("needs Linux 6.6")
    link = link(mtu=9000, queues=queues, mode=mode)
    rx, small = link.dev.receiver(udp_port=5000, depth=64), link.dev.receiver(udp_port=2, depth=64, mtu=3000)
    assert (attached(), rx.mtu) == (mode, 9000)
    batches, chance = rx.batches(packets=6), random.Random(0)
    for _ in range(40):
        frames = [frame(0, size=size)[:42] + chance.randbytes(size - 42) for size in (9014, 64, 3832, 3833, 7672, 7673)]
        for one in frames:
            link.far.send(one)
        until(lambda: rx.stats().waiting == 6)
        batch = next(batches)
        rows = zip(batch.payloads.tolist(), batch.sizes.tolist(), strict=True)
        assert sorted(bytes(row[:size]) for row, size in rows) == sorted(one[42:] for one in frames)
    link.offer(rx, range(70), 9014)
    assert (rx.stats().waiting, rx.stats().ring_full) == (64, 6)
    for size in (9014, 3023, 3022):
        link.offer(small, [size], size)
    assert (link.take(small, 1)[1], small.stats().too_long) == ([3022], 2)
    link.send(link.dev.sender(), sent := [frame(0, size=9014)[:42] + chance.randbytes(8972) for _ in range(8)])
    assert [link.far.recv(10000) for _ in sent] == sent


@pytest.mark.parametrize("version", [4, 6])
def test_a_port_filter_takes_its_own_datagrams_fragments_and_no_others(link, version):
    link = link()
    rx = link.dev.receiver(udp_port=5000, depth=64)
    ours, others = (fragments(bytes(4000), port, version=version, identity=port, size=1440) for port in (5000, 5001))
    for one in itertools.chain(*zip(others, ours, strict=True)):
        link.far.send(one)
    until(lambda: accounted(rx) >= len(ours))
    assert (link.take(rx, len(ours))[1], accounted(rx)) == ([*map(len, ours)], 3)


def test_an_older_linux_falls_back_to_generic_mode_and_counts_what_no_chunk_holds(link, monkeypatch):
    monkeypatch.setattr(device, "_linux_version", lambda: (6, 1))
    link = link(mtu=9000)
    with pytest.raises(gpunetio.Unavailable, match="at most 3810"):
        link.dev.receiver(udp_port=1, mtu=9000)
    rx, small = link.dev.receiver(udp_port=1, depth=64), link.dev.receiver(udp_port=2, depth=64, mtu=100)
    assert attached() == "generic"
    for receiver, sizes in ((rx, (3833, 9014, 3832)), (small, (123, 1000, 122))):
        for size in sizes:
            link.offer(receiver, [size], size)
        assert link.take(receiver, 1)[:2] == [[sizes[-1]]] * 2
        assert receiver.stats().too_long == 2


def test_with_one_queue_named_the_others_packets_are_counted(link):
    link = link(queues=2, queue=1)
    rx = link.dev.receiver(udp_port=5000, depth=64)
    link.offer(rx, range(64))  # 64 flows, which Linux spreads over the queues
    stats = rx.stats()
    assert 0 < stats.waiting == 64 - stats.nic_dropped < 64
    assert len(set(link.take(rx, stats.waiting)[0])) == stats.waiting


@pytest.mark.parametrize("queues", [1, 4])
def test_a_flood_is_accounted_for_while_a_neighbour_comes_and_goes(link, queues):
    link = link(queues=queues, frames=4096)
    rx, done, sent = link.dev.receiver(udp_port=1, depth=64), threading.Event(), 0
    listening = link.module.listen(1, 4, (rx,), link.dev.stream())

    def flood():
        nonlocal sent
        while not done.is_set():
            with contextlib.suppress(OSError):  # veth drops some while it is busy, and says so
                link.far.send(frame(sent, 2))
                link.far.send(frame(sent, 1))
                sent += 1

    with ThreadPoolExecutor() as threads:
        flooding = threads.submit(flood)
        try:
            for _ in range(4):
                with link.dev.receiver(udp_port=2, depth=512) as neighbour:
                    until(lambda: neighbour.stats().ring_full)
        finally:
            done.set()
    flooding.result()
    until(lambda: accounted(rx) >= sent)
    rx.stop()
    listening.wait()
    assert rx.stats().received + rx.stats().ring_full + rx.stats().nic_dropped == sent


def test_a_forked_child_that_closes_the_device_leaves_its_parents_alone(link):
    link = link()
    rx = link.dev.receiver(udp_port=1, depth=64)
    if not (child := os.fork()):
        try:
            link.dev.close()
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    link.offer(rx, [5])
    assert link.take(rx, 1)[0] == [5]


def test_receivers_come_go_and_reset_beside_a_running_kernel(link):
    link = link(frames=256)
    steady, other = (link.dev.receiver(udp_port=port, depth=64) for port in (1, 2))
    listening = link.module.listen(1, 1, (steady,), link.dev.stream())
    for turn in range(5):  # more leftovers than the pool has room for
        link.offer(other, range(64))
        link.offer(steady, range(10))
        other.reset()
        link.dev.receiver(udp_port=3, depth=64).close()
        link.offer(other, [turn])
        assert link.take(other, 1)[0] == [turn]
    steady.stop()
    listening.wait()
    assert steady.stats().received == accounted(steady) == 50


def test_a_held_packet_outlasts_its_receiver_and_its_device_frees_the_interface_at_once(link):
    link = link(frames=256)
    rx, words = link.dev.receiver(udp_port=1, depth=64), link.dev.alloc(3, "uint32", memory="host")
    shared = numpy.from_dlpack(words)
    holding = link.module.hold(1, 1, (rx, words), link.dev.stream())
    try:
        link.offer(rx, [77])
        until(lambda: shared[0] == 77)
        rx.close()
        later = link.dev.receiver(udp_port=2, depth=64)
        for _ in range(10):
            link.offer(later, range(64))
            link.take(later, 64)

        for _ in range(2):  # unmapping waits for the kernel, and the queue must not
            with open_xdp(FAR) as dev:
                dev.receiver(everything=True, depth=64)
            assert attached(FAR) is None
    finally:
        shared[1] = 1
    with contextlib.suppress(gpunetio.QueueError):
        holding.wait()
    assert shared[2] == 77


def test_senders_share_the_interface_and_attach_nothing(link):
    link = link()
    link.far.setsockopt(socket.SOL_SOCKET, 33, 1 << 24)  # SO_RCVBUFFORCE
    for tx, size, count in ((link.dev.sender(64), 61, 2500), (link.dev.sender(64), 1514, 100)):
        frames = [frame(number, size=size) for number in range(count)]
        link.send(tx, frames)
        assert [link.far.recv(2000) for _ in frames] == frames
        assert tx.stats().sent == count
    assert attached() is None


@pytest.mark.parametrize(("end", "words"), [(FAR, "keeps dropping a frame"), (NEAR, "near is down")])
def test_a_frame_that_cannot_leave_fails_the_sender(link, end, words):
    link = link()
    tx = link.dev.sender()
    ip(f"link set {end} down")
    with pytest.raises(gpunetio.QueueError, match=words):
        link.send(tx, [frame(1)])
    assert tx.stats().sent == 0
    ip(f"link set {end} up")
    link.far.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)  # it has heard of the link too
    tx.reset()
    link.send(tx, [frame(2)])
    assert link.far.recv(100) == frame(2)


def test_a_receiver_says_when_its_interface_has_gone(link):
    link = link()
    first, second = (link.dev.receiver(udp_port=port, depth=64) for port in (1, 2))
    ip(f"link delete {NEAR}")
    assert "near has gone" in str(first.error)
    first.close()
    with pytest.raises(gpunetio.QueueError, match="near has gone"):  # nobody has collected it
        second.close()


def test_groups_and_promiscuity_last_as_long_as_the_receiver(link):
    def shown():
        command = f"ip maddress show dev {NEAR}; ip -details link show {NEAR}"
        text = subprocess.run(command, shell=True, capture_output=True, text=True, check=True).stdout
        return "239.1.2.3" in text, "promiscuity 1" in text

    with link(promiscuous=True).dev.receiver(group="239.1.2.3", depth=64):
        assert shown() == (True, True)
    assert shown() == (False, False)


@pytest.mark.slow
def test_nothing_stays_attached_after_a_kill_and_meanwhile_the_interface_is_refused(link):
    link = link(queues=2, queue=1)
    script = (
        "import gpunetio\n"
        "dev = gpunetio.open('eth', source='near', backends={'eth': {'driver': 'xdp', 'xdp': {'queue': 0}}})\n"
        "print(dev.receiver(udp_port=1).depth, flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        try:
            assert child.stdout.readline()
            assert attached() == "native"
            with pytest.raises(gpunetio.Unavailable, match="It has another, which `ip link show near` names"):
                link.dev.receiver(everything=True, depth=64)
            with open_xdp(queue=0) as dev, pytest.raises(gpunetio.Unavailable, match=r"Queue 0 .* Another AF_XDP"):
                dev.sender()
        finally:
            child.send_signal(signal.SIGKILL)
    until(lambda: attached() is None)
    link.dev.close()
    with open_xdp() as dev:
        link.offer(dev.receiver(everything=True, depth=64), [1])


def test_closing_leaves_no_descriptor_or_socket_mapping(link):
    def held():
        gc.collect()
        with open("/proc/self/maps") as maps:
            return len(os.listdir("/proc/self/fd")), sum("socket:" in line or "bpf-map" in line for line in maps)

    link(queues=2).dev.receiver(everything=True, depth=64)
    before = held()
    for settings in ({}, {"queue": 0}):
        with open_xdp(FAR, **settings) as dev:
            dev.receiver(group="239.1.1.1", depth=1024), dev.sender()
            with pytest.raises(gpunetio.Unavailable):
                dev.receiver(group="239.1.1.2", depth=64)
    assert held() == before


def test_what_cannot_work_is_refused_with_its_remedy(link, monkeypatch):
    monkeypatch.setattr(device, "_linux_version", lambda: (6, 1))
    dev = link(mtu=9000, mode="native").dev
    with pytest.raises(gpunetio.Unavailable, match="no native XDP, or none at this MTU"):
        dev.receiver(everything=True, depth=64)
    with pytest.raises(gpunetio.Unavailable, match="has no queue 1"):
        open_xdp(queue=1)
    ip(f"link set {FAR} down")
    with pytest.raises(gpunetio.Unavailable, match="ip link set far up"):
        open_xdp(FAR)
    monkeypatch.setattr(libbpf, "SONAME", "libbpf-absent.so.1")
    with pytest.raises(gpunetio.Unavailable, match="apt install libbpf1"):
        open_xdp()


def test_a_device_stays_in_the_namespace_where_it_was_opened(link):
    dev = link().dev
    with private_network(), pytest.raises(gpunetio.UsageError, match="another network namespace"):
        dev.receiver(everything=True, depth=64)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("without", "words"),
    [("-net_raw", "no AF_XDP socket"), ("-bpf,-sys_admin", "Run it as root"), ("-ipc_lock", "ulimit -l")],
)
def test_a_missing_privilege_is_named(link, without, words):
    link()
    script = "import gpunetio; gpunetio.open('eth', source='near', backends={'eth': {'driver': 'xdp'}})"
    script += ".receiver(udp_port=1)"
    command = ["prlimit", "--memlock=65536", "setpriv", f"--bounding-set={without}", sys.executable, "-c", script]
    errors = subprocess.run(command, capture_output=True, text=True, timeout=60).stderr
    assert words in errors.partition("\ngpunetio.")[2]  # in one of our own exceptions
