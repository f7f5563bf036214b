"""Ethernet queues that firmware commands make, so that their rings may lie in GPU memory.

An SQ sends through a TIS. Flow rules lead to a TIR, which feeds an RQ. The TIS and TIRs share a transport domain, so
the port does not receive what it sends."""

import contextlib
from dataclasses import dataclass

from gpunetio import Unavailable
from gpunetio.backend import eth
from gpunetio_eth.mlx5 import commands, matchers
from gpunetio_eth.mlx5.queues import Matched
from gpunetio_eth.mlx5.rings import CQ_RECORD_OFFSET, Rings
from gpunetio_verbs_open.mlx5 import Firmware, Nic, Object, Uar, library, record_fields

HAS_VPORT = 1  # among a mlx5dv_port's flags


@dataclass
class Sq:
    native: Object
    number: int
    register: int

    def may_have_failed(self) -> bool:
        try:
            return self.native.query(commands.QUERY_SQ, sqn=self.number)["state"] == commands.ERROR
        except Unavailable:
            return True


class DevxQueues:
    def __init__(self, nic: Nic, undo: contextlib.ExitStack) -> None:
        self._nic, self._firmware = nic, Firmware(nic)
        _check_port(nic)
        offered = self._firmware.run(commands.QUERY_HCA_CAP, op_mod=commands.CURRENT_GENERAL)
        sq_stamps, rq_stamps = (commands.OFFERED_STAMPS[offered[f"{kind}_ts_format"]] for kind in ("sq", "rq"))
        self.offered_stamps = sq_stamps & rq_stamps
        self._domain = self._firmware.create(commands.ALLOC_TRANSPORT_DOMAIN, undo).answer["transport_domain"]
        self._tis = self._firmware.create(commands.CREATE_TIS, undo, transport_domain=self._domain).answer["tisn"]

    def sending(self, rings: Rings, stamps: str, report: int, undo: contextlib.ExitStack) -> Sq:
        uar = self._firmware.shared_uar()
        fields = self._work_queue(rings, stamps, uar, undo) | {"tis_lst_sz": 1, "tis_num_0": self._tis}
        sq = self._firmware.create(commands.CREATE_SQ, undo, **fields, uar_page=uar.id)
        self._nic.events.watch_devx(sq.native, report, undo)
        sq.modify(commands.MODIFY_SQ, sqn=sq.answer["sqn"], state=commands.READY)
        return Sq(sq, sq.answer["sqn"], uar.register)

    def receiving(
        self, rings: Rings, stamps: str, report: int, wanted: eth.Filter, undo: contextlib.ExitStack
    ) -> Matched:
        fields = self._work_queue(rings, stamps, self._firmware.shared_uar(), undo)
        rq = self._firmware.create(commands.CREATE_RQ, undo, **fields, vsd=1)  # VLAN tags stay in the frame
        self._nic.events.watch_devx(rq.native, report, undo)
        number = rq.answer["rqn"]
        rq.modify(commands.MODIFY_RQ, rqn=number, state=commands.READY)
        rings.post_receives()
        tir = self._firmware.create(commands.CREATE_TIR, undo, inline_rqn=number, transport_domain=self._domain)
        counter = matchers.Counter(self._nic.context, undo)
        destination = {"type": library.load("mlx5").MLX5DV_FLOW_ACTION_DEST_DEVX, "obj": tir.native}
        for tag in (0,) if wanted.vlan is None else (matchers.CUSTOMER_TAG, matchers.SERVICE_TAG):
            matchers.add_rules(self._nic.context, destination, wanted, tag, counter, undo)
        return counter.packets

    def _work_queue(self, rings: Rings, stamps: str, uar: Uar, undo: contextlib.ExitStack) -> dict[str, int]:
        """Makes its CQ, and gives the fields that an SQ and an RQ share."""
        wqes, cqes, records = (self._firmware.pin(rings, part, undo) for part in ("wqes", "cqes", "record"))
        return record_fields(records, 0) | {
            "cqn": self._firmware.create_cq(cqes, rings.depth, (records, CQ_RECORD_OFFSET), uar, undo),
            "flush_in_error_en": 1,
            "ts_format": commands.STAMP_FORMATS[stamps],
            "wq_type": commands.CYCLIC,
            "pd": self._firmware.pd,
            "log_wq_stride": rings.stride.bit_length() - 1,
            "log_wq_sz": rings.depth.bit_length() - 1,
            "wq_umem_id": wqes,
            "wq_umem_valid": 1,
        }


def _check_port(nic: Nic) -> None:
    """Such queues belong to the function's own port. In switchdev mode an SQ also needs a rule in the NIC's switch to
    reach the wire, which Linux adds only for those that it makes."""
    flags, mlx5 = library.declarations().new("uint64_t[8]"), library.load("mlx5")
    mlx5._mlx5dv_query_port(nic.context, nic.port.number, flags, library.declarations().sizeof(flags))
    if flags[0] & HAS_VPORT:
        raise Unavailable(f"{nic.port.name} is in switchdev mode, where queues made by DEVX cannot reach the wire.")
    if nic.port.number != 1:
        raise Unavailable(f"{nic.port.name} is not its device's first port, which alone has queues made by DEVX.")
