"""The mlx5 driver's receivers, on the ConnectX double. Each helper runs in the double's process."""

import contextlib
import io
import warnings

import pytest

import gpunetio
from gpunetio.cli._main import main
from gpunetio.eth import ReceiverStats
from gpunetio_eth.commands import transfer
from gpunetio_eth.private_network import FAR, NEAR, ip

from .mlx5_support import MACS, MTU, PLAIN, datagram, plain

TAG_5, TAG_6, URGENT_5, PRIORITY_ONLY = 0x81000005, 0x81000006, 0x8100E005, 0x81006000
SERVICE_5, SERVICE_6 = 0x88A8E005, 0x88A80006
FRAMES = {
    "v4": datagram(4991),
    "v6": datagram(4991, "2001:db8::2"),
    "tagged": datagram(4991, tags=[URGENT_5]),
    "tagged_v6": datagram(4991, "2001:db8::2", tags=[TAG_6, TAG_5]),
    "other_port": datagram(0x7F13),  # 4991, with its bytes swapped
    "tcp": datagram(4991, protocol=6),
    "later_fragment": datagram(4991, fragment=8),
    "group": datagram(4991, "239.1.2.3"),
    "group_other_port": datagram(5, "239.1.2.3", tags=[TAG_5]),
    "other_group": datagram(5, "239.1.2.4"),
    "group_v6": datagram(5, "ff05::7"),
    "other_group_v6": datagram(5, "ff05::8"),
    "plain": plain(),
    "plain_vlan_0": plain(tags=[PRIORITY_ONLY]),
}


def counts(received=0, waiting=0, ring_full=0):
    return ReceiverStats(received=received, waiting=waiting, ring_full=ring_full, nic_dropped=0, too_long=0)


def sort(end, frames, *filters):
    receivers = [end.dev.receiver(depth=64, everything=not wanted, **wanted) for wanted in filters]
    end.offer(frames)
    return [[frame for frame in end.take(rx)[0] if frame.startswith(MACS)] for rx in receivers]


@pytest.mark.parametrize(
    ("wanted", "names"),
    [
        ({}, " ".join(FRAMES)),
        ({"udp_port": 4991}, "v4 v6 tagged tagged_v6 group"),
        ({"udp_port": 4991, "ethertype": 0x86DD}, "v6 tagged_v6"),
        ({"udp_port": 4991, "vlan": 5}, "tagged"),
        ({"group": "239.1.2.3"}, "group group_other_port"),
        ({"group": "239.1.2.3", "udp_port": 5}, "group_other_port"),
        ({"group": "ff05::7"}, "group_v6"),
        ({"vlan": 5}, "tagged group_other_port"),
        ({"vlan": 0}, "plain_vlan_0"),
        ({"ethertype": PLAIN}, "plain plain_vlan_0"),
    ],
    ids=str,
)
@pytest.mark.parametrize("queues", ["devx", "verbs"])
def test_a_filter_takes_what_matches_and_no_more(card, wanted, names, queues):
    assert card.run(sort, list(FRAMES.values()), wanted, queues=queues) == [[FRAMES[name] for name in names.split()]]


def test_each_receiver_gets_its_own(card):
    taken = card.run(
        sort,
        list(FRAMES.values()),
        {"udp_port": 0x7F13},
        {"group": "ff05::8", "udp_port": 5},
        {"ethertype": PLAIN, "vlan": 0},
    )
    assert taken == [[FRAMES[name]] for name in ("other_port", "other_group_v6", "plain_vlan_0")]


def overfill_with_tags(end, frames):
    with warnings.catch_warnings(record=True, action="always") as caught:
        rx = end.dev.receiver(vlan=5, udp_port=4991, depth=64)
    end.offer(frames)
    return rx.stats(), end.take(rx)[0], [str(one.message) for one in caught]


@pytest.mark.parametrize("queues", ["devx", "verbs"])
def test_a_vlan_is_matched_and_counted_in_either_kind_of_outer_tag(card, queues):
    wanted = [datagram(4991, to, tags=[tag, TAG_6]) for to in ("10.0.0.2", "fd00::2") for tag in (TAG_5, SERVICE_5)]
    others = [datagram(4991, tags=[SERVICE_6, TAG_5]), datagram(4992, tags=[SERVICE_5])]
    taken = card.run(overfill_with_tags, 20 * (others + wanted), queues=queues)
    assert taken == (counts(waiting=64, ring_full=16), 16 * wanted, [])


def test_a_card_without_devx_warns_that_it_matches_only_one_kind(card):
    card.machine(devx=False)
    frames = [datagram(4991, tags=[tag]) for tag in (SERVICE_5, TAG_5)]
    stats, taken, (warning,) = card.run(overfill_with_tags, frames)
    assert (stats, taken) == (counts(waiting=1), frames[1:])
    assert "802.1ad" in warning


