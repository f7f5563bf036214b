"""Mappings whose addresses stay valid for kernels after what they map has been closed."""

import ctypes
import mmap
import os
import weakref
from ctypes import c_int, c_long, c_size_t, c_void_p

import numpy

from gpunetio.backend import ArrayView, Executor, Memory

MREMAP_MAYMOVE, MREMAP_FIXED = 1, 2
FAILED = c_void_p(-1).value

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = libc.mremap.restype = c_void_p
libc.mmap.argtypes = c_void_p, c_size_t, c_int, c_int, c_int, c_long
libc.mremap.argtypes = c_void_p, c_size_t, c_size_t, c_int, c_void_p
libc.munmap.argtypes = c_void_p, c_size_t
libc.madvise.argtypes = c_void_p, c_size_t, c_int


class Pages:
    """Of a descriptor, or else new and zeroed. They are unmapped when the last reference goes."""

    def __init__(self, nbytes: int, descriptor: int = -1, offset: int = 0) -> None:
        self.nbytes = nbytes + -nbytes % mmap.PAGESIZE
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS if descriptor < 0 else mmap.MAP_SHARED
        self.address = _checked(
            libc.mmap(None, self.nbytes, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, offset)
        )
        self._unmap = weakref.finalize(self, libc.munmap, self.address, self.nbytes)
        self._unmap.atexit = False

    def prefer_huge(self) -> None:
        libc.madvise(self.address, self.nbytes, mmap.MADV_HUGEPAGE)

    def pin(self, executor: Executor) -> Memory:
        """Lets kernels reach them. The result keeps them mapped."""
        return executor.adopt(ArrayView(self.address, (self.nbytes,), numpy.dtype("uint8"), None, None, False, self))

    def let_go(self) -> None:
        """A mapping keeps its socket open and its queue bound, so a copy takes its place in one step. A GPU goes on
        seeing the pages that it pinned. Nothing may be writing to them."""
        copy = Pages(self.nbytes)
        ctypes.memmove(copy.address, self.address, self.nbytes)
        _checked(libc.mremap(copy.address, self.nbytes, self.nbytes, MREMAP_MAYMOVE | MREMAP_FIXED, self.address))
        copy._unmap.detach()

    def close(self) -> None:
        """Only for pages that no kernel has seen."""
        self._unmap()


def _checked(address: int) -> int:
    if address == FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return address
