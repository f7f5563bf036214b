import contextlib
import hashlib
import os
import secrets
from pathlib import Path
from types import MappingProxyType

from gpunetio import Unavailable
from gpunetio.backend import (
    Access,
    Buffer,
    Candidate,
    Copier,
    Device,
    HostThread,
    Memory,
    Queue,
    QueueRequest,
    Request,
    Route,
    Tier,
)
from gpunetio_libfabric import library, wire
from gpunetio_libfabric._native import lib
from gpunetio_libfabric.queue import Domain, FabricQueue

_PEER_RIGHTS = {
    "write": lib.GPUNETIO_OFI_PEER_READS | lib.GPUNETIO_OFI_PEER_WRITES,
    "read": lib.GPUNETIO_OFI_PEER_READS,
    "none": 0,
}


class FabricBuffer(Buffer):
    def __init__(self, domain: Domain, memory: Memory, access: Access, copier: Copier | None) -> None:
        self._domain = domain
        self.key = secrets.randbelow(2**64 - 1) + 1
        rights = _PEER_RIGHTS[access] | lib.GPUNETIO_OFI_WRITABLE
        if memory.readonly:
            rights &= lib.GPUNETIO_OFI_PEER_READS
        place = (copier.address, memory.gpu) if copier else (0, -1)
        if lib.gpunetio_ofi_register(domain.native, self.key, memory.address, memory.nbytes, rights, *place):
            raise Unavailable(
                f"libfabric could not register {memory.nbytes} bytes of {memory.kind} memory ({library.last_error()}). "
                "Raise the limit on locked memory (ulimit -l)"
                + ", or turn hmem off." * bool(copier)
                + "." * (not copier)
            )

    def descriptor(self) -> wire.Descriptor:
        return wire.Descriptor(region=self.key)

    def close(self) -> None:
        if self._domain.thread.running:
            lib.gpunetio_ofi_deregister(self._domain.native, self.key)


class FabricDevice(Device):
    protocol = "libfabric"
    address_model = wire.Address
    descriptor_model = wire.Descriptor
    has_put_value = True
    limits = MappingProxyType({"max_depth": 2**15, "max_send_bytes": 2**26})  # both ends copy a send

    def __init__(self, candidate: Candidate, request: Request) -> None:
        port: library.Port = candidate.data
        self._executor, self._hmem = request.executor, request.config.hmem
        self._copier: Copier | None = None
        self.details = {
            "card": "none: the provider is software" if candidate.software else port.domain,
            "libfabric": library.load(request.config.library),
            "provider": port.provider,
            **({"address": str(port.ip)} if port.ip else {}),
            "signals": "follow writes in the provider's order" if port.ordered else "wait until writes are delivered",
            "GPU memory": "FI_HMEM" if request.config.hmem else "copied through the host",
        }
        with contextlib.ExitStack() as undo:
            thread = undo.enter_context(contextlib.closing(HostThread()))
            native = lib.gpunetio_ofi_open(port.info, thread.address, port.ordered, request.config.connect_timeout)
            if not native:
                raise Unavailable(
                    f"libfabric could not open {port.provider} on {port.domain} ({library.last_error()}). "
                    "Set FI_LOG_LEVEL=warn to see why."
                )
            loopback = _network_stack() if candidate.tier == Tier.HOST_ONLY else ""
            self._domain = Domain(native, thread, port.provider, loopback)
            undo.pop_all()

    def register(self, memory: Memory, access: Access) -> Buffer:
        if memory.kind == "gpu":
            if self._hmem:
                self._executor.share_with_nic(memory)
            self._copier = self._copier or self._executor.copier()
            self._domain.copies_by_cuda = True
        return FabricBuffer(self._domain, memory, access, self._copier if memory.kind == "gpu" else None)

    def attach(self, descriptor: wire.Descriptor, nbytes: int) -> Route:
        return Route(0, descriptor.region)

    def queue(self, request: QueueRequest) -> Queue:
        return FabricQueue(self._domain, request)

    def close(self) -> None:
        if self._domain.thread.running:  # a forked child leaves its parent's connections alone
            self._domain.thread.close()
            lib.gpunetio_ofi_close(self._domain.native)
        self._copier = None


def _network_stack() -> str:
    """Equal for processes that share a loopback interface."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return hashlib.sha256(f"{boot}{os.stat('/proc/self/ns/net').st_ino}".encode()).hexdigest()[:16]
