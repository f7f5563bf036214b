"""An rdma backend within one process: kernels fill a ring, and a host thread drains it and copies the bytes."""

import ctypes
import functools
import os
import secrets
import struct
from pathlib import Path
from types import MappingProxyType

from gpunetio import Unavailable, backend

HERE = Path(__file__).parent
ENTRY_BYTES, KEYS = 48, 1 << 16
FAILURES = {
    1: "the peer's queue was closed or reset. Reset both ends, and connect them again",
    2: "the remote memory is closed or not writable. Attach an open buffer with access='write'",
    3: "the source was closed. Keep buffers open until their tickets are complete",
}


class Context(ctypes.Structure):
    names = "entries", "completed", "report", "keys", "depth", "peer_key", "executed", "copied", "moved", "failed"
    _fields_ = tuple((name, ctypes.c_uint64) for name in names)


class Nic:
    """Every device of the process shares one thread, so pausing it stops the peers' puts too."""

    def __init__(self):
        library = backend.load_library(str(HERE / "relay.so"))
        self.functions = {name: library.address(f"relay_{name}") for name in ("post", "poll")}
        self.thread, self.keys = backend.HostThread(), (ctypes.c_uint64 * KEYS)()
        self.free, self.open = list(range(KEYS)), {}

    def issue(self, memory=None, writable=False):
        """A key has its place in `keys`, a bit for writing, and a random part, so that an old one never fits again."""
        with self.thread.paused():
            if not self.free:
                raise Unavailable(f"relay has room for {KEYS} buffers and queues. Close some.")
            key = (secrets.randbits(45) | 1) << 17 | writable << 16 | self.free.pop()
            self.keys[key % KEYS], self.open[key] = key, memory
        return key

    def revoke(self, key):
        with self.thread.paused():
            if key in self.open:
                del self.open[key]
                self.keys[key % KEYS] = 0
                self.free.append(key % KEYS)

    def find(self, key):
        try:
            return self.open[key]
        except KeyError:
            raise Unavailable("The peer's queue or buffer is closed, or in another process. Use an open one.") from None


the_nic = functools.cache(Nic)
os.register_at_fork(after_in_child=the_nic.cache_clear)  # a fork leaves the thread behind


class Key(backend.Wire):
    key: int


class Buffer(backend.Buffer):
    def __init__(self, nic, memory, access):
        self.nic, self.key = nic, nic.issue(memory, access == "write")

    def descriptor(self):
        return Key(key=self.key)

    def close(self):
        self.nic.revoke(self.key)


class Queue(backend.Queue):
    def __init__(self, nic, request):
        self.nic, self.request, self.drain = nic, request, None
        self.ring, self.doorbell = backend.Ring(request), backend.HostDoorbell(request)
        self.depth = self.ring.depth
        self.entries, self.completed = request.allocate(self.depth * ENTRY_BYTES, "host"), request.allocate(8, "host")
        self.start()

    def start(self):
        self.completed.write(struct.pack("Q", self.request.first_index))
        self.key = self.nic.issue()

    def state(self):  # a relay::Queue
        return self.ring.state() + struct.pack(
            "3Q", self.doorbell.address, self.entries.address, self.completed.address
        )

    def address(self):
        return Key(key=self.key)

    def connect(self, peer):
        nic, request = self.nic, self.request
        nic.find(peer.key)
        places = self.entries.address, self.completed.address, request.report, ctypes.addressof(nic.keys)
        self.context = Context(*places, self.depth, peer.key, request.first_index)
        context = ctypes.addressof(self.context)
        self.drain = backend.Drain(nic.thread, request, self.doorbell, context=context, **nic.functions)

    def describe(self, code):
        return FAILURES[code]

    def reset(self):
        self.close()
        self.ring.reset()
        self.doorbell.reset()
        self.start()

    def close(self):
        if self.drain:
            self.drain.close()
            self.drain = None
        self.nic.revoke(self.key)


class Device(backend.Device):
    protocol = "relay"
    address_model = descriptor_model = Key
    limits = MappingProxyType({"max_depth": 4096, "max_processes": 1})

    def __init__(self):
        self.nic = the_nic()

    def register(self, memory, access):
        if memory.kind == "gpu":
            raise Unavailable("relay's thread cannot reach GPU memory. Use host memory.")
        return Buffer(self.nic, memory, access)

    def attach(self, descriptor, nbytes):
        memory = self.nic.find(descriptor.key)
        if memory is None or nbytes > memory.nbytes:
            raise Unavailable(f"The descriptor names no memory of {nbytes} bytes. Send it again, unchanged.")
        return backend.Route(memory.address, descriptor.key)

    def queue(self, request):
        return Queue(self.nic, request)

    def close(self):
        pass


class Relay(backend.Backend):
    name = "relay"
    contract = 1
    families = MappingProxyType({"rdma": backend.DeviceCode("relay.cuh", "relay::Queue", (HERE,))})

    def probe(self, request):
        yield backend.Candidate("thread", backend.Tier.HOST_ONLY, capabilities=frozenset({"seeded_indices"}))

    def open(self, candidate, request):
        return Device()
