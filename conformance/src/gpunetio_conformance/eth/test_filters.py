"""Filters, several receivers on one source, and the views of a packet."""

import functools
import itertools
import time
from typing import Any

import pytest

import gpunetio
from gpunetio_conformance.eth import frames
from gpunetio_conformance.eth.child import takes_all
from gpunetio_conformance.eth.frames import EXPERIMENTAL, HOP_BY_HOP, IPV4, IPV6, OPTIONS, ROUTING, TCP, Frame
from gpunetio_conformance.eth.launches import Run, take
from gpunetio_conformance.eth.traffic import SMALL_RING, Feed, counted, dropped
from gpunetio_conformance.eth.wires import Wire
from gpunetio_conformance.link import QUIET

pytestmark = pytest.mark.guarantee(11)

# The first two of each version share a MAC address, so only the IP header tells them apart.
GROUP, ALIAS, GROUP6, ALIAS6 = "239.1.2.3", "239.129.2.3", "ff12::1:2:3", "ff12::9:2:3"
PORT = object()  # stands for the wire's first

SHAPES: list[dict[str, Any]] = [
    {},
    {"options": 1},
    {"options": 10},
    {"protocol": TCP},
    {"fragment": 0},
    {"fragment": 100},
    {"group": GROUP},
    {"group": ALIAS},
    {"group": GROUP, "fragment": 100},
    {"version": 6},
    {"version": 6, "extensions": [HOP_BY_HOP, ROUTING, OPTIONS]},
    {"version": 6, "protocol": TCP},
    {"version": 6, "fragment": 0},
    {"version": 6, "fragment": 100},
    {"group": GROUP6},
    {"origin": "198.18.0.130"},
    {"group": GROUP, "origin": "198.18.1.1"},
    {"version": 6, "origin": "2001:db8:1::1"},
    {"group": ALIAS6, "extensions": [OPTIONS]},
]
TAGS = [(), (5,), (6,), (0,), (5, 6), (6, 5)]


def assortment(wire: Wire) -> list[Frame]:
    shapes = [shape for shape in SHAPES if wire.live or "fragment" not in shape]  # a file's are reassembled
    kinds = itertools.product(shapes, TAGS, (0, 1))
    made = [wire.frame(number, port=port, tags=tags, **shape) for number, (shape, tags, port) in enumerate(kinds)]
    # Each carries what would match, were its type IPv4.
    others = itertools.product((EXPERIMENTAL, EXPERIMENTAL + 1), TAGS)
    return made + [frames.ethernet(wire.mac, kind, made[0].ip, tags) for kind, tags in others]


def sift(feed: Feed, *filters: dict[str, Any]) -> None:
    receivers = [feed.receiver(wanted, depth=512) for wanted in filters]
    logs = [feed.log() for _ in filters]
    feed.send()
    time.sleep(QUIET)  # for what should not match
    feed.finish()
    for wanted, rx, log in zip(filters, receivers, logs, strict=True):
        take(rx, log).ends("closed")
        assert any(frame.matches(wanted) for frame in feed.frames)
        feed.check(rx, log, ordered=False)


@pytest.mark.carries("headers")
@pytest.mark.parametrize(
    "wanted",
    [
        {},
        {"udp_port": PORT},
        {"group": GROUP},
        {"group": GROUP6},
        {"vlan": 5},
        {"vlan": 0},
        {"ethertype": EXPERIMENTAL},
        {"ethertype": IPV6},
        {"udp_port": PORT, "vlan": 6},
        {"udp_port": PORT, "ethertype": IPV4},
        {"udp_port": PORT, "group": ALIAS6},
        {"vlan": 5, "ethertype": EXPERIMENTAL},
        {"udp_port": PORT, "group": GROUP, "vlan": 5, "ethertype": IPV4},
    ],
    ids=lambda wanted: "+".join(wanted) or "none",
)
def test_a_filter_takes_what_matches_and_no_more(wire: Wire, wanted: dict[str, Any]) -> None:
    sift(Feed(wire, assortment(wire)), wanted | ({"udp_port": wire.ports[0]} if "udp_port" in wanted else {}))


