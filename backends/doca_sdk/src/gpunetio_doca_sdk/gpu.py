"""The SDK's view of the GPU: memory for rings, and dma-bufs for buffers."""

import contextlib
import functools
import mmap
from typing import Any

from gpunetio.backend import Executor, Memory
from gpunetio_doca_sdk.sdk import declarations
from gpunetio_doca_sdk.sdk.calls import Sdk


class Gpu:
    """Freeing GPU memory waits for every kernel, so `undo` must run only when none is running."""

    def __init__(self, sdk: Sdk, executor: Executor, undo: contextlib.ExitStack) -> None:
        self._sdk, self._executor = sdk, executor
        self._allocated: dict[object, int] = {}
        made = sdk.ffi.new("void**")
        self.call("doca_gpu_create", str(executor.pci_address).encode(), made)
        self.native = made[0]
        undo.callback(self.call, "doca_gpu_destroy", self.native)

    def call(self, name: str, *arguments: Any) -> None:
        with self._executor.current():
            self._sdk.call(name, *arguments)

    def allocate(self, nbytes: int) -> Memory:
        sdk, token = self._sdk, object()
        made = sdk.ffi.new("void**")
        self.call("doca_gpu_mem_alloc", self.native, nbytes, mmap.PAGESIZE, declarations.GPU_MEMORY, made, sdk.ffi.NULL)
        self._allocated[token] = address = sdk.address(made[0])
        return Memory(self._executor, address, nbytes, "gpu", functools.partial(self._free, token))

    def export_dmabuf(self, memory: Memory) -> tuple[int, int]:
        offset = memory.address % mmap.PAGESIZE
        size = offset + memory.nbytes + -(offset + memory.nbytes) % mmap.PAGESIZE
        fd = self._sdk.ffi.new("int*")
        self.call("doca_gpu_dmabuf_fd", self.native, self._sdk.pointer(memory.address - offset), size, fd)
        return fd[0], offset

    def free_all(self) -> None:
        with contextlib.ExitStack() as frees:  # all of them, whatever one raises
            for token in list(self._allocated):
                frees.callback(self._free, token)

    def _free(self, token: object) -> None:
        if address := self._allocated.pop(token, None):
            self.call("doca_gpu_mem_free", self.native, self._sdk.pointer(address))
