"""Lays out a QP's rings, and builds the state that mlx5/queue.cuh works on."""

from collections.abc import Callable
from typing import Any

import numpy

from gpunetio.backend import Doorbell, Memory, MemoryKind, QueueRequest, Ring
from gpunetio_verbs_open._native import ffi, lib
from gpunetio_verbs_open.wqe import formats
from gpunetio_verbs_open.wqe.formats import CQE_BYTES, SEGMENT_BYTES, WQE_BYTES

CACHE_LINE = 128
NIC_PAGE = 4096
RECORDS = "record", "send_cq", "receive_cq", "discard"  # a QP's, its CQs', and a word for what signals fetch

Allocate = Callable[[int, MemoryKind], Memory]


class Parts:
    """Named stretches of memory, each starting at a multiple of `alignment`, for rings of `depth` WQEs."""

    def __init__(self, depth: int, alignment: int) -> None:
        self.depth, self._alignment = depth, alignment
        self._parts: dict[str, tuple[Memory, int, int]] = {}

    def address(self, part: str) -> int:
        memory, offset, _ = self._parts[part]
        return memory.address + offset

    def room(self, part: str) -> int:
        return self._parts[part][2]

    def memory_of(self, part: str) -> Memory:
        return self._parts[part][0]

    def read(self, part: str, nbytes: int) -> bytes:
        """In GPU memory, this is a CUDA call."""
        memory, offset, _ = self._parts[part]
        return memory.read(offset, nbytes).tobytes()

    def write(self, part: str, data: bytes) -> None:
        memory, offset, _ = self._parts[part]
        memory.write(data, offset)

    def lay_out(self, allocate: Allocate, kind: MemoryKind, sizes: dict[str, int]) -> Memory:
        padded = {part: size + -size % self._alignment for part, size in sizes.items()}
        # An allocation is aligned to its size, up to a page.
        memory = allocate(sum(padded.values()) + self._alignment * (self._alignment > NIC_PAGE), kind)
        offset = -memory.address % self._alignment
        for part, size in padded.items():
            self._parts[part] = memory, offset, size
            offset += size
        return memory

    def name(self, part: str, within: str, offset: int, nbytes: int) -> None:
        """A stretch of another part."""
        memory, start, _ = self._parts[within]
        self._parts[part] = memory, start + offset, nbytes


