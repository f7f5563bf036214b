"""Captures as other programs write them: unlike interfaces, checksums, compression and pipes."""

import gzip
import os
import random
import shutil
import struct
import subprocess
import threading

import pytest

import gpunetio
from gpunetio_eth.pcap.compression import zstd

from .pcap_support import (
    EPOCH,
    SECOND,
    Record,
    block,
    interface,
    numbered,
    option,
    packet,
    pcap,
    pcapng,
    raw,
    read,
    saved,
    section,
    take,
    udp,
    whole,
)

PACKERS = {"gz": gzip.compress, "zst": zstd.compress}
FRAME = udp(b"payload")


def outcome(path, **options):
    with gpunetio.open("eth", source=path) as dev:
        rx = dev.receiver(**options)
        return take(rx, room=1 << 22), str(rx.error), rx.stats()


@pytest.mark.parametrize("form", [pcap, pcapng])
def test_a_record_longer_than_the_snap_length_is_whole(tmp_path, form):
    records = [Record(raw(8234, 1)), Record(raw(8234, 2))]
    assert read(saved(tmp_path, form(records, snap=1500))) == whole(records)


def test_the_longer_record_headers_of_some_routers_are_passed_over(tmp_path):
    record = struct.pack("<4I8x", 5, 7, len(FRAME), len(FRAME)) + FRAME
    assert read(saved(tmp_path, pcap([], magic=0xA1B2CD34) + 2 * record)) == whole(
        [Record(FRAME, 5 * SECOND + 7000)] * 2
    )


def test_interfaces_and_sections_may_differ_in_every_way(tmp_path):
    made_up, in_1024ths = bytes(12) + FRAME[12:], option(9, b"\x8a", ">") + option(14, struct.pack(">q", -1), ">")
    first = section() + interface(snap=100) + interface(101, options=option(9, b"\x0c")) + interface(105)
    first += packet(Record(FRAME, 3)) + packet(Record(FRAME[14:], 5000), 1) + packet(Record(FRAME), 2)
    first += block(5, bytes(12)) + block(0xBAD, bytes(300_000))
    second = section(">") + interface(snap=20, options=in_1024ths, order=">") + packet(Record(FRAME, 2560), order=">")
    second += block(3, struct.pack(">I", len(FRAME)) + FRAME[:20], ">")
    second += block(2, struct.pack(">HH4I", 0, 9, 0, 4096, len(FRAME), len(FRAME)) + FRAME, ">")
    found, error, stats = outcome(saved(tmp_path, first + second))
    late = 1_500_000_000
    expected = [(FRAME, 3000), (made_up, 5), (FRAME, late), (FRAME[:20], late, len(FRAME)), (FRAME, 3 * SECOND)]
    assert (found, error, stats.nic_dropped) == (whole(Record(*one) for one in expected), "None", 1)


@pytest.mark.parametrize(
    ("of_interface", "of_packet"),
    [(option(13, b"\x04"), b""), (option(13, b"\x20"), b""), (b"", option(1, b"note") + option(2, b"\x80\0\0\0"))],
    ids=["bytes", "bits", "flags"],
)
def test_a_declared_checksum_is_left_out(tmp_path, of_interface, of_packet):
    contents = section() + interface(options=of_interface) + packet(Record(FRAME + b"FCS!", 1), options=of_packet)
    assert read(saved(tmp_path, contents)) == whole([Record(FRAME, 1000)])


@pytest.mark.parametrize("kind", PACKERS)
def test_each_receiver_unpacks_a_file_whatever_its_name_and_however_many_its_parts(tmp_path, kind):
    plain = pcapng(records := numbered(3000))
    path = saved(tmp_path, PACKERS[kind](plain[:1001]) + PACKERS[kind](plain[1001:]))
    with gpunetio.open("eth", source=path) as dev:
        unread, rx = dev.receiver(depth=64), dev.receiver(depth=64)
        assert (take(rx), rx.error) == (whole(records), None)
        unread.close()


@pytest.mark.parametrize("kind", PACKERS)
@pytest.mark.parametrize("fault", ["cut", "damaged"])
def test_a_bad_compressed_file_gives_every_packet_before_the_fault_and_says_where(tmp_path, kind, fault):
    chance = random.Random(0)
    records = [Record(udp(chance.randbytes(1000))) for _ in range(900)]
    sound, rest = PACKERS[kind](pcap(records[:700])), PACKERS[kind](pcap(records[700:])[24:])
    found, error, _ = outcome(saved(tmp_path, sound + (rest[:30] if fault == "cut" else rest[:10] + b"\xff" * 900)))
    assert found == whole(records[:700])
    assert f"after packet {len(found)}, at byte" in error
    assert ("is cut off" in error) == (fault == "cut")


def test_damage_in_the_middle_of_a_deflate_stream_costs_no_packet_before_it(tmp_path):
    records, packer = numbered(500), gzip.zlib.compressobj(wbits=31)
    sound = packer.compress(pcap(records) + b"\0") + packer.flush(gzip.zlib.Z_SYNC_FLUSH)
    found, error, _ = outcome(saved(tmp_path, sound + b"\xff" * 99))
    assert found == whole(records)
    assert "invalid block type" in error


@pytest.mark.parametrize("pack", [bytes, gzip.compress, zstd.compress])
def test_a_pipe_is_read_as_its_bytes_trickle_in(tmp_path, pack):
    os.mkfifo(path := tmp_path / "pipe")
    contents = pack(pcapng(records := numbered(40)))

    def write():
        with path.open("wb", buffering=0) as pipe:
            for at in range(0, len(contents), 3):
                pipe.write(contents[at : at + 3])

    with gpunetio.open("eth", source=path) as dev:
        rx = dev.receiver()
        with pytest.raises(gpunetio.UsageError, match="only one receiver"):
            dev.receiver()
        (writer := threading.Thread(target=write)).start()
        assert (take(rx), rx.error) == (whole(records), None)
    writer.join()


def test_closing_does_not_wait_for_a_silent_pipe(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    before = threading.active_count()
    with gpunetio.open("eth", source=path) as dev:
        assert dev.receiver().stats().waiting == 0
    assert not [thread for thread in threading.enumerate() if thread.name == "gpunetio-capture"]
    assert threading.active_count() <= before


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "mergecap -w out one two",
        "mergecap -a -I none -w out one two",
        "editcap -F modpcap one out",
        "editcap -F pcapng -s 50 -t -0.5 one out",
        "editcap -F pcapng -a 2:note --capture-comment words one out",
    ],
)
def test_tshark_sees_the_same_in_what_its_tools_make(missing_tool, tmp_path, command):
    if not shutil.which("tshark"):
        missing_tool("tshark is missing: apt install tshark")
    saved(tmp_path, pcap(numbered(30, gap=7000), snap=1500), "one")
    saved(tmp_path, pcapng([Record(udp(bytes([n]))[14:], EPOCH + 9001 * n) for n in range(9)], link=101), "two")
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    fields = ["-T", "fields", "-e", "frame.time_epoch", "-e", "udp.payload"]
    shown = subprocess.run(["tshark", "-r", "out", *fields], cwd=tmp_path, check=True, capture_output=True, text=True)
    ours = [f"{one.time // SECOND}.{one.time % SECOND:09}\t{one.frame[42:].hex()}" for one in read(tmp_path / "out")]
    assert ours == shown.stdout.splitlines()
    assert len(ours) >= 30
