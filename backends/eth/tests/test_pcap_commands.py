"""gpunetio capture and gpunetio replay."""

import contextlib
import os
import pty
import select
import shutil
import signal
import socket
import subprocess
import sys
import time

import pytest

import gpunetio
from gpunetio.cli._main import main
from gpunetio_eth.commands import transfer

from .pcap_support import EPOCH, SECOND, Record, numbered, pcap, pcapng, raw, records_in, saved, udp, whole

PROGRAM = [sys.executable, "-c", "import sys; from gpunetio.cli._main import main; sys.exit(main())"]
PATIENCE = 60
MS = 10**6


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.pcap"


@pytest.fixture
def run(capsys):
    def command(*arguments, status=0):
        try:
            found = main([*map(str, arguments)])
        except SystemExit as refusal:
            found = refusal.code
        printed = "".join(capsys.readouterr())
        assert found == status, printed
        return printed

    return command


@pytest.fixture
def start():
    with contextlib.ExitStack() as started:

        def command(*arguments, under=(), **more):
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            process = started.enter_context(subprocess.Popen([*under, *PROGRAM, *map(str, arguments)], **pipes | more))
            started.callback(process.kill)
            return process

        yield command


@pytest.fixture
def listener():
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as made:
        made.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
        made.bind(("127.0.0.1", 0))
        made.settimeout(PATIENCE)
        yield made


def url(listener):
    return f"udp://127.0.0.1:{listener.getsockname()[1]}"


def waiting(listener):
    payloads = []
    while select.select([listener], [], [], 0.05)[0]:
        payloads.append(listener.recv(1 << 16))
    return payloads


def await_size(path, nbytes):
    deadline = time.monotonic() + PATIENCE
    while path.stat().st_size < nbytes:
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("command", [("capture", "-o"), ("replay",)])
def test_a_file_is_copied_in_order_with_times_and_wire_sizes(run, tmp_path, out, command):
    records = [*numbered(2000), Record(raw(96), 5, 1514), Record(raw(262144)), Record(raw(14))]
    printed = run(command[0], saved(tmp_path, [Record(raw(13)), *records]), *command[1:], out, status=1)
    assert records_in(out) == whole(records)
    assert f"2,003 packets ({sum(len(record.frame) for record in records):,} bytes)" in printed
    assert "Skipped   1 shorter than an Ethernet header" in printed


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        (["--count", 1], slice(1)),
        (["--count", 333], slice(333)),
        (["--count", 10**6], slice(None)),
        (["--udp-port", 2, "--count", 3], slice(1, 12, 4)),
        (["--udp-port", 1, "--udp-port", "3-9,4991"], slice(0, None, 2)),
        (["--source", "127.0.0.0/8", "--mac", "02-00-00-00-00-02", "--vlan", "6-7"], slice(1, None, 4)),
        (["--duration", "0.001ms"], slice(None)),
        (["--vlan", 7], slice(1, None, 4)),
        (["--group", "239.1.2.3"], slice(2, None, 4)),
        (["--ethertype", "0x88b5"], slice(3, None, 4)),
    ],
)
def test_capture_keeps_what_its_flags_say(run, tmp_path, out, flags, kept):
    frames = [udp(port=1), udp(port=2, vlan=7), udp(to="239.1.2.3"), raw(60)] * 200
    records = [Record(frame, EPOCH + n) for n, frame in enumerate(frames)]
    run("capture", saved(tmp_path, records), "-o", out, *flags)
    assert records_in(out) == whole(records[kept])


def test_capture_counts_what_is_over_its_mtu(run, tmp_path, out):
    printed = run("capture", saved(tmp_path, [Record(raw(2000)), Record(raw(60))]), "-o", out, "--mtu", 1500, status=1)
    assert "Dropped   1 longer than the mtu of 1500" in printed
    assert records_in(out) == whole([Record(raw(60))])


