"""p2p's host memory: what it costs, and when it is reused."""

import ctypes
import errno
import gc
import os
import types
from pathlib import Path

import numpy
import pytest

import gpunetio
from gpunetio_dma.p2p import arenas, exports, leases, memfd

from .p2p_sides import P2P

MIB = 1 << 20


@pytest.fixture
def dev():
    with gpunetio.open("rdma", **P2P) as dev:
        yield dev


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def shared_bytes():
    """Of this process's memfds."""
    links = [link for link in Path("/proc/self/fd").iterdir() if memfd.NAME in os.path.realpath(link)]
    return sum(link.stat().st_blocks * 512 for link in links)


def test_thousands_of_small_buffers_share_a_few_descriptors_and_no_byte(dev):
    before = descriptors()
    buffers = [dev.alloc(1 + number % 300, "int32", memory="host") for number in range(12_000)]
    assert descriptors() - before < 30
    views = [numpy.from_dlpack(buffer) for buffer in buffers]
    for number, view in enumerate(views):
        view[:] = number
    assert all((view == number).all() and view.ctypes.data % 256 == 0 for number, view in enumerate(views))


@pytest.mark.parametrize("nbytes", [0, 1, 5000, 100_000, MIB, MIB + 1])
def test_memory_is_zeroed_each_time_and_descriptors_stay_flat_beside_a_server(dev, nbytes):
    dev.signals(1).wait(0, 1, timeout=100, stream=dev.stream())
    counts = []
    for _ in range(40):
        with dev.alloc(nbytes, memory="host") as buffer:
            assert not buffer.read().any()
            buffer.write(255)
        counts.append(descriptors())
    assert counts[-1] <= counts[1]


@pytest.mark.parametrize("nbytes", [MIB // 2, 8 * MIB])
def test_large_buffers_give_their_pages_back(nbytes):
    if nbytes <= arenas.LARGEST_CARVED and not can_discard():
        pytest.skip("this kernel has no MADV_REMOVE")
    with gpunetio.open("rdma", **P2P, executor="cpu") as dev:
        buffer = dev.alloc(nbytes)
        buffer.write(1)
        before = shared_bytes()
        buffer.close()
        assert before - shared_bytes() >= nbytes


def can_discard():
    with gpunetio.open("rdma", **P2P, executor="cpu") as dev:
        pages = memfd.pin(dev._executor, memfd.create(MIB), MIB)
        return memfd.discard(pages.address, MIB)


def test_pinned_large_blocks_are_reused_until_the_gpu_is_idle_and_no_peer_maps_them():
    with gpunetio.open("rdma", **P2P, executor="cpu") as dev:
        later, own = [], leases.LeaseFile()
        executor = types.SimpleNamespace(name="cuda", gpu=None, adopt=dev._executor.adopt, put_off=later.append)
        gc.collect()  # or descriptors of earlier tests' garbage may close during the count
        pool, before, seen = arenas.Arenas(executor, own), descriptors(), set()
        for extra in range(1, 50):
            memory, arena, _ = pool.allocate(2 * MIB + extra)
            assert not memory.read().any()
            memory.write(b"used")
            seen.add(arena)
            del memory
        assert (len(seen), len(later), descriptors()) == (1, 1, before + 1)

        lease = leases.Lease(memfd.open_from(os.getpid(), own.file.for_peers()), arena.number)
        later.pop()()
        del lease
        assert pool.allocate(2 * MIB + 1)[1] == arena
        later.pop()()
        assert descriptors() == before


def test_a_c_library_with_no_memfd_create_is_no_obstacle(monkeypatch):
    monkeypatch.setattr(memfd, "libc", types.SimpleNamespace(syscall=memfd.libc.syscall))
    file = memfd.create(5)
    assert os.read(file.number, 9) == bytes(5)


def test_a_sandbox_that_forbids_memfds_is_named(monkeypatch):
    def forbidden():
        ctypes.set_errno(errno.EPERM)
        return -1

    monkeypatch.setattr(memfd, "_memfd_create", forbidden)
    monkeypatch.setattr(exports, "_made", {})
    with pytest.raises(gpunetio.Unavailable, match=r"not permitted.*needs memfd_create"):
        gpunetio.open("rdma", **P2P)
