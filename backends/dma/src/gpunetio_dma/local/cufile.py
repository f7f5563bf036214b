"""NVIDIA's cuFile, the library of GPUDirect Storage, loaded at run time. The declarations follow cufile.h 1.15.

Any of its calls but reads and writes may free or synchronise, so none may run beside a kernel."""

import contextlib
import fcntl
import functools
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import cffi

from gpunetio import Unavailable
from gpunetio.backend import Executor

NAME = "libcufile.so.0"
LOG_VARIABLE = "CUFILE_LOGFILE_PATH"
NVIDIA_FS = Path("/proc/driver/nvidia-fs/version")

DECLARATIONS = """
typedef struct { int err; int cu_err; } CUfileError_t;
typedef struct { int type; union { int fd; void* handle; } handle; const void* fs_ops; } CUfileDescr_t;
CUfileError_t cuFileDriverOpen(void);
CUfileError_t cuFileGetVersion(int* version);
CUfileError_t cuFileHandleRegister(void** handle, CUfileDescr_t* description);
void cuFileHandleDeregister(void* handle);
CUfileError_t cuFileBufRegister(const void* base, size_t length, int flags);
CUfileError_t cuFileBufDeregister(const void* base);
ssize_t cuFileRead(void* handle, void* base, size_t size, long file_offset, long base_offset);
ssize_t cuFileWrite(void* handle, const void* base, size_t size, long file_offset, long base_offset);
"""
_NEEDED = ("DriverOpen", "HandleRegister", "HandleDeregister", "BufRegister", "BufDeregister", "Read", "Write")
_OPAQUE_FD = 1
_ALREADY_OPEN = 5026
_ERRORS = {  # the library exports no function that names them
    5001: "the nvidia-fs module is not loaded, and compatibility mode is off or did not start",
    5002: "a setting in cufile.json is invalid",
    5003: "a setting in cufile.json is out of range",
    5004: "its version does not match the nvidia-fs module's",
    5005: "the nvidia-fs module's version cannot be read",
    5006: "its driver is closing",
    5007: "GPUDirect Storage does not support this platform",
    5008: "GPUDirect Storage does not support this file",
    5009: "GPUDirect Storage does not support this GPU",
    5010: "a call to the nvidia-fs module failed",
    5011: "a CUDA call failed",
    5012: "the GPU address is invalid",
    5013: "it does not take this kind of memory",
    5014: "the range goes past its allocation",
    5015: "the memory belongs to another CUDA context",
    5016: "the range is more than it may pin",
    5018: "it does not take this kind of file",
    5019: "it does not take the file's open flags",
    5020: "the file is not open for direct I/O",
    5022: "an argument is invalid",
    5023: "the memory is already registered",
    5024: "the memory is not registered",
    5025: "access to the driver or the file was denied",
    5027: "the file descriptor is not registered",
    5028: "the file descriptor is already registered",
    5029: "the GPU was not found",
    5030: "an internal error",
    5031: "it could not open another descriptor",
    5033: "the nvidia-fs module could not be set up",
    5034: "cufile.json disables GPUDirect Storage for this file",
    5036: "the GPU memory could not be pinned",
}

ffi = cffi.FFI()
ffi.cdef(DECLARATIONS)


class CuFile:
    """Its methods raise Unavailable with cuFile's reason."""

    def __init__(self, library: Any) -> None:
        self._library = library
        self._opening: Any = None
        self.read, self.write = (int(ffi.cast("uintptr_t", call)) for call in (library.cuFileRead, library.cuFileWrite))

    def open(self, executor: Executor, keep_log: bool) -> None:
        """Tried once, and for the life of the process: that is slow, and other libraries share cuFile's state."""
        if self._opening is None:
            with executor.current(), contextlib.nullcontext() if keep_log else _without_log():
                self._opening = self._library.cuFileDriverOpen()
        if self._opening.err != _ALREADY_OPEN:
            _check("cuFileDriverOpen", self._opening)

    def title(self) -> str:
        """With its version, which the oldest do not give."""
        version = ffi.new("int*")
        if not hasattr(self._library, "cuFileGetVersion") or self._library.cuFileGetVersion(version).err:
            return "cuFile"
        return f"cuFile {version[0] // 1000}.{version[0] % 1000 // 10}"

    def register_file(self, executor: Executor, descriptor: int) -> tuple[int, Callable[[], None]]:
        """cuFile's handle, and the function that deregisters it."""
        direct = _reopen_direct(descriptor)
        handle = ffi.new("void**")
        description = ffi.new("CUfileDescr_t*", {"type": _OPAQUE_FD, "handle": {"fd": direct}})
        try:
            self._call(executor, "cuFileHandleRegister", handle, description)
        except BaseException:
            os.close(direct)
            raise

        def deregister() -> None:
            try:
                with executor.current():
                    self._library.cuFileHandleDeregister(handle[0])
            finally:
                os.close(direct)

        return int(ffi.cast("uintptr_t", handle[0])), deregister

    def register_buffer(self, executor: Executor, address: int, nbytes: int) -> Callable[[], None]:
        """The function that deregisters it."""
        base = ffi.cast("void*", address)
        self._call(executor, "cuFileBufRegister", base, nbytes, 0)
        return functools.partial(self._call, executor, "cuFileBufDeregister", base)

    def _call(self, executor: Executor, name: str, *arguments: Any) -> None:
        with executor.current():
            _check(name, getattr(self._library, name)(*arguments))


def load() -> CuFile:
    if isinstance(found := _find(NAME), str):
        raise Unavailable(found)
    return found


def has_nvidia_fs() -> bool:
    return NVIDIA_FS.exists()


@functools.cache
def _find(name: str) -> CuFile | str:
    """Or why not."""
    try:
        try:
            library = ffi.dlopen(name)
        except OSError:
            if (path := _find_wheel()) is None:
                raise
            library = ffi.dlopen(path)
    except OSError as error:
        said = str(error).split(".  Additionally")[0].split("': ", 1)[-1]  # the loader's words, without cffi's
        return f"cuFile cannot be loaded ({said}). Install nvidia-cufile with pip, or CUDA's libcufile package."
    if missing := [call for call in _NEEDED if not hasattr(library, f"cuFile{call}")]:
        return f"{name} lacks cuFile{missing[0]}. Install a newer cuFile."
    return CuFile(library)


def _find_wheel() -> str | None:
    try:
        from cuda import pathfinder

        path: str | None = pathfinder.load_nvidia_dynamic_lib("cufile").abs_path
    except (ImportError, RuntimeError, OSError):
        return None
    return path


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


def _reopen_direct(descriptor: int) -> int:
    """A duplicate would share its flags with the descriptor that serves unaligned bytes."""
    try:
        if stat.S_IFMT(os.fstat(descriptor).st_mode) not in (stat.S_IFREG, stat.S_IFBLK):
            raise Unavailable("cuFile takes only regular files and block devices.")
        access = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
        return os.open(f"/proc/self/fd/{descriptor}", access | os.O_DIRECT)
    except OSError as error:
        raise Unavailable(f"The file cannot be opened with O_DIRECT, which cuFile needs: {error.strerror}.") from None


def _check(name: str, status: Any) -> None:
    if status.err:
        words = _ERRORS.get(status.err, "see cufile.h")
        cuda = f" (CUDA error {status.cu_err})" if status.err == 5011 else ""
        raise Unavailable(f"{name} failed with error {status.err}: {words}{cuda}.")
