"""The udp driver on a network of its own: multicast, routes, back pressure, and users with no privilege."""

import os
import shutil
import socket
import struct
import subprocess
import sys
from ipaddress import ip_address
from pathlib import Path

import pytest

import gpunetio
from gpunetio_eth.private_network import FAR, NEAR, ip

from .udp_support import PATIENCE, bound, counted, frame, open_udp, payloads, send, take, url

PORT = 4991
GROUPS = {"239.129.2.3": "01005e010203", "ff02::1:2:3": "333300020003", "ff15::abcd": "33330000abcd"}


@pytest.fixture
def link(network):
    """The ends are of one host, so each is told to accept this host's own addresses."""
    for number, end in enumerate((NEAR, FAR), 1):
        ip(f"address add 10.9.0.{number}/24 dev {end}", f"address add fe80::{number}/64 dev {end} nodad")
        for name, value in ("accept_local", "1"), ("rp_filter", "0"):
            for scope in end, "all":
                with open(f"/proc/sys/net/ipv4/conf/{scope}/{name}", "w") as setting:
                    setting.write(value)


def from_near(payload, host, port=PORT):
    """Across the link alone. Returns its source."""
    index = socket.if_nametoindex(NEAR)
    with bound("::" if ":" in host else "10.9.0.1") as peer:
        if ":" in host:
            peer.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_IF, index)
            peer.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_LOOP, 0)
        else:
            peer.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_LOOP, 0)
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
        peer.sendto(payload, (host, port))
        return "fe80::1" if ":" in host else "10.9.0.1", peer.getsockname()[1]


@pytest.mark.parametrize("group", GROUPS)
def test_each_member_of_a_group_gets_its_traffic_and_no_other(link, group):
    other = str(ip_address(group) + 1)
    with open_udp(url(group, PORT), interface=FAR) as first, open_udp(url("", PORT), interface=FAR) as second:
        members, neighbour = [first.receiver(), second.receiver(group=group)], first.receiver(group=other)
        assert members[0].filter == members[1].filter
        from_near(b"other", other)
        source = from_near(b"ours", group)
        assert payloads(neighbour, 1) == [b"other"]
        for rx in members:
            assert take(rx, 1)[0] == [frame(b"ours", source, (group, PORT), GROUPS[group])]
        assert [rx.stats().waiting for rx in (*members, neighbour)] == [0, 0, 0]


@pytest.mark.parametrize("group", ["239.1.2.3", "ff15::abcd"])
def test_a_receiver_on_every_address_gets_no_group_that_another_joined(link, group):
    with open_udp(url("", PORT), interface=FAR) as dev:
        rx, member = dev.receiver(), dev.receiver(group=group, udp_port=PORT + 1)
        from_near(b"stray", group)
        from_near(b"joined", group, PORT + 1)
        assert payloads(member, 1) == [b"joined"]
        assert rx.stats().waiting == 0
        source = from_near(b"all", "255.255.255.255")
        assert take(rx, 1)[0] == [frame(b"all", source, ("255.255.255.255", PORT), "ff" * 6)]


@pytest.mark.parametrize(
    ("source", "settings", "hops_at", "hops"),
    [
        ("udp://239.1.2.3:4991", {"interface": NEAR}, 22, 1),
        ("udp://239.1.2.3:4991", {"interface": NEAR, "hop_limit": 9}, 22, 9),
        (f"udp://[ff02::99%{NEAR}]:4991", {"hop_limit": 9}, 21, 9),
        ("udp://[ff15::99]:4991", {"interface": NEAR}, 21, 1),
    ],
)
def test_a_sender_uses_the_interface_and_hop_limit_that_are_set(link, source, settings, hops_at, hops):
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as wire, open_udp(source, **settings) as dev:
        wire.bind((FAR, 0x0800 if hops_at == 22 else 0x86DD))
        wire.settimeout(PATIENCE)
        send(dev.sender(), [frame(b"to the group")])
        seen = next(each for each in iter(lambda: wire.recv(2000), b"") if each.endswith(b"to the group"))
        assert seen[hops_at] == hops


def test_a_reply_finds_a_link_local_peer(link):
    with open_udp(url("", PORT)) as dev, bound("::") as peer:
        rx = dev.receiver()
        peer.sendto(b"ask", ("fe80::2", PORT, 0, socket.if_nametoindex(NEAR)))
        client = "fe80::1", peer.getsockname()[1]
        assert take(rx, 1)[0] == [frame(b"ask", client, ("fe80::2", PORT))]
        send(dev.sender(), [frame(b"answer", ("fe80::2", PORT), client)])
        assert peer.recvfrom(9) == (b"answer", ("fe80::2", PORT, 0, socket.if_nametoindex(NEAR)))


