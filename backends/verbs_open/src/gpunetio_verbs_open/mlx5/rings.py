"""Lays out a queue pair's rings in one block of memory, and builds the state that mlx5/queue.cuh works on."""

from typing import Any

import numpy

from gpunetio.backend import Doorbell, MemoryKind, QueueRequest, Ring
from gpunetio_verbs_open._native import ffi, lib

ENTRY, SEGMENT, COMPLETION = (
    lib.GPUNETIO_MLX5_ENTRY_BYTES,
    lib.GPUNETIO_MLX5_SEGMENT_BYTES,
    lib.GPUNETIO_MLX5_COMPLETION_BYTES,
)
CACHE_LINE = 128


class Rings:
    def __init__(self, request: QueueRequest, kind: MemoryKind) -> None:
        self._first = request.first_index
        self._sends, self._receives = Ring(request), Ring(request)
        self.depth = depth = self._sends.depth
        sizes = {
            "send_entries": depth * ENTRY,
            "send_completions": depth * COMPLETION,
            "receive_completions": depth * COMPLETION,
            "receive_entries": depth * SEGMENT,
            "record": CACHE_LINE,  # the receive ring's word, then the send ring's
            "discard": CACHE_LINE,
        }
        self.memory = request.allocate(sum(sizes.values()), kind)
        self._offsets = dict(zip(sizes, numpy.cumsum([0, *sizes.values()]).tolist(), strict=False))
        self._claimed = request.allocate(depth * 4)
        self.reset()

    def address(self, part: str) -> int:
        offset: int = self._offsets[part]
        return self.memory.address + offset

    def reset(self) -> None:
        """Empties both directions. Nothing may be executing them."""
        completions = numpy.zeros((2 * self.depth, COMPLETION), numpy.uint8)
        completions[:, -1] = lib.GPUNETIO_MLX5_INVALID << 4
        self.memory.write(completions.ravel(), self._offsets["send_completions"])
        self.memory.write(2 * (self._first & 0xFFFF).to_bytes(4, "big"), self._offsets["record"])
        # Each slot starts as if the receipt one lap before its first had been read.
        receipts = numpy.arange(self.depth, dtype=numpy.uint32) + numpy.uint32((self._first + 1 - self.depth) % 2**32)
        self._claimed.write(numpy.roll(receipts, self._first % self.depth).view(numpy.uint8))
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
            "number": number,
        }

    def state(self, constants: dict[str, Any]) -> bytes:
        state = ffi.new("gpunetio_mlx5_state*", {"constants": constants})
        for field, ring in (("sends", self._sends), ("receives", self._receives)):
            ffi.buffer(ffi.addressof(state, field))[:] = ring.state()
        return bytes(ffi.buffer(state))
