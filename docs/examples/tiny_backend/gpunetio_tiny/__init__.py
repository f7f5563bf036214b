"""An rdma backend within one process: the thread that posts copies the bytes."""

from pathlib import Path
from types import MappingProxyType

from gpunetio import backend

FAILURES = {
    1: "the peer's queue was closed or reset. Reset both ends, and connect them again",
    2: "the remote memory is closed or not writable. Attach an open buffer with access='write'",
    3: "the source was closed. Keep buffers open until their tickets are complete",
}


class Name(backend.Wire):
    permit: str


class Buffer(backend.Buffer):
    def __init__(self, permit):
        self.permit, self.key = permit, permit.key

    def descriptor(self):
        return Name(permit=self.permit.name)

    def close(self):
        self.permit.close()


class Queue(backend.Queue):
    kernels_copy = True

    def __init__(self, request):
        self.executor, self.depth = request.executor, request.depth
        self.permit, self.peer_key = backend.Permit(self.executor), 0

    def state(self):
        return self.peer_key.to_bytes(8, "little")  # a tiny::Queue

    def address(self):
        return Name(permit=self.permit.name)

    def connect(self, peer):
        self.peer_key = backend.Permit.find(self.executor, peer.permit).key

    def describe(self, code):
        return FAILURES[code]

    def reset(self):
        self.permit.close()
        self.permit, self.peer_key = backend.Permit(self.executor), 0

    def close(self):
        self.permit.close()


class Device(backend.Device):
    protocol = "tiny"
    address_model = descriptor_model = Name
    limits = MappingProxyType({"max_depth": 4096, "max_processes": 1})

    def __init__(self, executor):
        self.executor = executor

    def register(self, memory, access):
        return Buffer(backend.Permit(self.executor, memory, access))

    def attach(self, descriptor, nbytes):
        permit = backend.Permit.find(self.executor, descriptor.permit)
        return backend.Route(permit.memory(nbytes).address, permit.key)

    def queue(self, request):
        return Queue(request)

    def close(self):
        pass


class Tiny(backend.Backend):
    name = "tiny"
    contract = 1
    families = MappingProxyType({"rdma": backend.DeviceCode("tiny.cuh", "tiny::Queue", (Path(__file__).parent,))})

    def probe(self, request):
        yield backend.Candidate("copy", backend.Tier.HOST_ONLY)

    def open(self, candidate, request):
        return Device(request.executor)