def test_a_cut_source_is_used_to_its_last_whole_packet(run, tmp_path, out, listener):
    source, records = saved(tmp_path, pcap(numbered(41))[:-9]), whole(numbered(40))
    words = f"cut off after packet 40: it ends at byte {source.stat().st_size}"
    assert words in run("capture", source, "-o", out, status=1)
    assert records_in(out) == records
    assert words not in run("capture", source, "-o", out, "--count", 40)
    assert words in run("replay", source, url(listener), status=1)
    assert waiting(listener) == [record.frame[42:] for record in records]


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("capture out.pcap -o ./out.pcap", 2, "is the source itself"),
        ("replay out.pcap out.pcap", 2, "is the source itself"),
        ("capture absent.pcap -o out.pcap", 1, "gpunetio: There is no file"),
        ("replay absent out.pcap", 1, "gpunetio: There is no file"),
        ("capture absent0 -o out.pcap", 1, "no interface or file named"),
        ("replay in.pcap absent0", 1, "no interface or file named"),
        ("capture udp://127.0.0.1:99999 -o out.pcap", 2, "is no URL"),
        ("capture {url} -o out.pcap", 1, "in use"),
        ("capture in.pcap -o out.pcap --udp-port 70000", 2, "udp_port must be"),
        ("capture in.pcap -o out.pcap --count 0", 2, "1 or more"),
        ("capture in.pcap -o out.pcap --vlan seven", 2, "no whole number"),
        ("capture in.pcap -o out.pcap --ethertype 8847", 2, "should be in hex"),
        ("capture damaged.pcap -o out.pcap", 1, "before its first packet"),
        ("capture in.pcap -o new/", 2, "names a directory"),
        ("capture in.pcap -o lo", 2, "names an interface"),
        ("replay in.pcap out.pcap", 2, "replaces no file"),
        ("replay in.pcap radio.invalid", 2, "udp://radio.invalid for a host"),
        ("capture in.pcap -o out.pcap -o other.pcap", 2, "given twice"),
        ("capture in.pcap -o out.pcap --udp-port 9-7", 2, "runs backwards"),
        ("capture in.pcap -o out.pcap --source 10.0.0.1/24", 2, "last bits must be 0"),
        ("capture in.pcap -o out.pcap --duration 5parsecs", 2, "no time"),
        ("capture in.pcap -o out.pcap --keep 3", 2, "that rotates"),
        ("capture in.pcap -o out.pcap.lz4", 2, "End its name in .gz"),
        ("capture lo -o out.pcap", 2, "--everything"),
        ("replay in.pcap {url} --rate fast", 2, "no rate"),
        ("replay in.pcap {url} --rate 2x --flat-out", 2, "not allowed with"),
        ("replay in.pcap new.pcap --loop", 2, "for a live target"),
        ("capture in.pcap -o {url}", 2, "gpunetio replay"),
        ("capture in.pcap -o /dev/full", 1, "No space left"),
        ("replay {url} out.pcap", 2, "The file comes first"),
    ],
)
def test_a_refusal_leaves_the_output_as_it_was(run, tmp_path, out, listener, monkeypatch, line, status, words):
    monkeypatch.chdir(saved(tmp_path, numbered(1)).parent)
    saved(tmp_path, pcap([]) + b"\x7f" * 99, "damaged.pcap")
    out.write_bytes(pcap(numbered(2)))
    before = set(tmp_path.iterdir())
    assert words in run(*line.format(url=url(listener)).split(), status=status)
    assert out.read_bytes() == pcap(numbered(2))
    assert set(tmp_path.iterdir()) == before


@pytest.mark.parametrize("flags", [[], ["--flat-out"]])
def test_replay_sends_whole_datagrams_to_the_url_and_nowhere_else(run, tmp_path, listener, flags):
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as bystander:
        bystander.bind(("127.0.0.1", 0))
        port, payloads = bystander.getsockname()[1], [b"", b"one", bytes(65507), b"two"]
        unfit = [raw(60), udp(b"first", fragment=0x2000), udp(b"later", fragment=9), udp(bytes(99))[:60], raw(3)]
        records = [Record(frame, wire=141) for frame in unfit] + [Record(udp(data, port, vlan=5)) for data in payloads]
        printed = run("replay", saved(tmp_path, records), url(listener), *flags, status=1)
        assert (waiting(listener), waiting(bystander)) == (payloads, [])
    assert "Skipped   1 shorter than an Ethernet header, 2 with no whole UDP datagram" in printed
    assert "Dropped   2 that are fragments of incomplete datagrams" in printed
    assert ("Late" in printed) == (not flags)


def test_replay_to_a_url_with_no_port_keeps_each_datagrams_own(run, tmp_path, listener):
    records = [Record(udp(b"nowhere", 0)), Record(udp(b"here", listener.getsockname()[1], to="127.0.0.9"))]
    assert "Skipped   1 with no" in run("replay", saved(tmp_path, records), "udp://127.0.0.1", status=1)
    assert waiting(listener) == [b"here"]


def test_replay_keeps_gaps_longer_than_the_timeout_and_goes_on_after_time_goes_back(
    run, tmp_path, listener, monkeypatch
):
    monkeypatch.setenv("GPUNETIO_TIMEOUT", "0.5")
    in_file = [0, 700 * MS, 695 * MS, 720 * MS, -86400 * SECOND, -86400 * SECOND + 100 * MS]
    due = [0, 700 * MS, 700 * MS, 720 * MS, 720 * MS, 820 * MS]
    source = saved(tmp_path, [Record(udp(bytes([n])), EPOCH + at) for n, at in enumerate(in_file)])
    so_timestampns = 35
    listener.setsockopt(socket.SOL_SOCKET, so_timestampns, 1)
    before = time.time_ns()
    run("replay", source, url(listener))
    for n, not_before in enumerate(due):
        payload, [(_, _, stamp)], _, _ = listener.recvmsg(9, 64)
        seconds, nanoseconds = memoryview(stamp).cast("q")
        assert payload == bytes([n])
        assert seconds * SECOND + nanoseconds >= before + not_before


def test_ctrl_c_leaves_a_whole_copy_of_a_file_and_does_not_call_it_success(run, tmp_path, out, monkeypatch):
    watch, records = transfer.watch, whole(numbered(3000))

    def interrupt_then_watch(*arguments):
        signal.raise_signal(signal.SIGINT)
        watch(*arguments)

    monkeypatch.setattr(transfer, "watch", interrupt_then_watch)
    printed = run("capture", saved(tmp_path, records), "-o", out, "--depth", 64, status=130)
    found = records_in(out)
    assert found == records[: len(found)]
    assert f"Wrote     {len(found):,} packet" in printed


