"""A device's board: a word for each open buffer and queue, in memory that kernels read quickly.

Kernels here copy by themselves, so no card or host thread stands between them and closed memory. Each post looks
at the board instead. include/gpunetio_dma/layout.h has the format."""

import collections
import threading

from gpunetio import Unavailable
from gpunetio.backend import Access, Memory
from gpunetio_dma._native import lib

WORDS = 1 << 16
BYTES = 8 * WORDS
SPREAD = 32  # words
NEVER = 0  # the generation of a key that is never open
LAST_GENERATION = (1 << 64 - lib.GPUNETIO_DMA_GENERATION_SHIFT) - 1

_REMOTE_RIGHTS = {
    "write": lib.GPUNETIO_DMA_REMOTE_READ | lib.GPUNETIO_DMA_REMOTE_WRITE,
    "read": lib.GPUNETIO_DMA_REMOTE_READ,
    "none": 0,
}


def rights(memory: Memory, access: Access) -> int:
    return int(_REMOTE_RIGHTS[access] | (0 if memory.readonly else lib.GPUNETIO_DMA_LOCAL_WRITE))


def place(memory: Memory, gpu: int | None) -> int:
    """A key's flags, for kernels on that GPU."""
    if memory.kind == "host":
        return int(lib.GPUNETIO_DMA_IN_HOST)
    return 0 if memory.gpu == gpu else lib.GPUNETIO_DMA_IN_PEER | (0 if memory.mapped else lib.GPUNETIO_DMA_UNMAPPED)


def make_key(board: Memory, slot: int, generation: int) -> int:
    return int(generation << lib.GPUNETIO_DMA_GENERATION_SHIFT | board.address + 8 * slot)


def read_rights(board: Memory, slot: int, generation: int) -> int:
    """0 unless that buffer or queue is open."""
    word = int.from_bytes(board.read(8 * slot, 8).tobytes(), "little")
    found, rights = divmod(word, 1 << lib.GPUNETIO_DMA_GENERATION_SHIFT)
    return int(rights) if found == generation else 0


class Board:
    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self._lock = threading.RLock()
        # Far apart at first: a post looks at several words, and one cache line serves only so many looks.
        self._fresh = (slot for first in range(SPREAD) for slot in range(first, WORDS, SPREAD))
        self._reusable: collections.deque[tuple[int, int]] = collections.deque()

    def enter(self, rights: int = 0) -> "Entry":
        with self._lock:
            slot, generation = self._reusable.popleft() if self._reusable else (next(self._fresh, WORDS), 0)
        if slot == WORDS:
            raise Unavailable(f"A device has room for {WORDS:,} open buffers and queues. Close some, or open another.")
        return Entry(self, slot, generation + 1, rights)


class Entry:
    def __init__(self, board: Board, slot: int, generation: int, rights: int) -> None:
        self._board = board
        self.slot, self.generation = slot, generation
        self.key = make_key(board.memory, slot, generation)
        self._open = True
        self._write(generation << lib.GPUNETIO_DMA_GENERATION_SHIFT | lib.GPUNETIO_DMA_OPEN | rights)

    def close(self) -> None:
        """Every post that starts after this returns is refused."""
        if not self._open:
            return
        self._open = False
        self._write(0)
        if self.generation < LAST_GENERATION:  # else the slot retires, so that no old key ever comes true again
            self._board._reusable.append((self.slot, self.generation))

    def _write(self, word: int) -> None:
        self._board.memory.write(word.to_bytes(8, "little"), 8 * self.slot)
