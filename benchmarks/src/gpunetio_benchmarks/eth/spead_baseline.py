"""spead2's chunking receiver, filling pinned chunks that are then copied to the GPU."""

import contextlib
import ctypes
import importlib
import socket
from collections.abc import Iterator
from typing import Any

import numpy

import gpunetio
from gpunetio_benchmarks._native import ffi, lib
from gpunetio_benchmarks.eth.spead_traffic import BLOCK_PACKETS, BLOCKS, PAYLOAD_BYTES, Arrivals
from gpunetio_benchmarks.eth.udp_traffic import listening
from gpunetio_eth.udp import sockets

SIGNATURE = b"void (void *, size_t, void *)"
OPEN_CHUNKS = 2
_SHAPE = ffi.new("uint64_t[]", [BLOCK_PACKETS, PAYLOAD_BYTES])


def load() -> Any:
    try:
        importlib.import_module("spead2.recv")
    except ImportError:
        raise gpunetio.Unavailable("It is not installed: pip install spead2.") from None
    return importlib.import_module("spead2")


def _native_callback() -> tuple[object]:
    """As scipy.LowLevelCallable holds one."""
    make, set_context = ctypes.pythonapi["PyCapsule_New"], ctypes.pythonapi["PyCapsule_SetContext"]
    make.restype, make.argtypes = ctypes.py_object, [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p]
    capsule = make(int(ffi.cast("uintptr_t", ffi.addressof(lib, "gpunetio_spead2_place_heap"))), SIGNATURE, None)
    set_context(ctypes.py_object(capsule), ctypes.c_void_p(int(ffi.cast("uintptr_t", _SHAPE))))
    return (capsule,)


class Spead2:
    """One stream, with a thread of its own. spead2 turns UDP_GRO on by itself."""

    def __init__(self, device: gpunetio.eth.Device) -> None:
        self._spead2, self._xp, shape = load(), device.xp, (BLOCK_PACKETS, PAYLOAD_BYTES)
        self._pinned = [numpy.from_dlpack(device.alloc(shape, memory="host")) for _ in range(BLOCKS)]
        self._on_gpu: Any = self._xp.empty(shape, "uint8") if device.info.executor == "cuda" else None
        self._copies = self._xp.cuda.Stream(non_blocking=True) if self._on_gpu is not None else None

    @contextlib.contextmanager
    def listening(self) -> Iterator[int]:
        recv = self._spead2.recv
        items = [self._spead2.HEAP_CNT_ID, self._spead2.HEAP_LENGTH_ID]
        chunking = recv.ChunkStreamConfig(items=items, max_chunks=OPEN_CHUNKS, place=_native_callback())
        rings = recv.ChunkRingbuffer(BLOCKS), recv.ChunkRingbuffer(BLOCKS)
        config = recv.StreamConfig(max_heaps=1, memcpy=self._spead2.MEMCPY_NONTEMPORAL)
        self._stream = recv.ChunkRingStream(self._spead2.ThreadPool(), config, chunking, *rings)
        for data in self._pinned:
            self._stream.add_free_chunk(recv.Chunk(data=data, present=numpy.zeros(BLOCK_PACKETS, "uint8")))
        with listening() as self._socket:
            self._socket.setsockopt(socket.SOL_SOCKET, sockets.SO_TIMESTAMPNS, 0)  # it has no use for them
            self._stream.add_udp_reader(self._socket)
            try:
                yield self._socket.getsockname()[1]
            finally:
                self._stream.stop()

    def consume(self) -> Arrivals:
        arrivals = Arrivals()
        for chunk in self._stream.data_ringbuffer:
            data, present = chunk.data, chunk.present.copy()
            if self._copies is not None and present.any():
                (data := self._on_gpu).set(chunk.data, stream=self._copies)
                self._copies.synchronize()
            if count := int(present.sum()):
                arrivals.add(data, present, count)
            self._stream.add_free_chunk(chunk)
        return arrivals

    def end(self) -> None:
        """By a stop heap, behind all that was sent. One that meets a full socket is sent again."""
        stop = numpy.array([0x5304020600000005, *(0x8000 + n << 48 for n in (1, 2, 3, 4)), 0x8006 << 48 | 2], ">u8")
        stop[1] += 2**40
        before = None
        while before != (before := sockets.drops(self._socket)):
            self._socket.sendto(stop.tobytes(), self._socket.getsockname())
