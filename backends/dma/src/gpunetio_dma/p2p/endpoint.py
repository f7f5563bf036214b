"""What a device's buffers and queues share: its key table, its name on the wire, and its peers' tables."""

from gpunetio import Unavailable
from gpunetio.backend import Executor, KeyTable
from gpunetio_dma.config import MirrorKeys
from gpunetio_dma.p2p import imports, wire
from gpunetio_dma.p2p.exports import exports
from gpunetio_dma.p2p.mirrors import Mirrors
from gpunetio_dma.p2p.watcher import Watcher


class Endpoint:
    def __init__(self, executor: Executor, mirror_keys: MirrorKeys) -> None:
        self.executor, self.exports = executor, exports()
        self.table = self.exports.take_table(executor)
        self.owner = self.exports.owner(executor, self.table)
        self.mirrors = Mirrors(executor, self.table, self.owner, mirror_keys)
        self.watcher = Watcher()

    def reach_table(self, owner: wire.Owner) -> tuple[KeyTable, int | None]:
        """And the number of the GPU that it is on."""
        gpu = imports.peer_gpu(self.executor, self.owner, owner)
        if (memory := imports.reach(self.executor, owner, owner.key_table, KeyTable.BYTES, gpu)) is None:
            raise Unavailable("its process has exited.")
        return KeyTable(memory), gpu

    def close(self) -> None:
        self.watcher.close()
        self.exports.spare_tables[self.executor].append(self.table)
