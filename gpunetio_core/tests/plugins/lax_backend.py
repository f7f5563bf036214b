"""A backend's Python half that checks nothing, for tests of choice and of wire formats. It borrows the header of the
manual's tiny backend, and its queues refuse every post."""

from pathlib import Path
from types import MappingProxyType

from gpunetio import backend

TINY = Path(__file__).parents[3] / "docs/examples/tiny_backend/gpunetio_tiny"


class Address(backend.Wire):
    pass


class Descriptor(backend.Wire):
    address: int
    writable: bool


class Buffer(backend.Buffer):
    key = 0

    def __init__(self, memory, access):
        self._descriptor = Descriptor(address=memory.address, writable=access == "write")

    def descriptor(self):
        return self._descriptor

    def close(self):
        pass


class Queue(backend.Queue):
    def __init__(self, request):
        self.depth = request.depth

    def state(self):
        return bytes(8)

    def address(self):
        return Address()

    def connect(self, peer):
        pass

    def reset(self):
        pass

    def close(self):
        pass

    def describe(self, code):
        return f"the target is not writable (code {code})"


class Device(backend.Device):
    protocol = "lax"
    address_model = Address
    descriptor_model = Descriptor
    limits = MappingProxyType({"max_depth": 4096})

    def register(self, memory, access):
        return Buffer(memory, access)

    def attach(self, descriptor, nbytes):
        return backend.Route(descriptor.address, key=int(descriptor.writable))

    def queue(self, request):
        return Queue(request)

    def close(self):
        pass


class Lax(backend.Backend):
    name = "lax"
    contract = 1
    families = MappingProxyType({"rdma": backend.DeviceCode("tiny.cuh", "tiny::Queue", (TINY,))})

    def probe(self, request):
        yield backend.Candidate("copy", backend.Tier.HOST_ONLY)

    def open(self, candidate, request):
        return Device()
