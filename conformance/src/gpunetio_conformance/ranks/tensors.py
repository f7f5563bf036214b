"""A rank's tensor, in any kind of memory that a team takes."""

import math
from typing import Any

import numpy

import gpunetio
from gpunetio_conformance.ranks import orders
from gpunetio_conformance.ranks.types import DTYPES


class Tensor:
    """Making and reading one only copies: a CuPy operation's first use would load a module."""

    def __init__(self, team: gpunetio.Team, order: orders.Make, data: bytes) -> None:
        dtype = DTYPES.get(order.dtype)
        if dtype is None or len(data) != math.prod(order.shape) * dtype.itemsize or len(data) > orders.MAX_TENSOR:
            raise orders.Refused("a tensor of an unknown type, or whose data has another size")
        self.nbytes, self._order, dev = len(data), order, team.device
        self._whole: Any
        if order.memory in ("shared", "buffer"):
            self._whole = (team if order.memory == "shared" else dev).alloc(order.shape, dtype)
            self._whole.write(data)
            return
        xp = dev.xp if order.memory in ("array", "registered") else numpy
        self._bytes = xp.asarray(numpy.frombuffer(bytearray(order.skew) + data, numpy.uint8))[order.skew :]
        self._whole = self._bytes.view(dtype).reshape(order.shape)
        if order.memory == "registered":
            self._whole = team.register(self._whole)
        elif order.memory == "read_only":
            self._whole.flags.writeable = False

    @property
    def argument(self) -> Any:
        first, end = self._order.rows
        if self._order.memory == "strided":
            return self._whole[first:end][::-1]
        return self._whole if (first, end) == (0, self._order.shape[0]) else self._whole[first:end]

    def read(self) -> bytes:
        if isinstance(self._whole, gpunetio.Buffer):
            return self._whole.read().tobytes()
        return bytes((self._bytes if isinstance(self._bytes, numpy.ndarray) else self._bytes.get()).tobytes())

    def close(self) -> None:
        if isinstance(self._whole, gpunetio.Buffer):
            self._whole.close()
