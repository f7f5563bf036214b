"""A reliable connection's life: made, connected, and made anew by a reset."""

import contextlib
import errno
import os
import secrets
from abc import abstractmethod
from typing import Any

from gpunetio import QueueError, UsageError
from gpunetio.backend import Queue, QueueRequest
from gpunetio_verbs_open import sysfs
from gpunetio_verbs_open.mlx5 import syndromes
from gpunetio_verbs_open.mlx5.rings import Rings
from gpunetio_verbs_open.verbs import library, wire
from gpunetio_verbs_open.verbs.device import RcDevice

RETRIES = 6  # one under the most, which Soft-RoCE takes to mean for ever: a lost peer would then have no cause
RNR_RETRIES = 7  # for ever, for a send that finds no receive: the kernel's deadline decides
RNR_PAUSE = 12  # 0.64 ms before such a send is tried again


class RcQueue(Queue):
    def __init__(self, device: RcDevice, request: QueueRequest, rings: Rings) -> None:
        self.depth = rings.depth
        self._device = device
        self._request = request
        self._rings = rings
        self._pair: Any = None
        self._objects = contextlib.ExitStack()
        self._region = device.register(rings.memory, "none")
        try:
            self._start()
        except BaseException:
            self.close()
            raise

    @abstractmethod
    def _create(self, undo: contextlib.ExitStack) -> Any:
        """Makes the queue pair on empty rings, and leaves in `undo` what destroys it."""

    def _connected(self) -> None:
        """The queue pair can now take posts."""

    def address(self) -> wire.Address:
        return self._device.fabric.address(self._live_pair().qp_num, self._psn)

    def connect(self, peer: wire.Address) -> None:
        verbs, fabric = library.load("verbs"), self._device.fabric
        receiving = {
            "qp_state": verbs.IBV_QPS_RTR,
            "ah_attr": fabric.path_to(peer),
            "path_mtu": (min(fabric.mtu, peer.mtu) >> 8).bit_length(),
            "dest_qp_num": peer.number,
            "rq_psn": peer.psn,
            "max_dest_rd_atomic": fabric.port.reads_served,
            "min_rnr_timer": RNR_PAUSE,
        }
        sending = {
            "qp_state": verbs.IBV_QPS_RTS,
            "sq_psn": self._psn,
            "timeout": fabric.ack_timeout,
            "retry_cnt": RETRIES,
            "rnr_retry": RNR_RETRIES,
            "max_rd_atomic": min(fabric.port.reads_issued, peer.read_depth),
        }
        if error := self._modify(receiving) or self._modify(sending):
            unreachable = error in (errno.ETIMEDOUT, errno.ENETUNREACH, errno.EHOSTUNREACH)
            remedy = "Check that it answers a ping from this port's interface" if unreachable else "Check gid_index"
            raise QueueError(
                f"{fabric.port.name} could not connect to {peer.gid.ipv4_mapped or peer.gid}: {os.strerror(error)}. "
                f"{remedy}, then reset() and connect again."
            )
        self._connected()

    def reset(self) -> None:
        """A card's completion index survives a move to RESET, while ours starts again: so all is made anew."""
        self._objects.close()
        self._rings.reset()
        self._start()

    def close(self) -> None:
        with contextlib.closing(self._region):
            self._objects.close()

    def describe(self, code: int) -> str:
        """When its link drops, a device may flush the queue and name no cause."""
        port, words = self._device.fabric.port, syndromes.describe(code)
        if sysfs.port_is_down(port.device, port.number):
            return f"{words}. {port.name} is down: restore its link, then reset both queues and connect them again"
        return words

    def _start(self) -> None:
        verbs, fabric = library.load("verbs"), self._device.fabric
        rights = verbs.IBV_ACCESS_REMOTE_WRITE | verbs.IBV_ACCESS_REMOTE_READ | verbs.IBV_ACCESS_REMOTE_ATOMIC
        joining = {"pkey_index": fabric.pkey_index, "port_num": fabric.port.number, "qp_access_flags": rights}
        self._psn = secrets.randbits(24)  # so that an older connection's packets are not taken for this one's
        with contextlib.ExitStack() as undo:
            undo.callback(setattr, self, "_pair", None)
            self._pair = self._create(undo)
            self._device.events.watch(self._pair, self._request.fail)
            undo.callback(self._device.events.forget, self._pair)
            library.check(self._modify({"qp_state": verbs.IBV_QPS_INIT, **joining}), "Initialising a queue pair")
            self._objects.push(undo.pop_all())

    def _live_pair(self) -> Any:
        if self._pair is None:
            raise UsageError("The queue's last reset() failed. Reset it again, or make a new one.")
        return self._pair

    def _modify(self, fields: dict[str, Any]) -> int:
        verbs = library.load("verbs")
        mask = sum(getattr(verbs, f"IBV_QP_{_MASKS.get(name, name.upper())}") for name in fields)
        attributes = library.declarations().new("struct ibv_qp_attr*", fields)
        return int(verbs.ibv_modify_qp(self._live_pair(), attributes, mask))


# Where a mask is not simply its field's name.
_MASKS = {
    "qp_state": "STATE",
    "port_num": "PORT",
    "qp_access_flags": "ACCESS_FLAGS",
    "ah_attr": "AV",
    "dest_qp_num": "DEST_QPN",
    "max_rd_atomic": "MAX_QP_RD_ATOMIC",
}
