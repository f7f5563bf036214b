"""The mlx5 driver's clock and WAIT WQEs, on the ConnectX double. Each helper runs in the double's process."""

import struct
import time

import pytest

import gpunetio

from .mlx5_support import PLAIN, plain

SECOND = 10**9
HOUR = 3600 * SECOND
WAIT, SMALLER, CYCLIC = 0x0F, 3, 5
WAITS = {"real_time": True, "wait_on_time": True}


def read_clocks(end, pause):
    rx, tx, now = end.dev.receiver(ethertype=PLAIN, depth=64), end.dev.sender(64), end.dev.alloc(1, "uint64")
    host, before = time.time_ns(), end.dev.now()
    end.offer([plain()])
    rx.stats()
    after = end.dev.now()
    time.sleep(pause)
    end.kernels.read_clock(1, 1, (tx, now)).wait()
    times = before, end.take(rx)[2][0], after, int(now.read()[0])
    return times, {round((ns - host) / HOUR) for ns in times}, "hw_timestamps" in end.dev.info.capabilities, end.warned


@pytest.mark.parametrize(
    ("knobs", "pause", "hours", "warning"),
    [
        # The double renews its scale each second, so this packet's stamp is older than the scale that converts it.
        ({"ptp": False}, 1.05, -1, ""),
        ({"raw_clock": False}, 0, -1, ""),  # as with 64 KiB pages
        ({"real_time": True}, 0, 2, ""),
        ({"real_time": True, "raw_clock": False}, 0, 2, ""),
        ({"real_time": True, "raw_clock": False, "devx": False}, 0, 2, ""),
        ({"raw_clock": False, "devx": False}, 0, -1, ""),
        ({"real_time": True, "ptp": False}, 0, -1, "may drift from it. /dev/ptp7 cannot be opened"),
    ],
    ids=str,
)
def test_packets_kernels_and_the_host_share_the_card_s_clock(card, knobs, pause, hours, warning):
    card.machine(clock_offset=-HOUR, real_time_offset=3 * HOUR, **knobs)
    (before, stamp, after, in_kernel), offsets, by_card, warned = card.run(read_clocks, pause)
    rounding = 100
    assert before - rounding <= stamp <= after + rounding < in_kernel
    assert (offsets, by_card, bool(warned)) == ({hours}, True, bool(warning))
    assert warning in warned


@pytest.mark.parametrize("real_time", [False, True])
def test_a_card_whose_clock_cannot_be_read_works_on_the_host_s(card, real_time):
    card.machine(clock_offset=-HOUR, raw_clock=False, ptp=False, real_time=real_time)
    _, offsets, by_card, warned = card.run(read_clocks, 0)
    assert (offsets, by_card) == ({0}, False)
    assert "CLOCK_REALTIME" in warned
    assert "--device /dev/ptp7" in warned


def send_at(end, ahead):
    """The time that was asked for, and how late the frame left."""
    tx = end.dev.sender(64)
    end.send(tx, [b""])  # the kernel is ready before the time is chosen
    asked = end.dev.now()
    end.send(tx, [plain()], [asked + ahead])
    return asked + ahead, end.hear(1)[1][0] - asked - max(ahead, 0)


@pytest.mark.parametrize(
    ("knobs", "words"),
    [
        ({}, "no real-time clock.*ConnectX-7"),
        ({"real_time": True}, "refused to wait for a time.*ConnectX-7"),
        (WAITS | {"refused_wait": SMALLER, "ignored_wait": CYCLIC}, "refused to wait .* did not wait"),
        (WAITS | {"ptp": False}, "--device /dev/ptp7"),
    ],
)
def test_a_card_that_cannot_keep_time_is_refused_that_job(card, knobs, words):
    card.machine(**knobs)
    with pytest.raises(gpunetio.Unavailable, match=f"(?s){words}"):
        card.run(send_at, 0, timing="card")


@pytest.mark.parametrize(
    ("knobs", "condition", "mask"),
    [({}, SMALLER, 2**64 - 1), ({"refused_wait": SMALLER}, CYCLIC, 2**35 - 1)],
)
def test_a_wait_entry_has_the_condition_that_the_card_obeys(card, knobs, condition, mask):
    card.machine(trace=True, **WAITS, **knobs)
    due, late = card.run(send_at, SECOND // 4, timing="card")
    *_, trial, wait = (bytes.fromhex(line["bytes"]) for line in card.double.log("entry") if line["opcode"] == WAIT)
    assert (wait[:4], wait[7]) == (b"\2\0\2\x0f", 3)
    assert wait[16:48] == struct.pack(">I12xIIQ", condition, *divmod(due, SECOND), mask)
    assert (trial[16:32], trial[40:48]) == (wait[16:32], wait[40:48])
    assert late >= 0


@pytest.mark.parametrize("ahead", [-4100, pytest.param(4500, marks=pytest.mark.thorough)])
def test_a_time_beyond_half_of_a_cyclic_wait_s_range_is_not_mistaken(card, ahead):
    card.machine(refused_wait=SMALLER, **WAITS)
    assert 0 <= card.run(send_at, ahead * 10**6, timing="card")[1] < 3 * SECOND  # a mistake is of 8 s
