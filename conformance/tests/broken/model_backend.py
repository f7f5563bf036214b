"""A third party's backend that keeps every guarantee, until its config names a flaw from flaws.py."""

import secrets
from pathlib import Path
from types import MappingProxyType
from typing import Literal

import model_queue
from model_wire import port

from gpunetio import backend


class Config(backend.Section):
    driver: Literal["auto", "nic", "python"] = "auto"
    flaw: str = ""


class Descriptor(backend.Wire):
    key: int


class Buffer(backend.Buffer):
    def __init__(self, device, memory, access):
        self.device, self.address, self.nbytes, self.access = device, memory.address, memory.nbytes, access
        self.key = device.new_key(memory)

    def descriptor(self):
        return Descriptor(key=self.key)

    def close(self):
        self.device.deregister(self)


class Device(backend.Device):
    protocol = "model"
    address_model = model_queue.Address
    descriptor_model = Descriptor
    limits = MappingProxyType({"max_depth": 4096, "max_send_bytes": 1 << 24})

    def __init__(self, queue_type):
        self.queue_type, self.buffers, self.thread = queue_type, {}, backend.HostThread()

    def new_key(self, memory):
        return secrets.randbits(63)

    def register(self, memory, access):
        buffer = Buffer(self, memory, access)
        self.buffers[buffer.key] = buffer
        return buffer

    def deregister(self, buffer):
        with self.thread.paused(), port().lock:
            self.buffers.pop(buffer.key, None)

    def attach(self, descriptor, nbytes):
        return backend.Route(0, descriptor.key)

    def queue(self, request):
        return self.queue_type(self, request)

    def close(self):
        self.thread.close()


class Choice:
    def named_driver(self, config):
        return None if config.driver == "auto" else config.driver


def part(sound, config):
    """The class `sound`, or the flaw that replaces it."""
    import flaws  # it derives from the classes above

    flawed = getattr(flaws, config.flaw) if config.flaw else sound
    return flawed if issubclass(flawed, sound) else sound


class Model(backend.Backend):
    name = "model"
    contract = 1
    config_model = Config
    families = MappingProxyType(
        {"rdma": backend.DeviceCode("model_backend.cuh", "model::Queue", (Path(__file__).parent,))}
    )

    def probe(self, request):
        yield backend.Candidate("nic", backend.Tier.DIRECT, reason="there is no such NIC")
        capabilities = part(model_queue.Queue, request.config).capabilities
        yield backend.Candidate("python", backend.Tier.HOST_ONLY, capabilities=capabilities)

    def named_driver(self, config):
        return part(Choice, config)().named_driver(config)

    def open(self, candidate, request):
        return part(Device, request.config)(part(model_queue.Queue, request.config))
