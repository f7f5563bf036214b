import gzip
import os
import random
import struct

import pytest

import gpunetio

from .pcap_support import (
    EPOCH,
    KERNELS,
    MACS,
    MICROSECONDS,
    SECOND,
    Record,
    numbered,
    pcap,
    pcapng,
    raw,
    read,
    saved,
    take,
    udp,
    whole,
)

IPV4 = udp(b"payload")[14:]
IPV6 = b"\x60" + bytes(39)
SENDER = MACS[6:]


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("form", [pcap, pcapng])
def test_each_format_gives_its_bytes_times_and_wire_sizes(tmp_path, form, order):
    odd = [
        Record(raw(60), 0),
        Record(raw(96), EPOCH, 1514),
        Record(raw(5)),
        Record(b""),
        Record(raw(60), 2**31 * SECOND),
    ]
    records = numbered(300) + odd
    assert read(saved(tmp_path, form(records, order=order), "misleading.txt"), depth=64) == whole(records)


def test_microseconds_become_nanoseconds(tmp_path):
    records = numbered(5, gap=7000)
    assert read(saved(tmp_path, pcap(records, magic=MICROSECONDS))) == whole(records)


@pytest.mark.parametrize("form", [pcap, pcapng])
def test_a_capture_of_no_packets_just_ends(tmp_path, form):
    assert read(saved(tmp_path, form([]))) == []


@pytest.mark.parametrize("seed", range(3))
def test_frames_of_any_size_pass_through_a_small_ring(tmp_path, seed):
    chance, first = random.Random(seed), 2**32 - 50
    sizes = [chance.choice([0, 14, 61, 1514, 9014, chance.randrange(262144), 262144]) for _ in range(150)]
    records = [Record(chance.randbytes(size)) for size in sizes]
    with gpunetio.open("eth", source=saved(tmp_path, records)) as dev:
        rx = dev.receiver(depth=64, first_index=first)
        assert take(rx, first=first, room=sum(sizes)) == whole(records)
        assert (rx.stats().ring_full, rx.stats().too_long, rx.error) == (0, 0, None)


@pytest.mark.parametrize(("nbytes", "mtu", "held"), [(1522, None, 64), (9022, 9000, 64), (100_000, None, 6)])
def test_the_file_waits_while_packets_are_held(tmp_path, nbytes, mtu, held):
    with gpunetio.open("eth", source=saved(tmp_path, [Record(raw(nbytes, n + 1)) for n in range(80)])) as dev:
        rx, lasts = dev.receiver(depth=64, mtu=mtu), dev.alloc(65, "uint64")
        gpunetio.compile(KERNELS, dev).hoard(1, 1, (rx, held, lasts)).wait()
        assert lasts.read().tolist() == [*range(1, held + 1), *[0] * (65 - held)]
        assert [record.frame[-1] for record in take(rx, first=held, room=80 * nbytes)[: 80 - held]] == [
            *range(held + 1, 81)
        ]


def test_with_an_mtu_longer_matching_frames_are_counted(tmp_path):
    records = [Record(raw(1522)), Record(raw(1523)), Record(raw(9000, ethertype=0x88F7)), Record(raw(60))]
    with gpunetio.open("eth", source=saved(tmp_path, records)) as dev:
        rx = dev.receiver(mtu=1500, ethertype=0x88B5)
        assert take(rx) == whole([records[0], records[3]])
        assert rx.stats().too_long == 1


def test_each_receiver_reads_all_of_the_file_through_its_own_filter(tmp_path):
    records = whole(map(Record, [udp(port=1), udp(port=2, vlan=7), udp(port=1, to="239.1.2.3"), raw(60)] * 300))
    wanted = [({"udp_port": 1}, 0, 2), ({"vlan": 7}, 1, 4), ({"group": "239.1.2.3"}, 2, 4), ({}, 0, 1)]
    path = saved(tmp_path, records)
    with gpunetio.open("eth", source=path) as dev:
        path.unlink()
        receivers = [dev.receiver(depth=64, **filters) for filters, _, _ in wanted]
        for rx, (_, start, step) in zip(receivers, wanted, strict=True):
            assert take(rx) == records[start::step]
        assert take(dev.receiver(udp_port=3)) == []
        receivers[1].reset()
        assert take(receivers[1]) == records[1::4]


@pytest.mark.parametrize(
    ("link", "header", "packet", "ethernet"),
    [
        (113, struct.pack(">HHH8sH", 0, 1, 6, SENDER, 0x800), IPV4, bytes(6) + SENDER + b"\x08\x00"),
        (113, struct.pack(">HHH8sH", 1, 1, 6, SENDER, 4), b"BB\x03", b"\xff" * 6 + SENDER + b"\x00\x03"),
        (276, struct.pack(">HHIHBB8s", 0x86DD, 0, 2, 1, 4, 6, SENDER), IPV6, bytes(6) + SENDER + b"\x86\xdd"),
        (0, struct.pack("<I", 2), IPV4, bytes(12) + b"\x08\x00"),
        (0, struct.pack(">I", 30), IPV6, bytes(12) + b"\x86\xdd"),
        (108, struct.pack(">I", 24), IPV6, bytes(12) + b"\x86\xdd"),
        (101, b"", IPV4, bytes(12) + b"\x08\x00"),
        (101, b"", IPV6, bytes(12) + b"\x86\xdd"),
        (228, b"", IPV4, bytes(12) + b"\x08\x00"),
        (229, b"", IPV6, bytes(12) + b"\x86\xdd"),
    ],
    ids=lambda value: value if isinstance(value, int) else "",
)
def test_other_links_get_an_ethernet_header(tmp_path, link, header, packet, ethernet):
    full, made = header + packet, ethernet + packet
    path = saved(tmp_path, pcap([Record(full), Record(full[:-2], wire=len(full)), Record(header[:-1])], link=link))
    assert read(path) == whole([Record(made), Record(made[:-2], wire=len(made)), Record(bytes(14))])
    assert len(read(path, udp_port=4991)) == 2 * (packet == IPV4)


