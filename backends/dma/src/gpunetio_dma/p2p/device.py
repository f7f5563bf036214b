from types import MappingProxyType

from gpunetio.backend import (
    Access,
    Buffer,
    Device,
    Executor,
    KeyTable,
    Memory,
    MemoryKind,
    Queue,
    QueueRequest,
    Right,
    Route,
)
from gpunetio_dma import keys
from gpunetio_dma.config import Config
from gpunetio_dma.p2p import imports, wire
from gpunetio_dma.p2p.endpoint import Endpoint
from gpunetio_dma.p2p.queue import P2pQueue

SWEPT_BY_ALLOCATING = 16  # of the closed buffers that peers had attached; a thread checks the rest


class P2pBuffer(Buffer):
    def __init__(self, endpoint: Endpoint, memory: Memory, access: Access) -> None:
        shared = endpoint.exports.offer(memory)
        self._leases = endpoint.exports.leases
        self._memory: Memory | None = memory
        self._key = key = endpoint.table.issue(Right.of(memory, access))
        self.key = key.value | keys.place(memory, endpoint.executor.gpu)
        self._descriptor = wire.Descriptor(
            owner=endpoint.owner, slot=key.slot, generation=key.generation, memory=shared
        )

    def descriptor(self) -> wire.Descriptor:
        return self._descriptor

    def close(self) -> None:
        self._key.close()
        memory, self._memory = self._memory, None
        if memory:
            self._leases.hold_while_leased(self._descriptor.memory.number, memory)


class P2pDevice(Device):
    protocol = "p2p"
    address_model = wire.Address
    descriptor_model = wire.Descriptor
    has_put_value = True
    limits = MappingProxyType({"max_depth": 1 << 16})
    details = MappingProxyType({"card": "none: the posting threads copy the bytes"})

    def __init__(self, executor: Executor, config: Config) -> None:
        self._executor = executor
        self._endpoint = Endpoint(executor, config.mirror_keys)

    def allocate(self, nbytes: int, kind: MemoryKind) -> Memory | None:
        self._endpoint.exports.leases.sweep(SWEPT_BY_ALLOCATING)
        return self._endpoint.exports.allocate_host(self._executor, nbytes) if kind == "host" else None

    def register(self, memory: Memory, access: Access) -> Buffer:
        return P2pBuffer(self._endpoint, memory, access)

    def attach(self, descriptor: wire.Descriptor, nbytes: int) -> Route:
        table, gpu = self._endpoint.reach_table(descriptor.owner)
        lease = imports.lease(descriptor.owner, descriptor.memory.number)  # before the key is checked
        slot, generation = descriptor.slot, descriptor.generation
        rights, memory = table.rights(slot, generation), None
        if Right.READ in rights:
            memory = imports.reach(self._executor, descriptor.owner, descriptor.memory, nbytes, gpu)
        if memory is None:  # it is private or closed, so its key refuses every post
            is_private = rights and Right.READ not in rights
            return Route(0, table.value(slot, generation if is_private else KeyTable.NEVER), close=[table].clear)
        checked = self._endpoint.mirrors.of(descriptor.owner) or table
        key = checked.value(slot, generation) | keys.place(memory, self._executor.gpu)
        return Route(memory.address, key, memory.address, [table, lease, memory].clear)

    def queue(self, request: QueueRequest) -> Queue:
        return P2pQueue(self._endpoint, request)

    def close(self) -> None:
        self._endpoint.close()
