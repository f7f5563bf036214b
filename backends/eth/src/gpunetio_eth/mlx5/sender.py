"""A send queue that kernels fill. mlx5/sender.cuh is its device half, and csrc/mlx5/ringer.cpp the host thread's."""

import contextlib
from typing import Any

import numpy

from gpunetio import Error
from gpunetio.backend import Poller, QueueRequest, eth
from gpunetio_eth._native import ffi, lib
from gpunetio_eth.host.native import address_of, function
from gpunetio_eth.host.sender import SLOT_ALIGNMENT, SLOT_SLACK
from gpunetio_eth.mlx5.context import Mlx5Context
from gpunetio_eth.mlx5.rings import Rings, describe
from gpunetio_verbs_open.mlx5 import formats


class Mlx5Sender(eth.Sender):
    def __init__(self, device: Mlx5Context, request: QueueRequest, mtu: int | None, kernels_ring: bool) -> None:
        self.mtu = mtu or device.interface_mtu()
        self.clock = device.clock.page
        request.memory.append(device.clock.memory)
        self._depth, self._by_nic = request.depth, device.nic_keeps_time
        self._executor, self._counts = request.executor, eth.SendCounts(sent=0)
        slot_bytes = self.mtu + eth.FRAME_OVERHEAD + SLOT_SLACK
        slot_bytes += -slot_bytes % SLOT_ALIGNMENT
        slots = request.allocate(self._depth * slot_bytes, device.send_memory)
        host_reads_times = device.wait_condition != lib.GPUNETIO_ETH_MLX5_WAIT_SMALLER
        self._times = request.allocate(self._depth * 8, "host" if host_reads_times else None)
        self._tally = request.allocate(ffi.sizeof("gpunetio_eth_mlx5_tally"))
        # A host thread writes the record when it rings, and cannot reach GPU memory.
        host_rings = host_reads_times or not kernels_ring
        record_kind = "host" if host_rings else device.rings
        self._rings = rings = Rings(request, "send", self._depth << self._by_nic, device.rings, record_kind)
        with contextlib.ExitStack() as undo:
            key = undo.enter_context(contextlib.closing(device.reg_mr(slots))).key
            self._sq = sq = device.queues.sending(rings, device.clock.cqe_format, request.report, undo)
            queue = {
                "kind": lib.GPUNETIO_ETH_KIND_MLX5,
                "depth": self._depth,
                "number": sq.number,
                "nic_keeps_time": self._by_nic,
                "wqes": rings.address("wqes"),
                "cqes": rings.address("cqes"),
                "record": rings.record,
                "doorbell": device.map_register(sq.register) if kernels_ring else 0,
                "slots": slots.address,
                "slot_bytes": slot_bytes,
                "slots_key": key,
                "times": self._times.address,
                "tally": self._tally.address,
                "handover": request.allocate(ffi.sizeof("gpunetio_eth_mlx5_handover"), "host").address,
                "clock": self.clock,
                "wait_condition": device.wait_condition,
                "placement": formats.RINGS_IN_GPU if record_kind == "gpu" else formats.RINGS_IN_HOST,
            }
            self._assist = formats.CpuRinger(record=rings.record, register=sq.register, number=sq.number)
            calls = {"ring": self._assist.function, "assist": self._assist.context, "clock": device.clock.native}
            self._ringer = ffi.new("gpunetio_eth_mlx5_ringer*", {"queue": queue, "report": request.report, **calls})
            if host_rings:
                poll = address_of(function("gpunetio_eth_mlx5_ring_due"))
                undo.callback(Poller(device.thread, context=address_of(self._ringer), poll=poll).close)
            self._close, self._is_open = undo.pop_all().close, True

    def state(self) -> bytes:
        return bytes(ffi.buffer(ffi.addressof(self._ringer, "queue")))

    def counts(self) -> eth.SendCounts:
        """While kernels run, a look may fall short but is never over, so the best so far is kept."""
        completed = self._completed()
        tally = self._read_tally()
        sent = max(self._counts.sent, completed - tally.skipped)
        late = tally.late + self._late_in_ring() if self._by_nic else self._ringer.late
        self._counts = eth.SendCounts(sent=sent, late=max(self._counts.late, min(late, sent)))
        return self._counts

    def check(self) -> int:
        if not self._is_open:  # the core also asks after a reset that failed
            return 0
        try:
            # A copy from GPU memory can be held up until a waiting kernel ends, and the caller may mean to end it.
            if self._rings.kind == "gpu" and self._executor.kernels() and not self._sq.may_have_failed():
                return 0
            return self._rings.first_error()
        except Error:  # CUDA has failed, which the kernel's launch reports
            return 0

    def describe(self, code: int) -> str:
        return describe(code)

    def close(self) -> None:
        self._is_open = False
        self._close()

    def _read_tally(self) -> Any:
        return ffi.from_buffer("gpunetio_eth_mlx5_tally[]", self._tally.read())[0]

    def _completed(self) -> int:
        """A send takes the first slot only once that of a lap before has completed."""
        lap = int(self._read_tally().lap) << self._by_nic
        before = self._rings.completed_from(max(0, lap - self._rings.depth))
        after = self._rings.completed_from(lap)
        return (after if after > lap else before) >> self._by_nic

    def _late_in_ring(self) -> int:
        """A frame that is still waiting meets the stamp of a lap before. If that is too late, so will its own be."""
        limits = self._times.read().view(numpy.uint64)
        return int(numpy.count_nonzero((limits > 0) & (self._rings.cqes()["stamp"][1::2] > limits)))
