"""A backend built on the core's ring, doorbell and host thread. It reaches only its own process."""

import ctypes
import struct
from pathlib import Path
from types import MappingProxyType

import lax_backend

from gpunetio import backend

SHARED_BYTES, WORK_BYTES = 32, 40


class Config(backend.Section):
    library: str  # built from ringed_backend.cpp


class Queue(lax_backend.Queue):
    def __init__(self, request, thread, functions):
        self._request, self._thread, self._functions = request, thread, functions
        self._ring = backend.Ring(request)
        self._doorbell = backend.HostDoorbell(request)
        self.depth = self._ring.depth
        self._shared = request.allocate(SHARED_BYTES + self.depth * WORK_BYTES, "host")
        self._start()

    def _start(self):
        request = self._request
        self._shared.write(struct.pack("4Q", self.depth, request.report, request.first_index, request.first_index))
        context = self._shared.address
        self._drain = backend.Drain(self._thread, request, self._doorbell, context=context, **self._functions)

    def state(self):
        return self._ring.state() + struct.pack("2Q", self._doorbell.address, self._shared.address)

    def reset(self):
        self._drain.close()
        self._ring.reset()
        self._doorbell.reset()
        self._start()

    def close(self):
        self._drain.close()


class Device(lax_backend.Device):
    protocol = "ringed"

    def __init__(self, library):
        self._functions = {
            name: ctypes.cast(library[f"ringed_{name}"], ctypes.c_void_p).value for name in ("post", "poll")
        }
        self._thread = backend.HostThread()

    def queue(self, request):
        return Queue(request, self._thread, self._functions)

    def close(self):
        self._thread.close()


class Ringed(backend.Backend):
    name = "ringed"
    contract = 1
    config_model = Config
    families = MappingProxyType(
        {"rdma": backend.DeviceCode("ringed_backend.cuh", "ringed::Queue", (Path(__file__).parent,))}
    )

    def probe(self, request):
        yield backend.Candidate("thread", backend.Tier.PROXY, capabilities=frozenset({"seeded_indices"}))

    def open(self, candidate, request):
        return Device(ctypes.CDLL(request.config.library))
