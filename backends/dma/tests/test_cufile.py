"""cuFile's route and the doctor's lines, against a strict stand-in for the library. Each test of the route runs on
host memory that poses as a GPU's, and on a GPU."""

import contextlib
import ctypes
import errno
import functools
import gc
import os
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import numpy
import pytest

import gpunetio
from gpunetio.backend import Memory
from gpunetio_dma import Dma, doctor
from gpunetio_dma._native import ffi
from gpunetio_dma.config import Config
from gpunetio_dma.local import cufile, device, engine, peers

PAGE = 4096
SIZE = 6 << 20  # more than cuFile gets in one call, and so large that CUDA aligns it
DATA = numpy.random.default_rng(0).integers(256, size=SIZE, dtype="uint8")
NFS, NVME, NVME_OF, SCSI, NVME_P2P = (1 << bit for bit in (2, 4, 5, 6, 11))  # as in cufile.h

SOURCE = r"""
#include <gpunetio/dma.cuh>
using namespace gpunetio;

extern "C" __global__ void load(dma::Queue q, Buffer to, size_t at, dma::File file, size_t offset, size_t bytes) {
    q.wait(q.read(to + at, file, offset, bytes));
}
extern "C" __global__ void save(dma::Queue q, Buffer from, size_t at, dma::File file, size_t offset, size_t bytes) {
    q.wait(q.write(file, offset, from + at, bytes));
}
extern "C" __global__ void hold(dma::Queue q, Buffer go) {
    while (!*(volatile unsigned char*)go.ptr<unsigned char>() && q.status() == Status::ok) __nanosleep(10000);
}
"""


class PosedExecutor:
    gpu = 0

    def __init__(self, executor):
        self._executor = executor

    def __getattr__(self, name):
        return getattr(self._executor, name)

    def stream(self):
        return types.SimpleNamespace(ptr=0)


def pose_as_gpu(monkeypatch, library):
    def cuda_functions(executor):
        functions = ffi.new("gpunetio_dma_cuda*")
        for field in ("set_context", "copy", "write_word", "query"):
            address = ctypes.cast(library[f"posed_{field}"], ctypes.c_void_p).value
            setattr(functions, field, ffi.cast(ffi.typeof(getattr(functions, field)), address))
        return functions

    class PosedDevice(device.LocalDevice):
        def __init__(self, executor, config):
            super().__init__(PosedExecutor(executor), config)
            self.real_executor = executor

        def allocate(self, nbytes, kind):
            if kind != "gpu":
                return None
            pages = numpy.zeros(nbytes + PAGE, "uint8")
            address = pages.ctypes.data + -pages.ctypes.data % PAGE

            def free():
                library.stand_in_freeing(ctypes.c_void_p(address))
                return pages

            return Memory(self.real_executor, address, nbytes, "gpu", free)

    monkeypatch.setattr(engine, "cuda_functions", cuda_functions)
    monkeypatch.setattr(peers, "survey", lambda executor: {})
    monkeypatch.setattr(device, "LocalDevice", PosedDevice)


