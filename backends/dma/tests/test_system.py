"""What the operating system refuses, and what a device must give back to it."""

import errno
import os
import resource
import signal

import pytest

import gpunetio
from gpunetio_conformance.dma.rig import Rig
from gpunetio_conformance.dma.steps import SOURCE, Call
from gpunetio_conformance.script import eventually


@pytest.fixture
def rig():
    with gpunetio.open("dma", executor="cpu", timeout=20) as dev:
        yield Rig(dev, "copy")


def counts():
    return [len(os.listdir(f"/proc/self/{folder}")) for folder in ("fd", "task")]


def test_a_failure_names_the_post_the_file_and_a_remedy(rig, tmp_path):
    rig.open("/dev/full", "w")
    rig.open(tmp_path / "empty", "w+")
    words = "write of 9 bytes at offset 4 of '/dev/full' failed: No space left on device. Free some space"
    rig.start(Call.write(dst=4, bytes=9), Call.wait()).fails(words=words)
    rig.queue.reset()
    words = "read of 2 bytes at offset 7 of '.*empty' goes past the end"
    rig.start(Call.read(source=1, src=7, bytes=2), Call.wait()).fails(words=words)


def test_a_write_that_is_cut_short_is_not_ok(rig, tmp_path):
    rig.open(tmp_path / "file", "w")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    far = 1 << 30  # the limit holds for this process's output too
    resource.setrlimit(resource.RLIMIT_FSIZE, (far + 1000, limits[1]))
    try:
        run = rig.start(Call.write(dst=far, bytes=2000), Call.wait())
        run.fails(words="File too large.*ulimit -f")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (run.statuses(), rig.files[0].size) == ({"error"}, far + 1000)


@pytest.mark.parametrize("mode", ["r", "r+", "w", "w+"])
@pytest.mark.parametrize(("make", "words"), [(os.mkfifo, "a file with offsets"), (os.mkdir, "a file within it")])
def test_pipes_and_folders_are_refused(rig, tmp_path, mode, make, words):
    make(tmp_path / "thing")
    before = counts()[0]
    with pytest.raises(gpunetio.FileError, match=words) as raised:
        rig.open(tmp_path / "thing", mode)
    assert raised.value.errno in (errno.EISDIR, errno.ESPIPE, errno.ENXIO)
    assert counts()[0] <= before


def test_an_unknown_mode_leaves_the_file_alone(rig, tmp_path):
    (tmp_path / "file").write_text("kept")
    with pytest.raises(gpunetio.UsageError, match="mode cannot be 'wa'"):
        rig.open(tmp_path / "file", "wa")
    assert (tmp_path / "file").read_text() == "kept"


def test_an_abort_ends_one_long_copy_by_threads_part_way(rig):
    rig.queues, rig.buffers = [rig.dev.queue(engine="sm")], [rig.dev.alloc(1 << 30) for _ in range(2)]
    target, source = (buffer.array for buffer in rig.buffers)
    source[[0, -1]] = 1
    run = rig.start(Call.copy(bytes=1 << 30), Call.wait())
    eventually(lambda: target[0], "the first byte")
    rig.dev.abort()
    run.fails("aborted")
    assert (run.statuses(), target[-1]) == ({"aborted"}, 0)


def test_many_devices_leave_no_descriptor_or_thread(tmp_path):
    def use():
        with gpunetio.open("dma", executor="cpu") as dev:
            rig = Rig(dev, "copy")
            rig.open(tmp_path / "file", "w")
            dev.file(tmp_path / "file")  # dropped, and never closed
            rig.run(Call.write(bytes=100), Call.copy(bytes=50000), Call.wait())

    use()
    before = counts()
    for _ in range(20):
        use()
    eventually(lambda: all(now <= then for now, then in zip(counts(), before, strict=True)), "no more than before")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_opens_its_own_device_and_harms_nothing(rig, tmp_path):
    file = rig.open(tmp_path / "file", "w+")
    rig.run(Call.write(bytes=8), Call.wait())  # the workers have started
    if not (child := os.fork()):
        status = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(20)
            assert file.closed
            for inherited in (file, *rig.buffers, rig.queue, rig.dev):
                inherited.close()
            with gpunetio.open("dma", executor="cpu") as dev:
                Rig(dev, "copy").run(Call.copy(bytes=50000), Call.wait())
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    rig.run(Call.write(bytes=100), Call.wait())
    assert (tmp_path / "file").read_bytes() == rig.model[SOURCE][:100].tobytes()
