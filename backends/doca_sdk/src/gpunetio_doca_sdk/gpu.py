"""The SDK's view of the GPU: memory for rings, and dma-bufs for buffers."""

import collections
import contextlib
import functools
import mmap
from typing import Any

from gpunetio.backend import Executor, Memory
from gpunetio_doca_sdk.sdk import declarations
from gpunetio_doca_sdk.sdk.calls import Sdk


class Gpu:
    """Freeing GPU memory waits for every kernel, so `undo` must run only when none is running. Until none is, the rings
    of a closed queue serve the next of that size."""

    def __init__(self, sdk: Sdk, executor: Executor, undo: contextlib.ExitStack) -> None:
        self._sdk, self._executor = sdk, executor
        self._allocated: set[int] = set()
        self._spare: dict[int, collections.deque[int]] = {}  # by size; finalisers append to them
        made = sdk.ffi.new("void**")
        self.call("doca_gpu_create", str(executor.pci_address).encode(), made)
        self.native = made[0]
        undo.callback(self.call, "doca_gpu_destroy", self.native)

    def call(self, name: str, *arguments: Any) -> None:
        with self._executor.current():
            self._sdk.call(name, *arguments)

    def allocate(self, nbytes: int) -> Memory:
        """Zeroed, and aligned to a page."""
        spare = self._spare.setdefault(nbytes, collections.deque())
        try:
            address = spare.pop()
        except IndexError:
            sdk, made = self._sdk, self._sdk.ffi.new("void**")
            layout = nbytes, mmap.PAGESIZE, declarations.GPU_MEMORY
            self.call("doca_gpu_mem_alloc", self.native, *layout, made, sdk.ffi.NULL)
            self._allocated.add(address := sdk.address(made[0]))
        release = functools.partial(self._give_back, spare, address)
        memory = Memory(self._executor, address, nbytes, "gpu", release, blocks=False)
        memory.write(bytes(nbytes))
        return memory

    def export_dmabuf(self, memory: Memory) -> tuple[int, int]:
        offset = memory.address % mmap.PAGESIZE
        size = offset + memory.nbytes + -(offset + memory.nbytes) % mmap.PAGESIZE
        fd = self._sdk.ffi.new("int*")
        self.call("doca_gpu_dmabuf_fd", self.native, self._sdk.pointer(memory.address - offset), size, fd)
        return fd[0], offset

    def free_all(self) -> None:
        with contextlib.ExitStack() as frees:  # all of them, whatever one raises
            for address in list(self._allocated):
                frees.callback(self._free, address)

    def _give_back(self, spare: collections.deque[int], address: int) -> None:
        spare.append(address)
        self._executor.put_off(functools.partial(self._free_one_of, spare))

    def _free_one_of(self, spare: collections.deque[int]) -> None:
        with contextlib.suppress(IndexError):  # it serves another queue now
            self._free(spare.pop())

    def _free(self, address: int) -> None:
        if address in self._allocated:  # the device's close may have come first
            self._allocated.remove(address)
            self.call("doca_gpu_mem_free", self.native, self._sdk.pointer(address))
