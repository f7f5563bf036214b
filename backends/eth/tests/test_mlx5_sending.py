"""The mlx5 driver's senders, on the ConnectX double. Each helper runs in the double's process."""

import contextlib

import pytest

import gpunetio
from gpunetio.backend import QueueRequest
from gpunetio.eth import SenderStats
from gpunetio_eth.mlx5.rings import Rings
from gpunetio_eth.mlx5.verbs_queues import VerbsQueues
from gpunetio_verbs_open.verbs import library

from .mlx5_support import MTU, plain

MILLISECOND = 10**6


@pytest.fixture(params=["host-regular", "host-cpu", "card-regular", "card-cpu", "cyclic-regular"])
def way(request, card):
    """Each pair of who keeps time and who rings."""
    timing, doorbell = request.param.split("-")
    waits = timing != "host"
    card.machine(real_time=waits, wait_on_time=waits, refused_wait=3 if timing == "cyclic" else 0)
    return {"timing": "card" if waits else "host", "doorbell": doorbell}


def send_both_ways(end, frames):
    tx = end.dev.sender(64)
    for copied in (False, True):
        end.send(tx, frames, copied=copied)
    return end.hear(2 * sum(map(bool, frames)))[0], tx.stats(), end.dev.info.details["doorbell"]


def test_frames_leave_whole_in_place_or_copied_and_skips_send_nothing(card, way):
    frames = [plain(size) if size else b"" for size in (14, 17, 0, 18, 19, 61, 0, 0, 1514, MTU + 14, 63)]
    padded = [frame.ljust(60, b"\0") for frame in frames if frame]
    assert card.run(send_both_ways, frames, **way) == (2 * padded, SenderStats(sent=16, late=0), way["doorbell"])


def send_on_time(end, frames):
    tx = end.dev.sender(64)
    end.send(tx, [b""])  # the kernel is ready before any time is chosen
    start = end.dev.now()
    times = [0, start + 40 * MILLISECOND, 0, start + 60 * MILLISECOND, 0]
    end.send(tx, frames[:5], times)
    before = tx.stats()
    end.send(tx, frames[5:], [1, 0, start])
    return times, end.hear(len(frames)), tx.stats().late - before.late, end.dev.info.limits["send_precision_ns"]


def test_a_timed_frame_holds_back_those_behind_it_and_late_ones_are_counted(card, way):
    frames = [plain() for _ in range(8)]
    times, (heard, left), late, precision = card.run(send_on_time, frames, **way)
    assert heard == frames
    assert all(actual >= due - 100 for actual, due in zip(left, times, strict=False))  # less the scale's rounding
    assert (late, precision) == (2, {"host": 20_000, "card": 2_000}[way["timing"]])


def flood(end, count, threads):
    tx = end.dev.sender(256)
    end.kernels.flood(1, threads, (tx, count, 1000)).wait()
    numbers = sorted(int.from_bytes(end.far.recv(64)[14:18]) for _ in range(count))
    return numbers == list(range(count)), tx.stats()


@pytest.mark.parametrize("wraps", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_kernels_and_the_host_thread_take_turns_to_ring(card, way, wraps):
    count = {"host": 66_000, "card": 33_000}[way["timing"]] if wraps else 2000  # past the card's 16 bits
    assert card.run(flood, count, 32, **way) == (True, SenderStats(sent=count, late=count // 1000))


def send_as_libmlx5_does_too(end, frames):
    ffi, verbs, device = library.declarations(), library.load("verbs"), end.dev._ports[0].driver
    tx = end.dev.sender(64)
    registration = (sent := end.send(tx, frames))._registration
    address, (key,) = registration.memory.address, registration.keys
    with QueueRequest.for_trial(device.executor) as request, contextlib.ExitStack() as undo:
        theirs = Rings(request, "send", 64, "host", "host")
        pair = VerbsQueues(device).sending(theirs, "cycles", request.report, undo)
        for frame in frames:
            place = ffi.new("struct ibv_sge*", (address, len(frame), key))
            fields = {
                "sg_list": place,
                "num_sge": 1,
                "opcode": verbs.IBV_WR_SEND,
                "send_flags": verbs.IBV_SEND_SIGNALED,
            }
            work, refused = ffi.new("struct ibv_send_wr*", fields), ffi.new("struct ibv_send_wr**")
            library.check(device.context.ops.post_send(pair.native, work, refused), "Posting")
            address += len(frame)
        end.hear(2 * len(frames))
        sent.close()
        rings = [each.read("wqes", 64 * len(frames)) for each in (tx._driver._rings, theirs)]
        return rings, tx._driver._sq.number.to_bytes(3)


def test_entries_are_libmlx5_s_byte_for_byte(card):
    frames = [plain(size) for size in (18, 19, 60, 1514, MTU + 14)]
    (ours, theirs), number = card.run(send_as_libmlx5_does_too, frames)
    expected = bytearray(theirs)
    for start in range(0, len(ours), 64):  # it has a queue of its own
        expected[start + 4 : start + 7] = number
    assert ours.hex(" ", 16) == expected.hex(" ", 16)


def close_a_buffer_early(end):
    tx, data, plan = end.dev.sender(64), end.dev.alloc(64), end.dev.alloc(2, "uint64")
    plan.write((64).to_bytes(8, "little") + bytes(8))
    data._registration._deregistrations.close()
    with pytest.raises(gpunetio.QueueError) as raised:
        end.kernels.send(1, 1, (tx, 0, 1, data, plan, False)).wait()
    tx.reset()
    end.send(tx, [frame := plain()])
    return str(raised.value), end.hear(1)[0] == [frame]


def test_an_error_completion_fails_the_sender_in_words_until_it_is_reset(card, way):
    message, works_again = card.run(close_a_buffer_early, **way)
    assert "local protection error (syndrome 0x04" in message
    assert works_again