class Rings(Parts):
    """`memory` holds them, and the doorbell records too unless `records_kind` puts those elsewhere. `trailer` is room
    after each CQ, `owner_bit` is that of a CQE never written, and `allocate` stands in for the request's own."""

    def __init__(
        self,
        request: QueueRequest,
        kind: MemoryKind,
        records_kind: MemoryKind | None = None,
        alignment: int = CACHE_LINE,
        *,
        trailer: int = 0,
        owner_bit: int = 0,
        allocate: Allocate | None = None,
    ) -> None:
        allocate = allocate or request.allocate
        self._first = request.first_index
        self._sends, self._receives = Ring(request), Ring(request)
        depth, self._owner_bit = self._sends.depth, owner_bit
        super().__init__(depth, alignment)
        wqe_bytes, cq_bytes, records_bytes = depth * (SEGMENT_BYTES + WQE_BYTES), depth * CQE_BYTES, 4 * CACHE_LINE
        apart = records_kind not in (None, kind)
        sizes = {"wqes": wqe_bytes + records_bytes * (not apart), "send_cqes": cq_bytes + trailer}
        self.memory = self.lay_out(allocate, kind, sizes | {"receive_cqes": cq_bytes + trailer})
        self.records_within = "records" if apart else "wqes"
        if records_kind and apart:
            self.lay_out(allocate, records_kind, {"records": records_bytes})
        for place, record in enumerate(RECORDS):
            self.name(record, self.records_within, wqe_bytes * (not apart) + place * CACHE_LINE, 8)
        # As the NIC has them: receive WQEs, and send WQEs straight after. So too the record's two words.
        self.name("receive_wqes", "wqes", 0, depth * SEGMENT_BYTES)
        self.name("send_wqes", "wqes", depth * SEGMENT_BYTES, depth * WQE_BYTES)
        self.name("send_record", "record", 4, 4)
        self._claimed = request.allocate(depth * 4)
        self.reset()

    def offset_of(self, record: str) -> int:
        """In the part `records_within`."""
        return self.address(record) - self.address(self.records_within)

    def first_error(self) -> int:
        """The code of the error that failed the QP; 0 if there is none."""
        if self.memory.kind == "host":
            return formats.first_error(self.address("send_cqes"), self.address("receive_cqes"), self.depth)
        second = self.room("send_cqes")
        copy = ffi.from_buffer(self.read("send_cqes", second + self.depth * CQE_BYTES))
        start = int(ffi.cast("uintptr_t", copy))
        return formats.first_error(start, start + second, self.depth)

    def has_unfinished_send(self, doorbell: Doorbell | None) -> bool:
        """Whether the last WQE that was rung lacks a good CQE. `doorbell` is a host thread's; a NIC has the record."""
        if doorbell:
            end = int(ffi.cast("uint32_t*", doorbell.host_address)[0])
        else:
            end = int.from_bytes(self.read("send_record", 4), "big")
        tails = numpy.frombuffer(self.read("send_cqes", self.depth * CQE_BYTES), ">u4").reshape(self.depth, -1)[:, -1]
        kinds, owners = tails >> 4 & 15, tails & 1
        is_written = kinds != lib.GPUNETIO_MLX5_INVALID
        # The newest is the one that the next slot does not follow. The owner bit changes with each lap.
        is_followed = numpy.roll(is_written, -1) & (numpy.append(owners[1:], owners[0] ^ 1) == owners)
        for newest in numpy.flatnonzero(is_written & ~is_followed)[:1]:
            return bool((kinds[newest], tails[newest] >> 16) != (lib.GPUNETIO_MLX5_REQUESTER, (end - 1) % 2**16))
        return bool((end - self._first) % 2**16)

    def reset(self) -> None:
        """Empties both directions. Nothing may be executing them."""
        empty_cqe = bytes(CQE_BYTES - 1) + bytes([lib.GPUNETIO_MLX5_INVALID << 4 | self._owner_bit])
        for part in ("send_cqes", "receive_cqes"):
            self.write(part, (empty_cqe * self.depth).ljust(self.room(part), b"\0"))
        self.write("record", 2 * (self._first & 0xFFFF).to_bytes(4, "big"))
        # Each slot starts as if the receipt one lap before its first had been read.
        receipts = numpy.arange(self.depth, dtype=numpy.uint32) + numpy.uint32((self._first + 1 - self.depth) % 2**32)
        self._claimed.write(numpy.roll(receipts, self._first % self.depth).tobytes())
        self._sends.reset()
        self._receives.reset()

    def constants(self, number: int, doorbell: Doorbell, doorbell_kind: int, discard_key: int) -> dict[str, Any]:
        """The fields of a gpunetio_mlx5_constants."""
        return {
            "send": (self.address("send_wqes"), self.address("send_cqes"), self.address("send_record")),
            "receive": (self.address("receive_wqes"), self.address("receive_cqes"), self.address("record")),
            "doorbell": doorbell.address,
            "doorbell_kind": doorbell_kind,
            "discard": self.address("discard"),
            "discard_key": discard_key,
            "claimed": self._claimed.address,
            "max_payload": lib.GPUNETIO_MLX5_MAX_WQE_PAYLOAD,
            "number": number,
            "depth": self.depth,
        }

    def state(self, constants: dict[str, Any], copier_counters: int = 0) -> bytes:
        assist = {"counters": copier_counters, "last_look": bool(copier_counters)}
        cursor = self._first % 2**32 << 32 | self._first % 2**24
        state = ffi.new("gpunetio_mlx5_state*", {"constants": constants, "assist": assist, "send_cursor": cursor})
        for field, ring in (("sends", self._sends), ("receives", self._receives)):
            ffi.buffer(ffi.addressof(state, field))[:] = ring.state()
        return bytes(ffi.buffer(state))
