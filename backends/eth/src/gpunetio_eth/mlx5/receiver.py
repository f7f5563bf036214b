"""A receive queue whose WQEs are written once. mlx5/receiver.cuh is its device half."""

import contextlib

import numpy

from gpunetio.backend import QueueRequest, eth
from gpunetio_eth import interfaces
from gpunetio_eth._native import ffi, lib
from gpunetio_eth.mlx5.clock import STAMPS
from gpunetio_eth.mlx5.context import Mlx5Context
from gpunetio_eth.mlx5.rings import RECEIVE_SEGMENTS, Rings, describe

SEGMENT = numpy.dtype([("bytes", ">u4"), ("key", ">u4"), ("address", ">u8")])
SLOT_ALIGNMENT = 128  # a GPU's cache line, so that no two packets share one
SPILL_BYTES = 16384  # more than any port carries
LOOKS = 8


class Mlx5Receiver(eth.Receiver):
    """Slots fit the interface's MTU. Should that be raised later, the end of a longer frame goes to a spill area that
    all WQEs share, where otherwise it would fail the queue."""

    def __init__(self, device: Mlx5Context, request: QueueRequest, wanted: eth.Filter) -> None:
        self.mtu = device.interface_mtu()
        depth, longest = request.depth, self.mtu + eth.FRAME_OVERHEAD
        slot_bytes = longest + -longest % SLOT_ALIGNMENT
        slots = request.allocate(depth * slot_bytes + SPILL_BYTES, device.receive_memory)
        self._noticed = request.allocate(8)
        request.memory.append(device.clock.memory)
        # PCIe orders a NIC's writes only to one place, so a CQE in GPU memory could overtake a packet in the host's.
        kind = device.rings if device.receive_memory == "gpu" else "host"
        self._rings = rings = Rings(request, "receive", depth, kind, kind)
        with contextlib.ExitStack() as undo:
            key = undo.enter_context(contextlib.closing(device.reg_mr(slots))).key
            wqes = numpy.empty((depth, RECEIVE_SEGMENTS), SEGMENT)
            wqes[:] = [(slot_bytes, key, 0), (SPILL_BYTES, key, slots.address + depth * slot_bytes)]
            wqes["address"][:, 0] = slots.address + slot_bytes * numpy.arange(depth)
            rings.write("wqes", wqes.tobytes())
            self._matched = device.queues.receiving(rings, device.clock.cqe_format, request.report, wanted, undo)
            interfaces.subscribe(device.interface, wanted, undo)
            if device.config.promiscuous:
                undo.enter_context(interfaces.go_promiscuous(device.interface))
            self._close = undo.pop_all().close
        self._state = {
            "kind": lib.GPUNETIO_ETH_KIND_MLX5,
            "depth": depth,
            "cqes": rings.address("cqes"),
            "record": rings.record,
            "is_in_gpu": kind == "gpu",
            "slots": slots.address,
            "slot_bytes": slot_bytes,
            "longest": longest,
            "stamps": STAMPS[device.clock.stamps],
            "clock": device.clock.page,
            "scales": device.clock.scales,
            "noticed": self._noticed.address,
        }

    def state(self) -> bytes:
        return bytes(ffi.buffer(ffi.new("gpunetio_eth_mlx5_receiver*", self._state)))

    def counts(self) -> eth.ReceiveCounts:
        matched = self._matched()  # first, so that a newcomer is not taken for lost
        arrived = self._arrived()
        return eth.ReceiveCounts(arrived=arrived, ring_full=max(0, matched - arrived))

    def describe(self, code: int) -> str:
        return describe(code)

    def close(self) -> None:
        self._close()

    def _arrived(self) -> int:
        """What kernels have noticed, and the CQEs beyond. It looks again if they overtook the look."""
        noticed = self._read_noticed()
        for _ in range(LOOKS):
            arrived, noticed = self._rings.completed_from(noticed), self._read_noticed()
            if noticed <= arrived:
                return arrived
        return noticed

    def _read_noticed(self) -> int:
        return int(self._noticed.read().view(numpy.uint64)[0])
