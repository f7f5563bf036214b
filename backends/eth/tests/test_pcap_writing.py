import contextlib
import gc
import os
import resource
import time
import weakref

import numpy
import pytest

import gpunetio

from .pcap_support import EPOCH, KERNELS, SECOND, Record, numbered, pcap, records_in, saved

FOREVER = 2**32 - 1


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.pcap"


def write(tx, count, *, mark=1, nbytes=60, at=EPOCH):
    dev = tx.device
    return gpunetio.compile(KERNELS, dev).write_frames(1, 1, (tx, mark, count, nbytes, at), dev.stream())


def expected(count, *, mark=1, nbytes=60, at=EPOCH):
    return [Record((bytes([mark]) + n.to_bytes(4)).ljust(nbytes, b"\0"), at + n, nbytes) for n in range(count)]


@contextlib.contextmanager
def files_limited_to(nbytes):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_flushed_frame_is_in_the_file_with_its_time_however_far_ahead(out):
    with gpunetio.open("eth", sink=out) as dev:
        tx, at = dev.sender(64), 4_000_000_000 * SECOND
        write(tx, 500, at=at).wait()
        assert records_in(out) == expected(500, at=at)
        assert (tx.stats().sent, tx.stats().late) == (500, 0)


def test_an_untimed_frame_gets_the_present_and_an_impossible_time_the_formats_last(out):
    with gpunetio.open("eth", sink=out) as dev:
        tx, before = dev.sender(), dev.now()
        write(tx, 1, at=0).wait()
        write(tx, 1, at=2**63).wait()
        untimed, impossible = records_in(out)
        assert before <= untimed.time <= dev.now()
        assert impossible.time == 2**32 * SECOND - 1


def test_a_file_is_left_alone_until_a_sender_is_made(out):
    gpunetio.open("eth", sink=out).close()
    assert not out.exists()
    out.write_text("precious" * 100)
    with gpunetio.open("eth", sink=out) as dev:
        assert out.read_text() == "precious" * 100
        dev.sender()
        assert records_in(out) == []


def test_senders_share_the_file_and_a_reset_keeps_it(out):
    with gpunetio.open("eth", sink=out) as dev:
        first, second = dev.sender(64), dev.sender(64)
        for launch in [write(first, 900), write(second, 900, mark=2, nbytes=199)]:
            launch.wait()
        first.reset()
        second.close()
        write(first, 9, mark=3).wait()
    by_mark = sorted(records_in(out), key=lambda record: record.frame[0])
    assert by_mark == expected(900) + expected(900, mark=2, nbytes=199) + expected(9, mark=3)


@pytest.mark.parametrize("ending", ["abort", "close", "reset"])
def test_the_file_is_whole_however_sending_ends(out, ending):
    with gpunetio.open("eth", sink=out) as dev:
        tx, deadline = dev.sender(), time.monotonic() + 20
        launch = write(tx, FOREVER)
        while not tx.stats().sent and time.monotonic() < deadline:
            time.sleep(0.001)
        getattr(tx if ending == "reset" else dev, ending)()
        with contextlib.suppress(gpunetio.QueueError):
            launch.wait()
    found = records_in(out)
    assert found == expected(max(len(found), 1))


@pytest.mark.parametrize("spare", [0, 7, 75])
def test_a_full_disk_cuts_back_to_a_whole_record_and_fails_the_sender(out, spare):
    count = 60_000  # enough that the limit is above any log that this process writes meanwhile
    with gpunetio.open("eth", sink=out) as dev:
        tx = dev.sender()
        gpunetio.compile(KERNELS, dev)
        with (
            files_limited_to(24 + count * 76 + spare),
            pytest.raises(gpunetio.QueueError, match=r"too large.*Make room"),
        ):
            write(tx, FOREVER).wait()
        assert (tx.stats().sent, out.stat().st_size) == (count, 24 + count * 76)
        tx.reset()
        write(tx, 3, mark=2).wait()
    assert out.read_bytes()[-4 * 76 :] == pcap(expected(count)[-1:] + expected(3, mark=2))[24:]


def test_devices_take_a_capture_or_say_why_not():
    with gpunetio.open("eth", sink="/dev/null") as dev:
        tx = dev.sender()
        write(tx, 5).wait()
        assert tx.stats().sent == 5
    with gpunetio.open("eth", sink="/dev/full") as dev, pytest.raises(gpunetio.Unavailable, match="No space left"):
        dev.sender()


@pytest.mark.parametrize("link", [None, os.link, os.symlink])
def test_the_sink_may_not_be_the_source(tmp_path, out, link):
    source = saved(tmp_path, numbered(3))
    with gpunetio.open("eth", source=source, sink=out) as early:
        if link:
            link(source, out)
            with pytest.raises(gpunetio.ConfigError, match="is the source itself"):
                early.sender()
    with pytest.raises(gpunetio.ConfigError, match="is the source itself"):
        gpunetio.open("eth", source=source, sink=out if link else source)
    assert source.read_bytes() == pcap(numbered(3))


def test_a_sink_that_cannot_work_is_refused_at_open(tmp_path, out):
    for sink, words in (tmp_path, "is a directory"), (tmp_path / "no/a.pcap", "no directory"):
        with pytest.raises(gpunetio.Unavailable, match=words):
            gpunetio.open("eth", sink=sink)


def test_each_direction_needs_its_file(tmp_path, out):
    with gpunetio.open("eth", sink=out) as dev, pytest.raises(gpunetio.UsageError, match="source="):
        dev.receiver()
    with gpunetio.open("eth", source=saved(tmp_path, [])) as dev, pytest.raises(gpunetio.UsageError, match="sink="):
        dev.sender()


def test_a_dropped_buffer_is_let_go_beside_a_running_kernel(tmp_path):
    spin = 'extern "C" __global__ void spin(volatile int* go) { while (!*go) __nanosleep(100000); }'
    with gpunetio.open("eth", sink=tmp_path / "out.pcap", executor="cpu") as dev:
        go, array = numpy.zeros(1, "int32"), numpy.zeros(4096, "uint8")
        launch, seen = gpunetio.compile(spin, dev).spin(1, 1, (go,), stream=dev.stream()), weakref.ref(array)
        try:
            dev.register(array)
            del array
            gc.collect()
            assert seen() is None
        finally:
            go[0] = 1
        launch.wait()
