"""The udp driver's receivers, over loopback."""

import os
import random
import socket
import time

import pytest

import gpunetio
from gpunetio.backend import Request
from gpunetio_eth.config import Config
from gpunetio_eth.udp import driver
from gpunetio_eth.udp.sockets import UDP_SEGMENT

from .udp_support import bound, counted, frame, free_port, open_udp, payloads, take, url

V4, V6 = "127.0.0.1", "::1"


@pytest.fixture
def port():
    return free_port()


@pytest.mark.parametrize(
    ("host", "target"),
    [(V4, V4), (V6, V6), ("localhost", V4), ("0.0.0.0", "127.0.0.9"), ("::", V6), ("", "127.0.0.9"), ("", V6)],
)
def test_a_datagram_gets_the_headers_that_it_had_on_the_wire(host, target, port):
    sent = [b"", b"x", os.urandom(1473), os.urandom(8952)]
    with open_udp(url(host, port)) as dev, bound(V6 if target == V6 else V4) as peer:
        rx, before = dev.receiver(), time.time_ns()
        for payload in sent:
            peer.sendto(payload, (target, port))
        counted(rx, len(sent))
        after = dev.now()
        frames, times = take(rx, len(sent))
        assert frames == [frame(payload, peer.getsockname(), (target, port)) for payload in sent]
        assert before <= min(times) <= max(times) <= after


def test_both_versions_share_a_ring_and_what_is_too_long_is_counted(port):
    with open_udp(url("", port)) as dev, bound(V4) as four, bound(V6) as six:
        rx, kept = dev.receiver(mtu=100, depth=64), []
        with rx._driver._thread.paused():  # so that they come in one batch
            for n in range(60):
                peer, host, most = (six, V6, 60) if n % 3 else (four, V4, 80)
                payload = os.urandom((most, most + 1, 3, 5000, most)[n % 5])
                peer.sendto(payload, (host, port))
                kept += [frame(payload, peer.getsockname(), (host, port))] * (len(payload) <= most)
        assert counted(rx, 60).too_long == 60 - len(kept) == 24
        assert take(rx, len(kept))[0] == kept


@pytest.mark.parametrize(("host", "size"), [(V4, 65507), (V6, 65527)])
def test_the_largest_datagram_arrives(host, size, port):
    with open_udp(url(host, port)) as dev, bound(host) as peer:
        rx, payload = dev.receiver(mtu=65535, depth=64), os.urandom(size)
        peer.sendto(payload[:65495], (host, port))
        peer.sendto(payload, (host, port))
        assert counted(rx, 2).too_long == (host == V6)  # IPv6's header is not part of its 65,535 bytes
        assert payloads(rx, 1) == [payload[:65495]]


@pytest.mark.parametrize("first_index", [0, 2**32 - 70])
def test_a_full_ring_keeps_its_packets_and_counts_the_rest(port, first_index):
    with open_udp(url(V4, port)) as dev, bound(V4) as peer:
        rx = dev.receiver(depth=64, first_index=first_index)
        for lap in range(1, 4):
            sent = [bytes([lap, n]) for n in range(150)]
            for payload in sent:
                peer.sendto(payload, (V4, port))
            stats = counted(rx, 150 * lap)
            assert (stats.waiting, stats.ring_full) == (64, 86 * lap)
            assert payloads(rx, 64) == sent[:64]


