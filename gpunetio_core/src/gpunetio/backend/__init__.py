"""The backend contract: all that a backend may import. docs/backends.md walks through it."""

from gpunetio.backend import dma, eth
from gpunetio.backend.contract import CONTRACT, Backend, Candidate, DeviceCode, Finding, Request, Tier
from gpunetio.backend.device import Access, BaseBuffer, BaseDevice, BaseQueue, Fault, QueueRequest
from gpunetio.backend.host_thread import Drain, HostThread, Poller
from gpunetio.backend.permit import Permit
from gpunetio.backend.rdma import Buffer, Device, Queue, Route, Wire
from gpunetio.backend.ring import Doorbell, HostDoorbell, Ring
from gpunetio.config import Section
from gpunetio.executors.arrays import ArrayView
from gpunetio.executors.base import Copier, Executor, Memory, MemoryKind

__all__ = [
    "CONTRACT",
    "Access",
    "ArrayView",
    "Backend",
    "BaseBuffer",
    "BaseDevice",
    "BaseQueue",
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
    "Permit",
    "Poller",
    "Queue",
    "QueueRequest",
    "Request",
    "Ring",
    "Route",
    "Section",
    "Tier",
    "Wire",
    "dma",
    "eth",
]