@pytest.mark.requires("filter_sets")
@pytest.mark.carries("headers")
@pytest.mark.parametrize(
    "wanted",
    [
        {"udp_port": range(4992, 5100)},
        {"udp_port": [7, 4991, range(4993, 5000)], "vlan": [0, 6]},
        {"vlan": range(4096)},
        {"ethertype": [EXPERIMENTAL + 1, IPV6]},
        {"group": [GROUP, ALIAS6, *(f"239.7.0.{n}" for n in range(62))]},
        {"source": "198.18.0.128/25"},
        {"source": ["198.18.1.1", "2001:db8:1::/48"]},
        {"source": "198.18.1.1", "group": GROUP, "udp_port": 4991},
        {"mac": "01:00:5e:01:02:03"},
        {"source_mac": ["02:00:00:00:00:09", frames.SOURCE_MAC.hex(":")], "vlan": 5},
    ],
    ids="+".join,
)
def test_lists_ranges_and_further_addresses_take_what_matches_and_no_more(wire: Wire, wanted: dict[str, Any]) -> None:
    sift(Feed(wire, assortment(wire)), wanted)


@pytest.mark.requires("filter_sets")
def test_several_ports_share_one_ring(wire: Wire) -> None:
    sift(Feed(wire, [wire.frame(number, port=number % 3) for number in range(90)]), {"udp_port": list(wire.ports[::2])})


@pytest.mark.requires("filter_sets")
@pytest.mark.carries("groups")
def test_64_groups_share_one_ring(wire: Wire) -> None:
    groups = [f"239.1.3.{n}" for n in range(70)]
    feed = Feed(wire, [wire.frame(number, group=groups[number % 70]) for number in range(210)])
    sift(feed, {"udp_port": wire.ports[0], "group": groups[:64]})


@pytest.mark.carries("headers", "live")
def test_taking_everything_from_an_interface_must_be_asked_for(wire: Wire) -> None:
    dev = wire.open()
    if not dev._ports[0].driver.diverts:
        pytest.skip("needs a driver that takes packets away from Linux")
    with pytest.raises(gpunetio.UsageError, match=r"ARP and ssh.*everything=True"):
        dev.receiver()


@pytest.mark.carries("headers")
def test_receivers_that_differ_in_any_field_share_a_source(wire: Wire) -> None:
    first, second = ({"vlan": 6, "udp_port": port} for port in wire.ports[:2])
    others: list[dict[str, Any]] = [{"vlan": 5}, {"vlan": 6, "ethertype": EXPERIMENTAL}, {"vlan": 0, "group": GROUP}]
    sift(Feed(wire, assortment(wire)), first, second, *others)


def test_each_port_has_its_receiver(wire: Wire) -> None:
    feed = Feed(wire, [wire.frame(number, port=number % 3) for number in range(90)])
    sift(feed, *({"udp_port": port} for port in wire.ports[:2]))


@pytest.mark.carries("groups")
def test_each_group_on_a_port_has_its_receiver(wire: Wire) -> None:
    groups = GROUP, ALIAS, "239.1.2.4"
    feed = Feed(wire, [wire.frame(number, group=groups[number % 3]) for number in range(90)])
    sift(feed, *({"udp_port": wire.ports[0], "group": group} for group in groups[:2]))


@pytest.mark.guarantee(9)
def test_a_stalled_receiver_does_not_starve_another(wire: Wire) -> None:
    feed = Feed(wire, [wire.frame(number, port=number % 2) for number in range(8 * SMALL_RING)])
    stalled, rx = feed.receiver({"udp_port": wire.ports[1]}, depth=SMALL_RING), feed.receiver(depth=SMALL_RING)
    takes_all(feed, rx)
    if wire.live:
        assert (stalled.stats().waiting, counted(stalled)) == (stalled.depth, 4 * SMALL_RING)
    else:
        assert not dropped(stalled)