class Lab:
    def __init__(self, library, executor, path):
        self.library, self.executor, self.path = library, executor, path
        self.devices = contextlib.ExitStack()

    def open(self, files="auto"):
        self.dev = self.devices.enter_context(
            gpunetio.open("dma", executor=self.executor, timeout=10, backends={"dma": {"files": files}})
        )
        self.module = gpunetio.compile(SOURCE, self.dev)
        return self.dev

    def mount(self, system, *disks):
        """Describes the file's storage. Several disks are a RAID, and `name/part` is a partition."""
        root, device = Path(tempfile.mkdtemp(dir=self.path.parent)), self.path.stat().st_dev
        number = f"{os.major(device)}:{os.minor(device)}"
        cufile.MOUNTS, cufile.DISKS = root / "mountinfo", root
        cufile.MOUNTS.write_text(f"1 0 0:0 / / rw - rootfs none rw\n2 1 {number} / /a rw shared:1 - {system} b rw\n")
        (root / "md0/slaves").mkdir(parents=True)
        for disk in disks:
            name, _, transport = disk.partition(" over ")
            (root / name / "device").mkdir(parents=True)
            (root / name / "device/transport").write_text(f"{transport or 'pcie'}\n")
            if "/" in name:
                (root / name / "partition").touch()
            (root / "md0/slaves" / Path(name).name).symlink_to(root / name)
        if disks:
            (root / number).symlink_to(root / ("md0" if len(disks) > 1 else name))

    def alloc(self):
        return self.dev.alloc(SIZE, memory="gpu")

    def run(self, kernel, buffer, file, at=0, offset=0, nbytes=SIZE):
        self.module[kernel]((1,), (1,), (self.dev.queue(), buffer, at, file, offset, nbytes)).wait()

    def loads_whole(self, buffer, file):
        """How many of the bytes cuFile moved."""
        before = self.count("cuFileRead bytes")
        buffer.write(0)
        self.run("load", buffer, file)
        assert numpy.array_equal(buffer.read(), DATA)
        return self.count("cuFileRead bytes") - before

    def count(self, name):
        return self.library.stand_in_count(name.encode())

    def fail(self, call, error):
        self.library.stand_in_fail(call.encode(), error)

    @contextlib.contextmanager
    def waiting_kernel(self):
        go = self.dev.alloc(1, memory="host")
        launch = self.module.hold((1,), (1,), (self.dev.queue(), go), stream=self.dev.stream())
        self.library.stand_in_kernel_waits(1)
        try:
            yield
        finally:
            self.library.stand_in_kernel_waits(0)
            go.write(1)
            launch.wait()
            go.close()  # a call that runs what was put off

    def diagnose(self, files="auto", family="dma"):
        executor = self.open("pinned")._executor
        executor = PosedExecutor(executor) if self.executor == "cpu" else executor
        return list(Dma().diagnose(types.SimpleNamespace(family=family, executor=executor, config=Config(files=files))))


def has_another_cufile():
    paths = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "libcufile.so" in line}
    return any(not Path(path).parent.name.startswith("stand_in") for path in paths)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """Loaded under cuFile's own name, where cuda.bindings then finds it."""
    pytest.importorskip("cuda.bindings.cufile")
    if has_another_cufile():
        pytest.skip("this process has loaded another cuFile, so the file's last test runs it in a new one")
    path = tmp_path_factory.mktemp("stand_in") / "libcufile.so.0"
    source = Path(__file__).with_name("cufile_stand_in.cpp")
    flags = ["-std=c++17", "-shared", "-fPIC", f"-Wl,-soname,{path.name}"]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", path, "-ldl"], check=True)
    loaded = ctypes.CDLL(str(path))
    loaded.stand_in_complaints.restype = ctypes.c_char_p
    return loaded


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def lab(request, library, tmp_path, monkeypatch):
    executor, path = request.param, tmp_path / "data"
    path.write_bytes(DATA)
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_DIRECT))
    except OSError:
        pytest.skip("the temporary folder has no O_DIRECT: set TMPDIR to one on a disk")
    library.stand_in_start(executor == "cuda")
    (tmp_path / "current").mkdir()
    monkeypatch.chdir(tmp_path / "current")
    monkeypatch.delenv(cufile.LOG_VARIABLE, raising=False)
    monkeypatch.setattr(cufile, "_find", functools.cache(cufile._find.__wrapped__))
    monkeypatch.setattr(cufile, "MODULES", path)
    monkeypatch.setattr(cufile, "NVIDIA_FS", path)
    if executor == "cpu":
        pose_as_gpu(monkeypatch, library)
        monkeypatch.setattr(doctor, "links", lambda executor: {})
    lab = Lab(library, executor, path)
    for name in ("MOUNTS", "DISKS"):
        monkeypatch.setattr(cufile, name, None)  # to undo what `mount` sets
    lab.mount("ext4", "nvme0n1")
    library.stand_in_set_direct(NVME, 0)
    with lab.devices:
        yield lab
    with lab.dev._executor.current():
        library.stand_in_finish()
    assert library.stand_in_complaints().decode() == ""
    assert library.stand_in_registered() == 0
    assert str(path.resolve()) not in [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    path.unlink()


def test_buffers_from_before_and_after_the_first_file_are_read_by_cufile(lab):
    dev = lab.open()
    earlier = lab.alloc()
    assert lab.count("cuFileDriverOpen") == 0
    file = dev.file(lab.path)
    assert (file.route, file.reason, dev.info.details["files"]) == ("cufile", "", "cufile")
    assert lab.loads_whole(earlier, file) == SIZE
    assert lab.loads_whole(lab.alloc(), file) == SIZE
    assert lab.loads_whole(dev.alloc(SIZE, memory="host"), file) == 0
    assert os.listdir() == []
    assert cufile.LOG_VARIABLE not in os.environ


@pytest.mark.parametrize(
    ("at", "offset", "nbytes", "direct"),
    [(100, PAGE + 100, 5 * PAGE, 4 * PAGE), (0, 1, 5 * PAGE, 0), (0, 0, PAGE - 1, 0), (PAGE, 0, PAGE + 1, PAGE)],
)
def test_cufile_gets_only_whole_pages_that_line_up(lab, at, offset, nbytes, direct):
    file, buffer = lab.open().file(lab.path, "r+"), lab.alloc()
    lab.run("load", buffer, file, at, offset, nbytes)
    expected = numpy.zeros_like(DATA)
    expected[at : at + nbytes] = DATA[offset : offset + nbytes]
    assert numpy.array_equal(buffer.read(), expected)

    buffer.write(~DATA)
    lab.run("save", buffer, file, at, offset, nbytes)
    expected = DATA.copy()
    expected[offset : offset + nbytes] = ~DATA[at : at + nbytes]
    assert numpy.array_equal(numpy.fromfile(lab.path, "uint8"), expected)
    assert lab.count("cuFileRead bytes") == lab.count("cuFileWrite bytes") == direct


def test_a_new_file_is_written(lab):
    file, buffer = lab.open("cufile").file(lab.path, "w"), lab.alloc()
    buffer.write(~DATA)
    lab.run("save", buffer, file, nbytes=SIZE - 5)
    assert numpy.array_equal(numpy.fromfile(lab.path, "uint8"), ~DATA[:-5])
    assert lab.count("cuFileWrite bytes") == SIZE - PAGE


@pytest.mark.parametrize("size", [PAGE, PAGE + 7])
def test_a_short_read_fails(lab, size):
    os.truncate(lab.path, size)
    file = lab.open().file(lab.path)
    with pytest.raises(gpunetio.QueueError, match="past the end of the file"):
        lab.run("load", lab.alloc(), file, nbytes=4 * PAGE)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [("cuFileDriverOpen", 5001, "driver_open failed"), ("cuFileHandleRegister", 5027, "handle_register failed")],
)
def test_a_refused_file_goes_through_pinned_memory_or_raises_if_cufile_was_named(lab, call, error, words):
    lab.fail(call, error)
    dev = lab.open()
    file = dev.file(lab.path)
    assert file.route == "pinned"
    assert words in file.reason
    assert str(error) in file.reason
    assert dev.info.details["files"] == f"pinned: {file.reason}"
    assert lab.loads_whole(lab.alloc(), file) == 0
    with pytest.raises(gpunetio.Unavailable, match=words):
        lab.open("cufile").file(lab.path, "w")
    assert lab.path.stat().st_size == SIZE


