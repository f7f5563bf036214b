"""Which of a device's files and buffers cuFile serves. Each starts on pinned memory, and moves to cuFile at the first
moment when no kernel runs."""

import functools
import threading
from collections.abc import Callable
from typing import Any

from gpunetio import Unavailable
from gpunetio.backend import Executor, Memory
from gpunetio_dma._native import ffi, lib
from gpunetio_dma.config import Files
from gpunetio_dma.local import cufile
from gpunetio_dma.local.engine import Engine

PAGE = lib.GPUNETIO_DMA_DIRECT_ALIGNMENT
ON_CPU = "On the cpu executor, host threads read and write."
BY_CONFIG = "The config says files = 'pinned'."
POSTPONED = "A kernel is running, and cuFile can register a file only while none is."


class Region:
    """A buffer or a file, as the engine knows it."""

    def __init__(self, memory: Memory | None = None, **fields: Any) -> None:
        self.memory, self.fields = memory, fields
        self.reason = ""  # why cuFile does not serve it
        self.registration: Memory | None = None  # cuFile's, which ends as memory does: once dropped, after kernels


class Storage:
    def __init__(self, executor: Executor, engine: Engine, choice: Files, details: dict[str, str]) -> None:
        self._executor, self._engine, self._choice, self._details = executor, engine, choice, details
        self._lock = threading.RLock()  # never held across after_kernels, whose work takes it
        self._open: set[Region] = set()
        self._unoffered: dict[Region, None] = {}  # buffers that cuFile could serve
        self._cufile: cufile.CuFile | None = None  # once it has registered a file
        self._refusals = {"files": "", "buffers": ""}  # the latest of each
        self._ruled_out = ON_CPU if executor.gpu is None else BY_CONFIG if choice == "pinned" else ""
        self._report()

    def add_buffer(self, memory: Memory, **fields: Any) -> Region:
        region = self._add(Region(memory, **fields))
        in_this_gpu = memory.kind == "gpu" and memory.gpu == memory.executor.gpu
        if in_this_gpu and memory.address % PAGE == 0 and memory.nbytes >= PAGE:
            with self._lock:
                self._unoffered[region] = None
            if self._cufile:
                self._executor.after_kernels(self._offer_buffers)
        return region

    def add_file(self, key: int, descriptor: int) -> Region:
        region = self._add(Region(key=key, descriptor=descriptor))
        region.reason = self._ruled_out or POSTPONED
        try:
            if not self._ruled_out:
                self._executor.after_kernels(functools.partial(self._offer_file, region))
            if self._choice == "cufile" and region.reason:
                raise Unavailable(
                    f"The config says files = 'cufile', but cuFile cannot serve this file. {region.reason} "
                    "Run `gpunetio doctor`, or set files = 'auto'."
                )
        except BaseException:
            self.remove(region)
            raise
        return region

    def remove(self, region: Region) -> bool:
        """Whether its bytes have stopped moving. If not, it stays registered for ever."""
        with self._lock:
            self._open.discard(region)
            self._unoffered.pop(region, None)
        if settled := self._engine.remove_region(region.fields["key"], region):
            region.registration = region.memory = None
        return settled

    def _add(self, region: Region) -> Region:
        self._engine.set_region(**region.fields)
        with self._lock:
            self._open.add(region)
        return region

    def _offer_file(self, region: Region) -> None:
        with self._lock:
            if region not in self._open:
                return
            try:
                library = cufile.load()
                library.open(self._executor, keep_log=self._choice == "cufile")
                handle, deregister = library.register_file(self._executor, region.fields["descriptor"])
            except Unavailable as error:
                region.reason = self._refusals["files"] = str(error)
            else:
                self._switch(
                    region,
                    deregister,
                    cufile_handle=ffi.cast("void*", handle),
                    cufile_read=ffi.cast("gpunetio_dma_cufile_call", library.read),
                    cufile_write=ffi.cast("gpunetio_dma_cufile_call", library.write),
                )
                self._cufile = library
            self._offer_buffers()

    def _offer_buffers(self) -> None:
        with self._lock:
            while self._cufile and self._unoffered:
                region, _ = self._unoffered.popitem()
                assert region.memory
                try:
                    deregister = self._cufile.register_buffer(
                        self._executor, region.memory.address, region.memory.nbytes
                    )
                except Unavailable as error:
                    self._refusals["buffers"] = str(error)
                else:
                    self._switch(region, deregister)
            self._report()

    def _switch(self, region: Region, deregister: Callable[[], object], **fields: Any) -> None:
        memory = region.memory  # it must outlive its registration
        region.registration = Memory(self._executor, 0, 0, "host", lambda: (deregister(), memory))
        self._engine.set_region(**region.fields, **fields, direct=True)
        region.reason = ""

    def _report(self) -> None:
        if self._executor.gpu is None:
            words = "host threads read and write"
        elif self._cufile:
            words = "cufile" if cufile.has_nvidia_fs() else "cufile, without nvidia-fs"
            words += "".join(
                f". Some {kind} go through pinned memory: {why}" for kind, why in self._refusals.items() if why
            )
        elif reason := self._ruled_out or self._refusals["files"]:
            words = f"pinned: {reason}"
        else:
            words = "not chosen yet: cuFile is tried when a file is opened"
        self._details["files"] = words
