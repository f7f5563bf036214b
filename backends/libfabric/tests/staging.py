"""A pytest plugin for the suite: the backend takes all memory for a GPU's, and reaches it only through a copier.

As on a CUDA stream, a copy happens only at `finish`.
"""

import ctypes
from ctypes import CFUNCTYPE, c_int, c_uint64, c_void_p
from types import SimpleNamespace

from gpunetio.backend import Copier
from gpunetio_libfabric.device import FabricDevice

STAGING_BYTES = 8192
COPY, FINISH = CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p, c_uint64), CFUNCTYPE(c_int, c_void_p)


class NativeCopier(ctypes.Structure):
    _fields_ = (("copy", COPY), ("finish", FINISH), ("staging", c_void_p), ("staging_bytes", c_uint64))


def make_copier():
    pending, staging = [], ctypes.create_string_buffer(STAGING_BYTES)

    def copy(_, dst, src, nbytes):
        pending.append((dst, src, nbytes))
        return nbytes > STAGING_BYTES

    def finish(_):
        while pending:
            ctypes.memmove(*pending.pop(0))
        return 0

    native = NativeCopier(COPY(copy), FINISH(finish), ctypes.addressof(staging), STAGING_BYTES)
    return Copier(ctypes.addressof(native), (native, staging))


def register(self, memory, access, real=FabricDevice.register):
    self._copier = self._copier or make_copier()
    fields = {name: getattr(memory, name) for name in ("address", "nbytes", "readonly")}
    return real(self, SimpleNamespace(kind="gpu", gpu=0, **fields), access)


FabricDevice.register = register
