"""Memory, streams and launches on the CPU."""

import ctypes
import mmap
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy

from gpunetio._errors import KernelError, Unavailable, UsageError
from gpunetio._native import __file__ as EXTENSION
from gpunetio._native import ffi, lib
from gpunetio._runtime.arrays import ArrayView
from gpunetio._runtime.cpu import faults, modules
from gpunetio._runtime.cpu.compiler import HostCompiler
from gpunetio._runtime.executor import Copier, Executor, Memory, MemoryKind, Stream
from gpunetio._runtime.lifetimes import when_dropped
from gpunetio._runtime.program import Compiler, Function, Signature

OUTCOMES = 1 << 22  # only the pages in use take memory
NO_GPU_MEMORY = "The cpu executor has no GPU memory. Use host memory, or open the device with executor='cuda'."


def processor_name() -> str:
    found = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{found[1] if found else os.uname().machine}, {len(os.sched_getaffinity(0))} cores"


class CpuExecutor(Executor):
    name = "cpu"
    gpu = None
    own_memory = "host"
    xp = numpy

    def __init__(self) -> None:
        self.hardware = processor_name()
        self._default_stream = _create_stream()
        super().__init__(EXTENSION, 0, self.allocate(OUTCOMES * ffi.sizeof("gpunetio_outcome"), "host"))

    def allocate(self, nbytes: int, kind: MemoryKind) -> Memory:
        if kind == "gpu":
            raise Unavailable(NO_GPU_MEMORY)
        try:
            pages = mmap.mmap(-1, max(nbytes, 1), flags=mmap.MAP_PRIVATE)
        except (OSError, OverflowError) as error:
            raise Unavailable(f"{nbytes} bytes of host memory cannot be had: {error}. Ask for less.") from None
        return Memory(self, ctypes.addressof(ctypes.c_char.from_buffer(pages)), nbytes, "host", pages.close)

    def adopt(self, array: ArrayView) -> Memory:
        if array.gpu is not None:
            raise Unavailable(NO_GPU_MEMORY)
        return Memory(self, array.address, array.nbytes, "host", lambda: array, array.readonly)

    def check_reachable(self, array: ArrayView) -> None:
        if array.gpu is not None:
            raise TypeError("it is in GPU memory, which the cpu executor cannot reach; pass a NumPy array")

    def view(self, memory: Memory, shape: tuple[int, ...], dtype: numpy.dtype[Any], offset: int = 0) -> Any:
        return numpy.ndarray(shape, dtype, memory.host_bytes(), offset)

    def copy(self, dst: int, src: int, nbytes: int) -> None:
        ctypes.memmove(dst, src, nbytes)

    def copier(self) -> Copier:
        raise Unavailable(NO_GPU_MEMORY)

    def map_registers(self, address: int, nbytes: int) -> tuple[int, Callable[[], object]]:
        return address, lambda: None

    def export_dmabuf(self, memory: Memory) -> tuple[int, int]:
        raise Unavailable(NO_GPU_MEMORY)

    def caller_streams(self) -> int:
        return self._default_stream  # one for all threads, as CUDA's legacy stream is

    def fault_error(self, subject: str, fault: str) -> KernelError:
        return faults.error(subject, fault)

    def compiler(self) -> Compiler:
        return HostCompiler()

    def load(self, binary: Path, signatures: Mapping[str, Signature]) -> dict[str, Function]:
        return modules.load(binary, signatures)

    def stream(self) -> Stream:
        stream = Stream(self, handle := _create_stream())
        when_dropped(stream, lambda: lib.gpunetio_cpu_stream_release(ffi.cast("void*", handle)))
        return stream

    def resident_blocks(self, function: int, threads: int, shared_mem: int) -> int:
        return int(lib.gpunetio_cpu_resident_blocks(threads))

    def foreign_stream(self, stream: object) -> int:
        if isinstance(stream, Stream) and stream.executor is self:
            raise UsageError("The stream belongs to the process that this one was forked from. Make another.")
        raise TypeError(f"Under the cpu executor, stream= takes a dev.stream(), not {type(stream).__name__}.")

    def _after_fork(self) -> None:
        super()._after_fork()
        self._default_stream = _create_stream()  # the old one has no thread here, and its lock may be held for ever


def _create_stream() -> int:
    return int(ffi.cast("uintptr_t", lib.gpunetio_cpu_stream_create()))
