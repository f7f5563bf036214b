"""A raw packet QP that only receives or only sends, which libmlx5 makes in our own rings."""

import contextlib
import errno
import mmap
from typing import Any, Literal

import numpy
from numpy.typing import NDArray

from gpunetio import Unavailable
from gpunetio.backend import QueueRequest
from gpunetio_verbs_open.mlx5 import Nic, Parts, formats, library, objects, syndromes

RECEIVE_SEGMENTS = 2
CQE_FIELDS = numpy.dtype(
    {
        "names": ["stamp", "tail"],  # the tail has the counter, the kind and the owner bit
        "formats": [">u8", ">u4"],
        "offsets": [formats.CQE_STAMP_OFFSET, formats.CQE_BYTES - 4],
        "itemsize": formats.CQE_BYTES,
    }
)
# Where a syndrome means something else than it does on a reliable connection.
WORDS = {
    "local_length": "a frame was longer than the NIC takes. Check the interface's MTU, then open the device again",
    "local_operation": "the NIC refused a WQE. Look for a stray store into the queue's ring",
    "local_protection": "a frame's buffer was closed before the frame left. Keep it until its ticket completes",
    "flushed": "the NIC stopped the queue. See the kernel's log (dmesg), then reset() it",
}


def describe(code: int) -> str:
    heading, _, words = syndromes.describe(code).partition(": ")
    known = syndromes.SYNDROMES.get(code & 0xFF)
    return f"{heading}: {WORDS.get(known.name, words) if known else words}"


def stamp_formats(nic: Nic) -> set[str]:
    about = library.declarations().new("struct mlx5dv_context*")
    library.check(library.load("mlx5").mlx5dv_query_device(nic.context, about), "Querying the NIC")
    return (
        {"cycles", "real_time"} if about.flags & library.load("verbs").MLX5DV_CONTEXT_FLAGS_REAL_TIME_TS else {"cycles"}
    )


class RawQp(Parts):
    """Its `depth` WQEs, their CQEs and the record are in host memory. It is ready for use, and lasts until
    `undo` runs. CQEs are stamped with the NIC's cycles, or in its `real_time` format."""

    def __init__(
        self,
        nic: Nic,
        request: QueueRequest,
        role: Literal["receive", "send"],
        depth: int,
        undo: contextlib.ExitStack,
        real_time: bool = False,
    ) -> None:
        super().__init__(depth, mmap.PAGESIZE)
        verbs, sends = library.load("verbs"), role == "send"
        stride = formats.WQE_BYTES if sends else RECEIVE_SEGMENTS * formats.SEGMENT_BYTES
        sizes = {"wqes": depth * stride, "cqes": depth * formats.CQE_BYTES, "record": 8}
        self._memory = self.lay_out(request.allocate, "host", sizes)
        self._success = formats.CQE_REQUESTER if sends else formats.CQE_RESPONDER_SEND
        self.cqes = self.view("cqes", CQE_FIELDS)[:depth]
        self.record = self.address("record") + 4 * sends

        placement = objects.Placement(self)
        parent = objects.parent_domain(nic.context, nic.domain, placement, False, undo)
        stamps = getattr(verbs, "IBV_WC_EX_WITH_COMPLETION_TIMESTAMP" + "_WALLCLOCK" * real_time)
        queue = objects.create_cq(nic.context, parent, placement, self, "cqes", undo, stamps)
        attributes = {
            "send_cq": queue,
            "recv_cq": queue,
            "cap": (depth, 0, 1, 0) if sends else (0, depth, 0, RECEIVE_SEGMENTS),
            "qp_type": verbs.IBV_QPT_RAW_PACKET,
            "comp_mask": verbs.IBV_QP_INIT_ATTR_PD,
            "pd": parent,
        }
        placement.expect_qp()  # libmlx5 asks for each direction's ring apart, and for no bytes of the absent one
        made = objects.create_direct(nic.context, attributes)
        if not made and library.declarations().errno == errno.EPERM:
            raise Unavailable(
                "A raw packet queue takes CAP_NET_RAW. Run as root, or give a container --cap-add NET_RAW."
            )
        self.native = placement.made(made, "Creating a raw packet queue", self.room("wqes"))
        undo.callback(verbs.ibv_destroy_qp, self.native)
        nic.events.watch(self.native, request.report)
        undo.callback(nic.events.forget, self.native)

        layout = objects.layout_of(self.native, self)
        ring = layout.sq if sends else layout.rq
        objects.expect(f"{role} ring", (ring.buf, ring.wqe_cnt, ring.stride), self, "wqes", stride)
        self.register = library.address_of(layout.bf.reg)
        self._move_to(verbs.IBV_QPS_INIT, nic.port.number)
        self._move_to(verbs.IBV_QPS_RTR)
        if sends:
            self._move_to(verbs.IBV_QPS_RTS)

    def view(self, part: str, dtype: Any) -> NDArray[Any]:
        start = self.address(part) - self._memory.address
        return numpy.frombuffer(self._memory.host_bytes()[start : start + self.room(part)], dtype)

    def completed_from(self, first: int) -> int:
        """The end of the unbroken run of WQEs from `first` whose good CQEs are in the ring."""
        indices = first % 2**16 + numpy.arange(self.depth)
        tails = self.cqes["tail"][indices % self.depth] & 0xFFFF00FD  # less the signature and solicited bit
        done = tails == (indices % 2**16 << 16 | self._success << 4 | indices // self.depth % 2)
        return first + (self.depth if done.all() else int(done.argmin()))

    def first_error(self) -> int:
        return formats.first_error(self.address("cqes"), self.address("cqes"), self.depth)

    def cpu_ringer(self) -> formats.CpuRinger:
        return formats.CpuRinger(record=self.record, register=self.register, number=self.native.qp_num)

    def _move_to(self, state: int, port: int = 0) -> None:
        verbs = library.load("verbs")
        attributes = library.declarations().new("struct ibv_qp_attr*", {"qp_state": state, "port_num": port})
        mask = verbs.IBV_QP_STATE | (verbs.IBV_QP_PORT if port else 0)
        library.check(verbs.ibv_modify_qp(self.native, attributes, mask), "Starting a raw packet queue")
