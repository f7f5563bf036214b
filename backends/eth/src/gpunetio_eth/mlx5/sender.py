"""A send queue that kernels fill. mlx5/sender.cuh is its device half, and csrc/mlx5/ringer.cpp the host thread's."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

import numpy

from gpunetio.backend import Poller, QueueRequest, eth
from gpunetio_eth._native import ffi, lib
from gpunetio_eth.host.native import address_of, function
from gpunetio_eth.host.sender import SLOT_ALIGNMENT, SLOT_SLACK
from gpunetio_eth.mlx5 import pair
from gpunetio_verbs_open import _native as verbs_open

if TYPE_CHECKING:
    from gpunetio_eth.mlx5.device import Mlx5Device


class Mlx5Sender(eth.Sender):
    def __init__(self, device: Mlx5Device, request: QueueRequest, mtu: int | None, kernels_ring: bool) -> None:
        self.mtu = mtu or device.interface_mtu()
        self.clock = device.clock.page
        request.memory.append(device.clock.memory)
        self._depth, self._by_card = request.depth, device.card_keeps_time
        self._counts = eth.SendCounts(sent=0)
        slot_bytes = self.mtu + eth.FRAME_OVERHEAD + SLOT_SLACK
        slot_bytes += -slot_bytes % SLOT_ALIGNMENT
        slots = request.allocate(self._depth * slot_bytes, device.send_memory)
        self._times = request.allocate(self._depth * 8, None if self._by_card else "host")
        self._tally = request.allocate(ffi.sizeof("gpunetio_eth_mlx5_tally"))
        with contextlib.ExitStack() as undo:
            key = undo.enter_context(contextlib.closing(device.region(slots))).key
            self._pair = pair.RawPair(device, request, "send", self._depth << self._by_card, undo, self._by_card)
            queue = {
                "kind": lib.GPUNETIO_ETH_KIND_MLX5,
                "depth": self._depth,
                "number": self._pair.native.qp_num,
                "card_keeps_time": self._by_card,
                "entries": self._pair.address("entries"),
                "completions": self._pair.address("completions"),
                "record": self._pair.record,
                "doorbell": device.map_register(self._pair.register) if kernels_ring else 0,
                "slots": slots.address,
                "slot_bytes": slot_bytes,
                "slots_key": key,
                "times": self._times.address,
                "tally": self._tally.address,
                "handover": request.allocate(ffi.sizeof("gpunetio_eth_mlx5_handover"), "host").address,
            }
            self._assist = assist_for(self._pair)
            ring = verbs_open.ffi.addressof(verbs_open.lib, "gpunetio_mlx5_ring")
            calls = {"ring": address_of(ring), "assist": address_of(self._assist), "clock": device.clock.native}
            self._ringer = ffi.new("gpunetio_eth_mlx5_ringer*", {"queue": queue, "report": request.report, **calls})
            poll = address_of(function("gpunetio_eth_mlx5_ring_due"))
            undo.callback(Poller(device.thread, context=address_of(self._ringer), poll=poll).close)
            self._close = undo.pop_all().close

    def state(self) -> bytes:
        return bytes(ffi.buffer(ffi.addressof(self._ringer, "queue")))

    def counts(self) -> eth.SendCounts:
        """While kernels run, a look may fall short but is never over, so the best so far is kept."""
        completed = self._completed()
        tally = self._read_tally()
        sent = max(self._counts.sent, completed - tally.skipped)
        late = tally.late + self._late_in_ring() if self._by_card else self._ringer.late
        self._counts = eth.SendCounts(sent=sent, late=max(self._counts.late, min(late, sent)))
        return self._counts

    def check(self) -> int:
        completions = self._pair.address("completions")
        return int(verbs_open.lib.gpunetio_mlx5_first_error(completions, completions, self._pair.depth))

    def describe(self, code: int) -> str:
        return pair.describe(code)

    def close(self) -> None:
        self._close()

    def _read_tally(self) -> Any:
        return ffi.from_buffer("gpunetio_eth_mlx5_tally[]", self._tally.read())[0]

    def _completed(self) -> int:
        """A send takes the first slot only once that of a lap before has completed."""
        lap = int(self._read_tally().lap) << self._by_card
        before = self._pair.completed_from(max(0, lap - self._pair.depth))
        after = self._pair.completed_from(lap)
        return (after if after > lap else before) >> self._by_card

    def _late_in_ring(self) -> int:
        """A frame that is still waiting meets the stamp of a lap before. If that is too late, so will its own be."""
        limits = self._times.read().view(numpy.uint64)
        return int(numpy.count_nonzero((limits > 0) & (self._pair.completions["stamp"][1::2] > limits)))


def assist_for(queue: pair.RawPair) -> Any:
    """The context with which verbs_open's gpunetio_mlx5_ring rings for it."""
    fields = {"entries": queue.address("entries"), "record": queue.record, "doorbell": queue.register}
    return verbs_open.ffi.new("gpunetio_mlx5_assist*", fields | {"depth": queue.depth})
