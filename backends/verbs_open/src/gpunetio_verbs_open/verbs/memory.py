"""Registers memory with a NIC. GPU memory goes by dma-buf, else by the peer-memory module."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from gpunetio import Unavailable
from gpunetio.backend import Access, Buffer, Memory
from gpunetio_verbs_open.verbs import library, wire

Export = Callable[[Memory], tuple[int, int]]
"""As Executor.export_dmabuf."""


Register = Callable[[Memory, int], tuple[Any, str]]
"""Takes access flags, and gives an ibv_mr and its route."""


class Mr(Buffer):
    """`route` says how it was registered: "host", "dma-buf", "peer memory" or "Data Direct"."""

    def __init__(self, memory: Memory, rights: int, register: Register) -> None:
        self._address = memory.address
        self._native: Any = None
        self.route = ""
        self.before_closing = contextlib.ExitStack()
        # A NIC refuses an empty MR, and looks at no key for an empty transfer.
        if memory.nbytes:
            self._native, self.route = register(memory, rights)
        self.key = self._native.lkey if self._native else 0

    def descriptor(self) -> wire.Descriptor:
        return wire.Descriptor(address=self._address, key=self._native.rkey if self._native else 0)

    def close(self) -> None:
        self.before_closing.close()
        native, self._native = self._native, None
        if native:
            library.check(library.load("verbs").ibv_dereg_mr(native), "Deregistering memory")


def rights_for(memory: Memory, access: Access, *, atomics: bool, relaxed: bool) -> int:
    """On PCIe a `relaxed` write may overtake earlier ones, while a strict one waits for them all, relaxed or not.
    A NIC that has no relaxed ordering ignores the flag."""
    verbs = library.load("verbs")
    read = verbs.IBV_ACCESS_REMOTE_READ
    write = read | verbs.IBV_ACCESS_REMOTE_WRITE | atomics * verbs.IBV_ACCESS_REMOTE_ATOMIC
    local = 0 if memory.readonly else verbs.IBV_ACCESS_LOCAL_WRITE
    return int({"none": 0, "read": read, "write": write}[access] | local | relaxed * verbs.IBV_ACCESS_RELAXED_ORDERING)


@contextlib.contextmanager
def exported(memory: Memory, export: Export) -> Iterator[tuple[int, int]]:
    """A dma-buf, and the memory's offset in it. What is registered meanwhile holds its own reference."""
    fd, offset = export(memory)
    try:
        yield fd, offset
    finally:
        os.close(fd)


def register(domain: Any, memory: Memory, rights: int, export: Export) -> tuple[Any, str]:
    ffi, verbs = library.declarations(), library.load("verbs")

    def by_address() -> Any:
        return verbs.ibv_reg_mr_iova2(domain, ffi.cast("void*", memory.address), memory.nbytes, memory.address, rights)

    if memory.kind == "host":
        return library.made(by_address(), "Registering memory", memory.nbytes), "host"
    try:
        return _by_dmabuf(domain, memory, rights, export), "dma-buf"
    except Unavailable as dmabuf:
        if mr := by_address():
            return mr, "peer memory"
        raise Unavailable(
            f"The NIC cannot reach GPU memory. By dma-buf: {dmabuf} By peer memory: {os.strerror(ffi.errno)}. "
            "Use NVIDIA's open kernel modules on Linux 5.12 or later, or load nvidia-peermem, or use host memory."
        ) from None


def _by_dmabuf(domain: Any, memory: Memory, rights: int, export: Export) -> Any:
    ffi, verbs = library.declarations(), library.load("verbs")
    if not hasattr(verbs, "ibv_reg_dmabuf_mr"):
        raise Unavailable("libibverbs is older than rdma-core 34.")
    with exported(memory, export) as (fd, offset):
        mr = verbs.ibv_reg_dmabuf_mr(domain, offset, memory.nbytes, memory.address, fd, rights)
        if not mr:
            raise Unavailable(f"the NIC's driver refused it: {os.strerror(ffi.errno)}.")
        return mr