def with_a_small_mtu(end, frames):
    rx = end.dev.receiver(ethertype=PLAIN, mtu=1500, depth=64)
    end.offer(frames)
    return rx.mtu, end.dev.info.limits["max_mtu"], end.take(rx)[0]


def test_slots_fit_the_interface_s_mtu_whatever_is_asked(card):
    frames = [plain(MTU + 14), plain(MTU + 18, tags=[TAG_5]), plain(60)]
    assert card.run(with_a_small_mtu, frames) == (MTU, MTU, frames)


def after_raising_the_mtu(end, frames):
    rx = end.dev.receiver(ethertype=PLAIN, depth=64)
    end.offer(frames[:1])
    try:
        ip(*(f"link set {name} mtu {MTU + 700}" for name in (NEAR, FAR)))
        end.offer(frames[1:])
        return end.take(rx)[:2]
    finally:
        ip(*(f"link set {name} mtu {MTU}" for name in (NEAR, FAR)))


def test_a_frame_that_outgrows_its_slot_is_cut_and_harms_no_other(card):
    frames = [plain(100), plain(MTU + 714), plain(200)]
    assert card.run(after_raising_the_mtu, frames) == ([frame[: MTU + 22] for frame in frames], [100, MTU + 714, 200])


def overfill(end, frames):
    rx = end.dev.receiver(ethertype=PLAIN, depth=64)
    end.offer(frames[:100])
    seen = [rx.stats(), end.take(rx, 10)[0]]
    end.offer(frames[100:])
    seen += [rx.stats(), end.take(rx)[0], rx.stats()]
    rx.reset()
    end.offer(frames[:1])
    return [*seen, end.take(rx)[0], rx.stats()]


def test_a_full_ring_keeps_what_it_has_and_counts_the_rest(card):
    frames = [plain() for _ in range(130)]
    assert card.run(overfill, frames) == [
        counts(waiting=64, ring_full=36),
        frames[:10],
        counts(received=10, waiting=64, ring_full=56),
        frames[10:64] + frames[100:110],
        counts(received=74, ring_full=56),
        frames[:1],
        counts(received=1),
    ]


def many_laps(end, laps, depth):
    rx, good, waiting = end.dev.receiver(ethertype=PLAIN, depth=depth), end.dev.alloc(1, "uint64"), set()
    each, head = depth - 3, plain(14)
    for lap in range(laps):
        for start in range(0, each, 512):
            end.offer(head + (lap * each + n).to_bytes(4) + bytes(42) for n in range(start, min(start + 512, each)))
            rx.stats()  # the double takes all that it has been sent, so its socket never overflows
        waiting.add(rx.stats().waiting)
        end.kernels.count_in_order(1, 1, (rx, each, good)).wait()
    return waiting, int(good.read()[0]), rx.stats()


@pytest.mark.slow
def test_counts_and_order_survive_the_card_s_16_bit_wrap(card):
    assert card.run(many_laps, 33, 2048) == ({2045}, 33 * 2045, counts(received=33 * 2045))


def lose_the_slots(end):
    rx = end.dev.receiver(ethertype=PLAIN, depth=64)
    end.offer([plain()])
    rx.stats()
    rings = rx._driver._rings
    rings.write("wqes", rings.read("wqes", 36) + b"\xff")  # the start of the second entry's key
    end.offer([plain()])
    with pytest.raises(gpunetio.QueueError) as raised:
        end.take(rx, 2)
    return str(raised.value), rx.stats().received


def test_an_error_completion_ends_the_receiver_in_words(card):
    message, received = card.run(lose_the_slots)
    assert "local protection error (syndrome 0x04" in message
    assert received == 1


def capture_a_fragmented_datagram(end, path):
    def offer_then_watch(*arguments):
        end.offer([datagram(4991, fragment=0x2000), datagram(4991, fragment=5), datagram(4991)])
        watch(*arguments)

    watch, transfer.watch = transfer.watch, offer_then_watch
    with contextlib.redirect_stderr(io.StringIO()) as errors, contextlib.redirect_stdout(io.StringIO()):
        status = main(["capture", NEAR, "--udp-port", "4991", "--count", "2", "-o", path])
    transfer.watch = watch
    return status, errors.getvalue()


def test_capture_says_that_a_port_filter_has_missed_later_fragments(card, tmp_path):
    status, errors = card.run(capture_a_fragmented_datagram, str(tmp_path / "out.pcap"))
    assert (status, "1 whose later fragments" in errors) == (1, True)
