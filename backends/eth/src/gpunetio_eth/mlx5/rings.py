"""The rings of a queue that only receives or only sends, and what the host reads from them."""

import mmap
from typing import Any, Literal

import numpy
from numpy.typing import NDArray

from gpunetio.backend import MemoryKind, QueueRequest
from gpunetio_verbs_open.mlx5 import Parts, formats, syndromes

Role = Literal["receive", "send"]

RECEIVE_SEGMENTS = 2
CQ_RECORD_OFFSET = 128  # in the part "record", which starts with the queue's own
EMPTY_CQE = bytes(formats.CQE_BYTES - 1) + b"\xf1"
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


class Rings(Parts):
    """`depth` WQEs and their CQEs in memory of that `kind`, and the doorbell record in that of `record_kind`.
    Reading GPU memory is a CUDA call, so no kernel may wait for any method here."""

    def __init__(
        self, request: QueueRequest, role: Role, depth: int, kind: MemoryKind, record_kind: MemoryKind
    ) -> None:
        super().__init__(depth, mmap.PAGESIZE)
        self.sends, self.kind = role == "send", kind
        self.stride = formats.WQE_BYTES if self.sends else RECEIVE_SEGMENTS * formats.SEGMENT_BYTES
        self.lay_out(request.allocate, kind, {"wqes": depth * self.stride, "cqes": depth * formats.CQE_BYTES})
        self.lay_out(request.allocate, record_kind, {"record": CQ_RECORD_OFFSET + 8})
        self.record = self.address("record") + 4 * self.sends
        self.write("cqes", EMPTY_CQE * depth)

    def post_receives(self) -> None:
        self.write("record", self.depth.to_bytes(4, "big"))

    def cqes(self) -> NDArray[Any]:
        """A copy."""
        return numpy.frombuffer(self.read("cqes", self.depth * formats.CQE_BYTES), CQE_FIELDS)

    def completed_from(self, first: int) -> int:
        """The end of the unbroken run of WQEs from `first` whose good CQEs are in the ring."""
        success = formats.CQE_REQUESTER if self.sends else formats.CQE_RESPONDER_SEND
        indices = first % 2**16 + numpy.arange(self.depth)
        tails = self.cqes()["tail"][indices % self.depth] & 0xFFFF00FD  # less the signature and solicited bit
        done = tails == (indices % 2**16 << 16 | success << 4 | indices // self.depth % 2)
        return first + (self.depth if done.all() else int(done.argmin()))

    def first_error(self) -> int:
        copy = self.cqes() if self.kind == "gpu" else None
        address = self.address("cqes") if copy is None else copy.ctypes.data
        return formats.first_error(address, address, self.depth)
