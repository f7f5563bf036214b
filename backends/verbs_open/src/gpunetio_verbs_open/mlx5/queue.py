import contextlib
import mmap

from gpunetio.backend import MemoryKind, QueueRequest
from gpunetio_verbs_open.mlx5 import objects
from gpunetio_verbs_open.mlx5.doorbells import AssistedDoorbell, BlueFlameDoorbell, Register, RegularDoorbell
from gpunetio_verbs_open.mlx5.gdrcopy import GPU_PAGE, GdrCopy
from gpunetio_verbs_open.verbs.device import RcDevice
from gpunetio_verbs_open.verbs.qp import Qp, VerbsQp
from gpunetio_verbs_open.verbs.queue import RcQueue
from gpunetio_verbs_open.wqe.formats import first_error
from gpunetio_verbs_open.wqe.rings import Rings


class Mlx5Context(RcDevice):
    """What the queues of an mlx5 device share."""

    flush_word: tuple[int, int] | None = None  # its address and key
    _gdrcopy: GdrCopy | None = None

    def gdrcopy(self) -> GdrCopy:
        self._gdrcopy = self._gdrcopy or self.at_close.enter_context(contextlib.closing(GdrCopy()))
        return self._gdrcopy


class Mlx5Queue(RcQueue):
    """CQEs and records stay in host memory: libmlx5 writes to them with the CPU as it makes the queue."""

    def __init__(self, device: Mlx5Context, request: QueueRequest, doorbell: str, wqes: MemoryKind) -> None:
        self._mlx5 = device
        self._doorbell_name = doorbell
        gdrcopy = device.gdrcopy() if doorbell == "cpu" and wqes == "gpu" else None
        rings = self._lay_out(request, wqes, GPU_PAGE if gdrcopy else mmap.PAGESIZE)
        self._mappings = contextlib.ExitStack()
        with contextlib.ExitStack() as undo:
            undo.push(self._mappings)
            self._assisted = AssistedDoorbell(request, rings, gdrcopy, self._mappings) if doorbell == "cpu" else None
            super().__init__(device, request, rings)
            undo.pop_all()

    def state(self) -> bytes:
        return self._rings.state(self._constants)

    def check(self) -> int:
        if self._qp is None:
            return 0
        send, receive = self._rings.address("send_cqes"), self._rings.address("receive_cqes")
        return first_error(send, receive, self.depth)

    def lost_posts(self) -> bool:
        """A NIC that has died writes no error CQE for `check` to find."""
        return self._rings.has_unfinished_send(self._assisted)

    def close(self) -> None:
        with self._mappings:
            super().close()

    def _lay_out(self, request: QueueRequest, wqes: MemoryKind, page: int) -> Rings:
        # libmlx5 wants the WQEs aligned to a 64th of their size, rounded up to a power of two.
        return Rings(request, "host", wqes, max(page, 2 << (request.depth - 1).bit_length()))

    def _make_qp(self, undo: contextlib.ExitStack) -> tuple[Qp, Register]:
        device = self._mlx5
        own_register = self._doorbell_name == "blueflame"
        native, register = objects.create(device.context, device.domain, self._rings, own_register, undo)
        return VerbsQp(device, native, self._request.report, undo), register

    def _kernels_doorbell(self, register: Register) -> RegularDoorbell:
        mapped = self._mlx5.map_register(register.address)
        if self._doorbell_name == "blueflame":
            return BlueFlameDoorbell(mapped, register.blueflame_bytes)
        return RegularDoorbell(mapped)

    def _create(self, undo: contextlib.ExitStack) -> Qp:
        device = self._mlx5
        ring_key = undo.enter_context(contextlib.closing(device.reg_mr(self._rings.memory))).key
        qp, register = self._make_qp(undo)
        if self._assisted:
            self._assisted.reset()
            self._assisted.serve(device.thread, register.address, undo)
        doorbell = self._assisted or self._kernels_doorbell(register)
        self._constants = self._rings.constants(qp.number, doorbell, doorbell.kind, ring_key)
        self._constants |= {"blueflame_bytes": register.blueflame_bytes, "max_payload": device.limits["max_send_bytes"]}
        return qp

    def _connected(self) -> None:
        if self._mlx5.flush_word:  # only a connected queue can post the flush
            self._constants["flush"], self._constants["flush_key"] = self._mlx5.flush_word
