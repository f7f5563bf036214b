"""Queues that are rung as a card's are, and that nothing executes but the `card` kernel of card.cuh."""

from dataclasses import replace
from types import MappingProxyType

from gpunetio import rdma
from gpunetio._core.open_backend import OpenBackend
from gpunetio._core.selection.registry import backend_tag
from gpunetio.backend import (
    Access,
    Buffer,
    Candidate,
    Device,
    Doorbell,
    Memory,
    MemoryKind,
    Queue,
    QueueRequest,
    Route,
    Tier,
    Wire,
)
from gpunetio_benchmarks.harness import Session
from gpunetio_verbs_open._native import lib
from gpunetio_verbs_open.backend import VerbsOpen
from gpunetio_verbs_open.wqe.rings import Rings

NUMBER = 0x1234
REMOTE_BASE = 1 << 40


class StandInRegister(Doorbell):
    """Memory where a card's register would be."""

    name = "regular"

    def __init__(self, request: QueueRequest, kind: MemoryKind) -> None:
        self.word = request.allocate(4096, kind)  # a page, as a card's is
        self.address = self.word.address

    def reset(self) -> None:
        self.word.write(bytes(8))


class StandInQueue(Queue):
    def __init__(self, request: QueueRequest, kind: MemoryKind, register: MemoryKind = "host") -> None:
        self.rings = Rings(request, kind)
        self.doorbell = StandInRegister(request, register)
        self.depth = self.rings.depth
        self._placement = request.allocate(4)
        self._placement.write(lib.GPUNETIO_MLX5_ALL_IN_GPU.to_bytes(4, "little"))

    def state(self) -> bytes:
        constants = self.rings.constants(NUMBER, self.doorbell, lib.GPUNETIO_MLX5_DOORBELL_REGISTER, 1)
        return self.rings.state(constants | {"placement": self._placement.address * (self.rings.memory.kind == "gpu")})

    def address(self) -> Wire:
        return Wire()

    def connect(self, peer: Wire) -> None:
        """There is no peer."""

    def reset(self) -> None:
        self.rings.reset()
        self.doorbell.reset()

    def close(self) -> None:
        """The core frees its memory."""


class StandInBuffer(Buffer):
    key = 1

    def descriptor(self) -> Wire:
        return Wire()

    def close(self) -> None:
        """Nothing was registered."""


class StandInDevice(Device):
    protocol = "stand-in"
    address_model = descriptor_model = Wire
    has_put_value = True
    limits = MappingProxyType({"max_depth": lib.GPUNETIO_MLX5_MAX_DEPTH})

    def __init__(self, ring_memory: MemoryKind, register: MemoryKind = "host") -> None:
        self._memories = ring_memory, register
        self.queues: list[StandInQueue] = []

    def register(self, memory: Memory, access: Access) -> Buffer:
        return StandInBuffer()

    def attach(self, descriptor: Wire, nbytes: int) -> Route:
        return Route(REMOTE_BASE, 1)

    def queue(self, request: QueueRequest) -> Queue:
        self.queues.append(StandInQueue(request, *self._memories))
        return self.queues[-1]

    def close(self) -> None:
        self.queues.clear()


def open_stand_in(session: Session, driver: StandInDevice) -> rdma.Device:
    """A device with verbs_open's device code on this driver, which `gpunetio.open` never offers."""
    name, model = VerbsOpen.name, session.device
    candidate = Candidate("stand-in", Tier.HOST_ONLY, backend=name)
    info = replace(model.info, backend=name, driver=candidate.driver, candidates=(candidate,), also=())
    opened = OpenBackend(candidate, driver, VerbsOpen.families["rdma"], backend_tag(name), 0)
    return rdma.Device(info, [opened], model._executor, model._settings)
