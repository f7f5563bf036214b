import itertools

import pytest

from gpunetio._runtime.cuda.slabs import SLAB_BYTES, Slab, Slabs


@pytest.mark.parametrize("size", [SLAB_BYTES, SLAB_BYTES * 9 // 8, 2 * SLAB_BYTES])
@pytest.mark.parametrize("nbytes", [70_000, 600_000])
def test_blocks_lie_within_a_slab_of_any_size_and_empty_slabs_go(size, nbytes):
    addresses, destroyed = itertools.count(0, 2**30), []
    slabs = Slabs(lambda _: Slab(next(addresses), size, lambda: destroyed.append(1)))
    taken = [slabs.take(nbytes) for _ in range(100)]
    assert len({(slab, offset) for slab, offset, _ in taken}) == 100
    assert all(offset + nbytes <= size for _, offset, _ in taken)
    for *_, give_back in taken:
        give_back()
    assert len(destroyed) == len({slab for slab, _, _ in taken}) - 1