def test_a_refused_buffer_goes_through_pinned_memory(lab):
    dev = lab.open()
    file, taken = dev.file(lab.path), lab.alloc()
    lab.fail("cuFileBufRegister", 5036)
    assert lab.loads_whole(lab.alloc(), file) == 0
    assert lab.loads_whole(taken, file) == SIZE
    assert "PINNING_FAILED" in dev.info.details["files"]


@pytest.mark.parametrize(("kernel", "call"), [("load", "cuFileRead"), ("save", "cuFileWrite")])
@pytest.mark.parametrize(("error", "words"), [(5030, "cuFile error 5030"), (errno.ENOSPC, "No space left")])
def test_a_failed_transfer_fails_its_queue(lab, kernel, call, error, words):
    file = lab.open().file(lab.path, "r+")
    lab.fail(call, error)
    with pytest.raises(gpunetio.QueueError, match=words):
        lab.run(kernel, lab.alloc(), file)


def test_a_failed_deregistration_is_a_warning(lab):
    _, buffer = lab.open().file(lab.path), lab.alloc()
    lab.fail("cuFileBufDeregister", 5030)
    with pytest.warns(ResourceWarning, match="buf_deregister failed"):
        buffer.close()


def test_a_dropped_buffer_is_deregistered_before_it_is_freed(lab):
    with lab.open().file(lab.path):
        lab.alloc()
        gc.collect()
        lab.dev.alloc(1)
        assert (lab.count("cuFileBufRegister"), lab.count("cuFileBufDeregister")) == (1, 1)


def test_beside_a_waiting_kernel_a_file_starts_on_pinned_memory(lab):
    dev, buffer = lab.open(), lab.alloc()
    with lab.waiting_kernel():
        file = dev.file(lab.path)
        dev.file(lab.path).close()
        assert file.route == "pinned"
        assert "kernel is running" in file.reason
        assert lab.loads_whole(buffer, file) == 0
    assert (file.route, lab.count("cuFileHandleRegister")) == ("cufile", 1)
    assert lab.loads_whole(buffer, file) == SIZE


