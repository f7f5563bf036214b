"""The backend contract: all that a backend may import. docs/architecture.md walks through it."""

from gpunetio.backend.contract import CONTRACT, Backend, Candidate, DeviceCode, Finding, Request, Tier
from gpunetio.backend.device import Access, Buffer, Device, Fault, Queue, QueueRequest, Route, Wire
from gpunetio.backend.host_thread import Drain, HostThread
from gpunetio.backend.ring import Doorbell, HostDoorbell, Ring
from gpunetio.config import Section
from gpunetio.executors.base import Copier, Executor, Memory, MemoryKind

__all__ = [
    "CONTRACT",
    "Access",
    "Backend",
    "Buffer",
    "Candidate",
    "Copier",
    "Device",
    "DeviceCode",
    "Doorbell",
    "Drain",
    "Executor",
    "Fault",
    "Finding",
    "HostDoorbell",
    "HostThread",
    "Memory",
    "MemoryKind",
    "Queue",
    "QueueRequest",
    "Request",
    "Ring",
    "Route",
    "Section",
    "Tier",
    "Wire",
]