def test_a_slow_link_makes_the_sender_wait_and_loses_nothing(link):
    shaping = ["tc", "qdisc", "add", "dev", NEAR, "root", "tbf", "rate", "40mbit", "burst", "4k", "limit", "500k"]
    if subprocess.run(shaping, capture_output=True).returncode:
        pytest.skip("this Linux has no tbf queueing discipline")
    sent = [struct.pack("!I1396x", n) for n in range(800)]  # twice what the link's queue holds
    with (
        open_udp("udp://239.1.2.3:4991", interface=NEAR) as near,
        open_udp("udp://239.1.2.3:4991", interface=FAR) as far,
    ):
        rx = far.receiver(mtu=1500)
        send(near.sender(), [frame(payload) for payload in sent])
        counted(rx, len(sent))
        assert sorted(payloads(rx, len(sent))) == sent


@pytest.mark.parametrize(
    ("source", "receiving", "sending"),
    [
        ("udp://192.0.2.9:4991", "needs an address of this host", "unreachable. Add a route"),
        ("udp://239.1.2.3:4991", "where to join the group: set interface", "for a group you may set interface"),
    ],
)
def test_an_address_that_is_out_of_reach_is_refused_with_the_remedy(network, source, receiving, sending):
    with open_udp(source) as dev:
        with pytest.raises(gpunetio.Unavailable, match=receiving):
            dev.receiver()
        with pytest.raises(gpunetio.QueueError, match=sending):
            send(dev.sender(), [frame(b"")])


WITHOUT_PRIVILEGE = """
import sys, gpunetio
sys.path.insert(0, sys.argv[1])
from udp_support import *

for source in "udp://127.0.0.1:4991", "udp://[::1]:4991", "udp://239.1.2.3:4991":
    with open_udp(source, interface="lo") as dev:
        rx = dev.receiver()
        send(dev.sender(), [frame(b"heard")])
        print(*payloads(rx, 1))
print(dev.info.details["socket_buffer"])
for source, settings in ("udp://127.0.0.1:7", {}), ("udp://127.0.0.1:4991", {"socket_buffer": 2**30 - 1}):
    try:
        open_udp(source, **settings).receiver()
    except gpunetio.Unavailable as error:
        print(error)
"""


def test_it_needs_no_privilege(network, missing_tool):
    if not shutil.which("setpriv"):
        missing_tool("setpriv is missing: apt install util-linux")
    # It keeps its user and its way into files, since only the owner may be able to enter the clone.
    unprivileged = ["setpriv", "--inh-caps=-all", "--bounding-set=-all,+dac_override"]
    command = [*unprivileged, sys.executable, "-c", WITHOUT_PRIVILEGE, os.path.dirname(__file__)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    with open("/proc/sys/net/core/rmem_max") as limit:
        assert result.stdout.split()[:4] == ["b'heard'"] * 3 + [limit.read().strip()]
    assert "a port from 1024 up" in result.stdout
    assert "sysctl -w net.core.rmem_max=1073741823" in result.stdout


@pytest.mark.parametrize("sources", [["10.9.0.1"], "10.9.0.0/31", ["10.9.0.1", "10.8.0.0/16"]], ids=str)
def test_a_group_is_joined_for_its_sources_alone(network, sources):
    ip("address add 10.9.0.1/32 dev lo", "address add 10.9.0.2/32 dev lo", "route add 224.0.0.0/4 dev lo")
    is_named = "16" not in str(sources)
    with gpunetio.open("eth", source="udp://239.1.2.3:5000") as dev:
        rx = dev.receiver(source=sources)
        assert ("0x0a090001" in Path("/proc/thread-self/net/mcfilter").read_text()) == is_named
        for last in (2, 1, 2, 1):
            with socket.socket(type=socket.SOCK_DGRAM) as peer:
                peer.bind((f"10.9.0.{last}", 0))
                peer.sendto(bytes([last]), ("239.1.2.3", 5000))
        assert next(rx.batches(packets=2, linger=None)).payloads.tolist() == [[1], [1]]
        assert sum(vars(rx.stats()).values()) == 2


def test_a_source_specific_group_needs_its_sources_by_name(network):
    ip("route add 224.0.0.0/4 dev lo")
    with (
        gpunetio.open("eth", source="udp://232.1.2.3:5000") as dev,
        pytest.raises(gpunetio.UsageError, match="at most 10"),
    ):
        dev.receiver(source="10.9.0.0/24")
