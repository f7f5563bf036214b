"""Raw packet QPs that libmlx5 makes, where DEVX cannot serve. It writes to their rings, so those are in host memory."""

import contextlib
import errno
from dataclasses import dataclass
from typing import Any

from gpunetio import Unavailable
from gpunetio.backend import eth
from gpunetio_eth.mlx5.matchers import NEEDS_NET_RAW
from gpunetio_eth.mlx5.queues import Matched
from gpunetio_eth.mlx5.rings import RECEIVE_SEGMENTS, Rings
from gpunetio_eth.mlx5.verbs_flows import Steering
from gpunetio_verbs_open.mlx5 import Nic, library, objects


@dataclass
class RawQp:
    native: Any
    number: int
    register: int

    def may_have_failed(self) -> bool:
        return True


class VerbsQueues:
    def __init__(self, nic: Nic) -> None:
        self._nic = nic
        about = library.declarations().new("struct mlx5dv_context*")
        library.check(library.load("mlx5").mlx5dv_query_device(nic.context, about), "Querying the NIC")
        real_time = about.flags & library.load("verbs").MLX5DV_CONTEXT_FLAGS_REAL_TIME_TS
        self.offered_stamps = {"cycles", "real_time"} if real_time else {"cycles"}

    def sending(self, rings: Rings, stamps: str, report: int, undo: contextlib.ExitStack) -> RawQp:
        qp = self._create(rings, stamps, report, undo)
        _move(qp.native, library.load("verbs").IBV_QPS_RTS)
        return qp

    def receiving(
        self, rings: Rings, stamps: str, report: int, wanted: eth.Filter, undo: contextlib.ExitStack
    ) -> Matched:
        qp = self._create(rings, stamps, report, undo)
        rings.post_receives()  # not sooner, since libmlx5 clears the record as it starts the QP
        return Steering(self._nic, qp.native, wanted, undo).matched

    def _create(self, rings: Rings, stamps: str, report: int, undo: contextlib.ExitStack) -> RawQp:
        nic, verbs, placement = self._nic, library.load("verbs"), objects.Placement(rings)
        parent = objects.parent_domain(nic.context, nic.domain, placement, False, undo)
        flag = getattr(verbs, "IBV_WC_EX_WITH_COMPLETION_TIMESTAMP" + "_WALLCLOCK" * (stamps == "real_time"))
        queue = objects.create_cq(nic.context, parent, placement, rings, "cqes", undo, flag)
        attributes = {
            "send_cq": queue,
            "recv_cq": queue,
            "cap": (rings.depth, 0, 1, 0) if rings.sends else (0, rings.depth, 0, RECEIVE_SEGMENTS),
            "qp_type": verbs.IBV_QPT_RAW_PACKET,
            "comp_mask": verbs.IBV_QP_INIT_ATTR_PD,
            "pd": parent,
        }
        placement.expect_qp()  # libmlx5 asks for each direction's ring apart, and for no bytes of the absent one
        made = objects.create_direct(nic.context, attributes)
        if not made and library.declarations().errno == errno.EPERM:
            raise Unavailable(NEEDS_NET_RAW)
        qp = placement.made(made, "Creating a raw packet queue", rings.room("wqes"))
        undo.callback(verbs.ibv_destroy_qp, qp)
        nic.events.watch(qp, report)
        undo.callback(nic.events.forget, qp)

        layout = objects.layout_of(qp, rings)
        name, ring = ("send ring", layout.sq) if rings.sends else ("receive ring", layout.rq)
        objects.expect(name, (ring.buf, ring.wqe_cnt, ring.stride), rings, "wqes", rings.stride)
        _move(qp, verbs.IBV_QPS_INIT, nic.port.number)
        _move(qp, verbs.IBV_QPS_RTR)
        return RawQp(qp, qp.qp_num, library.address_of(layout.bf.reg))


def _move(qp: Any, state: int, port: int = 0) -> None:
    verbs = library.load("verbs")
    attributes = library.declarations().new("struct ibv_qp_attr*", {"qp_state": state, "port_num": port})
    mask = verbs.IBV_QP_STATE | (verbs.IBV_QP_PORT if port else 0)
    library.check(verbs.ibv_modify_qp(qp, attributes, mask), "Starting a raw packet queue")
