"""What p2p decides about a second GPU and CUDA IPC. A stand-in answers for gpus.py, and the memory is the host's."""

import contextlib
import os
import sys
import types

import numpy
import pytest

import gpunetio_dma
from gpunetio import Unavailable, WireError
from gpunetio._runtime.cpu.executor import CpuExecutor
from gpunetio.backend import Memory
from gpunetio_dma._native import lib
from gpunetio_dma.p2p import memfd, mirrors

from .p2p_sides import BYTES, P2P, SENT, Side, join

PLACES = ["0000:17:00.0", "0000:65:00.0"]
OFFSET = 512


class Gpus:
    def __init__(self):
        self.atomics = self.mapped = self.exportable = True
        self.enabled, self.closed = [], []
        self.allocation = numpy.zeros(OFFSET + BYTES, "uint8")

    def find(self, executor, pci_address):
        return PLACES.index(pci_address)

    def has_peer_atomics(self, executor, gpu):
        return self.atomics

    def enable_peer_access(self, executor, gpu):
        self.enabled.append(gpu)

    def is_mapped(self, executor, address):
        return self.mapped

    def export(self, executor, address):
        if not self.exportable:
            raise Unavailable("cuIpcGetMemHandle failed with CUDA_ERROR_INVALID_VALUE.")
        return bytes(range(64)), address - self.allocation.ctypes.data

    def open_exported(self, executor, exported):
        assert exported == bytes(range(64))
        return self.allocation.ctypes.data, self.allocation.size, lambda: self.closed.append(exported)


@pytest.fixture
def gpus(monkeypatch):
    monkeypatch.setitem(sys.modules, "gpunetio_dma.gpus", stand_in := Gpus())
    monkeypatch.setattr(gpunetio_dma, "gpus", stand_in, raising=False)
    return stand_in


@pytest.fixture
def sides(gpus, monkeypatch):
    with contextlib.ExitStack() as undo:
        opened = []
        for place in PLACES:
            monkeypatch.setattr(CpuExecutor, "pci_address", place)
            opened.append(undo.enter_context(contextlib.closing(Side(**P2P, executor="cpu"))))
        yield opened


@pytest.fixture
def attach(gpus, sides):
    """Attaches the first driver to memory that the second takes for its GPU's."""
    near, far = (side.dev._ports[0].driver for side in sides)
    kept = []

    def attach(*, elsewhere, **changes):
        address = gpus.allocation.ctypes.data + OFFSET
        kept.append(Memory(sides[1].dev._executor, address, BYTES, "gpu", lambda: None, gpu=1))
        descriptor = far.register(kept[-1], "write").descriptor()
        owner = descriptor.owner.model_copy(update={"process": "0" * 16} if elsewhere else {})
        memory = descriptor.memory.model_copy(update=changes)
        return near.attach(descriptor.model_copy(update={"owner": owner, "memory": memory}), BYTES)

    return attach


def test_with_peer_atomics_each_gpu_gets_access_to_the_other(gpus, sides):
    near, far = join(*sides)
    assert set(gpus.enabled) == {0, 1}
    near.put(target := far.offer())
    assert far.read(target) == SENT


def test_without_peer_atomics_it_names_the_backend_that_works(gpus, sides):
    near, far = sides
    gpus.atomics = False
    with pytest.raises(Unavailable, match=r"no peer access with atomics to GPU 1.*verbs_open"):
        near.meet(far.introduction())
    with pytest.raises(Unavailable, match="no peer access with atomics to GPU 1"):
        near.attach(far.offer())
    assert (gpus.enabled, near.queues[0].connected) == ([], False)


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_peer_gpus_memory_is_mapped_and_its_key_says_where_it_lies(gpus, sides, attach, elsewhere):
    route = attach(elsewhere=elsewhere)
    assert route.base == route.mapped == gpus.allocation.ctypes.data + OFFSET
    assert route.key & lib.GPUNETIO_DMA_PLACE_BITS == lib.GPUNETIO_DMA_IN_PEER
    assert (gpus.enabled, gpus.closed) == ([] if elsewhere else [1], [])
    route.close()
    sides[0].close()
    assert len(gpus.closed) == elsewhere


def test_a_pool_that_this_gpu_cannot_load_from_is_refused_before_a_kernel_faults(gpus, attach):
    gpus.mapped = False
    with pytest.raises(Unavailable, match=r"pool of GPU 1.*dev\.alloc"):
        attach(elsewhere=False)


def test_memory_with_no_ipc_handle_serves_only_its_own_process(gpus, attach):
    gpus.exportable = False
    assert attach(elsewhere=False).mapped
    with pytest.raises(Unavailable, match="expandable_segments"):
        attach(elsewhere=True)


def test_an_offset_that_leaves_the_allocation_is_refused(attach):
    with pytest.raises(WireError, match="damaged: it claims 4096 bytes of memory that has 4095"):
        attach(elsewhere=True, offset=OFFSET + 1)


def test_the_executors_own_memory_travels_by_one_descriptor_for_each_slab(gpus, attach, monkeypatch):
    slab, imported, granted = memfd.create(OFFSET + BYTES), [], []

    def export(executor, memory):
        return types.SimpleNamespace(name="slab", fd=os.dup(slab.number), size=OFFSET + BYTES, offset=OFFSET)

    def import_memory(executor, fd, size, gpu):
        imported.append((os.fstat(fd).st_ino, size, gpu))
        return Memory(executor, gpus.allocation.ctypes.data, size, "gpu", lambda: None, gpu=gpu)

    monkeypatch.setattr(CpuExecutor, "export", export)
    monkeypatch.setattr(CpuExecutor, "import_memory", import_memory)
    monkeypatch.setattr(CpuExecutor, "grant", lambda executor, memory: granted.append(memory.gpu))
    routes = [attach(elsewhere=elsewhere) for elsewhere in (True, True, False)]
    assert {route.base for route in routes} == {gpus.allocation.ctypes.data + OFFSET}
    assert (imported, granted) == ([(slab.for_peers().inode, OFFSET + BYTES, 1)], [1])


@pytest.mark.parametrize("places", [PLACES, PLACES[:1] * 2], ids=["two GPUs", "one"])
def test_by_default_only_the_keys_of_a_peer_on_another_gpu_are_mirrored(gpus, monkeypatch, places):
    monkeypatch.setattr(mirrors, "_has_peer_gpus", lambda executor: True)
    with contextlib.ExitStack() as undo:
        opened = []
        for place in places:
            monkeypatch.setattr(CpuExecutor, "pci_address", place)
            opened.append(undo.enter_context(contextlib.closing(Side(**P2P, executor="cpu"))))
        near, far = (side.dev._ports[0].driver._endpoint for side in join(*opened))
        mirror = near.mirrors.of(far.owner)
        assert (mirror is not None) == (places == PLACES)
        assert mirror is None or (mirror.memory.read() == far.table.memory.read()).all()


@pytest.mark.parametrize(("count", "atomics", "expected"), [(1, True, False), (2, False, False), (2, True, True)])
def test_room_for_mirrors_is_set_aside_only_beside_a_gpu_that_p2p_reaches(gpus, count, atomics, expected):
    gpus.count, gpus.atomics = lambda executor: count, atomics
    assert mirrors._has_peer_gpus(types.SimpleNamespace(gpu=0)) == expected
