"""The commands' limits, outputs, loops and rates."""

import gzip
import os
import socket
import subprocess
import threading
import time
from argparse import ArgumentTypeError

import pytest

from gpunetio_eth.commands import values
from gpunetio_eth.commands.values import Rate
from gpunetio_eth.pcap.compression import zstd

from .pcap_support import (
    EPOCH,
    SECOND,
    Record,
    fragments,
    numbered,
    pcap,
    pcapng,
    raw,
    read,
    records_in,
    saved,
    udp,
    whole,
)
from .test_pcap_commands import MS, PROGRAM, listener, out, run, url, waiting  # noqa: F401

# ruff: noqa: F811


@pytest.mark.parametrize(
    ("name", "form", "unpack"),
    [("a.PCAPNG", pcapng, bytes), ("a.pcap.gz", pcap, gzip.decompress), ("a.pcapng.zst", pcapng, zstd.decompress)],
)
def test_the_outputs_name_gives_its_format(run, tmp_path, name, form, unpack):
    records = [*numbered(9000), Record(raw(97), EPOCH, 1514)]
    run("capture", saved(tmp_path, records), "-o", tmp_path / name)
    assert unpack((tmp_path / name).read_bytes()) == form(records)


def test_a_full_disk_under_a_compressor_fails_the_command(run, tmp_path):
    (tmp_path / "full.pcap.gz").symlink_to("/dev/full")
    assert "No space left" in run("capture", saved(tmp_path, numbered(3)), "-o", tmp_path / "full.pcap.gz", status=1)


@pytest.mark.slow
def test_capture_goes_from_standard_input_to_standard_output():
    contents = pcap(numbered(20000))
    done = subprocess.run([*PROGRAM, "capture", "-", "-o", "-"], input=gzip.compress(contents), capture_output=True)
    assert (done.returncode, done.stdout == contents, b"20,000 packets" in done.stderr) == (0, True, True)


@pytest.mark.slow
def test_junk_on_standard_input_leaves_the_output_alone(out):
    out.write_text("precious")
    done = subprocess.run([*PROGRAM, "capture", "-", "-o", out], input=b"no capture", capture_output=True)
    assert (done.returncode, b"not a capture" in done.stderr, out.read_text()) == (1, True, "precious")


def test_a_pipe_whose_reader_leaves_fails_the_command(run, tmp_path, out):
    os.mkfifo(out)
    (reader := threading.Thread(target=lambda: out.open("rb").close())).start()
    assert "Broken pipe" in run("capture", saved(tmp_path, numbered(20000)), "-o", out, status=1)
    reader.join()


def test_a_duration_goes_by_a_files_own_times(run, tmp_path, out):
    run("capture", saved(tmp_path, records := numbered(50, gap=SECOND)), "-o", out, "--duration", "0.5m")
    assert records_in(out) == whole(records[:30])


def test_a_duration_ends_a_silent_capture(run, out, listener):
    place = url(listener)
    listener.close()
    assert "Wrote     0 packets" in run("capture", place, "-o", out, "--duration", "50ms")


def test_what_lies_beyond_the_count_was_not_asked_for(run, tmp_path, out):
    source = saved(tmp_path, [Record(raw(60)), Record(raw(2000))])
    assert "Wrote     1 packet " in run("capture", source, "-o", out, "--mtu", 1500, "--count", 1)


@pytest.mark.parametrize("suffix", [".pcap", ".pcapng.gz"])
@pytest.mark.parametrize(("flags", "each"), [(["--rotate-size", "1k"], 7), (["--rotate-time", 10], 10)])
def test_rotation_loses_nothing_and_each_file_stands_alone(run, tmp_path, suffix, flags, each):
    records = [Record(raw(120 if suffix == ".pcap" else 100, n), EPOCH + n * SECOND) for n in range(75)]
    arguments = "capture", saved(tmp_path, records), "-o", tmp_path / f"sky{suffix}", *flags
    run(*arguments)
    files = sorted(tmp_path.glob("sky*"))
    assert files[0].name == f"sky_00001{suffix}"
    assert [read(path) for path in files] == [whole(records[at : at + each]) for at in range(0, 75, each)]
    assert "two recordings would mix" in run(*arguments, status=1)


def test_rotation_keeps_only_the_newest_files_if_asked(run, tmp_path, out):
    run("capture", saved(tmp_path, records := numbered(9, gap=SECOND)), "-o", out, "--rotate-time", 2, "--keep", 2)
    assert [records_in(path) for path in sorted(tmp_path.glob("out*"))] == [whole(records[6:8]), whole(records[8:])]


def test_replay_reassembles_for_a_socket_and_capture_keeps_fragments(run, tmp_path, out, listener):
    parts = fragments(payload := os.urandom(8192), 7)
    source = saved(tmp_path, [*map(Record, [*parts, udp(b"other", 8), raw(60)])])
    run("replay", source, url(listener), "--udp-port", 7)
    assert waiting(listener) == [payload]
    run("capture", source, "-o", out, "--udp-port", 7)
    assert [record.frame for record in records_in(out)] == parts


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_loop_goes_on_in_time(run, tmp_path, out, pack):
    records = numbered(4, gap=MS)
    run("replay", saved(tmp_path, pack(pcap(records))), out, "--loop", 3)
    assert records_in(out) == whole(records[n % 4]._replace(time=EPOCH + n * MS) for n in range(12))


def test_an_endless_loop_over_nothing_ends(run, tmp_path, listener):
    assert "0 packets" in run("replay", saved(tmp_path, numbered(3)), url(listener), "--udp-port", 1, "--loop")


@pytest.mark.parametrize("rate", ["50pps", "40kbps", "5000", "180000x"])
def test_a_rate_replaces_the_files_gaps(run, tmp_path, listener, rate):
    source = saved(tmp_path, [Record(udp(bytes(58)), EPOCH + n * 3600 * SECOND) for n in range(5)])
    listener.setsockopt(socket.SOL_SOCKET, 35, 1)  # SO_TIMESTAMPNS
    before = time.time_ns()
    run("replay", source, url(listener), "--rate", rate)
    for n in range(5):
        seconds, nanoseconds = memoryview(listener.recvmsg(99, 64)[1][0][2]).cast("q")
        assert seconds * SECOND + nanoseconds >= before + n * 20 * MS


@pytest.mark.parametrize(
    ("read_value", "text", "value"),
    [
        (values.rate, "10Gbps", Rate(ns_per_byte=0.8)),
        (values.rate, " 1 Gbit/s", Rate(ns_per_byte=8)),
        (values.rate, "100MB/s", Rate(ns_per_byte=10)),
        (values.rate, "100Mb/s", Rate(ns_per_byte=80)),
        (values.rate, "1e6", Rate(ns_per_byte=1000)),
        (values.rate, "2kPPS", Rate(ns_per_packet=5e5)),
        (values.rate, "0.5X", Rate(file_gaps=2)),
        (values.size, "500m", 5 * 10**8),
        (values.size, "2 GiB", 2**31),
        (values.seconds, "1.5H", 5400),
        (values.numbers, "7, 0x10-17", [range(7, 8), range(16, 18)]),
    ],
)
def test_values_are_read_as_people_type_them(read_value, text, value):
    assert read_value(text) == value


@pytest.mark.parametrize("read_value", [values.rate, values.size, values.seconds])
@pytest.mark.parametrize("text", ["", "0", "-1", "nan", "1e999", "1,5", "5 lots", "1\n2"])
def test_what_is_no_quantity_is_refused(read_value, text):
    with pytest.raises(ArgumentTypeError, match="such as"):
        read_value(text)
