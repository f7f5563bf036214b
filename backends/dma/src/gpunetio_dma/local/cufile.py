"""NVIDIA's cuFile, the library of GPUDirect Storage, through cuda.bindings.

Any of its calls but reads and writes may free or synchronise, so none may run beside a kernel."""

import contextlib
import ctypes
import enum
import fcntl
import functools
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy

from gpunetio import Unavailable
from gpunetio.backend import Executor

LOG_VARIABLE = "CUFILE_LOGFILE_PATH"
NVIDIA_FS = Path("/proc/driver/nvidia-fs/version")
MODULES = Path("/proc/modules")
MOUNTS = Path("/proc/self/mountinfo")
DISKS = Path("/sys/dev/block")
_NOT_STORAGE = "cuFile takes only regular files and block devices."

# cuda.bindings has no class for CUfileDrvProps_t. This leaves room for it to grow.
_PROPERTIES = numpy.dtype({"names": ["dstatusflags"], "formats": ["u4"], "offsets": [24], "itemsize": 1024})
_NVME_P2P_SUPPORTED = 1 << 11  # deprecated where there is cuFileDriverGetP2PFlags


class Target(enum.IntEnum):
    """cufile.h's CUfileDriverStatusFlags. Those in lower case are named as Linux names the file system."""

    lustre = 0
    wekafs = 1
    nfs = 2
    nfs4 = 2
    gpfs = 3
    NVMe = 4
    NVMeOF = 5
    SCSI = 6
    ScaleFlux = 7
    NVMesh = 8
    beegfs = 9
    scatefs = 12
    virtiofs = 13
    panfs = 14


_DISK_PREFIXES = {"nvmesh": Target.NVMesh, "nvme": Target.NVMe, "sd": Target.SCSI, "sfd": Target.ScaleFlux}


class CuFile:
    """Its methods raise Unavailable with cuFile's reason."""

    def __init__(self, bindings: Any, path: str) -> None:
        self._bindings = bindings
        self._refusal: str | None = None  # of the one try to open it
        self._direct: set[Target] = set()
        self._library = library = ctypes.CDLL(path)  # workers call these two without Python
        self.read, self.write = (ctypes.cast(library[f"cuFile{v}"], ctypes.c_void_p).value for v in ("Read", "Write"))

    def why_not_direct(self, descriptor: int) -> str:
        """Empty if that file's storage can reach the GPU. cuFile takes other files too, and copies through the host."""
        if not _is_storage(descriptor):
            return _NOT_STORAGE
        if not self._direct:
            return "cuFile can use neither nvidia-fs nor P2PDMA, so it would only copy through the host."
        try:
            lacking = sorted({name for name, target in _storage_of(descriptor) if target not in self._direct})
        except OSError as error:
            return f"The file's disk is unknown, so cuFile may only copy through the host: {error}."
        if not lacking:
            return ""
        served = ", ".join(target.name for target in sorted(self._direct))
        return f"cuFile has a direct path from {served}, but none from {', '.join(lacking)}, where the file is."

    def open(self, executor: Executor, keep_log: bool) -> None:
        """Tried once, and for the life of the process: that is slow, and other libraries share cuFile's state."""
        if self._refusal is None:
            try:
                with contextlib.nullcontext() if keep_log else _without_log():
                    self._call(executor, "driver_open", allow=self._bindings.OpError.DRIVER_ALREADY_OPEN)
                self._refusal = ""
            except Unavailable as error:
                self._refusal = str(error)
            else:
                self._direct = self._direct_targets(executor)
        if self._refusal:
            raise Unavailable(self._refusal)

    def title(self, executor: Executor) -> str:
        """With its version, which the oldest do not give."""
        try:
            major, rest = divmod(self._call(executor, "get_version"), 1000)
        except Unavailable:
            return "cuFile"
        return f"cuFile {major}.{rest // 10}"

    def register_file(self, executor: Executor, descriptor: int) -> tuple[int, Callable[[], None]]:
        """cuFile's handle, and the function that deregisters it."""
        with contextlib.ExitStack() as undo:
            description = numpy.zeros(1, self._bindings.descr_dtype)
            description["type"] = self._bindings.FileHandleType.OPAQUE_FD
            description["handle"]["fd"] = direct = _reopen_direct(descriptor)
            undo.callback(os.close, direct)
            handle = self._call(executor, "handle_register", description.ctypes.data)
            undo.callback(self._call, executor, "handle_deregister", handle)
            return handle, undo.pop_all().close

    def register_buffer(self, executor: Executor, address: int, nbytes: int) -> Callable[[], None]:
        """The function that deregisters it."""
        self._call(executor, "buf_register", address, nbytes, 0)
        return functools.partial(self._call, executor, "buf_deregister", address)

    def _direct_targets(self, executor: Executor) -> set[Target]:
        """A loaded nvidia-fs proves nothing: cuFile may lack its /dev files, or be told not to use it."""
        properties = numpy.zeros(1, _PROPERTIES)
        with contextlib.suppress(Unavailable):
            self._call(executor, "driver_get_properties", properties.ctypes.data)
        flags = int(properties["dstatusflags"][0])
        if flags & _NVME_P2P_SUPPORTED:
            flags |= 1 << Target.NVMe
        return {target for target in Target if flags >> target & 1 or self._p2p_flags(target)}

    def _p2p_flags(self, target: Target) -> int:
        """Each is a direct path. cuda.bindings lacks this call, and so does cuFile 1.15."""
        flags = ctypes.c_uint()
        ask = getattr(self._library, "cuFileDriverGetP2PFlags", None)
        return flags.value if ask and ask(int(target), ctypes.byref(flags)) == 0 else 0

    def _call(self, executor: Executor, name: str, *arguments: Any, allow: int = 0) -> Any:
        try:
            with executor.current():
                return getattr(self._bindings, name)(*arguments)
        except (self._bindings.cuFileError, RuntimeError) as error:  # the second: this cuFile lacks the function
            if getattr(error, "status", None) == allow:
                return None
            raise Unavailable(f"cuFile's {name} failed: {str(error).rstrip('.')}.") from None