@pytest.mark.guarantee(9)
@pytest.mark.carries("live")
def test_a_live_filter_is_refused_until_the_one_that_it_overlaps_is_closed(wire: Wire) -> None:
    feed = Feed(wire, wire.frames(20))
    earlier = feed.dev.receiver(udp_port=wire.ports[0], depth=SMALL_RING)
    with pytest.raises(gpunetio.UsageError, match="one receiver"):
        feed.receiver()
    earlier.close()
    takes_all(feed, feed.receiver(depth=SMALL_RING))


@pytest.mark.guarantee(9)
@pytest.mark.carries("file")
def test_each_receiver_of_a_file_reads_all_of_it(wire: Wire) -> None:
    sift(Feed(wire, wire.frames(100)), {}, {}, {"udp_port": wire.ports[0]})


@pytest.mark.guarantee(1, 9)
def test_a_kernel_serves_a_table_of_receivers(wire: Wire) -> None:
    feed = Feed(wire, [wire.frame(number, port=number % 2) for number in range(100)])
    first, second = (feed.receiver({"udp_port": port}, depth=SMALL_RING) for port in wire.ports[:2])
    logs = [feed.log() for _ in range(3)]
    tables = feed.dev.table([first, None, second]), feed.dev.table([log.buffer for log in logs])
    run = Run(feed.dev, feed.kernels.take_each, *tables, grid=4, block=8)
    feed.finish()
    run.ends()
    feed.check(first, logs[0])
    feed.check(second, logs[2])
    assert logs[1].packets() == []


def views(wire: Wire, sent: list[Frame]) -> None:
    feed = Feed(wire, sent)
    rx, log = feed.receiver({}, depth=512), feed.log()
    feed.finish()
    take(rx, log).ends("closed")
    feed.check(rx, log, ordered=False)
    seen = {packet.frame: (packet.ip, packet.payload) for packet in log.packets()}
    for frame in sent:
        assert seen[frame.data] == (frame.ip, frame.payload), frame.data.hex()


@pytest.mark.carries("headers")
def test_views_see_past_tags_options_and_extensions_but_not_into_later_fragments(wire: Wire) -> None:
    views(wire, assortment(wire))


def test_a_payload_leaves_out_padding(wire: Wire) -> None:
    feed = Feed(
        wire, [frames.datagram(wire.mac, wire.ports[0], b"x" * size, version=wire.version) for size in range(20)]
    )
    rx, log = feed.receiver(depth=SMALL_RING), feed.log()
    feed.finish()
    take(rx, log).ends("closed")
    assert [packet.payload for packet in log.packets()] == [frame.payload for frame in feed.frames]
    for size, packet in enumerate(log.packets()):
        assert packet.ip[-size - 6 :][:4] == wire.ports[0].to_bytes(2) + (8 + size).to_bytes(2)


@pytest.mark.carries("headers")
def test_a_malformed_frame_arrives_with_empty_views(wire: Wire) -> None:
    four, six = wire.frame(1, 100), wire.frame(2, version=6, extensions=[OPTIONS])
    bad_udp_length = functools.partial(four.malformed, 38, ip_survives=True)
    sent = [
        four.malformed(14, 0x6500),  # the wrong version
        four.malformed(14, 0x4400),  # a header shorter than the least
        four.malformed(16, 0xFFFF),  # longer than the frame
        four.malformed(16, 10),  # shorter than its header
        bad_udp_length(7),
        bad_udp_length(0xFFFF),
        six.malformed(14, 0x4000),
        six.malformed(18, 0xFFFF),
        six.malformed(54, 0x11FF),  # an extension that runs off the end
    ]
    views(wire, [*sent, four, six])


@pytest.mark.carries("file")
def test_a_frame_cut_off_anywhere_has_empty_views(wire: Wire) -> None:
    whole = wire.frame(0, tags=(5, 6), options=2), wire.frame(0, version=6, extensions=[OPTIONS], tags=(5,))
    views(wire, [Frame(frame.data[:size], 0) for frame in whole for size in range(14, len(frame.data))])