@pytest.mark.parametrize("coalesce", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_trains_of_any_shape_come_apart_into_their_datagrams(port, coalesce, seed):
    chance = random.Random(seed)
    with open_udp(url("", port), coalesce=coalesce) as dev, bound(V4) as four, bound(V6) as six:
        rx, total, too_long, ring_full = dev.receiver(mtu=1000, depth=128), 0, 0, 0
        for _ in range(6):
            kept = []
            for _ in range(8):
                peer, host = chance.choice([(four, V4), (four, V4), (six, V6)])
                each, count = chance.choice([1, 300, 960, 960, 980, 980, 981]), chance.choice([0, 1, 2, 20, 20, 64])
                train = chance.randbytes(max(each * count - chance.choice([0, each // 2]), 0))
                peer.setsockopt(socket.IPPROTO_UDP, UDP_SEGMENT, each)
                peer.sendto(train, (host, port))
                for at in range(0, len(train) or 1, each):
                    total += 1
                    kept.append(frame(train[at : at + each], peer.getsockname(), (host, port)))
                stats = counted(rx, total)
                if stats.waiting > 64:
                    break
            fitting = [made for made in kept if len(made) <= 1022]
            too_long, ring_full = too_long + len(kept) - len(fitting), ring_full + len(fitting[128:])
            assert (stats.too_long, stats.ring_full) == (too_long, ring_full)
            assert not fitting or take(rx, len(fitting[:128]))[0] == fitting[:128]


def test_a_train_that_overflows_the_ring_is_counted_by_the_datagram(port):
    with open_udp(url(V4, port), coalesce=True) as dev, bound(V4) as peer:
        rx = dev.receiver(depth=64)
        peer.setsockopt(socket.IPPROTO_UDP, UDP_SEGMENT, 1)
        for first in range(0, 150, 50):
            peer.sendto(bytes(range(first, first + 50)), (V4, port))
        assert counted(rx, 150).ring_full == 86
        assert payloads(rx, 64) == [bytes([n]) for n in range(64)]


def test_drops_at_the_socket_are_counted_though_no_packet_follows_them(port):
    with open_udp(url(V4, port), socket_buffer=4096) as dev, bound(V4) as peer:
        rx = dev.receiver()
        assert dev.info.details["socket_buffer"] == "4096"
        with rx._driver._thread.paused():
            for _ in range(100):
                peer.sendto(bytes(1000), (V4, port))
            stats = counted(rx, 100)  # with no help from the thread
        assert 0 < stats.waiting < 10


def test_one_device_has_a_receiver_for_each_port_and_version(port):
    with open_udp("udp://:1") as dev, bound(V4) as four, bound(V6) as six:
        first, second = (dev.receiver(udp_port=port, ethertype=each) for each in (0x0800, 0x86DD))
        third = dev.receiver(udp_port=free_port())
        four.sendto(b"first", (V4, port))
        six.sendto(b"second", (V6, port))
        four.sendto(b"third", (V4, third.filter.udp_port))
        assert [payloads(rx, 1) for rx in (first, second, third)] == [[b"first"], [b"second"], [b"third"]]
        with pytest.raises(gpunetio.UsageError, match="each packet has one receiver"):
            dev.receiver(udp_port=port)


def test_a_name_with_both_versions_is_ipv4_unless_asked(port, monkeypatch):
    entries = [(0, 0, 0, "", (host, 0)) for host in (V6, V4, "127.0.0.2")]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: entries)
    with open_udp(url("dish.test", port)) as dev:
        for rx, host in (dev.receiver(), V4), (dev.receiver(ethertype=0x86DD), V6):
            with bound(host) as peer:
                peer.sendto(host.encode(), (host, port))
            assert payloads(rx, 1) == [host.encode()]


def test_closing_frees_the_port_at_once_and_leaks_nothing(port):
    with open_udp(url(V4, port)) as dev:
        dev.receiver(depth=64).close()
        files = len(os.listdir("/proc/self/fd"))
        for _ in range(20):
            with dev.receiver(depth=64) as rx:
                time.sleep(0.003)  # the host thread falls asleep, watching the socket
                rx.reset()
                time.sleep(0.003)
            with bound(V4, port), pytest.raises(gpunetio.Unavailable, match=r"already in use.*ss -ulpn"):
                dev.receiver()
        assert len(os.listdir("/proc/self/fd")) <= files


@pytest.mark.parametrize(
    ("source", "keywords", "words"),
    [
        ("udp://127.0.0.1", {}, "needs a port.*udp_port="),
        ("udp://127.0.0.1:4991", {"udp_port": 0}, "needs a port"),
        ("udp://127.0.0.1:4991", {"vlan": 5}, "sees no VLAN tags.*interface"),
        ("udp://127.0.0.1:4991", {"ethertype": 0x86DD}, "only UDP over IPv4"),
        ("udp://:4991", {"ethertype": 0x0806}, "0x0806 never matches"),
        ("udp://:4991", {"group": "ff02::99"}, "on every link"),
        ("udp://:4991", {"mtu": 65536}, "at most 65535"),
    ],
)
def test_a_receiver_that_cannot_work_is_refused(source, keywords, words):
    with open_udp(source) as dev, pytest.raises(gpunetio.Error, match=words):
        dev.receiver(**keywords)


@pytest.mark.parametrize(
    ("source", "settings", "words"),
    [
        ("udp://239.1.2:4991", {}, "no IP address"),
        ("udp://300.1.2.3:4991", {}, "no IP address"),
        ("udp://[ff02::1]:4991", {}, "on every link"),
        ("udp://[ff02::1%nowhere]:4991", {}, "no interface named 'nowhere'"),
        ("udp://a..b:4991", {}, "has no address"),
        ("udp://:4991", {"interface": "l0"}, "no interface named 'l0'"),
        ("udp://:4991", {"hop_limit": 256}, "hop_limit"),
    ],
)
def test_a_bad_url_or_setting_is_refused(source, settings, words):
    with pytest.raises(gpunetio.Error, match=words):
        open_udp(source, **settings)


@pytest.mark.parametrize(
    ("settings", "level", "words"),
    [({"socket_buffer": 65536}, "ok", "buffers 64 KiB"), ({"interface": "l0"}, "failure", "no interface named 'l0'")],
)
def test_the_doctor_tries_the_settings(settings, level, words):
    (finding,) = driver.diagnose(Request(family="eth", executor=None, config=Config(udp=settings), nic=None))
    assert finding.level == level
    assert words in finding.detail
