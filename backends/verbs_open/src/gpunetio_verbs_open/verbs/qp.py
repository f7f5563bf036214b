"""A QP's moves between states."""

import contextlib
import errno
import os
from typing import Any, Protocol

from gpunetio import QueueError
from gpunetio_verbs_open.verbs import library, terms, wire
from gpunetio_verbs_open.verbs.device import RcDevice


class Qp(Protocol):
    """A QP that is ready to connect, whichever library made it."""

    number: int
    ece: wire.Ece | None  # the options that it can offer

    def connect(self, peer: wire.Address, psn: int) -> None:
        """`psn` numbers this end's first packet. `terms.agree` gives the other settings."""


class VerbsQp:
    """Takes a new ibv_qp, whose events go to `report` until `undo` runs."""

    def __init__(self, device: RcDevice, native: Any, report: int, undo: contextlib.ExitStack) -> None:
        verbs, fabric = library.load("verbs"), device.fabric
        self._fabric, self._native = fabric, native
        self.number: int = native.qp_num
        device.events.watch(native, report)
        undo.callback(device.events.forget, native)
        rights = verbs.IBV_ACCESS_REMOTE_WRITE | verbs.IBV_ACCESS_REMOTE_READ
        rights |= verbs.IBV_ACCESS_REMOTE_ATOMIC if "atomics" in device.capabilities else 0
        joining = {"pkey_index": fabric.pkey_index, "port_num": fabric.port.number, "qp_access_flags": rights}
        library.check(self._modify({"qp_state": verbs.IBV_QPS_INIT, **joining}), "Initialising a QP")
        ece = library.declarations().new("struct ibv_ece*")
        self.ece = None if verbs.ibv_query_ece(native, ece) else wire.Ece(vendor=ece.vendor_id, options=ece.options)

    def connect(self, peer: wire.Address, psn: int) -> None:
        verbs, fabric = library.load("verbs"), self._fabric
        agreed = terms.agree(fabric, self.ece, peer)
        receiving = {
            "qp_state": verbs.IBV_QPS_RTR,
            "ah_attr": agreed.path,
            "path_mtu": (agreed.mtu >> 8).bit_length(),
            "dest_qp_num": peer.number,
            "rq_psn": peer.psn,
            "max_dest_rd_atomic": agreed.reads_served,
            "min_rnr_timer": agreed.rnr_pause,
        }
        sending = {
            "qp_state": verbs.IBV_QPS_RTS,
            "sq_psn": psn,
            "timeout": agreed.ack_timeout,
            "retry_cnt": agreed.retries,
            "rnr_retry": agreed.rnr_retries,
            "max_rd_atomic": agreed.reads_issued,
        }
        if error := self._set_ece(agreed.ece) or self._modify(receiving) or self._modify(sending):
            unreachable = error in (errno.ETIMEDOUT, errno.ENETUNREACH, errno.EHOSTUNREACH)
            remedy = "Check that it answers a ping from this port's interface" if unreachable else "Check gid_index"
            raise QueueError(
                f"{fabric.port.name} could not connect to {peer.gid.ipv4_mapped or peer.gid}: {os.strerror(error)}. "
                f"{remedy}, then reset() and connect again."
            )

    def _set_ece(self, ece: wire.Ece | None) -> int:
        if ece is None:
            return 0
        wanted = library.declarations().new("struct ibv_ece*", {"vendor_id": ece.vendor, "options": ece.options})
        return int(library.load("verbs").ibv_set_ece(self._native, wanted))

    def _modify(self, fields: dict[str, Any]) -> int:
        verbs = library.load("verbs")
        mask = sum(getattr(verbs, f"IBV_QP_{_MASKS.get(name, name.upper())}") for name in fields)
        attributes = library.declarations().new("struct ibv_qp_attr*", fields)
        return int(verbs.ibv_modify_qp(self._native, attributes, mask))


# Where a mask is not simply its field's name.
_MASKS = {
    "qp_state": "STATE",
    "port_num": "PORT",
    "qp_access_flags": "ACCESS_FLAGS",
    "ah_attr": "AV",
    "dest_qp_num": "DEST_QPN",
    "max_rd_atomic": "MAX_QP_RD_ATOMIC",
}
