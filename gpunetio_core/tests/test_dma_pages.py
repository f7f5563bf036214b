"""What a dma queue's calls for pages refuse. The conformance suite has what they move."""

import numpy
import pytest

import gpunetio
from gpunetio import UsageError
from gpunetio._core.pages import planning

VALUES = numpy.arange(40, dtype="int32").reshape(10, 4)


@pytest.fixture
def dev():
    with gpunetio.open("dma") as dev:
        yield dev


@pytest.fixture(params=["host", "device"])
def listed(request, dev):
    def listed(indices):
        buffer = dev.alloc(len(indices), "int64")
        buffer.write(indices)
        return buffer if request.param == "device" else indices

    return listed


@pytest.fixture
def cache(dev):
    buffer = dev.alloc(VALUES.shape, VALUES.dtype)
    buffer.write(VALUES)
    return buffer


def test_pages_move_within_one_buffer_unless_one_is_read_and_written(dev, cache, listed):
    queue = dev.queue()
    with pytest.raises(UsageError, match="page 3 is also among the sources"):
        queue.copy_pages(cache[2:], cache, listed([0, 3]), [5, 9]).wait()
    assert (cache.read() == VALUES).all()
    queue.copy_pages(cache[2:], cache, listed([0, 3]), [9, 9]).wait()
    assert (cache.read() == VALUES[[0, 1, 9, 3, 4, 9, 6, 7, 8, 9]]).all()


def test_a_page_past_the_file_s_end_reads_none(dev, cache, listed, tmp_path):
    numpy.zeros(4 * 3 + 2, "int32").tofile(tmp_path / "pages")
    with pytest.raises(UsageError, match="Source page 3 is out of range: there are 3"):
        dev.queue().read_pages(cache, dev.file(tmp_path / "pages"), [0, 1], listed([0, 3])).wait()
    assert (cache.read() == VALUES).all()


def test_a_repeated_page_of_a_file_writes_none(dev, cache, listed, tmp_path):
    with pytest.raises(UsageError, match="page 1000000000 is repeated"):
        dev.queue().write_pages(dev.file(tmp_path / "pages", "w"), cache, listed([10**9, 0, 10**9]), [0, 1, 2]).wait()
    assert not (tmp_path / "pages").stat().st_size


def test_unlike_pages_are_refused(dev, cache):
    with pytest.raises(UsageError, match=r"types .* differ"):
        dev.queue().copy_pages(dev.alloc((10, 4), "float32"), cache, [0], [0])
    with pytest.raises(UsageError, match=r"page sizes .* differ"):
        dev.queue().copy_pages(dev.alloc((10, 5), "int32"), cache, [0], [0])


@pytest.mark.gpu
def test_each_replay_of_a_graph_reads_and_checks_its_lists_anew(dev, cache):
    queue, target, stream = dev.queue(), dev.alloc((10, 4), "int32"), dev.xp.cuda.Stream(non_blocking=True)
    with stream:
        indices = dev.xp.array([0, 1])
        queue.copy_pages(target, cache, indices, [0, 0]).wait()
        stream.begin_capture()
        queue.copy_pages(target, cache, indices, [8, 9])
        graph = stream.end_capture()
        for pages in [2, 3], [3, 4], [6, 6]:
            indices.set(numpy.array(pages))
            graph.launch()
        stream.synchronize()
    assert target.read()[:7, 0].tolist() == [0, 0, 32, 32, 36, 0, 0]
    with pytest.raises(UsageError, match="page 6 is repeated"):
        dev.check()


@pytest.mark.parametrize("seed", range(3))
def test_warps_copy_pages_of_any_size(dev, monkeypatch, seed):
    """On the cpu executor too, which would use single threads."""
    make = planning.Shape.__init__

    def with_warps(shape, *arguments):
        make(shape, *arguments)
        shape.grid, shape.is_by_warps, shape.fewest_in_a_block = planning.Grid(2, 64), True, 1

    monkeypatch.setattr(planning.Shape, "__init__", with_warps)
    monkeypatch.setitem(planning.PIECE_BYTES, "cpu", planning.PIECE_BYTES["cuda"])
    random, queue = numpy.random.default_rng(seed), dev.queue(engine="sm")
    for page in 16, 1000, 1024, 1040, 2048, 4096, 16400:
        dst, src, values = dev.alloc((200, page)), dev.alloc((200, page)), random.integers(1, 256, (200, page), "uint8")
        src.write(values)
        count = random.integers(1, 200)
        dst_index, src_index, expected = random.permutation(200)[:count], random.integers(200, size=count), 0 * values
        expected[dst_index] = values[src_index]
        queue.copy_pages(dst, src, dst_index, src_index).wait()
        assert (dst.read() == expected).all()


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_bad_index_is_found_anywhere_in_a_long_list(dev, dtype):
    random, queue, (dst, src) = numpy.random.default_rng(0), dev.queue(), [dev.alloc((300, 4)) for _ in range(2)]
    limits = numpy.iinfo(dtype)
    for bad in (-1, 300, limits.min, limits.max, limits.max // 2 + 1, None) * 8:
        indices, place = random.permutation(300)[:200].astype(dtype), random.integers(200)
        indices[place] = indices[place - 1] if bad is None else bad
        with pytest.raises(UsageError, match=f"page {indices[place]} is {'repeated' if bad is None else 'out of'}"):
            queue.copy_pages(dst, src, indices, range(200))


def test_a_closed_buffer_is_refused_when_the_launch_s_turn_comes(dev, cache):
    hold = """#include <gpunetio/dma.cuh>
    extern "C" __global__ void hold(gpunetio::dma::Queue q, gpunetio::Buffer go) {
        while (!*go.ptr<volatile char>() && q.status() == gpunetio::Status::ok) __nanosleep(10000);
    }"""
    queue, go, stream, target = dev.queue(engine="sm"), dev.alloc(1, memory="host"), dev.stream(), dev.xp.zeros((10, 4))
    dst = dev.register(target.view("int32")[:5].reshape(10, 4))
    queue.copy_pages(dst, cache, [], []).wait()
    gpunetio.compile(hold, dev).hold(1, 1, (queue, go), stream)
    launch = queue.copy_pages(dst, cache, [1], [2], stream=stream)
    dst.close()
    numpy.from_dlpack(go)[0] = 1
    with pytest.raises(gpunetio.QueueError, match="closed"):
        launch.wait()
    assert not target.any()


@pytest.mark.gpu
@pytest.mark.parametrize("memories", [("gpu", "host"), ("host", "gpu")], ids="-from-".join)
@pytest.mark.parametrize(("page_bytes", "offset"), [(4096, 0), (4112, 0), (20_000, 0), (8192, 16), (8192, 8)])
@pytest.mark.parametrize("count", [1, 97, 1500])
def test_long_pages_cross_the_bus_whole_at_any_length_and_offset(dev, memories, page_bytes, offset, count):
    random = numpy.random.default_rng(count)
    dst, src = (dev.alloc((1600, page_bytes), memory=memory) for memory in memories)
    src.write(values := random.integers(1, 256, src.shape, "uint8"))
    to, source = (random.permutation(1600)[:count] for _ in range(2))
    dev.queue().copy_pages(dst, src, to, source, nbytes=page_bytes - offset, dst_offset=offset).wait()
    expected = numpy.zeros_like(values)
    expected[to, offset:] = values[source, : page_bytes - offset]
    assert (dst.read() == expected).all()
