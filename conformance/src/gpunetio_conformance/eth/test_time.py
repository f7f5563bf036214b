"""One clock for packets, kernels and the host. Nothing here asks that anything be fast."""

import itertools
import time

import pytest

from gpunetio.eth import Device, SenderStats
from gpunetio_conformance.eth import captures
from gpunetio_conformance.eth.launches import How, Run, kernels, send, take, words
from gpunetio_conformance.eth.traffic import SMALL_RING, Feed, expect
from gpunetio_conformance.eth.wires import Wire
from gpunetio_conformance.link import SHORT, promptly

pytestmark = pytest.mark.guarantee(12)

MS = 1_000_000


def most_ahead(dev: Device) -> int:
    """The most by which the device's clock can be ahead of the one that stamps what the far end hears."""
    return min(-time.time_ns() + dev.now() for _ in range(10))


@pytest.mark.carries("file")
def test_a_packet_of_a_file_has_the_files_time(wire: Wire) -> None:
    feed = Feed(wire, wire.frames(100))
    rx, log = feed.receiver(depth=SMALL_RING), feed.log()
    take(rx, log).ends("closed")
    assert [packet.time for packet in log.packets()] == [captures.time_of(number) for number in range(100)]


@pytest.mark.carries("live")
def test_a_live_packet_has_a_time_on_the_devices_clock(wire: Wire) -> None:
    feed = Feed(wire, wire.frames(10))
    rx, log = feed.receiver(depth=SMALL_RING), feed.log()
    assert feed.dev.info.details["clock"]
    for number in range(10):
        before = feed.dev.now()
        feed.send(1)
        take(rx, log, block=1, quota=1).ends("ok")
        assert before <= log.packets()[number].time <= feed.dev.now()


@pytest.mark.requires("hw_timestamps")
def test_a_card_stamps_a_packet_when_it_arrives_and_not_when_it_is_taken(wire: Wire) -> None:
    feed = Feed(wire, wire.frames(10))
    rx, log, before = feed.receiver(depth=SMALL_RING), feed.log(), feed.dev.now()
    feed.finish()
    after = feed.dev.now()
    take(rx, log).ends("closed")
    times = [before, *(packet.time for packet in log.packets()), after]
    assert (len(times), times) == (12, sorted(times))


def test_a_kernel_reads_and_sleeps_on_the_devices_clock(wire: Wire) -> None:
    dev = wire.open(receives=False, sends=True)
    tx, readings, doze = dev.sender(SMALL_RING), words(dev, [0] * 80), kernels(dev).doze
    for _ in range(2):
        before = dev.now()
        Run(dev, doze, tx, 20 * MS, readings, block=40).ends()
        after = dev.now()
        for start, end in readings.read().reshape(-1, 2).tolist():
            assert before <= start <= end - 20 * MS <= after - 20 * MS


@pytest.mark.guarantee(2)
@pytest.mark.requires("timed_send")
@pytest.mark.carries("live")
@pytest.mark.parametrize("how", [How.buffer, How.bytes, How.in_turn], ids=lambda how: how.name)
def test_a_timed_frame_is_never_early_and_holds_back_those_behind_it(wire: Wire, how: How) -> None:
    dev = wire.open(receives=False, sends=True)
    tx, frames = dev.sender(SMALL_RING), wire.frames(100)
    assert dev.info.limits["send_precision_ns"] > 0
    send(tx, frames[:1], how).ends()  # the first launch is the slow one
    expect(wire, frames[:1])
    ahead, start = most_ahead(dev), dev.now() + 50 * MS
    # Every fifth has no time, and every seventh has one before its predecessor's.
    times = [0 if n % 5 == 4 else start + (n - 3 * (n % 7 == 6)) * MS // 2 for n in range(100)]
    send(tx, frames, how, times=times, first_turn=1, block=32 if how == How.in_turn else 1).ends()
    flushed, ahead = dev.now(), max(ahead, most_ahead(dev))
    margins = [
        heard.time + ahead - due
        for heard, due in zip(expect(wire, frames), itertools.accumulate(times, max), strict=True)
    ]
    assert min(margins) >= 0, f"Frame {margins.index(min(margins))} left {-min(margins)} ns early."
    assert flushed >= max(times), "flush() returned before the last frame's time."


@pytest.mark.requires("timed_send")
@pytest.mark.carries("live")
def test_a_time_in_the_past_is_sent_and_counted_late(wire: Wire) -> None:
    dev = wire.open(receives=False, sends=True)
    tx, frames, now = dev.sender(SMALL_RING), wire.frames(6), dev.now()
    send(tx, frames, times=[now - 100 * MS, 0, now - 6000 * MS, 0, 1, 0]).ends()
    assert tx.stats() == SenderStats(sent=6, late=3)
    expect(wire, frames)


@pytest.mark.guarantee(4, 7)
@pytest.mark.requires("timed_send")
@pytest.mark.carries("live")
def test_a_sender_that_keeps_time_beyond_the_deadline_does_not_fail(wire: Wire) -> None:
    """Its ring fills behind the first frame, and its flush waits for the last."""
    dev = wire.open(receives=False, sends=True, timeout=SHORT)
    tx, frames = dev.sender(SMALL_RING), wire.frames(100)
    kernels(dev)
    start, gap = dev.now(), int(2.5e9 * SHORT)
    send(tx, frames, times=[start + gap, *[0] * 98, start + 2 * gap]).ends()
    expect(wire, frames)


@pytest.mark.guarantee(4, 7)
@pytest.mark.requires("timed_send")
@pytest.mark.carries("live")
def test_a_reset_drops_a_frame_whose_time_is_beyond_the_deadline(wire: Wire) -> None:
    dev = wire.open(receives=False, sends=True)
    tx = dev.sender(SMALL_RING)
    run = send(tx, wire.frames(1), times=[dev.now() + 60_000 * MS]).await_mark()
    with promptly():
        tx.reset()
        run.fails("aborted")
    expect(wire, [])


@pytest.mark.carries("file")
def test_a_file_records_each_time_without_waiting_for_it(wire: Wire) -> None:
    dev = wire.open(receives=False, sends=True)
    tx, frames, before = dev.sender(SMALL_RING), wire.frames(3), dev.now()
    times = [before + 3_600_000 * MS, captures.EPOCH_NS, 0]
    send(tx, frames, times=times).ends()
    after = dev.now()
    future, past, untimed = (heard.time for heard in expect(wire, frames))
    assert [future, past] == times[:2]
    assert before <= untimed <= after
