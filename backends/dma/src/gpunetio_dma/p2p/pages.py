"""Host memory that another process can map. It has no name in any file system, so a kill leaves nothing behind."""

import ctypes
import errno
import mmap
import os
import weakref
from ctypes import c_int, c_long, c_size_t, c_void_p

import numpy

from gpunetio import Unavailable
from gpunetio.backend import ArrayView, Executor, Memory

# Python's own mmap keeps a second descriptor open for each mapping.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = c_long
_libc.mmap.argtypes = c_void_p, c_size_t, c_int, c_int, c_int, c_long
_libc.munmap.argtypes = c_void_p, c_size_t


class Pages:
    """A whole file, mapped until the last reference goes."""

    def __init__(self, descriptor: int, nbytes: int) -> None:
        size = max(nbytes, 1)
        self.address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, descriptor, 0)
        if self.address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self.nbytes = nbytes
        weakref.finalize(self, _libc.munmap, self.address, size).atexit = False

    def pin(self, executor: Executor) -> Memory:
        return executor.adopt(ArrayView(self.address, (self.nbytes,), numpy.dtype("uint8"), None, None, False, self))


def create(executor: Executor, nbytes: int) -> tuple[Memory, int]:
    """Zeroed memory, and a descriptor of it that stays open as long as it does."""
    try:
        if nbytes > os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE:  # Linux would promise it, and kill us later
            raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))
        descriptor = os.memfd_create("gpunetio-p2p")
        try:
            os.ftruncate(descriptor, max(nbytes, 1))
            memory = Pages(descriptor, nbytes).pin(executor)
        except BaseException:
            os.close(descriptor)
            raise
    except OSError as error:
        remedy = (
            "Each such buffer takes a descriptor: raise ulimit -n." if error.errno == errno.EMFILE else "Ask for less."
        )
        raise Unavailable(f"{nbytes} bytes of host memory cannot be shared: {error.strerror}. {remedy}") from None
    weakref.finalize(memory, os.close, descriptor).atexit = False
    return memory, descriptor


def open_from(executor: Executor, pid: int, number: int, inode: int, nbytes: int) -> Memory | None:
    """Another process's, by its descriptor's number there. None if that now means something else.

    It is shorter than `nbytes` if the file is."""
    try:
        # O_PATH opens nothing, so a peer cannot make us open a device or a pipe.
        found = os.open(f"/proc/{pid}/fd/{number}", os.O_PATH)
        try:
            status, own = os.fstat(found), f"/proc/self/fd/{found}"
            if status.st_ino != inode or not os.readlink(own).startswith("/memfd:gpunetio"):
                return None
            with open(own, "r+b", buffering=0) as file:
                return Pages(file.fileno(), min(nbytes, status.st_size)).pin(executor)
        finally:
            os.close(found)
    except (FileNotFoundError, ProcessLookupError):
        return None
    except OSError as error:
        remedy = "Run both as one user" if isinstance(error, PermissionError) else "Check ulimit -n and ulimit -v"
        raise Unavailable(f"process {pid}'s memory cannot be mapped: {error.strerror}. {remedy}.") from None
