"""A queue that kernels post to and a ConnectX executes, whoever makes its QP."""

import contextlib
import mmap
from dataclasses import dataclass
from typing import Protocol

from gpunetio import Error, Unavailable
from gpunetio.backend import MemoryKind, QueueRequest
from gpunetio_verbs_open.devx.qp import DevxQp
from gpunetio_verbs_open.mlx5 import objects
from gpunetio_verbs_open.mlx5.context import Mlx5Context
from gpunetio_verbs_open.mlx5.doorbells import AssistedDoorbell, BlueFlameDoorbell, Register, RegularDoorbell
from gpunetio_verbs_open.verbs.qp import Qp, VerbsQp
from gpunetio_verbs_open.verbs.queue import RcQueue
from gpunetio_verbs_open.wqe import formats
from gpunetio_verbs_open.wqe.rings import NIC_PAGE, Rings

BLUEFLAME_BYTES = 256  # of a DEVX register


@dataclass(frozen=True)
class Plan:
    """How a device's queues are made."""

    doorbell: str
    maker: str
    rings: MemoryKind

    def __str__(self) -> str:
        return f"{self.doorbell} by {self.maker} with {self.rings} rings"

    @property
    def records(self) -> MemoryKind:
        """A host thread writes the record of a queue that it rings."""
        return "host" if self.doorbell == "cpu" else self.rings


class Askable(Qp, Protocol):
    def may_have_failed(self) -> bool:
        """False if the firmware says that it has not. It makes no CUDA call."""


class Mlx5Queue(RcQueue):
    """Its QP is made by firmware commands."""

    _qp: Askable | None

    def __init__(self, device: Mlx5Context, request: QueueRequest, plan: Plan) -> None:
        self._mlx5, self._plan = device, plan
        self._assisted = AssistedDoorbell(request) if plan.doorbell == "cpu" else None
        super().__init__(device, request, self._lay_out(request))

    def state(self) -> bytes:
        return self._rings.state(self._constants)

    def check(self) -> int:
        if self._qp is None:
            return 0
        try:
            # A copy from GPU memory can be held up until a waiting kernel ends, and the caller may mean to end it.
            if self._plan.rings == "gpu" and self._mlx5.executor.may_be_waiting() and not self._qp.may_have_failed():
                return 0
            return self._rings.first_error()
        except Error:  # CUDA has failed, which the kernel's launch reports
            return 0

    def lost_posts(self) -> bool:
        """A NIC that has died writes no error CQE for `check` to find."""
        try:
            return self._rings.has_unfinished_send(self._assisted)
        except Error:
            return True

    def _lay_out(self, request: QueueRequest) -> Rings:
        return Rings(request, self._plan.rings, self._plan.records, NIC_PAGE)

    def _make_qp(self, undo: contextlib.ExitStack) -> tuple[Qp, Register]:
        firmware = self._mlx5.firmware
        is_own = self._plan.doorbell == "blueflame"  # two queues' copies could interleave
        uar = firmware.blueflame_uar(undo) if is_own else firmware.shared_uar()
        qp = DevxQp(firmware, self._mlx5.fabric, self._rings, uar, self._request.report, undo)
        return qp, Register(uar.register, BLUEFLAME_BYTES * is_own)

    def _kernels_doorbell(self, register: Register) -> RegularDoorbell:
        mapped = self._mlx5.map_register(register.address)
        if self._plan.doorbell == "blueflame":
            return BlueFlameDoorbell(mapped, register.blueflame_bytes)
        return RegularDoorbell(mapped)

    def _create(self, undo: contextlib.ExitStack) -> Qp:
        device = self._mlx5
        qp, register = self._make_qp(undo)
        if self._assisted:
            ringer = formats.CpuRinger(
                record=self._rings.address("send_record"), register=register.address, number=qp.number
            )
            self._assisted.serve(device.thread, ringer, undo)
        doorbell = self._assisted or self._kernels_doorbell(register)
        discard, key = device.scratch
        self._constants = self._rings.constants(qp.number, doorbell, doorbell.kind, key)
        self._constants |= {"discard": discard, "max_payload": device.limits["max_send_bytes"]}
        if self._plan.records == "gpu":
            self._request.memory.append(device.placement)
            self._constants["placement"] = device.placement.address
        return qp

    def _connected(self) -> None:
        if self._mlx5.flushes:  # only a connected queue can post the flush
            self._constants["flush"], self._constants["flush_key"] = self._mlx5.scratch


class VerbsQueue(Mlx5Queue):
    """Its QP is made by libmlx5, which writes to CQEs and records with the CPU. So its rings are in host memory."""

    def _lay_out(self, request: QueueRequest) -> Rings:
        if self._plan.rings == "gpu":
            raise Unavailable("Rings in GPU memory need DEVX. Set queues or rings to 'auto'.")
        # libmlx5 wants the WQEs aligned to a 64th of their size, rounded up to a power of two.
        return Rings(request, "host", alignment=max(mmap.PAGESIZE, 2 << (request.depth - 1).bit_length()))

    def _make_qp(self, undo: contextlib.ExitStack) -> tuple[Qp, Register]:
        device, own_register = self._mlx5, self._plan.doorbell == "blueflame"
        native, register = objects.create(device.context, device.domain, self._rings, own_register, undo)
        return VerbsQp(device, native, self._request.report, undo), register
