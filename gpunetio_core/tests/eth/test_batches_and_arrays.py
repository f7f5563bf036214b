"""rx.batches() and tx.send_array() at their edges. The conformance suite runs both on each driver."""

import random

import numpy
import pytest
from gpunetio_core.tests.eth.streams import capture, on_host

import gpunetio
from gpunetio import UsageError, eth
from gpunetio.eth import _sending

FLOW = eth.Flow("10.0.0.1:1", "10.0.0.2:2")


def payloads_in(batches):
    rows = (zip(on_host(batch.payloads), on_host(batch.sizes), strict=True) for batch in batches)
    return [row[:size].tobytes() for batch in rows for row, size in batch]


def written(path):
    with gpunetio.open("eth", source=path) as dev:
        batches = list(dev.receiver().batches())
        return payloads_in(batches), [time for batch in batches for time in batch.times.tolist()]


@pytest.mark.parametrize("packets", [1, 100, 4096])
def test_batches_that_are_kept_hold_payloads_of_any_size(tmp_path, packets):
    chance = random.Random(packets)
    sent = [chance.randbytes(chance.choice([0, 1, 17, 1472, 8192, 8192, 65507])) for _ in range(min(9 * packets, 900))]
    with gpunetio.open("eth", source=capture(tmp_path, sent)) as dev:
        batches = list(dev.receiver().batches(packets))
        assert payloads_in(batches) == sent
        assert [time for batch in batches for time in batch.times.tolist()] == [
            10**9 + 1000 * n for n in range(len(sent))
        ]


def test_a_frame_that_is_no_datagram_gives_what_follows_its_tags(tmp_path):
    frames = [bytes(12) + b"\x81\0\0\5\xae\xfe" + b"eCPRI", bytes(12) + b"\x88\xf7" + b"PTP", b"runt"]
    with gpunetio.open("eth", source=capture(tmp_path, frames, bytes)) as dev:
        assert payloads_in(dev.receiver().batches()) == [b"eCPRI", b"PTP", b""]


def test_leaving_a_loop_loses_nothing_and_a_cut_file_raises_last(tmp_path):
    path = capture(tmp_path, sent := [bytes([n]) for n in range(11)])
    path.write_bytes(path.read_bytes()[:-1])
    with gpunetio.open("eth", source=path) as dev:
        rx = dev.receiver()
        first, rest = next(rx.batches(4)), rx.batches(8)
        assert payloads_in([first, next(rest)]) == sent[:10]
        with pytest.raises(gpunetio.QueueError, match="cut off after packet 10"):
            next(rest)


def test_arrays_follow_each_other_at_one_pace_and_a_host_array_may_be_reused_at_once(tmp_path):
    array = numpy.zeros((300, 25), "float32")
    with gpunetio.open("eth", sink=tmp_path / "out.pcap") as dev:
        tx = dev.sender()
        for fill in range(3):
            array[...] = fill
            launch = tx.send_array(FLOW, array, 100, b"head", rate=100, stream=dev.stream())
        launch.wait()
    payloads, times = written(tmp_path / "out.pcap")
    assert payloads == [b"head" + numpy.full(25, n // 300, "float32").tobytes() for n in range(900)]
    assert set(numpy.diff(times)) == {10**9}


@pytest.mark.parametrize("named", [False, True])
def test_an_array_is_sent_as_the_kernel_before_it_leaves_it(tmp_path, named):
    source = """extern "C" __global__ void fill(unsigned char* bytes) {
        for (int nap = 0; nap < 100; ++nap) __nanosleep(1000000);
        bytes[threadIdx.x] = 7;
    }"""
    with gpunetio.open("eth", sink=tmp_path / "out.pcap") as dev:
        dev.preload()
        tx, array, stream = dev.sender(), dev.xp.zeros(64, "uint8"), dev.stream() if named else None
        gpunetio.compile(source, dev).fill(1, 64, (array,), stream=stream)
        tx.send_array(FLOW, array, 64, stream=stream).wait()
    assert written(tmp_path / "out.pcap")[0] == [b"\7" * 64]


def test_a_loop_that_outruns_the_sender_is_held_back(monkeypatch):
    monkeypatch.setattr(_sending, "COPIED_BYTES", 1000)
    with gpunetio.open("eth", source="udp://127.0.0.1:9") as dev:
        tx, launches = dev.sender(), []
        for _ in range(8):
            launches.append(tx.send_array(eth.Flow("127.0.0.1:1", "127.0.0.1:9"), bytes(1000), 100, rate=5e4))
            assert sum(not launch.done() for launch in launches) <= 2
        launches[-1].wait()


def test_closing_lets_an_array_leave_or_says_that_it_did_not(tmp_path):
    with gpunetio.open("eth", sink=tmp_path / "out.pcap") as dev:
        tx = dev.sender()
        tx.send_array(FLOW, b"").wait()
        tx.send_array(FLOW, bytes(5000), 10)
    assert written(tmp_path / "out.pcap")[0] == [bytes(10)] * 500
    dev = gpunetio.open("eth", source="udp://127.0.0.1:9")
    dev.sender().send_array(FLOW, bytes(100), 50, rate=1)
    with pytest.raises(gpunetio.QueueError, match="frames of an array unsent"):
        dev.close()


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"flow": eth.Flow()}, UsageError, "flow must have addresses"),
        ({"array": [1, 2]}, TypeError, "array must be"),
        ({"array": numpy.zeros((9, 9))[:, 0]}, UsageError, "contiguous"),
        ({"payload_bytes": 0}, UsageError, "payload_bytes must be"),
        ({"payload_bytes": 1473}, UsageError, "leaves 1,472"),
        ({"headers": numpy.zeros((3, 8))}, UsageError, "makes 4 packets"),
        ({"rate": 0}, UsageError, "rate must be"),
        ({"rate": "1G"}, UsageError, "rate must be"),
    ],
)
def test_a_bad_array_call_sends_nothing(tmp_path, options, error, words):
    with gpunetio.open("eth", sink=tmp_path / "out.pcap") as dev:
        tx = dev.sender(mtu=1500)
        with pytest.raises(error, match=words):
            tx.send_array(**{"flow": FLOW, "array": bytes(4000), "payload_bytes": 1000} | options)
        assert tx.stats().sent == 0
