"""Bytes both ways through NVIDIA's cuFile, under load and beside a waiting kernel. Compatibility mode is enough.

The transfers run in one child process, which is this file as a program. It has a mount namespace of its own, where it
supplies what cuFile wants and a container may lack."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import pytest

import gpunetio
from gpunetio_dma.local import cufile

pytestmark = pytest.mark.gpu

PAGE, MIB = 4096, 1 << 20
BUFFERS, SIZE = 4, 16 * MIB
STALL_SECONDS, CHILD_SECONDS = 3, 36
MARK = "\n=== "
NAMESPACE = "/proc/self/ns/mnt"
UNSHARE = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]

SOURCE = r"""
#include <gpunetio/dma.cuh>
using namespace gpunetio;

extern "C" __global__ void transfer(dma::Queue q, Buffer buffer, dma::File f, size_t offset, size_t part, int writes) {
    size_t at = (blockIdx.x * blockDim.x + threadIdx.x) * part;
    q.wait(writes ? q.write(f, offset + at, buffer + at, part) : q.read(buffer + at, f, offset + at, part));
}
extern "C" __global__ void hold(dma::Queue q, Buffer go) {
    while (!*(volatile unsigned char*)go.ptr<unsigned char>() && q.status() == Status::ok) __nanosleep(10000);
}
"""


class Load(NamedTuple):
    verbs: str  # r or w, for each buffer
    blocks: int  # 0 for a call from Python
    threads: int
    part: int  # the bytes of one post

    @property
    def posts(self) -> int:
        return max(self.blocks, 1) * self.threads

    @property
    def whole_pages(self) -> int:
        """The bytes of one buffer that are cuFile's to move."""
        return sum((i + 1) * self.part // PAGE + -i * self.part // PAGE for i in range(self.posts)) * PAGE


LOADS = {
    "one_page": Load("r", 1, 1, PAGE),
    "reads_of_one_buffer": Load("r", 8, 8, SIZE // 64),
    "writes_of_one_buffer": Load("w", 8, 8, SIZE // 64),
    "long_reads": Load("rrrr", 2, 1, SIZE // 2),
    "long_writes": Load("wwww", 2, 1, SIZE // 2),
    "pages_both_ways": Load("rwrw", 8, 32, PAGE),
    "unaligned_both_ways": Load("rwrw", 4, 8, 300_001),
    "from_python_both_ways": Load("rwrw", 0, 1, SIZE),
}


def file_system(folder: str) -> str:
    return subprocess.check_output(["findmnt", "-no", "FSTYPE", "-T", folder], text=True).split()[-1]


@pytest.fixture(scope="module")
def output() -> str:
    # In a child, since the tests of the stand-in need a process without NVIDIA's library.
    find = "from cuda import pathfinder; pathfinder.load_nvidia_dynamic_lib('cufile')"
    if subprocess.run([sys.executable, "-c", find], capture_output=True, check=False).returncode:
        pytest.skip("needs NVIDIA's cuFile: pip install nvidia-cufile")
    if not shutil.which("unshare") or subprocess.run([*UNSHARE, "true"], check=False).returncode:
        pytest.skip("needs a mount namespace: install util-linux, and run as root")
    disks = [one for one in ("/var/tmp", tempfile.gettempdir()) if file_system(one) in ("ext4", "xfs")]
    if not disks:
        pytest.skip("needs ext4 or XFS: set TMPDIR to a folder on one")
    with tempfile.TemporaryDirectory(dir=disks[0]) as folder, tempfile.TemporaryFile("w+", errors="replace") as said:
        log = {cufile.LOG_VARIABLE: f"{folder}/cufile.log", "CUFILE_LOGGING_LEVEL": "DEBUG"}
        command = [*UNSHARE, sys.executable, "-P", "-u", __file__, folder, os.readlink(NAMESPACE)]
        try:
            status: object = subprocess.run(
                command, env=os.environ | log, stdout=said, stderr=said, timeout=CHILD_SECONDS + 2, check=False
            ).returncode
        except subprocess.TimeoutExpired:
            status = "killed"
        said.seek(0)
        text = f"{said.read()}\nexit status: {status}\n"
        if status:
            text += log_tail(Path(folder))
    print(text)
    return text


@pytest.mark.parametrize("step", ["open", *LOADS, "auto", "close"])
def test_nvidias_cufile(output: str, step: str) -> None:
    sections = {section.partition("\n")[0]: section for section in output.split(MARK)[1:]}
    if step not in sections:
        pytest.fail("The child ended before this step. Its output is with the first test.", pytrace=False)
    if "\npassed in " not in sections[step] or (step == "close" and "exit status: 0\n" not in sections[step]):
        pytest.fail(sections[step], pytrace=False)


# The rest runs in the child.


def furnish_namespace(folder: Path) -> None:
    """cuFile registers a file only if udev has a record of its disk, and opens only if /proc/modules exists."""
    disk = folder.stat().st_dev
    record = Path(f"/run/udev/data/b{os.major(disk)}:{os.minor(disk)}")
    if not record.exists():
        subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/run"], check=True)
        record.parent.mkdir(parents=True)
        record.write_text(f"E:ID_FS_TYPE={file_system(str(folder))}\nE:ID_FS_USAGE=filesystem\n")
    if not cufile.MODULES.exists():
        (real := folder / "proc").mkdir()
        subprocess.run(["mount", "--rbind", "/proc", real], check=True)
        subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/proc"], check=True)
        for entry in real.iterdir():
            Path("/proc", entry.name).symlink_to(entry)
        cufile.MODULES.touch()


def log_tail(folder: Path) -> str:
    log = folder / "cufile.log"
    lines = [line.partition("tid=")[2][:150] for line in log.read_text().splitlines()] if log.exists() else []
    return "\n".join(["cuFile's last errors and lines:", *[one for one in lines if "ERROR" in one][-3:], *lines[-8:]])


class Meter:
    """Stands between the engine and cuFileRead and cuFileWrite, and passes each call on."""

    CALL = ctypes.CFUNCTYPE(
        ctypes.c_ssize_t, *[ctypes.c_void_p] * 2, ctypes.c_size_t, *[ctypes.c_int64] * 2, use_errno=True
    )

    def __init__(self, library: cufile.CuFile) -> None:
        self.ended: list[tuple[str, int, float]] = []  # verb, result, seconds
        self.running: dict[int, str] = {}  # by thread
        assert library.read
        assert library.write
        self._calls = [self._wrap("r", library.read), self._wrap("w", library.write)]
        library.read, library.write = (ctypes.cast(call, ctypes.c_void_p).value for call in self._calls)

    def _wrap(self, verb: str, address: int) -> Any:
        real = self.CALL(address)

        def call(handle: int, base: int, nbytes: int, offset: int, base_offset: int) -> int:
            thread, start = threading.get_native_id(), time.monotonic()
            self.running[thread] = f"{verb} of {nbytes} at {base:#x}+{base_offset}"
            result: int = real(handle, base, nbytes, offset, base_offset)
            del self.running[thread]
            self.ended.append((verb, result, time.monotonic() - start))
            return result

        return self.CALL(call)

    def moved(self, verb: str) -> int:
        return sum(result for one, result, _ in self.ended if one == verb)

    def __str__(self) -> str:
        longest = max((seconds for _, _, seconds in self.ended), default=0)
        return f"{len(self.ended)} calls read {self.moved('r')} and wrote {self.moved('w')}; longest {longest:.3f} s"


class Rig:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.data = numpy.frombuffer(numpy.random.default_rng(0).bytes(BUFFERS * SIZE), "uint8").reshape(BUFFERS, SIZE)
        with (folder / "source").open("wb") as file:
            file.write(self.data.tobytes())
            os.fsync(file.fileno())  # or the first O_DIRECT read would wait for it
        self.dev = self.open("cufile")
        self.module = gpunetio.compile(SOURCE, self.dev)
        self.dev.preload()
        self.meter = Meter(library := cufile.load())
        self.source = self.dev.file(folder / "source")
        self.buffers = [self.dev.alloc(SIZE, memory="gpu") for _ in range(BUFFERS)]
        self.streams = [self.dev.stream() for _ in range(BUFFERS + 1)]
        print(library.title(self.dev._executor), "on", file_system(str(folder)), self.dev.info.details["files"])
        assert self.dev.info.details["files"] in ("cufile", "cufile, in compatibility mode")

    @staticmethod
    def open(files: str) -> Any:
        config = {"dma": {"files": files, "threads": 64}}
        return gpunetio.open("dma", executor="cuda", timeout=STALL_SECONDS, backends=config)

    @contextlib.contextmanager
    def waiting_kernel(self) -> Iterator[None]:
        with self.dev.alloc(1, memory="host") as go, self.dev.queue() as q:
            launch = self.module.hold((1,), (1,), (q, go), stream=self.streams[-1])
            watch = threading.Timer(STALL_SECONDS - 1, self.describe_stall)  # a stall may end with the kernels
            watch.start()
            try:
                yield
            finally:
                watch.cancel()
                go.write(1)
                launch.wait()

    def describe_stall(self) -> None:
        print(f"Still running. So far {self.meter}")
        for thread, call in self.meter.running.copy().items():
            with contextlib.suppress(OSError):
                call += ", in the kernel's " + Path(f"/proc/self/task/{thread}/wchan").read_text()
            print(f"thread {thread} is in cuFile: {call}")
        print(log_tail(self.folder))

    def carry(self, load: Load) -> None:
        nbytes, path = load.posts * load.part, self.folder / "target"
        self.meter.ended.clear()
        with contextlib.ExitStack() as stack:
            target = stack.enter_context(self.dev.file(path, "w"))
            queues = [stack.enter_context(self.dev.queue()) for _ in load.verbs]
            for index in range(len(queues)):
                self.buffers[index].write(~self.data[index])
            with self.waiting_kernel():
                for launch in [self.post(load, index, q, target) for index, q in enumerate(queues)]:
                    launch.wait()
        print(self.meter)
        for index, verb in enumerate(load.verbs):
            expected = ~self.data[index]
            if verb == "r":
                found, expected[:nbytes] = self.buffers[index].read(), self.data[index, :nbytes]
            else:
                found, expected = numpy.fromfile(path, "uint8", nbytes, offset=index * SIZE), expected[:nbytes]
            wrong = numpy.flatnonzero(found != expected)
            assert not wrong.size, f"{verb} of buffer {index}: {wrong.size} wrong bytes, from {wrong[0]} to {wrong[-1]}"
        for verb in "rw":
            due = load.verbs.count(verb) * load.whole_pages
            assert self.meter.moved(verb) == due, f"cuFile's share of {verb} should be {due} bytes"

    def post(self, load: Load, index: int, q: Any, target: Any) -> Any:
        buffer, stream, writes = self.buffers[index], self.streams[index], load.verbs[index] == "w"
        if load.blocks:
            arguments = (q, buffer, target if writes else self.source, index * SIZE, load.part, int(writes))
            return self.module.transfer((load.blocks,), (load.threads,), arguments, stream=stream)
        if writes:
            return q.write(target, index * SIZE, buffer, stream=stream)
        return q.read(buffer, self.source, index * SIZE, stream=stream)

    def check_auto(self) -> None:
        self.meter.ended.clear()
        with self.open("auto") as dev:
            file, buffer = dev.file(self.folder / "source"), dev.alloc(SIZE, memory="gpu")
            print(file.route, file.reason)
            dev.queue().read(buffer, file).wait()
            assert numpy.array_equal(buffer.read(), self.data[0])
            assert self.meter.moved("r") == (SIZE if file.route == "cufile" else 0)
            if "running in compatible mode" in (self.folder / "cufile.log").read_text():
                assert file.route == "pinned"


def run_step(name: str, folder: Path, action: Callable[..., Any], *arguments: object) -> Any:
    print(f"{MARK}{name}")
    start = time.monotonic()
    try:
        result = action(*arguments)
    except Exception:
        print(traceback.format_exc(limit=-2, chain=False), log_tail(folder), sep="")
        return None
    print(f"passed in {time.monotonic() - start:.2f} s")
    return result


def main(folder: Path, outer_namespace: str) -> None:
    assert os.readlink(NAMESPACE) != outer_namespace, "its mounts would hide the machine's"
    faulthandler.enable()
    faulthandler.dump_traceback_later(CHILD_SECONDS, exit=True)
    furnish_namespace(folder)
    if rig := run_step("open", folder, Rig, folder):
        for name, load in LOADS.items():
            run_step(name, folder, rig.carry, load)
        run_step("auto", folder, rig.check_auto)
        run_step("close", folder, rig.dev.close)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
