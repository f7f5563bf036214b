import collections
from types import MappingProxyType

from gpunetio import Unavailable
from gpunetio.backend import Access, Buffer, Device, Executor, Memory, MemoryKind, Queue, QueueRequest, Route
from gpunetio_dma import board
from gpunetio_dma._native import lib
from gpunetio_dma.p2p import sharing, wire
from gpunetio_dma.p2p.queue import P2pQueue
from gpunetio_dma.p2p.watcher import Watcher

# Boards in GPU memory are handed on, never freed. CUDA would give their bytes to the next allocation while other
# processes still map them, and those would take its contents for open keys. A board's generations only rise.
_spare_boards: collections.defaultdict[Executor, list[board.Board]] = collections.defaultdict(list)


class P2pBuffer(Buffer):
    def __init__(self, device: "P2pDevice", memory: Memory, access: Access) -> None:
        shared = sharing.offer(memory)
        self._entry = entry = device.board.enter(board.rights(memory, access))
        self.key = entry.key | board.place(memory, memory.executor.gpu)
        self._descriptor = wire.Descriptor(
            owner=device.owner, slot=entry.slot, generation=entry.generation, memory=shared
        )

    def descriptor(self) -> wire.Descriptor:
        return self._descriptor

    def close(self) -> None:
        self._entry.close()


class P2pDevice(Device):
    protocol = "p2p"
    address_model = wire.Address
    descriptor_model = wire.Descriptor
    has_put_value = True
    limits = MappingProxyType({"max_depth": 1 << 16})
    details = MappingProxyType({"card": "none: the posting threads copy the bytes"})

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        try:
            self.board = _spare_boards[executor].pop()
        except IndexError:
            kind = executor.own_memory
            self.board = board.Board(self.allocate(board.BYTES, kind) or executor.allocate(board.BYTES, kind))
        self.owner = sharing.make_owner(executor, self.board.memory)
        self.watcher = Watcher()

    def allocate(self, nbytes: int, kind: MemoryKind) -> Memory | None:
        return sharing.allocate_host(self._executor, nbytes) if kind == "host" else None

    def register(self, memory: Memory, access: Access) -> Buffer:
        return P2pBuffer(self, memory, access)

    def attach(self, descriptor: wire.Descriptor, nbytes: int) -> Route:
        peer_board, gpu = self.reach_board(descriptor.owner)
        slot, generation = descriptor.slot, descriptor.generation
        rights = board.read_rights(peer_board, slot, generation)
        memory = None
        if rights & lib.GPUNETIO_DMA_REMOTE_READ:
            memory = sharing.reach(self._executor, descriptor.owner, descriptor.memory, nbytes, gpu)
            generation = generation if memory else board.NEVER
        elif not rights:
            generation = board.NEVER
        key, kept = board.make_key(peer_board, slot, generation), [peer_board, memory]
        if memory is None:  # it is private or closed, so the board refuses every post
            return Route(0, key, close=kept.clear)
        return Route(memory.address, key | board.place(memory, self._executor.gpu), memory.address, kept.clear)

    def queue(self, request: QueueRequest) -> Queue:
        return P2pQueue(self, request)

    def reach_board(self, owner: wire.Owner) -> tuple[Memory, int | None]:
        """And the number of the GPU that it is on."""
        gpu = sharing.peer_gpu(self._executor, self.owner, owner)
        if (found := sharing.reach(self._executor, owner, owner.board, board.BYTES, gpu)) is None:
            raise Unavailable("its device was closed, or its process has exited.")
        return found, gpu

    def close(self) -> None:
        self.watcher.close()
        if self.board.memory.kind == "gpu":
            _spare_boards[self._executor].append(self.board)
        del self.board  # a closed device that is still referred to holds no descriptor
