"""The eth examples, with arguments and on input from here. test_examples.py runs each with none."""

import hashlib
import re
import runpy
import signal
import socket
import struct
import subprocess
import sys
import threading
from pathlib import Path

import numpy
import pytest

import gpunetio.eth

EXAMPLES = Path(__file__).parents[2] / "docs/examples"


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_example(name, *arguments):
        runpy.run_path(str(EXAMPLES / name))["main"](list(map(str, arguments)))
        return capsys.readouterr().out

    return run_example


@pytest.fixture
def peer():
    with socket.socket(type=socket.SOCK_DGRAM) as bound:
        bound.settimeout(60)
        bound.bind(("127.0.0.1", 0))
        yield bound


def free_port():
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def payload(number, bits=8):
    """64 samples of noise and a tone, an eighth of the rate below the centre."""
    tone = 0.7 * numpy.exp(-2j * numpy.pi * numpy.arange(64) / 8)
    values = (tone.view(float) + numpy.random.default_rng(number).uniform(-0.2, 0.2, 128)) * 2 ** (bits - 1)
    return int("".join(f"{int(value) % 2**bits:0{bits}b}" for value in values), 2).to_bytes(16 * bits)


def data(number, bits=8, stream=7):
    """Odd ones have a class id and timestamps, and every third a trailer."""
    flags = (0x08E00000 if number % 2 else 0) | (number % 3 == 0) << 26
    body = stream.to_bytes(4) + bytes(20 * (number % 2)) + payload(number, bits) + b"tail" * (number % 3 == 0)
    return (1 << 28 | flags | number % 16 << 16 | 1 + len(body) // 4).to_bytes(4) + body


def context(bits=8, kind=0xA0):
    """Bandwidth and gain come before the rate of 2 MS/s, and a state word before the format."""
    present = 1 << 31 | 1 << 29 | 1 << 23 | 1 << 21 | 1 << 16 | 1 << 15
    return struct.pack("!3IQIQIII", 4 << 28 | 11, 7, present, 1, 2, 2_000_000 << 20, 3, kind << 24 | (bits - 1) * 65, 0)


def capture(packets):
    with open("stream.pcap", "wb") as file:
        file.write(struct.pack("<IHH8xII", 0xA1B2C3D4, 2, 4, 65535, 1))
        for packet in packets:
            frame = struct.pack("!12x3H4xBB10x4H", 0x800, 0x4500, 28 + len(packet), 1, 17, 1, 4991, 8 + len(packet), 0)
            file.write(struct.pack("<4I", 0, 0, *[len(frame + packet)] * 2) + frame + packet)
    return "stream.pcap"


def digest(numbers, bits=8):
    return hashlib.sha256(b"".join(payload(number, bits) for number in numbers)).hexdigest()


def test_vita_puts_packets_in_order_and_counts_the_rest(run):
    output = run("vita49.py", capture([*map(data, [14, 16, 15, 15, 17, *range(24, 48)]), context()]))
    assert digest([*range(14, 18), *range(24, 48)]) in output
    assert re.search(r"placed=28, late=0, repeated=1, .* lost=20", output)


@pytest.mark.parametrize("bits", [8, 12])
def test_vita_takes_its_format_from_the_context_and_leaves_out_what_is_not_its_own(run, bits):
    others = [data(5, bits)[:-8], b"", data(5, bits, stream=8)]
    packets = [context(bits), data(0, bits), *others, *(data(number, bits) for number in range(1, 30))]
    output = run("vita49.py", capture(packets), "--packets", 20)
    assert "Stopped at --packets 20" in output
    assert "malformed=2, ignored=2" in output
    assert digest(range(20), bits) in output
    assert f"{bits}-bit samples at 2 MS/s; the peak is at -250 kHz" in output


@pytest.mark.parametrize(
    ("packets", "words"),
    [([], "No VITA 49 data"), ([data(0)], "No context packet"), ([data(0), context(kind=0x80)], "0x800001c7")],
    ids=["no data", "no context", "real samples"],
)
def test_vita_says_why_it_has_no_spectrum(run, packets, words):
    with pytest.raises(SystemExit, match=words):
        run("vita49.py", capture(packets), "--packets", 1)


def test_vita_listens_on_a_url_until_it_falls_silent(run, peer, monkeypatch):
    port, make_receiver = free_port(), gpunetio.eth.Device.receiver

    def listen_then_send(*arguments, **keywords):
        receiver = make_receiver(*arguments, **keywords)
        for packet in context(), data(14), data(15), data(17), data(16):
            peer.sendto(packet, ("127.0.0.1", port))
        return receiver

    monkeypatch.setattr(gpunetio.eth.Device, "receiver", listen_then_send)
    assert digest([15, 16, 17]) in run("vita49.py", f"udp://127.0.0.1:{port}", "--silence", 1)


@pytest.mark.slow
def test_vita_plots(run, missing_tool):
    try:
        import matplotlib.image
    except ImportError:
        missing_tool("Install matplotlib.")
    run("vita49.py", "--plot", "tone.png")
    picture = matplotlib.image.imread("tone.png")
    _, columns = (picture[..., 2] - picture[..., 0] > 0.2).nonzero()  # the blue line's pixels, from the top down
    assert (columns[0] - columns.min()) / numpy.ptp(columns) == pytest.approx(0.5 + 1 / 8, abs=0.01)


def test_fronthaul_frames_have_their_times_and_numbers(run):
    start = int(re.search(r"from (\d+) ns", run("fronthaul.py", "--sink", "out.pcap", "--slots", 21, "--vlan", 7))[1])
    records = list(struct.iter_unpack("<II8x12x4s2s4s4s4s1156x", Path("out.pcap").read_bytes()[24:]))
    assert len(records) == 21 * 14
    for number, (seconds, nanoseconds, *fields) in enumerate(records):
        slot, symbol = divmod(number, 14)
        assert seconds * 10**9 + nanoseconds == start + 500_000 * slot + 500_000 * symbol // 14
        timing = f"90{slot // 20:02x}{slot // 2 % 10:x}0{slot % 2 * 64 + symbol:02x}"
        assert [field.hex() for field in fields] == [
            "81000007",
            "aefe",
            "1000048c",
            f"0000{number % 256:02x}80",
            timing,
        ]


def test_fronthaul_sends_live_and_reports_late_symbols(run, peer):
    output = run("fronthaul.py", "--to", f"udp://127.0.0.1:{peer.getsockname()[1]}", "--slots", 2)
    assert re.search(r"28 symbols sent through udp.*\n\d+ left more than", output)
    assert [peer.recv(2000)[6] for _ in range(28)] == list(range(28))


def test_the_echo_server_ends_cleanly_on_ctrl_c(peer):
    port = free_port()
    command = [sys.executable, EXAMPLES / "udp_echo.py", f"udp://127.0.0.1:{port}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        watchdog = threading.Timer(120, server.kill)
        watchdog.start()
        try:
            assert "Echoing" in server.stdout.readline()
            peer.sendto(b"hello", ("127.0.0.1", port))
            assert peer.recvfrom(100) == (b"hello", ("127.0.0.1", port))
            server.send_signal(signal.SIGINT)
            assert "sent=1," in server.stdout.read()
            assert server.wait() == 0
        finally:
            watchdog.cancel()
            server.kill()
