"""Which of a device's files and buffers cuFile serves. Each starts on pinned memory, and moves to cuFile at the first
moment when no kernel runs. The core's lock covers every call, and the work that `after_kernels` runs."""

from collections.abc import Callable
from typing import Any

from gpunetio import Unavailable
from gpunetio.backend import AccessKey, Executor, KeyTable, Memory, Right
from gpunetio_dma._native import ffi, lib
from gpunetio_dma.config import Files
from gpunetio_dma.local import cufile
from gpunetio_dma.local.engine import Engine

PAGE = lib.GPUNETIO_DMA_DIRECT_ALIGNMENT
ON_CPU = "On the cpu executor, host threads read and write."
BY_CONFIG = "The config says files = 'pinned'."
POSTPONED = "A kernel is running, and cuFile can register a file only while none is."


class Region:
    """A buffer or a file, as the engine and the key table know it."""

    def __init__(self, key: AccessKey, memory: Memory | None, fields: dict[str, Any]) -> None:
        self.key, self.memory, self.fields = key, memory, fields
        self.reason = ""  # why cuFile does not serve it
        self.deregister: Callable[[], object] | None = None


class Storage:
    def __init__(
        self, executor: Executor, engine: Engine, table: KeyTable, choice: Files, details: dict[str, str]
    ) -> None:
        self._executor, self._engine, self._table = executor, engine, table
        self._choice, self._details = choice, details
        self._open: set[Region] = set()
        self._unoffered: dict[Region, None] = {}  # buffers that cuFile could serve
        self._cufile: cufile.CuFile | None = None  # once it has registered a file
        self._copies_through_host = False  # cuFile does, for some file
        self._refusals = {"files": "", "buffers": ""}  # the latest of each
        self._ruled_out = ON_CPU if executor.gpu is None else BY_CONFIG if choice == "pinned" else ""
        self._postponed: dict[Region, None] = {}  # files that cuFile has not been offered yet
        self._offer_is_due = False
        self._report()

    def add_buffer(self, memory: Memory, place: int, **fields: Any) -> Region:
        region = self._add(memory, place, fields)
        in_this_gpu = memory.kind == "gpu" and memory.gpu == memory.executor.gpu
        if in_this_gpu and memory.address % PAGE == 0 and memory.nbytes >= PAGE:
            self._unoffered[region] = None
            if self._cufile:
                self._offer_when_idle()
        return region

    def add_file(self, descriptor: int) -> Region:
        region = self._add(None, 0, {"descriptor": descriptor})
        region.reason = self._ruled_out or POSTPONED
        try:
            if not self._ruled_out:
                self._postponed[region] = None
                self._offer_when_idle()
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
        self._open.discard(region)
        self._unoffered.pop(region, None)
        self._postponed.pop(region, None)
        try:
            region.key.close()
        finally:
            settled = self._engine.remove_region(region.fields["key"], region)
        if settled:
            deregister, memory, region.deregister, region.memory = region.deregister, region.memory, None, None
            if deregister:
                self._executor.put_off(lambda: (deregister(), memory))  # the memory outlives its registration
        return settled

    def _add(self, memory: Memory | None, place: int, fields: dict[str, Any]) -> Region:
        key = self._table.issue(Right.of(memory, "none"))
        region = Region(key, memory, fields | {"key": key.value | place})
        self._engine.set_region(**region.fields)
        self._open.add(region)
        return region

    def _offer_when_idle(self) -> None:
        if not self._offer_is_due:  # else a program that opens files beside a server kernel would pile these up
            self._offer_is_due = True
            self._executor.after_kernels(self._offer)

    def _offer(self) -> None:
        self._offer_is_due = False
        while self._postponed:
            self._offer_file(self._postponed.popitem()[0])
        while self._cufile and self._unoffered:
            self._offer_buffer(self._cufile, self._unoffered.popitem()[0])
        self._report()

    def _offer_file(self, region: Region) -> None:
        try:
            library = cufile.load()
            library.open(self._executor, keep_log=self._choice == "cufile")
            indirect = library.why_not_direct(region.fields["descriptor"])
            if indirect and self._choice == "auto":
                raise Unavailable(indirect)
            handle, deregister = library.register_file(self._executor, region.fields["descriptor"])
        except Unavailable as error:
            region.reason = self._refusals["files"] = str(error)
            return
        self._cufile = library
        self._copies_through_host |= bool(indirect)
        self._switch(
            region,
            deregister,
            cufile_handle=ffi.cast("void*", handle),
            cufile_read=ffi.cast("gpunetio_dma_cufile_call", library.read),
            cufile_write=ffi.cast("gpunetio_dma_cufile_call", library.write),
        )

    def _offer_buffer(self, library: cufile.CuFile, region: Region) -> None:
        assert region.memory
        try:
            self._switch(region, library.register_buffer(self._executor, region.memory.address, region.memory.nbytes))
        except Unavailable as error:
            self._refusals["buffers"] = str(error)

    def _switch(self, region: Region, deregister: Callable[[], object], **fields: Any) -> None:
        if region not in self._open:  # a finaliser closed it meanwhile
            deregister()
            return
        region.deregister, region.reason = deregister, ""
        self._engine.set_region(**region.fields, **fields, direct=True)  # before kernels leave its pages to the host
        region.key.set_rights(Right.of(region.memory, "none") | lib.GPUNETIO_DMA_DIRECT)

    def _report(self) -> None:
        if self._executor.gpu is None:
            words = "host threads read and write"
        elif self._cufile:
            words = "cufile, in compatibility mode" if self._copies_through_host else "cufile"
            words += "".join(
                f". Some {kind} go through pinned memory: {why}" for kind, why in self._refusals.items() if why
            )
        elif reason := self._ruled_out or self._refusals["files"]:
            words = f"pinned: {reason}"
        else:
            words = "not chosen yet: cuFile is tried when a file is opened"
        self._details["files"] = words
