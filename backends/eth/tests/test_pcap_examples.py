"""The VITA 49 example, on captures that are not as it would like."""

import runpy
import signal
import socket
from pathlib import Path

import pytest

import gpunetio.eth

from .pcap_support import pcap, read, saved

EXAMPLE = Path(__file__).parents[3] / "docs/examples/vita49.py"
PEAK = "the peak is at +125 kHz"


@pytest.fixture(scope="module")
def vita():
    return runpy.run_path(str(EXAMPLE))


@pytest.fixture
def tone(vita, tmp_path):
    return read(vita["write_tone"](tmp_path / "tone.pcap"))[:11]  # the context, and then data


def test_a_cut_capture_gives_a_spectrum_and_says_where_it_ends(vita, tone, tmp_path, capsys):
    vita["main"]([str(saved(tmp_path, pcap(tone)[:-5])), "--packets", "20"])
    printed, errors = capsys.readouterr()
    assert "9 data packets" in printed
    assert PEAK in printed
    assert "cut off after packet 10" in errors


def test_a_short_snap_length_is_named(vita, tone, tmp_path):
    snapped = [record._replace(frame=record.frame[:96]) for record in tone]
    with pytest.raises(SystemExit, match="10 packets were cut short, as by a snap length"):
        vita["main"]([str(saved(tmp_path, snapped)), "--packets", "20"])


def test_ctrl_c_gives_the_spectrum_of_what_has_come(vita, tone, capsys, monkeypatch):
    handler = signal.getsignal(signal.SIGINT)
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.bind(("127.0.0.1", 0))
        address = probe.getsockname()
    make_receiver, make_assembler = gpunetio.eth.Device.receiver, gpunetio.eth.Assembler

    def listen_then_send(*arguments, **keywords):
        receiver = make_receiver(*arguments, **keywords)
        with socket.socket(type=socket.SOCK_DGRAM) as peer:
            for record in tone:
                peer.sendto(record.frame[42:], address)
        return receiver

    def interrupt_then_assemble(*arguments, **keywords):
        signal.raise_signal(signal.SIGINT)
        return make_assembler(*arguments, **keywords)

    monkeypatch.setattr(gpunetio.eth.Device, "receiver", listen_then_send)
    monkeypatch.setattr(gpunetio.eth, "Assembler", interrupt_then_assemble)
    vita["main"]([f"udp://127.0.0.1:{address[1]}", "--packets", "20", "--silence", "60"])
    assert PEAK in capsys.readouterr().out
    assert signal.getsignal(signal.SIGINT) is handler
