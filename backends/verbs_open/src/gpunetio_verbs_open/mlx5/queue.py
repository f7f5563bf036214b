from __future__ import annotations

import contextlib
import mmap
from typing import TYPE_CHECKING

from gpunetio.backend import MemoryKind, QueueRequest
from gpunetio_verbs_open._native import lib
from gpunetio_verbs_open.mlx5 import objects
from gpunetio_verbs_open.mlx5.doorbells import AssistedDoorbell, BlueFlameDoorbell, Register, RegularDoorbell
from gpunetio_verbs_open.mlx5.gdrcopy import GPU_PAGE
from gpunetio_verbs_open.mlx5.rings import Rings
from gpunetio_verbs_open.verbs.pair import Pair, VerbsPair
from gpunetio_verbs_open.verbs.queue import RcQueue

if TYPE_CHECKING:
    from gpunetio_verbs_open.mlx5.device import Mlx5Device


class Mlx5Queue(RcQueue):
    """Completions and records stay in host memory: libmlx5 writes to them with the CPU as it makes the queue."""

    def __init__(self, device: Mlx5Device, request: QueueRequest, doorbell: str, entries: MemoryKind) -> None:
        self._mlx5 = device
        self._doorbell_name = doorbell
        gdrcopy = device.gdrcopy() if doorbell == "cpu" and entries == "gpu" else None
        rings = self._lay_out(request, entries, GPU_PAGE if gdrcopy else mmap.PAGESIZE)
        self._mappings = contextlib.ExitStack()
        with contextlib.ExitStack() as undo:
            undo.push(self._mappings)
            self._assisted = AssistedDoorbell(request, rings, gdrcopy, self._mappings) if doorbell == "cpu" else None
            super().__init__(device, request, rings)
            undo.pop_all()

    def state(self) -> bytes:
        return self._rings.state(self._constants)

    def check(self) -> int:
        if self._pair is None:
            return 0
        send, receive = self._rings.address("send_completions"), self._rings.address("receive_completions")
        return int(lib.gpunetio_mlx5_first_error(send, receive, self.depth))

    def close(self) -> None:
        with self._mappings:
            super().close()

    def _lay_out(self, request: QueueRequest, entries: MemoryKind, page: int) -> Rings:
        # libmlx5 wants the entries aligned to a 64th of their size, rounded up to a power of two.
        return Rings(request, "host", entries, max(page, 2 << (request.depth - 1).bit_length()))

    def _make_pair(self, undo: contextlib.ExitStack) -> tuple[Pair, Register]:
        device = self._mlx5
        own_register = self._doorbell_name == "blueflame"
        native, register = objects.create(device.context, device.domain, self._rings, own_register, undo)
        return VerbsPair(device, native, self._request.fail, undo), register

    def _kernels_doorbell(self, register: Register) -> RegularDoorbell:
        mapped = self._mlx5.map_register(register.address)
        if self._doorbell_name == "blueflame":
            return BlueFlameDoorbell(mapped, register.blueflame_bytes)
        return RegularDoorbell(mapped)

    def _create(self, undo: contextlib.ExitStack) -> Pair:
        device = self._mlx5
        pair, register = self._make_pair(undo)
        if self._assisted:
            self._assisted.reset()
            self._assisted.serve(device.thread, register.address, undo)
        doorbell = self._assisted or self._kernels_doorbell(register)
        self._constants = self._rings.constants(pair.number, doorbell, doorbell.kind, self._region.key)
        self._constants |= {"blueflame_bytes": register.blueflame_bytes, "max_payload": device.limits["max_send_bytes"]}
        return pair

    def _connected(self) -> None:
        if self._mlx5.flush_word:  # only a connected queue can post the flush
            self._constants["flush"], self._constants["flush_key"] = self._mlx5.flush_word
