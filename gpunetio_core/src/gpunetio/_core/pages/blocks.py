"""Memory that a launch needs only until it ends. It is reused, since allocating takes longer than a small transfer."""

import collections

from gpunetio._runtime.executor import Executor, Memory, MemoryKind

SMALLEST = 256
MOST_SPARE_BYTES = 32 << 20  # of each size, or one block


class Block:
    """The launch or graph that refers to it keeps it from being reused."""

    __slots__ = ("_memory", "_spare", "address")

    def __init__(self, memory: Memory, spare: list[Memory]) -> None:
        self._memory, self._spare, self.address = memory, spare, memory.address

    def __del__(self) -> None:
        if len(self._spare) * self._memory.nbytes < MOST_SPARE_BYTES:
            self._spare.append(self._memory)


class Blocks:
    """A new block is zeroed. One that is reused is as its last launch left it."""

    def __init__(self, executor: Executor, kind: MemoryKind) -> None:
        self._executor, self._kind = executor, kind
        self._spare: collections.defaultdict[int, list[Memory]] = collections.defaultdict(list)

    def take(self, nbytes: int) -> Block:
        size = max(1 << (nbytes - 1).bit_length(), SMALLEST)
        spare = self._spare[size]
        try:
            return Block(spare.pop(), spare)
        except IndexError:
            return Block(self._executor.allocate(size, self._kind), spare)