def test_beside_a_waiting_kernel_nothing_is_registered_or_deregistered(lab):
    dev = lab.open("cufile")
    file, buffer = dev.file(lab.path), lab.alloc()
    with lab.waiting_kernel():
        assert lab.loads_whole(buffer, file) == SIZE
        with pytest.raises(gpunetio.Unavailable, match="kernel is running"):
            dev.file(lab.path)
        lab.alloc().close()
        file.close()
        buffer.close()
        assert lab.library.stand_in_registered() == 2
    assert lab.library.stand_in_registered() == 0


@pytest.mark.parametrize(
    ("flags", "by_p2p", "storage", "refusal"),
    [
        (0, 0, ["ext4", "nvme0n1"], "neither nvidia-fs nor P2PDMA"),
        (NVME_P2P, 0, ["ext4", "nvme0n1"], ""),
        (0, NVME, ["xfs", "nvme0n1/nvme0n1p2"], ""),
        (NVME, 0, ["ext4", "nvme0n1", "nvme1n1/nvme1n1p1"], ""),
        (NVME, 0, ["ext4", "nvme0n1", "sda"], "from NVMe, but none from sda,"),
        (NVME | SCSI, 0, ["ext4", "vda"], "from NVMe, SCSI, but none from vda,"),
        (NVME, 0, ["ext4", "nvme0n1 over rdma"], "none from nvme0n1"),
        (NVME_OF, 0, ["ext4", "nvme0n1 over rdma"], ""),
        (NVME, 0, ["btrfs", "nvme0n1"], "none from btrfs"),
        (NVME, 0, ["nfs4"], "none from nfs4"),
        (NFS, 0, ["nfs4"], ""),
        (NVME, 0, ["ext4"], "disk is unknown"),
    ],
)
def test_auto_takes_cufile_only_with_a_direct_path_from_the_files_storage(lab, flags, by_p2p, storage, refusal):
    lab.library.stand_in_set_direct(flags, by_p2p)
    lab.mount(*storage)
    file = lab.open().file(lab.path)
    assert file.route == ("pinned" if refusal else "cufile")
    assert refusal in file.reason
    assert lab.loads_whole(lab.alloc(), file) == (0 if refusal else SIZE)


def test_compatibility_mode_serves_if_named(lab):
    lab.library.stand_in_set_direct(0, 0)
    file = lab.open("cufile").file(lab.path)
    assert lab.loads_whole(lab.alloc(), file) == SIZE
    assert "compatibility mode" in lab.dev.info.details["files"]


def test_each_buffer_gets_one_call_at_a_time_while_buffers_go_at_once(lab):
    """The stand-in complains of two calls on one buffer."""
    dev = lab.open()
    dev.preload()
    source, target = dev.file(lab.path), dev.file(lab.path.with_name("copy"), "w")
    buffers, half = [lab.alloc(), lab.alloc()], SIZE // 2
    posts = [(dev.queue(), dev.stream(), buffer, at) for at in (0, half) for buffer in buffers]
    lab.library.stand_in_await_company()
    for launch in [q.read(to, source, at, half, dst_offset=at, stream=stream) for q, stream, to, at in posts]:
        launch.wait()
    for launch in [
        q.write(target, index % 2 * SIZE + at, buffer, half, src_offset=at, stream=stream)
        for index, (q, stream, buffer, at) in enumerate(posts)
    ]:
        launch.wait()
    assert numpy.array_equal(numpy.fromfile(lab.path.with_name("copy"), "uint8"), numpy.tile(DATA, 2))
    assert lab.count("cuFileRead bytes") == lab.count("cuFileWrite bytes") == 2 * SIZE
    assert lab.count("calls at once")


def test_cufile_is_never_opened_where_the_list_of_modules_is_missing(lab, monkeypatch):
    monkeypatch.setattr(cufile, "MODULES", lab.path.with_name("absent"))
    assert "never returns" in lab.open().file(lab.path).reason
    with pytest.raises(gpunetio.Unavailable, match="never returns"):
        lab.open("cufile").file(lab.path)
    assert "never returns" in lab.diagnose()[-1].detail
    assert lab.count("cuFileDriverOpen") == 0


