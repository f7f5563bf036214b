"""The three ways in which a kernel rings a card. mlx5/doorbells.cuh is their device half."""

import contextlib
from dataclasses import dataclass
from typing import Any

from gpunetio import Unavailable
from gpunetio.backend import Doorbell, Drain, HostThread, QueueRequest
from gpunetio_verbs_open._native import ffi, lib
from gpunetio_verbs_open.mlx5.gdrcopy import GPU_PAGE, GdrCopy
from gpunetio_verbs_open.mlx5.rings import ENTRY, Rings


@dataclass(frozen=True)
class Register:
    """Where a queue pair is rung."""

    address: int  # for the CPU
    blueflame_bytes: int = 0


class RegularDoorbell(Doorbell):
    """The kernel stores 8 bytes to the card's register."""

    name = "regular"
    kind = lib.GPUNETIO_MLX5_DOORBELL_REGISTER

    def __init__(self, mapped_register: int) -> None:
        self.address = mapped_register

    def reset(self) -> None:
        """A register keeps nothing."""


class BlueFlameDoorbell(RegularDoorbell):
    """The kernel copies a lone entry to the register, which saves the card fetching it."""

    name = "blueflame"
    kind = lib.GPUNETIO_MLX5_DOORBELL_BLUEFLAME

    def __init__(self, mapped_register: int, half_bytes: int) -> None:
        if half_bytes < ENTRY:
            raise Unavailable("This card, or MLX5_SHUT_UP_BF, allows no BlueFlame. Set doorbell to 'auto'.")
        super().__init__(mapped_register)


class AssistedDoorbell(Doorbell):
    """The kernel stores a word, and a host thread rings. With GDRCopy, the word and entries are in GPU memory."""

    name = "cpu"
    kind = lib.GPUNETIO_MLX5_DOORBELL_HOST

    def __init__(
        self, request: QueueRequest, rings: Rings, gdrcopy: GdrCopy | None, undo: contextlib.ExitStack
    ) -> None:
        self._request, self._rings = request, rings
        self._entries = rings.address("send_entries")
        if gdrcopy is None:
            self._word = request.allocate(4, "host")
            self.address = self._mapped = self._word.address
        else:
            self._word = request.allocate(2 * GPU_PAGE)
            self.address = self._word.address + -self._word.address % GPU_PAGE
            self._mapped = gdrcopy.map(self.address, 4, undo)
            self._entries = gdrcopy.map(self._entries, rings.room("send_entries"), undo)

    @property
    def host_address(self) -> int:
        return self._mapped

    def reset(self) -> None:
        self._word.write(bytes(4), self.address - self._word.address)

    def serve(self, thread: HostThread, register: int, undo: contextlib.ExitStack) -> None:
        """Has `thread` ring `register` until `undo` runs."""
        fields = {"record": self._rings.address("record") + 4, "doorbell": register, "depth": self._rings.depth}
        assist: Any = ffi.new("gpunetio_mlx5_assist*", fields | {"entries": self._entries})
        undo.callback(lambda: assist)  # it outlives its drain
        context, post = (int(ffi.cast("uintptr_t", p)) for p in (assist, ffi.addressof(lib, "gpunetio_mlx5_ring")))
        undo.callback(Drain(thread, self._request, self, context=context, post=post).close)
