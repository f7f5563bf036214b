"""The proxy's CQs and QPs, whose rings are the provider's own."""

import contextlib
from typing import Any

from gpunetio.backend import Memory
from gpunetio_verbs_open.mlx5 import objects
from gpunetio_verbs_open.verbs import library
from gpunetio_verbs_open.verbs.device import RcDevice
from gpunetio_verbs_open.verbs.memory import Mr
from gpunetio_verbs_open.wqe.formats import CQE_BYTES, WQE_BYTES

Region = tuple[int, int, int, int]
"""The fields of a gpunetio_proxy_region."""


def create_cq(device: RcDevice, entries: int, undo: contextlib.ExitStack) -> Any:
    ffi, verbs = library.declarations(), library.load("verbs")
    made = verbs.ibv_create_cq(device.context, entries, ffi.NULL, ffi.NULL, 0)
    cq = library.made(made, "Creating a CQ", entries * CQE_BYTES)
    undo.callback(verbs.ibv_destroy_cq, cq)
    return cq


def create_qp(device: RcDevice, cq: Any, depth: int, undo: contextlib.ExitStack) -> Any:
    ffi, verbs = library.declarations(), library.load("verbs")
    sizes = {"max_send_wr": depth, "max_recv_wr": depth, "max_send_sge": 1, "max_recv_sge": 1}
    attributes = {"send_cq": cq, "recv_cq": cq, "cap": sizes, "qp_type": verbs.IBV_QPT_RC}
    if device.port.is_mlx5:
        # Told of only these operations, libmlx5 keeps each WQE to one block.
        atomics = ["ATOMIC_CMP_AND_SWP", "ATOMIC_FETCH_AND_ADD"] * ("atomics" in device.capabilities)
        operations = "RDMA_WRITE", "RDMA_WRITE_WITH_IMM", "SEND", "RDMA_READ", *atomics
        extended = {
            "comp_mask": verbs.IBV_QP_INIT_ATTR_PD | verbs.IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
            "pd": device.domain,
            "send_ops_flags": sum(getattr(verbs, f"IBV_QP_EX_WITH_{name}") for name in operations),
        }
        made = objects.create_direct(device.context, attributes | extended)
    else:
        made = verbs.ibv_create_qp(device.domain, ffi.new("struct ibv_qp_init_attr*", attributes))
    qp = library.made(made, "Creating a QP, with its doorbell page,", depth * WQE_BYTES)
    undo.callback(verbs.ibv_destroy_qp, qp)
    return qp


def region_of(memory: Memory, mr: Mr) -> Region:
    return memory.address, memory.nbytes, mr.key, mr.descriptor().key
