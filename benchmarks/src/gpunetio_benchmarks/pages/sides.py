"""Ways to move pages between two processes' pools. Each process makes one end of each."""

import importlib
import os
import time
from pathlib import Path
from typing import Any, Protocol

import numpy

import gpunetio
from gpunetio import rdma
from gpunetio_benchmarks.pages.pool import Indices

UCX = {
    "UCX_TLS": "cuda_ipc,cuda_copy,sm,self,tcp",
    "UCX_NET_DEVICES": "lo",
    "UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on",  # else it reads GPU memory over tcp
    "UCX_LOG_LEVEL": "error",
    "NIXL_LOG_LEVEL": "ERROR",
}
PATIENCE = 60  # seconds


class Side(Protocol):
    address: list[str]

    def connect(self, address: list[str]) -> None: ...

    def move(self, is_put: bool, dst: Indices, src: Indices) -> None:
        """Returns once the pages have arrived."""


class Ours:
    def __init__(self, device: rdma.Device, pool: gpunetio.Buffer) -> None:
        self._link = gpunetio.Link(device, {"pool": pool})
        self.address = [self._link.address.decode()]
        self.notices = self._link.notices

    def connect(self, address: list[str]) -> None:
        self._link.connect(address[0].encode())

    def move(self, is_put: bool, dst: Indices, src: Indices, notice: bytes | None = None) -> None:
        (self._link.put_pages if is_put else self._link.get_pages)(dst, src, notice=notice).wait()


class BareKernel:
    def __init__(self, device: rdma.Device, pool: gpunetio.Buffer) -> None:
        self._device, self._pool, self._queue = device, pool, device.queue()
        self._kernel = gpunetio.compile(Path(__file__).with_name("bare.cu"), device).move
        self._grid = (64, 512) if device.info.executor == "cuda" else (2, 32)
        self.address = [self._queue.address.decode(), pool.descriptor.decode()]

    def connect(self, address: list[str]) -> None:
        self._queue.connect(address[0].encode())
        self._far = self._device.attach(address[1].encode())

    def move(self, is_put: bool, dst: Indices, src: Indices) -> None:
        lists, page_bytes = self._device.xp.asarray(numpy.concatenate((dst, src))), self._pool.shape[1] * 8
        self._kernel(*self._grid, (self._queue, self._pool, self._far, is_put, lists, dst.size, page_bytes)).wait()


class Nixl:
    """Its quickest way: descriptors for every page are prepared once, and a transfer picks from them by index."""

    def __init__(self, array: Any, gpu: int | None, has_thread: bool) -> None:
        os.environ.update(UCX)
        api = importlib.import_module("nixl_cu13._api")
        config = api.nixl_agent_config(enable_prog_thread=has_thread, backends=["UCX"])
        self._agent = api.nixl_agent(os.urandom(8).hex(), config)
        self._array, self._gpu, self._kind = array, gpu or 0, "DRAM" if gpu is None else "VRAM"
        self._base = array.ctypes.data if gpu is None else array.data.ptr
        self._agent.register_memory([(self._base, array.nbytes, self._gpu, "")], self._kind)
        self.address = [self._agent.get_agent_metadata().hex(), str(self._base)]

    def connect(self, address: list[str]) -> None:
        peer = self._agent.add_remote_agent(bytes.fromhex(address[0]))
        self._near, self._far = self._prepare("NIXL_INIT_AGENT", self._base), self._prepare(peer, int(address[1]))

    def move(self, is_put: bool, dst: Indices, src: Indices, notice: bytes = b"") -> None:
        agent, (near, far) = self._agent, (src, dst) if is_put else (dst, src)
        handle = agent.make_prepped_xfer("WRITE" if is_put else "READ", self._near, near, self._far, far, notice)
        state, end = agent.transfer(handle), time.monotonic() + PATIENCE
        while state == "PROC" and time.monotonic() < end:
            state = agent.check_xfer_state(handle)
        if state != "DONE":
            raise gpunetio.Error(f"NIXL's transfer is in the state {state}.")
        agent.release_xfer_handle(handle)

    def notices(self) -> list[bytes]:
        return [notice for some in self._agent.get_new_notifs().values() for notice in some]

    def _prepare(self, agent: str, base: int) -> Any:
        page_bytes = self._array.strides[0]
        rows = numpy.tile(numpy.array([base, page_bytes, self._gpu], "uint64"), (len(self._array), 1))
        rows[:, 0] += numpy.arange(len(rows), dtype="uint64") * page_bytes
        return self._agent.prep_xfer_dlist(agent, self._agent.get_xfer_descs(rows, self._kind))
