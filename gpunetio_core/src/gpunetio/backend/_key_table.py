"""The host's half of gpunetio/key_table.cuh, which has the format.

A key may be closed in a finaliser, so there is no lock: each step on the shared containers is atomic."""

import collections
import enum
import itertools
import os
from collections.abc import Callable
from typing import Self

from gpunetio._errors import Unavailable
from gpunetio._runtime.executor import Memory
from gpunetio.backend._device import Access

_GENERATION_SHIFT = 48
_SPREAD = 32  # words between the first keys: a post checks several, and one cache line serves only so many loads


class Right(enum.IntFlag):
    """What a key allows. Bits 4 to 31 are the driver's."""

    OPEN = 1  #: it has not been closed
    READ = 2  #: by peers
    WRITE = 4  #: by peers
    LOCAL_WRITE = 8  #: its owner's posts may write

    @classmethod
    def of(cls, memory: Memory | None, access: Access) -> Self:
        """The rights of an open buffer, or with no memory of a queue."""
        remote = {"none": 0, "read": cls.READ, "write": cls.READ | cls.WRITE}[access]
        return cls(cls.OPEN | remote | (cls.LOCAL_WRITE if memory and not memory.readonly else 0))


class AccessKey:
    """One open word of a `KeyTable`. Kernels get its `value`, and peers its `slot` and `generation`."""

    def __init__(
        self, copies: list[Memory], slot: int, generation: int, value: int, recycle: Callable[[tuple[int, int]], None]
    ) -> None:
        self.slot, self.generation, self.value = slot, generation, value
        self._copies, self._recycle = copies, recycle  # the table, then its mirrors
        self._open_in = [os.getpid()]  # a forked child may share the word, and must leave it alone

    def set_rights(self, rights: int) -> None:
        """Replaces them, unless the key is closed."""
        if self._open_in == [os.getpid()]:
            self._write(self.generation << _GENERATION_SHIFT | int(rights))

    def close(self) -> None:
        """Every check that starts after this returns fails."""
        try:
            self._open_in.remove(os.getpid())
        except ValueError:
            return
        self._write(0)
        self._recycle((self.slot, self.generation))

    def _write(self, word: int) -> None:
        for memory in tuple(self._copies):
            memory.write(word.to_bytes(8, "little"), 8 * self.slot)


class KeyTable:
    """Tells kernels which buffers and queues are open, for drivers with no NIC or host thread to refuse a post.

    `memory` has `BYTES` zeroed bytes, and must not be reused while any kernel may hold a key. Over a peer's table,
    only `value` and `rights` may be called."""

    SLOTS = 1 << 16  #: how many keys can be open at once
    BYTES = 8 * SLOTS  #: the size of its memory
    LAST_GENERATION = (1 << 64 - _GENERATION_SHIFT) - 1  #: the highest that a slot can reach
    NEVER = 0  #: the generation of a key that is never open

    def __init__(self, memory: Memory) -> None:
        if (memory.address + self.BYTES) >> _GENERATION_SHIFT:
            raise Unavailable(f"A key table needs an address of {_GENERATION_SHIFT} bits, and got {memory.address:#x}.")
        self.memory = memory
        self._copies = [memory]
        self._fresh = itertools.count()
        self._closed: collections.deque[tuple[int, int]] = collections.deque()

    def issue(self, rights: int = Right.OPEN) -> AccessKey:
        """Raises Unavailable if the table is full."""
        slot, generation = self._take()
        key = AccessKey(self._copies, slot, generation, self.value(slot, generation), self._closed.append)
        key.set_rights(rights)
        return key

    def value(self, slot: int, generation: int) -> int:
        """A key as this process's kernels know it. Its low three bits are zero, for the driver's own flags."""
        return generation << _GENERATION_SHIFT | self.memory.address + 8 * slot

    def rights(self, slot: int, generation: int) -> Right:
        """None unless that key is open."""
        word = int.from_bytes(self.memory.read(8 * slot, 8).tobytes(), "little")
        return Right(word % 2**32 if word >> _GENERATION_SHIFT == generation else 0)

    def add_mirror(self, mirror: Memory) -> None:
        """Copies the table there, and then each change before that returns. No key may change during this call."""
        self._copies.append(mirror)  # first, in case the copy fails part way
        mirror.write(self.memory.read())

    def remove_mirror(self, mirror: Memory) -> None:
        """Leaves it with no key open. No key may change during this call."""
        mirror.write(bytes(self.BYTES))
        self._copies.remove(mirror)

    def _take(self) -> tuple[int, int]:
        while True:
            try:
                slot, generation = self._closed.popleft()
            except IndexError:
                break
            if generation < self.LAST_GENERATION:  # else the slot retires, so that no old key is ever valid again
                return slot, generation + 1
        if (number := next(self._fresh)) >= self.SLOTS:
            raise Unavailable(
                f"A device has room for {self.SLOTS:,} open buffers and queues. Close some, or open another."
            )
        lap, slot = divmod(number * _SPREAD, self.SLOTS)
        return slot + lap, 1
