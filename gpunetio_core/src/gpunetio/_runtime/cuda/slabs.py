"""Carves small allocations from shared slabs, since CUDA's own are large or slow. Called under CONTROL."""

import collections
from collections.abc import Callable
from dataclasses import dataclass, field

SLAB_BYTES = 2 << 20
SMALLEST = 256


@dataclass(eq=False)
class Slab:
    address: int
    size: int
    destroy: Callable[[], object]  # never blocks
    free: list[int] = field(default_factory=list)  # offsets


class Slabs:
    def __init__(self, create: Callable[[int], Slab]) -> None:
        """`create` may round the size up, to any number."""
        self._create = create
        self._with_room: collections.defaultdict[int, dict[Slab, None]] = collections.defaultdict(dict)  # by block size

    def take(self, nbytes: int) -> tuple[Slab, int, Callable[[], object]]:
        """The slab, an offset that is aligned to the size or to a page, and the function that gives it back."""
        if nbytes > SLAB_BYTES // 2:
            slab = self._create(nbytes)
            return slab, 0, slab.destroy
        block = max(SMALLEST, 1 << max(nbytes - 1, 0).bit_length())
        with_room = self._with_room[block]
        if not with_room:
            slab = self._create(SLAB_BYTES)
            slab.free = list(reversed(range(0, slab.size - block + 1, block)))
            with_room[slab] = None
        slab = next(iter(with_room))
        offset = slab.free.pop()
        if not slab.free:
            del with_room[slab]

        def give_back() -> None:
            slab.free.append(offset)
            with_room[slab] = None
            if len(slab.free) == slab.size // block and len(with_room) > 1:  # one empty slab stays, for the next
                del with_room[slab]
                slab.destroy()

        return slab, offset, give_back