def test_a_recorded_checksum_is_left_out(tmp_path):
    frame = raw(60, 1)
    records = [Record(frame + b"FCS!"), Record(frame + b"FC", wire=64), Record(frame[:20], wire=64)]
    found = read(saved(tmp_path, pcap(records, link=0x24000001)))
    assert found == [Record(frame, wire=60), Record(frame, wire=60), Record(frame[:20], wire=60)]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda path: None, "There is no file .*in.pcap"),
        (lambda path: path.symlink_to(path), "cannot be read: Too many levels"),
        (lambda path: path.touch(), "is empty"),
        (lambda path: path.mkdir(), "is a directory"),
        (lambda path: path.symlink_to("/dev/null"), "is a socket or a device"),
        (lambda path: path.write_bytes(b"\x04\x22\x4d\x18" + bytes(20)), "is compressed.*lz4 -dc"),
        (lambda path: path.write_bytes(gzip.compress(b"notes")), "not a capture"),
        (lambda path: path.write_text("a page of notes about packets"), "not a capture.*Give a pcap or pcapng"),
        (lambda path: path.write_bytes(pcap([])[:10]), "cut off in its header: it ends at byte 10"),
        (lambda path: path.write_bytes(pcapng([])[:40]), "cut off in its header: it ends at byte 40"),
        (lambda path: path.write_text("no"), "not a capture"),
        (lambda path: path.write_bytes(pcap(numbered(1))[:27]), "cut off before its first packet: it ends at byte 27"),
        (lambda path: path.write_bytes(pcapng(numbered(1))[:-1]), "cut off before its first packet"),
        (lambda path: path.write_bytes(pcap([]) + b"\x7f" * 99), "cannot be read before its first packet"),
        (lambda path: path.write_bytes(pcap([], link=105)), "link type IEEE802_11.*tcpdump -i any"),
        (lambda path: path.write_bytes(pcapng([], link=999)), "link type 999"),
    ],
)
def test_what_cannot_be_read_is_refused_at_open(tmp_path, make, words):
    make(tmp_path / "in.pcap")
    before = os.listdir("/proc/self/fd")
    with pytest.raises(gpunetio.Unavailable, match=words):
        gpunetio.open("eth", source=tmp_path / "in.pcap", executor="cpu")
    assert len(os.listdir("/proc/self/fd")) <= len(before)


@pytest.mark.parametrize("form", [pcap, pcapng])
@pytest.mark.parametrize(("count", "extra"), [(1, 3), (200, 1), (200, 16), (200, 50)])
def test_a_cut_file_gives_every_whole_packet_and_says_where_it_ends(tmp_path, form, count, extra):
    records = numbered(count + 1)
    end = len(form(records[:count])) + extra
    with gpunetio.open("eth", source=saved(tmp_path, form(records)[:end])) as dev:
        rx = dev.receiver(depth=64)
        assert take(rx) == whole(records[:count])
        assert f"in.pcap is cut off after packet {count}: it ends at byte {end}," in str(rx.error)


def test_damage_fails_the_receiver_after_the_packets_before_it(tmp_path):
    with gpunetio.open("eth", source=saved(tmp_path, pcap(numbered(3)) + b"\x7f" * 99)) as dev:
        rx = dev.receiver()
        assert take(rx) == whole(numbered(3))
        assert f"after packet 3, at byte {len(pcap(numbered(3)))}: a packet is said to have" in str(rx.error)


@pytest.mark.parametrize(
    "seeds", [range(20), pytest.param(range(20, 100), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_damage_never_costs_a_packet_before_it(tmp_path, seeds):
    for seed in seeds:
        chance, records = random.Random(seed), numbered(20)
        form, link = chance.choice([pcap, pcapng]), chance.choice([1, 1, 0, 101, 113, 276])
        sound = form(records, link=link, order=chance.choice("<>"))
        ends = [len(form(records[:count])) for count in range(21)]
        at = min(chance.choice([0, *ends]) + chance.randrange(32), len(sound) - 1)  # mostly in a header
        noise = chance.choice([chance.randbytes(1), chance.randbytes(40), bytes(4), b"\xff" * 4])
        damaged = sound[:at] + (noise + sound[at + len(noise) :]) * chance.choice([0, 1, 1])
        try:
            dev = gpunetio.open("eth", source=saved(tmp_path, damaged))
        except gpunetio.Unavailable:
            assert at < ends[1], seed
            continue
        with dev:
            rx = dev.receiver(depth=64)
            found = take(rx, threads=1)
            assert not rx.error or "in.pcap" in str(rx.error), seed
        if intact := sum(end <= at for end in ends[1:]):
            assert found[:intact] == read(saved(tmp_path, sound))[:intact], seed


def test_closing_leaves_no_file_or_thread(tmp_path):
    def cycle():
        with gpunetio.open("eth", source=saved(tmp_path, numbered(99)), sink=tmp_path / "out.pcap") as dev:
            dev.receiver(depth=64).reset()
            dev.sender().reset()
        return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))

    (files, threads), (files_after, threads_after) = cycle(), [cycle() for _ in range(5)][-1]
    assert files_after <= files
    assert threads_after <= threads + 2  # the last two may be joined, and still listed
