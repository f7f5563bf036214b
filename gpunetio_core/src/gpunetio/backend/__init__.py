"""The backend contract: all that a backend may import. docs/backends.md walks through it."""

from gpunetio._config import LoadsCode, Section, Settings
from gpunetio._errors import suggest
from gpunetio._runtime.arrays import ArrayView
from gpunetio._runtime.executor import Copier, Executor, Exported, Memory, MemoryKind
from gpunetio.backend import dma, eth
from gpunetio.backend._contract import CONTRACT, Backend, Candidate, DeviceCode, Finding, Request, Tier
from gpunetio.backend._device import Access, BaseBuffer, BaseDevice, BaseQueue, Fault, QueueRequest
from gpunetio.backend._host_thread import Drain, HostThread, Poller
from gpunetio.backend._key_table import AccessKey, KeyTable, Right
from gpunetio.backend._library import Library, LibraryError, load_library
from gpunetio.backend._permit import Permit
from gpunetio.backend._rdma import Buffer, Device, Queue, Route, Wire
from gpunetio.backend._ring import Doorbell, HostDoorbell, Ring
from gpunetio.backend._spreading import NicRanking, rank_nics
from gpunetio.backend._topology import NicLink, PciPath, pci_lineage

__all__ = [
    "CONTRACT",
    "Access",
    "AccessKey",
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
    "Exported",
    "Fault",
    "Finding",
    "HostDoorbell",
    "HostThread",
    "KeyTable",
    "Library",
    "LibraryError",
    "LoadsCode",
    "Memory",
    "MemoryKind",
    "NicLink",
    "NicRanking",
    "PciPath",
    "Permit",
    "Poller",
    "Queue",
    "QueueRequest",
    "Request",
    "Right",
    "Ring",
    "Route",
    "Section",
    "Tier",
    "Wire",
    "configured_timeout",
    "dma",
    "eth",
    "load_library",
    "pci_lineage",
    "rank_nics",
    "suggest",
]


def configured_timeout() -> float:
    """The config's `timeout`, in seconds, for a command that waits with no device open."""
    return Settings().config.timeout