def test_pinned_leaves_cufile_alone(lab):
    file = lab.open("pinned").file(lab.path)
    assert (file.route, lab.loads_whole(lab.alloc(), file), lab.count("cuFileDriverOpen")) == ("pinned", 0, 0)


def test_a_character_device_is_not_offered(lab):
    assert "only regular files" in lab.open().file("/dev/zero").reason


def test_a_missing_library_is_named_with_its_remedy(lab, monkeypatch):
    def absent(name):
        raise RuntimeError("No such file")

    monkeypatch.setattr("cuda.pathfinder.load_nvidia_dynamic_lib", absent)
    reason = lab.open().file(lab.path).reason
    assert "No such file" in reason
    assert "Install nvidia-cufile" in reason
    assert reason in lab.diagnose()[-1].detail


@pytest.mark.parametrize(
    ("files", "has_module", "error", "level", "words"),
    [
        ("auto", True, 0, "ok", "cuFile 1.15, with nvidia-fs, registers a file"),
        ("auto", False, 0, "ok", "modprobe nvidia_fs"),
        ("cufile", False, 0, "warning", "modprobe nvidia_fs"),
        ("auto", False, 5027, "ok", "/run/udev"),
        ("auto", True, 5027, "warning", "5027"),
        ("cufile", False, 5027, "failure", "5027"),
        ("pinned", True, 0, "ok", "Not in use"),
    ],
)
def test_the_doctor_tries_a_file_and_leaves_nothing(lab, monkeypatch, files, has_module, error, level, words):
    monkeypatch.setattr(cufile, "has_nvidia_fs", lambda: has_module)
    lab.library.stand_in_set_direct(NVME * has_module, 0)
    lab.fail("cuFileHandleRegister", error)
    (finding,) = [one for one in lab.diagnose(files) if one.check == "cuFile"]
    assert finding.level == level
    assert words in finding.detail + finding.remedy
    assert finding.remedy or level == "ok"
    assert os.listdir() == []


def test_the_doctor_warns_where_nvidia_fs_does_not_serve_the_folder(lab):
    lab.mount("ext4", "vda")
    finding = lab.diagnose()[-1]
    assert (finding.level, "none from vda" in finding.detail, "gdscheck" in finding.remedy) == ("warning", True, True)


def test_the_doctor_needs_no_version_and_speaks_for_one_family(lab):
    lab.fail("cuFileGetVersion", 5030)
    assert lab.diagnose()[-1].detail.startswith("cuFile, with nvidia-fs, registers")
    assert lab.diagnose(family="rdma") == []


def test_the_doctor_groups_pairs_of_gpus_by_what_they_lack(lab, monkeypatch):
    links = {(0, 1): (True, True), (0, 2): (False, False), (1, 2): (False, False), (2, 3): (True, False)}
    monkeypatch.setattr(doctor, "links", lambda executor: links)
    no_access, no_atomics, _ = lab.diagnose("pinned")
    assert "No peer access between GPUs 0 and 2, 1 and 2:" in no_access.detail
    assert "without atomics between GPUs 2 and 3:" in no_atomics.detail


def test_a_link_needs_both_of_its_directions(monkeypatch):
    driver = pytest.importorskip("cuda.bindings.driver")
    from gpunetio_dma import gpus

    def call(executor, function, *arguments):
        return (
            arguments[-2:] != {driver.cuDeviceCanAccessPeer: (2, 0), driver.cuDeviceGetP2PAttribute: (2, 1)}[function]
        )

    monkeypatch.setattr(gpus, "count", lambda executor: 3)
    monkeypatch.setattr(gpus, "call", call)
    assert doctor.links(None) == {(0, 1): (True, True), (0, 2): (False, False), (1, 2): (True, False)}


def test_the_cpu_executor_says_that_host_threads_do_the_work():
    with gpunetio.open("dma", executor="cpu") as dev:
        assert dev.info.details["files"] == "host threads read and write"
        assert "host threads read and write" in dev.file(__file__).reason
    with (
        gpunetio.open("dma", executor="cpu", backends={"dma": {"files": "cufile"}}) as dev,
        pytest.raises(gpunetio.Unavailable, match="cpu executor"),
    ):
        dev.file(__file__)


def test_these_pass_in_a_new_process_where_this_one_has_another_cufile(request):
    if not has_another_cufile():
        pytest.skip("they ran in this process")
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", f"not {request.node.name}"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, "another cuFile" in done.stdout) == (0, False), done.stdout + done.stderr
