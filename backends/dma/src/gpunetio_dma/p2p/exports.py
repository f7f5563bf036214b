"""What this process offers to peers on its host."""

import collections
import contextlib
import hashlib
import os
import secrets
import weakref
from pathlib import Path
from typing import Any

from gpunetio import Unavailable
from gpunetio.backend import Executor, KeyTable, Memory
from gpunetio_dma.p2p import memfd, wire
from gpunetio_dma.p2p.arenas import Arenas
from gpunetio_dma.p2p.fd_service import FdService
from gpunetio_dma.p2p.leases import LeaseFile


class Exports:
    def __init__(self) -> None:
        self.process = secrets.token_hex(8)
        self.leases = LeaseFile()
        self.by_name: weakref.WeakValueDictionary[str, Memory] = weakref.WeakValueDictionary()
        # Key tables pass from device to device, and are never freed: peers go on reading them, and would take other
        # contents for open keys. A table's generations only rise.
        self.spare_tables: collections.defaultdict[Executor, list[KeyTable]] = collections.defaultdict(list)
        self.service: FdService | None = None
        self._offers: weakref.WeakKeyDictionary[Memory, wire.Shared] = weakref.WeakKeyDictionary()
        self._arenas: dict[Executor, Arenas] = {}
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        self._host = f"{boot} {os.readlink('/proc/self/ns/pid')}"

    def take_table(self, executor: Executor) -> KeyTable:
        with contextlib.suppress(IndexError):
            return self.spare_tables[executor].pop()
        return KeyTable(self.allocate_own(executor, KeyTable.BYTES))

    def allocate_own(self, executor: Executor, nbytes: int) -> Memory:
        if executor.own_memory == "host":
            return self.allocate_host(executor, nbytes)
        return executor.allocate(nbytes, "gpu")

    def owner(self, executor: Executor, table: KeyTable) -> wire.Owner:
        return wire.Owner(
            host=hashlib.sha256(f"{self._host} {os.geteuid()}".encode()).hexdigest()[:16],
            process=self.process,
            pid=os.getpid(),
            gpu=executor.pci_address,
            leases=self.leases.file.for_peers(),
            key_table=self.offer(table.memory),
        )

    def allocate_host(self, executor: Executor, nbytes: int) -> Memory:
        arenas = self._arenas.get(executor) or self._arenas.setdefault(executor, Arenas(executor, self.leases))
        try:
            memory, arena, offset = arenas.allocate(nbytes)
        except OSError as error:
            raise memfd.explain(f"{nbytes} bytes of host memory cannot be shared", error) from None
        self._keep(memory, arena=arena, offset=offset)
        return memory

    def offer(self, memory: Memory) -> wire.Shared:
        if memory not in self._offers:
            self._keep(memory, **(self._place_in_gpu(memory) if memory.kind == "gpu" else {}))
        shared = self._offers[memory]
        return shared.model_copy(update={"nbytes": memory.nbytes}) if memory.guard_bytes else shared

    def _keep(self, memory: Memory, **place: Any) -> None:
        shared = wire.Shared(name=secrets.token_hex(8), number=next(self.leases.numbers), nbytes=memory.nbytes, **place)
        self._offers[memory], self.by_name[shared.name] = shared, memory

    def _place_in_gpu(self, memory: Memory) -> dict[str, Any]:
        """Empty for memory that serves only this process. Any other is told so when it attaches."""
        if exported := memory.executor.export(memory):
            os.close(exported.fd)  # peers get one each, so that open buffers hold none
            slab = wire.Slab(name=exported.name, nbytes=exported.size, socket=self._serve())
            return {"slab": slab, "offset": exported.offset}
        from gpunetio_dma import gpus

        try:
            handle, offset = gpus.export(memory.executor, memory.address)
        except Unavailable:
            return {}
        return {"ipc": handle.hex(), "offset": offset}

    def _serve(self) -> wire.File | None:
        """If no socket can be opened, the memory still serves this process, and any other is told why not."""
        with contextlib.suppress(OSError):
            self.service = self.service or FdService(self.process, self._export)
        return self.service.socket if self.service else None

    def _export(self, name: str) -> int | None:
        memory = self.by_name.get(name)
        exported = memory.executor.export(memory) if memory else None
        return exported.fd if exported else None


_made: dict[None, Exports] = {}


def exports() -> Exports:
    """This process's own. A forked child starts afresh."""
    try:
        return _made.get(None) or _made.setdefault(None, Exports())
    except OSError as error:
        raise memfd.explain("p2p cannot share memory here", error) from None


def _forget_in_child() -> None:
    if (inherited := _made.pop(None, None)) and inherited.service:
        inherited.service.close_in_child()


os.register_at_fork(after_in_child=_forget_in_child)