def load() -> CuFile:
    if not os.access(MODULES, os.R_OK):
        raise Unavailable(f"cuFile never returns from opening where {MODULES} cannot be read, as here.")
    if isinstance(found := _find(), str):
        raise Unavailable(found)
    return found


def has_nvidia_fs() -> bool:
    return NVIDIA_FS.exists()


@functools.cache
def _find() -> CuFile | str:
    """Or why not."""
    try:
        from cuda import pathfinder
        from cuda.bindings import cufile

        return CuFile(cufile, pathfinder.load_nvidia_dynamic_lib("cufile").abs_path)
    except (ImportError, RuntimeError, OSError, AttributeError) as error:
        said = str(error).partition("\n")[0][:120]
        return f"cuFile cannot be loaded ({said}). Install nvidia-cufile and a recent cuda-bindings with pip."


@contextlib.contextmanager
def _without_log() -> Iterator[None]:
    """Left alone, cuFile makes a cufile.log in the current folder of a program that never asked for cuFile."""
    if LOG_VARIABLE in os.environ:
        yield
        return
    os.environ[LOG_VARIABLE] = os.devnull
    try:
        yield
    finally:
        del os.environ[LOG_VARIABLE]


def _is_storage(descriptor: int) -> bool:
    return stat.S_IFMT(os.fstat(descriptor).st_mode) in (stat.S_IFREG, stat.S_IFBLK)


def _storage_of(descriptor: int) -> list[tuple[str, Target | None]]:
    """The file system, or the disks under it, by name. None stands for a kind that cuFile never serves directly."""
    status = os.fstat(descriptor)
    device = status.st_rdev if stat.S_ISBLK(status.st_mode) else status.st_dev
    number = f"{os.major(device)}:{os.minor(device)}"
    if not stat.S_ISBLK(status.st_mode):
        mounts = (line.split() for line in MOUNTS.read_text(errors="replace").splitlines())
        system = next((mount[mount.index("-") + 1] for mount in mounts if mount[2] == number), f"device {number}")
        if system not in ("ext4", "xfs"):
            return [(system, Target.__members__.get(system))]
    return _disks_under(DISKS / number)


def _disks_under(entry: Path) -> list[tuple[str, Target | None]]:
    disk = entry.resolve(strict=True)
    if (disk / "partition").exists():
        disk = disk.parent
    if members := list(disk.glob("slaves/*")):  # RAID or a logical volume
        return [found for member in members for found in _disks_under(member)]
    target = next((target for prefix, target in _DISK_PREFIXES.items() if disk.name.startswith(prefix)), None)
    transports = [*disk.glob("device/transport"), *disk.glob("device/nvme*/transport")]  # the second with multipath
    if target is Target.NVMe and any(path.read_text().strip() != "pcie" for path in transports):
        target = Target.NVMeOF
    return [(disk.name, target)]


def _reopen_direct(descriptor: int) -> int:
    """A duplicate would share its flags with the descriptor that serves unaligned bytes."""
    try:
        if not _is_storage(descriptor):
            raise Unavailable(_NOT_STORAGE)
        access = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
        return os.open(f"/proc/self/fd/{descriptor}", access | os.O_DIRECT)
    except OSError as error:
        raise Unavailable(f"The file cannot be opened with O_DIRECT, which cuFile needs: {error.strerror}.") from None
