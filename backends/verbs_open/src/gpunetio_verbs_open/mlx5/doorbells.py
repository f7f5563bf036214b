"""The three ways in which a kernel rings a NIC. mlx5/doorbells.cuh is their device half."""

import contextlib
from dataclasses import dataclass

from gpunetio import Unavailable
from gpunetio.backend import Doorbell, Drain, HostDoorbell, HostThread, QueueRequest
from gpunetio_verbs_open._native import lib
from gpunetio_verbs_open.wqe.formats import WQE_BYTES, CpuRinger


@dataclass(frozen=True)
class Register:
    """Where a QP is rung."""

    address: int  # for the CPU
    blueflame_bytes: int = 0


class RegularDoorbell(Doorbell):
    """The kernel stores 8 bytes to the NIC's register."""

    name = "regular"
    kind = lib.GPUNETIO_MLX5_DOORBELL_REGISTER

    def __init__(self, mapped_register: int) -> None:
        self.address = mapped_register

    def reset(self) -> None:
        """A register keeps nothing."""


class BlueFlameDoorbell(RegularDoorbell):
    """The kernel copies a lone WQE to the register in one write, which saves the NIC fetching it."""

    name = "blueflame"
    kind = lib.GPUNETIO_MLX5_DOORBELL_BLUEFLAME

    def __init__(self, mapped_register: int, register_bytes: int) -> None:
        if register_bytes < WQE_BYTES:
            raise Unavailable("This NIC, or MLX5_SHUT_UP_BF, allows no BlueFlame. Set doorbell to 'auto'.")
        super().__init__(mapped_register)


class AssistedDoorbell(HostDoorbell):
    """The kernel stores a word, and a host thread rings."""

    kind = lib.GPUNETIO_MLX5_DOORBELL_HOST

    def __init__(self, request: QueueRequest) -> None:
        super().__init__(request)
        self._request = request

    def serve(self, thread: HostThread, ringer: CpuRinger, undo: contextlib.ExitStack) -> None:
        """Has `thread` ring a new QP until `undo` runs."""
        self.reset()
        undo.callback(lambda: ringer)  # it outlives its drain
        undo.callback(Drain(thread, self._request, self, context=ringer.context, post=ringer.function).close)
