"""Scattered pages between buffers, and to and from files."""

from pathlib import Path

import numpy
import pytest

import gpunetio
from gpunetio_conformance.dma.rig import MakeRig, each_direction, each_engine, each_memory
from gpunetio_conformance.link import assert_same, random_bytes

PAGES = 600


def pages_in(dev: gpunetio.Device, memory: str, page: int, seed: int) -> gpunetio.Buffer:
    buffer = dev.alloc((PAGES, page), memory="gpu" if memory == "gpu" else "host")
    buffer.write(random_bytes(PAGES * page, seed))
    return buffer


def lists(seed: int) -> list[numpy.typing.NDArray[numpy.int64]]:
    """Scattered pages, then neighbours."""
    random = numpy.random.default_rng(seed)
    return [numpy.append(random.permutation(500)[:300], range(500, 590)) for _ in range(2)]


@pytest.mark.guarantee(1)
@each_engine
@each_direction
def test_copy_pages_moves_just_those_pages(make_rig: MakeRig, engine: str, way: str) -> None:
    rig, (source, target) = make_rig(engine, way), way.split("_to_")
    for page in 100, 1024, 2000, 20_000:
        dst, src = pages_in(rig.dev, target, page, 1), pages_in(rig.dev, source, page, 2)
        expected, (dst_index, src_index) = dst.read(), lists(page)
        expected[dst_index] = src.read()[src_index]
        rig.queue.copy_pages(dst, src, dst_index, src_index).wait()
        assert_same(dst.read(), expected, "The target")


@pytest.mark.guarantee(9)
@pytest.mark.requires("files")
@each_engine
@each_memory
def test_pages_go_to_a_file_and_back(make_rig: MakeRig, tmp_path: Path, engine: str, way: str) -> None:
    rig, memory = make_rig(engine, way), way.split("_to_")[0]
    dst, src = pages_in(rig.dev, memory, 5000, 1), pages_in(rig.dev, memory, 5000, 2)
    (file_index, src_index), dst_index = lists(3), lists(4)[0]
    stored, expected = numpy.zeros((590, 5000), "uint8"), dst.read()
    stored[file_index] = expected[dst_index] = src.read()[src_index]
    with rig.dev.file(tmp_path / "pages", "w+") as file:
        rig.queue.write_pages(file, src, file_index, src_index)
        rig.queue.read_pages(dst, file, dst_index, file_index).wait()
    assert_same(numpy.fromfile(tmp_path / "pages", "uint8"), stored, "The file")
    assert_same(dst.read(), expected, "The target")
