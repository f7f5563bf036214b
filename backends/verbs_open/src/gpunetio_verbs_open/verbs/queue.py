"""A reliable connection's life: made, connected, and made anew by a reset."""

import contextlib
import secrets
from abc import abstractmethod

from gpunetio import UsageError, WireError
from gpunetio.backend import Queue, QueueRequest
from gpunetio_verbs_open import sysfs
from gpunetio_verbs_open.verbs import terms, wire
from gpunetio_verbs_open.verbs.device import RcDevice
from gpunetio_verbs_open.verbs.qp import Qp
from gpunetio_verbs_open.wqe import syndromes
from gpunetio_verbs_open.wqe.rings import Rings


class RcQueue(Queue):
    def __init__(self, device: RcDevice, request: QueueRequest, rings: Rings) -> None:
        self.depth = rings.depth
        self._device = device
        self._request = request
        self._rings = rings
        self._qp: Qp | None = None
        self._objects = contextlib.ExitStack()
        try:
            self._start()
        except BaseException:
            self.close()
            raise

    @abstractmethod
    def _create(self, undo: contextlib.ExitStack) -> Qp:
        """Makes the QP on empty rings, and leaves in `undo` what destroys it."""

    def _connected(self) -> None:
        """The QP can now take posts."""

    def address(self) -> wire.Address:
        qp = self._live_qp()
        return self._device.fabric.address(qp.number, self._psn, qp.ece)

    def connect(self, peer: wire.Address) -> None:
        if not peer.atomics:
            raise WireError(
                "The peer's NIC has no atomics, so signals must pass through a host thread at both ends. Open this "
                "end with backend='verbs_open' and driver = 'proxy'."
            )
        self._live_qp().connect(peer, self._psn)
        self._connected()

    def reset(self) -> None:
        """A NIC's CQE index survives a move to RESET, while ours starts again: so all is made anew."""
        self._objects.close()
        self._rings.reset()
        self._start()

    def close(self) -> None:
        self._objects.close()

    def describe(self, code: int) -> str:
        """When its link drops, a device may flush the queue and name no cause."""
        port, words = self._device.fabric.port, syndromes.describe(code)
        if sysfs.port_is_down(port.device, port.number):
            return f"{words}. {port.name} is down: restore its link, then reset both queues and connect them again"
        return words

    def stall_advice(self) -> str:
        return (
            "If a post was waiting, the peer may have exited or its link be down: the NIC tries for "
            f"{terms.patience(self._device.fabric):.3g} s or more (ack_timeout) before it says so."
        )

    def _start(self) -> None:
        self._psn = secrets.randbits(24)  # so that an older connection's packets are not taken for this one's
        with contextlib.ExitStack() as undo:
            undo.callback(setattr, self, "_qp", None)
            self._qp = self._create(undo)
            self._objects.push(undo.pop_all())

    def _live_qp(self) -> Qp:
        if self._qp is None:
            raise UsageError("The queue's last reset() failed. Reset it again, or make a new one.")
        return self._qp