def test_flat_out_does_not_wait(run, tmp_path, listener):
    run("replay", saved(tmp_path, numbered(50, gap=3600 * SECOND)), url(listener), "--flat-out")
    assert waiting(listener) == [record.frame[42:] for record in numbered(50)]


def test_no_command_pays_for_these_until_it_runs():
    code = "import sys; from gpunetio.cli._main import build_parser; build_parser(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "gpunetio_eth.commands" in loaded
    assert not {"gpunetio_eth._native", "gpunetio_eth.commands.transfer"} & set(loaded)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_capture_outlasts_silence_and_a_signal_leaves_every_packet(run, start, tmp_path, out, listener, number):
    place, records = url(listener), numbered(150, gap=MS // 10)
    listener.close()
    capture = start("capture", place, "-o", out, env=os.environ | {"GPUNETIO_TIMEOUT": "0.5"})
    assert "Capturing" in capture.stderr.readline()
    time.sleep(0.6)
    run("replay", saved(tmp_path, records), place)
    await_size(out, len(pcap(records)))
    capture.send_signal(number)
    printed, _ = capture.communicate(timeout=PATIENCE)
    assert (capture.returncode, "Wrote     150 packets" in printed) == (0, True)
    assert [record.frame[42:] for record in records_in(out)] == [record.frame[42:] for record in records]


@pytest.mark.slow
def test_capture_under_nohup_outlasts_a_hang_up(run, start, tmp_path, out, listener):
    place, records = url(listener), numbered(150, gap=MS // 10)
    listener.close()
    capture = start("capture", place, "-o", out, "--count", len(records), under=["nohup"], stdin=subprocess.DEVNULL)
    assert "Capturing" in capture.stderr.readline()
    capture.send_signal(signal.SIGHUP)
    with pytest.raises(subprocess.TimeoutExpired):
        capture.wait(0.5)
    run("replay", saved(tmp_path, records), place)
    assert capture.wait(PATIENCE) == 0
    assert len(records_in(out)) == len(records)


@pytest.mark.slow
def test_replay_shows_progress_on_a_terminal_and_ctrl_c_ends_a_long_gap(start, tmp_path, listener):
    ours, theirs = pty.openpty()
    source, shown = saved(tmp_path, numbered(2, gap=3600 * SECOND)), b""
    with open(ours, "rb", buffering=0) as terminal, open(theirs, "wb") as errors:
        replay = start("replay", source, url(listener), stderr=errors, env=os.environ | {"TERM": "xterm"})
        while b"Replaying: 1 packet" not in shown or b"50%" not in shown:
            assert select.select([terminal], [], [], PATIENCE)[0], shown
            shown += terminal.read(4096)
        replay.send_signal(signal.SIGINT)
        printed, _ = replay.communicate(timeout=PATIENCE)
    assert (replay.returncode, "Sent      1 packet " in printed) == (130, True)


@pytest.mark.slow
def test_what_is_replayed_on_an_interface_is_captured_at_its_far_end(network, missing_tool, run, start, tmp_path, out):
    try:
        gpunetio.open("eth", source="far").close()
    except gpunetio.Unavailable as error:
        missing_tool(str(error))
    records = [*numbered(200, gap=MS // 10), Record(raw(1514)), Record(udp(bytes(1472), vlan=3))]
    capture = start("capture", "far", "-o", out, "--count", len(records), "--everything")
    assert "Capturing" in capture.stderr.readline()
    assert "1 too long for the target" in run(
        "replay", saved(tmp_path, [Record(raw(1515)), *records]), "near", status=1
    )
    assert capture.wait(PATIENCE) == 0
    assert [record.frame for record in records_in(out)] == [record.frame for record in records]


@pytest.mark.slow
@pytest.mark.parametrize(
    "reader",
    [
        "tshark -n -x -P -t e -r -",
        "tcpdump -n -e -xx -tt --time-stamp-precision=nano -r -",
    ],
    ids=["tshark", "tcpdump"],
)
def test_other_programs_see_the_same_bytes_and_times(missing_tool, run, tmp_path, out, reader):
    program, *flags = reader.split()
    if not (found := shutil.which(program) or shutil.which(program, path="/usr/sbin")):
        missing_tool(f"{program} is missing: apt install {program}")

    def shown(path):
        return subprocess.run([found, *flags], input=path.read_bytes(), capture_output=True, check=True).stdout.decode()

    records, copies = [*numbered(30), Record(raw(96), EPOCH + 123456789, 1514), Record(raw(9014, 7))], set()
    for contents in pcap(records), pcap(records, order=">"), pcapng(records), pcapng(records, order=">"):
        run("capture", source := saved(tmp_path, contents), "-o", out)
        copies.add(out.read_bytes())
    assert len(copies) == 1
    ours = shown(out)
    assert ours == shown(source)
    assert "1700000000.123456789" in ours
