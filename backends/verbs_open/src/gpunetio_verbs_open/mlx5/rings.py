"""Lays out a queue pair's rings, and builds the state that mlx5/queue.cuh works on."""

from collections.abc import Callable
from typing import Any

import numpy

from gpunetio.backend import Doorbell, Memory, MemoryKind, QueueRequest, Ring
from gpunetio_verbs_open._native import ffi, lib

ENTRY, SEGMENT, COMPLETION = (
    lib.GPUNETIO_MLX5_ENTRY_BYTES,
    lib.GPUNETIO_MLX5_SEGMENT_BYTES,
    lib.GPUNETIO_MLX5_COMPLETION_BYTES,
)
CACHE_LINE = 128


class Parts:
    """Named stretches of memory, each starting at a multiple of `alignment`, for rings of `depth` entries."""

    def __init__(self, depth: int, alignment: int) -> None:
        self.depth, self._alignment = depth, alignment
        self._parts: dict[str, tuple[Memory, int, int]] = {}

    def address(self, part: str) -> int:
        memory, offset, _ = self._parts[part]
        return memory.address + offset

    def room(self, part: str) -> int:
        return self._parts[part][2]

    def lay_out(self, allocate: Callable[[int, MemoryKind], Memory], kind: MemoryKind, sizes: dict[str, int]) -> Memory:
        padded = {part: size + -size % self._alignment for part, size in sizes.items()}
        memory = allocate(sum(padded.values()) + self._alignment, kind)
        offset = -memory.address % self._alignment
        for part, size in padded.items():
            self._parts[part] = memory, offset, size
            offset += size
        return memory


class Rings(Parts):
    """`memory` holds all but the entries, which are there too unless `entries_kind` puts them elsewhere.
    Each part starts at a multiple of `alignment`. `trailer` is room after each completion ring, `owner_bit` is
    that of a completion never written, and `allocate` stands in for the request's own."""

    def __init__(
        self,
        request: QueueRequest,
        kind: MemoryKind,
        entries_kind: MemoryKind | None = None,
        alignment: int = CACHE_LINE,
        *,
        trailer: int = 0,
        owner_bit: int = 0,
        allocate: Callable[[int, MemoryKind], Memory] | None = None,
    ) -> None:
        allocate = allocate or request.allocate
        self._first = request.first_index
        self._sends, self._receives = Ring(request), Ring(request)
        depth, self._owner_bit = self._sends.depth, owner_bit
        super().__init__(depth, alignment)
        # As libmlx5 has them: receive entries, and send entries straight after.
        entries = {"entries": depth * (SEGMENT + ENTRY)}
        rest = {
            "send_completions": depth * COMPLETION + trailer,
            "receive_completions": depth * COMPLETION + trailer,
            "record": 8,  # the receive ring's word, then the send ring's
            "discard": 8,
        }
        if entries_kind in (None, kind):
            self.memory = self.lay_out(allocate, kind, entries | rest)
        else:
            self.lay_out(allocate, entries_kind, entries)
            self.memory = self.lay_out(allocate, kind, rest)
        memory, offset, _ = self._parts["entries"]
        self._parts["receive_entries"] = memory, offset, depth * SEGMENT
        self._parts["send_entries"] = memory, offset + depth * SEGMENT, depth * ENTRY
        self._claimed = request.allocate(depth * 4 + 8)  # and then BlueFlame's word
        self.reset()

    def reset(self) -> None:
        """Empties both directions. Nothing may be executing them."""
        completions = numpy.zeros((self.depth, COMPLETION), numpy.uint8)
        completions[:, -1] = lib.GPUNETIO_MLX5_INVALID << 4 | self._owner_bit
        for part in ("send_completions", "receive_completions"):
            self.memory.write(completions.ravel(), self._parts[part][1])
        self.memory.write(2 * (self._first & 0xFFFF).to_bytes(4, "big"), self._parts["record"][1])
        # Each slot starts as if the receipt one lap before its first had been read.
        receipts = numpy.arange(self.depth, dtype=numpy.uint32) + numpy.uint32((self._first + 1 - self.depth) % 2**32)
        self._claimed.write(numpy.roll(receipts, self._first % self.depth).tobytes() + bytes(8))
        self._sends.reset()
        self._receives.reset()

    def constants(self, number: int, doorbell: Doorbell, doorbell_kind: int, discard_key: int) -> dict[str, Any]:
        """The fields of a gpunetio_mlx5_constants."""
        return {
            "send": (self.address("send_entries"), self.address("send_completions"), self.address("record") + 4),
            "receive": (self.address("receive_entries"), self.address("receive_completions"), self.address("record")),
            "doorbell": doorbell.address,
            "doorbell_kind": doorbell_kind,
            "discard": self.address("discard"),
            "discard_key": discard_key,
            "claimed": self._claimed.address,
            "blueflame_word": self._claimed.address + self.depth * 4,
            "max_payload": lib.GPUNETIO_MLX5_MAX_ENTRY_PAYLOAD,
            "number": number,
        }

    def state(self, constants: dict[str, Any]) -> bytes:
        state = ffi.new("gpunetio_mlx5_state*", {"constants": constants})
        for field, ring in (("sends", self._sends), ("receives", self._receives)):
            ffi.buffer(ffi.addressof(state, field))[:] = ring.state()
        return bytes(ffi.buffer(state))
