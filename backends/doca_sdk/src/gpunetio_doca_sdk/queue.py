"""Has the SDK make a QP on our rings, and asks it where they and the doorbell are."""

import contextlib
import mmap
from typing import Any

from gpunetio import Unavailable
from gpunetio.backend import Memory, MemoryKind, QueueRequest
from gpunetio_doca_sdk.context import SdkContext
from gpunetio_doca_sdk.qp import SdkQp
from gpunetio_doca_sdk.sdk import declarations
from gpunetio_doca_sdk.sdk.calls import SdkError
from gpunetio_verbs_open.mlx5 import Mlx5Queue, Plan, Register, RegularDoorbell, Rings, formats


class NoRecordDoorbell(RegularDoorbell):
    """The kernel stores the ring's end to the register, and the NIC reads no record."""

    name = "no_record"
    kind = formats.DOORBELL_OWN


class SdkQueue(Mlx5Queue):
    def __init__(self, device: SdkContext, request: QueueRequest, plan: Plan) -> None:
        self._owner, self._sdk = device, device.sdk
        self._page = device.doorbell_page()
        super().__init__(device, request, plan)

    def lost_posts(self) -> bool:
        """With no record, the host cannot tell what was rung, so it assumes the worst."""
        return self._plan.doorbell == "no_record" or super().lost_posts()

    def _lay_out(self, request: QueueRequest) -> Rings:
        def allocate(nbytes: int, kind: MemoryKind) -> Memory:
            if kind == "host" or self._owner.gpu is None:
                return request.allocate(nbytes, kind)
            request.memory.append(self._owner.gpu.allocate(nbytes))
            return request.memory[-1]

        plan, trailer = self._plan, 0 if "cq_record_apart" in self._sdk.features else declarations.CQ_RECORD_BYTES
        return Rings(request, plan.rings, plan.records, mmap.PAGESIZE, trailer=trailer, owner_bit=1, allocate=allocate)

    def _make_qp(self, undo: contextlib.ExitStack) -> tuple[SdkQp, Register]:
        sdk, device, rings = self._sdk, self._owner, self._rings
        umems = {part: self._pin(part, undo) for part in dict.fromkeys(("wqes", rings.records_within))}
        records = umems[rings.records_within]
        values = {
            "send_cq": self._create_cq("send", records, undo),
            "receive_cq": self._create_cq("receive", records, undo),
            "external_datapath_en": 1,
            "external_uar": self._page,
            "external_umem": (umems["wqes"], 0),
            "external_dbr_umem": (records, rings.offset_of("record")),
            "pd": device.sdk_domain,
            "sq_wr": rings.depth,
            "rq_wr": rings.depth,
            "send_max_sges": 1,
            "receive_max_sges": 1,
            "qp_type": declarations.RELIABLE_CONNECTION,
        }
        if self._plan.doorbell == "no_record":
            values["send_dbr_mode"] = declarations.NO_RECORD
        if device.config.ordering != "auto":
            values["ordering_semantic"] = declarations.ORDERINGS[device.config.ordering]
        with sdk.attributes("qp_init", values) as attributes:
            native = sdk.make("doca_verbs_qp_create", "doca_verbs_qp_destroy", undo, device.sdk_context, attributes)

        found = sdk.ask("doca_verbs_qp_get_wq", native, "void*", "uint32_t", "void*", "uint32_t", "uint32_t")
        ours = [
            rings.address("send_wqes"),
            rings.depth,
            rings.address("receive_wqes"),
            rings.depth,
            formats.SEGMENT_BYTES,
        ]
        _expect("doca_verbs_qp_get_wq", found, ours)
        record = sdk.address(sdk.functions["doca_verbs_qp_get_dbr_addr"](native))
        _expect("doca_verbs_qp_get_dbr_addr", [record], [rings.address("record")])
        if not (register := sdk.address(sdk.functions["doca_verbs_qp_get_uar_addr"](native))):
            raise Unavailable("doca_verbs_qp_get_uar_addr failed: it gave no doorbell. Set backend = 'verbs_open'.")
        return SdkQp(device, native, self._request.report, undo), Register(register)

    def _kernels_doorbell(self, register: Register) -> RegularDoorbell:
        if self._plan.doorbell == "no_record":
            return NoRecordDoorbell(self._owner.map_register(register.address))
        return super()._kernels_doorbell(register)

    def _create_cq(self, way: str, records: Any, undo: contextlib.ExitStack) -> Any:
        """Kernels never tell the NIC how far they have read: there is a slot for each WQE that can be under way."""
        sdk, rings, part = self._sdk, self._rings, f"{way}_cqes"
        values = {
            "external_datapath_en": 1,
            "external_umem": (self._pin(part, undo), 0),
            "cq_size": rings.depth,
            "cq_overrun": declarations.ALLOW_OVERRUN,
            "external_uar": self._page,
        }
        if "cq_record_apart" in sdk.features:  # otherwise it costs a page of its own
            values["external_dbr_umem"] = records, rings.offset_of(f"{way}_cq")
        with sdk.attributes("cq", values) as attributes:
            made = sdk.make("doca_verbs_cq_create", "doca_verbs_cq_destroy", undo, self._owner.sdk_context, attributes)
        found = sdk.ask("doca_verbs_cq_get_wq", made, "void*", "uint32_t", "uint8_t")
        _expect("doca_verbs_cq_get_wq", found, [rings.address(part), rings.depth, formats.CQE_BYTES])
        return made

    def _pin(self, part: str, undo: contextlib.ExitStack) -> Any:
        """A umem: memory that the NIC may use for its own structures. GPU memory goes by dma-buf, else by the
        peer-memory module, in the two calls with which NVIDIA's open GPUNetIO tries them."""
        sdk, device, rings = self._sdk, self._owner, self._rings
        where = device.sdk_device, sdk.pointer(rings.address(part)), rings.room(part), declarations.RING_ACCESS
        if rings.memory_of(part).kind == "host" or device.gpu is None:
            return sdk.make("doca_umem_create", "doca_umem_destroy", undo, *where)
        refusals = []
        for create, gpu in (("doca_umem_gpu_create", [device.gpu.native]), ("doca_umem_create", [])):
            try:
                with device.executor.current():
                    return sdk.make(create, "doca_umem_destroy", undo, *gpu, *where)
            except SdkError as error:
                refusals.append(error.what)
        raise SdkError(
            f"The NIC cannot take rings in GPU memory ({'; '.join(refusals)})",
            "Use NVIDIA's open kernel modules with Linux 6.1 or later, or load nvidia-peermem.",
        )


def _expect(call: str, found: list[int], ours: list[int]) -> None:
    if found != ours:
        raise Unavailable(
            f"{call} gave {', '.join(map(hex, found))}, and our rings are {', '.join(map(hex, ours))}. "
            "This SDK lays queues out differently: set backend = 'verbs_open', and report its version."
        )
