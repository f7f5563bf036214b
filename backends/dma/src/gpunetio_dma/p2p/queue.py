import contextlib
import struct

from gpunetio import Error, Unavailable
from gpunetio.backend import KeyTable, Queue, QueueRequest
from gpunetio_dma import failures
from gpunetio_dma._native import lib
from gpunetio_dma.p2p import imports, wire
from gpunetio_dma.p2p.endpoint import Endpoint
from gpunetio_dma.p2p.watcher import Watch

_SLOT_SHIFT = 48  # as in p2p.cuh


class P2pQueue(Queue):
    kernels_copy = True

    def __init__(self, endpoint: Endpoint, request: QueueRequest) -> None:
        self._endpoint, self._request = endpoint, request
        self.depth = request.depth  # it has no ring to fill
        self._key = endpoint.table.issue()
        self._peer_key = self._no_peer = endpoint.table.value(0, KeyTable.NEVER)
        self._behind_mirror = 0
        self._connection = contextlib.ExitStack()
        self._watch: Watch | None = None

    def state(self) -> bytes:
        return struct.pack("<2Q", self._peer_key, self._behind_mirror)

    def address(self) -> wire.Address:
        endpoint, key = self._endpoint, self._key
        return wire.Address(owner=endpoint.owner, slot=key.slot, generation=key.generation, pool=endpoint.mirrors.offer)

    def connect(self, peer: wire.Address) -> None:
        def left_it_open() -> bool:
            """A peer that closed its queue first has left in good order, and only later posts fail."""
            try:
                return bool(table.rights(peer.slot, peer.generation))
            except Error:
                return True

        endpoint, watch = self._endpoint, None
        with contextlib.ExitStack() as undo:
            try:
                table, gpu = endpoint.reach_table(peer.owner)
                mirror = endpoint.mirrors.of(peer.owner)
                undo.callback(endpoint.mirrors.keep(peer, gpu))
                if not imports.is_this_process(peer.owner):
                    watch = endpoint.watcher.watch(peer.owner.pid, left_it_open, self._fail)
                    undo.callback(watch.cancel)
            except Unavailable as error:
                raise Unavailable(f"p2p cannot reach that queue: {error}") from None
            self._request.memory.append(table.memory)  # kernels read it for as long as they can reach this queue
            undo.callback(self._request.memory.remove, table.memory)
            self._connection, self._watch = undo.pop_all(), watch
        self._peer_key = (mirror or table).value(peer.slot, peer.generation)
        self._behind_mirror = peer.slot << _SLOT_SHIFT | table.memory.address if mirror else 0

    def check(self) -> int:
        """A peer's exit is reported as the watcher would, and not as a failed post: no work need be lost to it."""
        if self._watch:
            self._watch.poll()
        return 0

    def lost_posts(self) -> bool:
        return False  # a post ends within its call, so its kernel has reported it

    def describe(self, code: int) -> str:
        return failures.describe(code)

    def reset(self) -> None:
        self.close()
        self._key = self._endpoint.table.issue()

    def close(self) -> None:
        with self._connection:
            self._peer_key, self._behind_mirror, self._watch = self._no_peer, 0, None
            self._key.close()

    def _fail(self) -> None:
        self._request.fail(lib.GPUNETIO_DMA_PEER_EXITED)
