"""A third party's eth backend, on the public contract alone."""

import time
from pathlib import Path

from gpunetio.backend import Backend, BaseBuffer, Candidate, DeviceCode, Tier, eth


class Unregistered(BaseBuffer):
    key = 0

    def close(self):
        pass


class End(eth.Receiver, eth.Sender):
    mtu = 128 - eth.FRAME_OVERHEAD

    def __init__(self, wire, request, sends):
        self._wire, self._first, self._sends = wire, request.first_index, sends
        self.clock = request.allocate(16, "host").address
        wire.write(2 * (self._first % 2**32).to_bytes(4, "little"))

    def state(self):
        return self._wire.address.to_bytes(8, "little")

    def counts(self):
        count = (int(self._wire.read(0, 4).view("uint32")[0]) - self._first) % 2**32
        return eth.SendCounts(sent=count) if self._sends else eth.ReceiveCounts(arrived=count)

    def close(self):
        pass


class Device(eth.Device):
    def __init__(self, executor):
        self.limits = {"max_depth": 64, "max_mtu": End.mtu}
        self._wire = executor.allocate(16384, "host")

    def register(self, memory, access):
        return Unregistered()

    def receiver(self, request, wanted, mtu):
        return End(self._wire, request, sends=False)

    def sender(self, request, mtu):
        return End(self._wire, request, sends=True)

    def now(self):
        return time.monotonic_ns()

    def close(self):
        pass


class Mirror(Backend):
    name = "mirror"
    contract = 1
    families = {"eth": DeviceCode("mirror_backend.cuh", "mirror::Backend", (Path(__file__).parent,))}  # noqa: RUF012

    def probe(self, request):
        yield Candidate("mirror", Tier.HOST_ONLY, capabilities=frozenset({"seeded_indices"}))

    def open(self, candidate, request):
        return Device(request.executor)
