"""alloc, register and signals: each kind of memory and array, in each direction."""

import gc
import weakref
from typing import Any

import numpy
import pytest

import gpunetio
from gpunetio.rdma import Device
from gpunetio_conformance.fixtures import MakeLink
from gpunetio_conformance.link import Link, Memory, assert_same, word
from gpunetio_conformance.script import kernels
from gpunetio_conformance.steps import Call

MEMORIES = ["host", pytest.param("gpu", marks=pytest.mark.gpu)]
each_direction = pytest.mark.parametrize(
    "memory",
    [
        pytest.param((near, far), id=f"{near} and {far}", marks=[pytest.mark.gpu] if "gpu" in (near, far) else [])
        for near in ("host", "gpu")
        for far in ("host", "gpu")
    ],
)
LONG = (9 << 20) + 5  # more than a driver is likely to stage at once


class OnlyDLPack:
    def __init__(self, array: Any) -> None:
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def carry(link: Link, source: Any, target: Any) -> None:
    """Registers two arrays, and has a kernel put one into the other."""
    with link.near.dev.register(source) as mine, link.far.dev.register(target) as theirs:
        attached = link.near.dev.attach(theirs.descriptor)
        link.near.run(Call.put(bytes=mine.nbytes), Call.wait(), memory=mine, peer_memory=attached)


@each_direction
@pytest.mark.any_near_end
def test_writes_between(make_link: MakeLink, memory: tuple[Memory, Memory]) -> None:
    link, at = make_link(memory=memory, nbytes=LONG + 8192), 16 * numpy.arange(64)
    assert (link.near.memory.memory, link.far.memory.memory) == memory
    link.near.run(Call.put_signal(remote=at, local=at, bytes=16), Call.wait(), threads=64)
    link.near.run(Call.put_value(remote=1024, value=9), Call.put(remote=4099, local=1, bytes=LONG), Call.wait())
    link.far.expect((0, link.near.before[:1024]), (1024, word(9)), (4099, link.near.before[1 : 1 + LONG]))
    link.far.expect_signals(64)


@pytest.mark.requires("get")
@each_direction
@pytest.mark.any_near_end
def test_reads_between(make_link: MakeLink, memory: tuple[Memory, Memory]) -> None:
    link = make_link(memory=memory, nbytes=LONG + 8192)
    link.near.run(Call.get(bytes=7), Call.get(local=4099, remote=1, bytes=LONG), Call.wait())
    link.near.expect((0, link.far.before[:7]), (4099, link.far.before[1 : 1 + LONG]))


@pytest.mark.requires("atomics")
@each_direction
@pytest.mark.any_near_end
def test_atomics_between(make_link: MakeLink, memory: tuple[Memory, Memory]) -> None:
    link = make_link(memory=memory)
    old = int(link.far.words[0])
    swap = Call.compare_swap(local=8, expected=(old + 5) % 2**64, value=77)
    link.near.run(Call.fetch_add(value=5), swap, Call.wait())
    link.near.expect((0, word(old)), (8, word(old + 5)))
    link.far.expect((0, word(77)))


@pytest.mark.requires("send")
@each_direction
@pytest.mark.any_near_end
def test_messages_between(make_link: MakeLink, memory: tuple[Memory, Memory]) -> None:
    link = make_link(memory=memory)
    receiver = link.far.start(Call.recv(local=3, bytes=9000), Call.wait_receipt())
    link.near.run(Call.send(bytes=8191), Call.wait())
    assert receiver.wait().answers() == [("ok", 8191)]
    link.far.expect((3, link.near.before[:8191]))


@pytest.mark.parametrize("memory", MEMORIES)
def test_alloc_is_zeroed_even_where_memory_is_reused(dev: Device, memory: Memory) -> None:
    for _ in range(3):
        with dev.alloc((100, 3), "int32", memory=memory) as buffer:
            assert (buffer.nbytes, buffer.memory) == (1200, memory)
            numpy.testing.assert_array_equal(buffer.read(), numpy.zeros((100, 3), "int32"), strict=True)
            buffer.write(-1)
    assert dev.signals(5, memory=memory).read().tolist() == [0] * 5


def test_auto_memory_is_the_gpu_s_only_where_the_driver_reaches_it(dev: Device) -> None:
    reached = dev.info.executor == "cuda" and "gpu_memory" in dev.info.capabilities
    assert dev.alloc(8).memory == ("gpu" if reached else "host")


def test_gpu_memory_is_given_or_refused(dev: Device) -> None:
    if dev.info.executor == "cuda":
        assert dev.alloc(8, memory="gpu").memory == "gpu"
    else:
        with pytest.raises(gpunetio.Unavailable):
            dev.alloc(8, memory="gpu")


@pytest.mark.parametrize("memory", MEMORIES)
def test_array_and_dlpack_are_views_and_read_is_a_copy(dev: Device, memory: Memory) -> None:
    buffer, kernel = dev.alloc(64, "float32", memory=memory), kernels("direct", dev).double_each
    view, shared, copy = buffer.array, (dev.xp if memory == "gpu" else numpy).from_dlpack(buffer), buffer.read()
    assert isinstance(view, dev.xp.ndarray)
    view[:] = 1.5
    kernel(1, 64, (buffer,)).wait()
    assert (view.tolist(), shared.tolist(), copy.tolist()) == ([3.0] * 64, [3.0] * 64, [0.0] * 64)


@pytest.mark.parametrize(
    ("dtype", "values", "expected"),
    [
        ("uint64", [2**63 + 1, 1], [2**63 + 1, 1]),
        ("uint64", [2**64 - 1, 0], [2**64 - 1, 0]),
        ("float32", 1.5, [1.5, 1.5]),
        ("int16", numpy.arange(4)[::2], [0, 2]),
        ("uint8", memoryview(b"abcd")[::2], [97, 99]),
        ("u1,f4", [(1, 2.0), (3, 4.0)], [(1, 2.0), (3, 4.0)]),
    ],
)
def test_write_stores_exactly_the_values_given(dev: Device, dtype: str, values: Any, expected: list[Any]) -> None:
    buffer = dev.alloc(2, dtype)
    buffer.write(values)
    assert buffer.read().tolist() == expected


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        ("uint8", [1, 256]),
        ("uint8", -1),
        ("int32", [1, 1.5]),
        ("int32", [1, 2, 3]),
        ("float32", [[1], [1, 2]]),
        ("float32", [1j, 2]),
        ("float32", None),
        ("float32", "12"),
    ],
)
def test_write_refuses_values_that_do_not_fit(dev: Device, dtype: str, values: Any) -> None:
    buffer = dev.alloc(2, dtype)
    with pytest.raises(gpunetio.UsageError):
        buffer.write(values)
    assert buffer.read().tolist() == [0, 0]


def test_an_empty_buffer_takes_an_empty_put(link: Link) -> None:
    source, target = link.near.dev.alloc(0), link.far.dev.alloc((3, 0))
    link.near.run(Call.put_signal(), Call.wait(), memory=source, peer_memory=link.near.dev.attach(target.descriptor))
    link.far.expect_signals(1)


@pytest.mark.parametrize("memory", MEMORIES)
def test_zeroing_ends_before_a_peer_can_signal(link: Link, memory: Memory) -> None:
    busy = link.near.start(Call.mark(), Call.hold()).await_mark()  # zeroing queued behind it would come too late
    signals, buffer = link.near.dev.signals(1, memory=memory), link.near.dev.alloc(1 << 20, memory=memory)
    attach = link.far.dev.attach
    post = Call.put_signal(remote=(1 << 20) - 8, bytes=8)
    link.far.run(post, Call.wait(), peer_memory=attach(buffer.descriptor), peer_signals=attach(signals.descriptor))
    busy.release().succeeds()
    link.near.run(Call.status())
    assert signals.read().tolist() == [1]
    assert_same(buffer.read()[-8:], link.far.before[:8], "The bytes put")


@pytest.mark.parametrize("wrap", [numpy.asarray, OnlyDLPack], ids=["NumPy", "DLPack"])
@pytest.mark.one_host
def test_a_slice_of_a_host_array_is_shared_in_place(link: Link, wrap: Any) -> None:
    source, whole = numpy.arange(1, 1001, dtype="int16"), numpy.zeros(3000, "int16")
    carry(link, wrap(source), wrap(whole[1001:2001]))
    assert_same(whole, numpy.pad(source, (1001, 999)), "The whole array")


def test_a_read_only_array_is_a_source(link: Link) -> None:
    target = numpy.zeros(5, "uint8")
    carry(link, numpy.frombuffer(b"hello", "uint8"), target)
    assert target.tobytes() == b"hello"


@pytest.mark.one_host
def test_an_array_of_the_executor_s_own_library_is_shared_in_place(link: Link) -> None:
    xp = link.near.dev.xp
    source, target = xp.arange(6000, dtype="float64").reshape(60, 100), xp.zeros((60, 100), "float64")
    carry(link, source, target)
    assert target.tolist() == numpy.arange(6000.0).reshape(60, 100).tolist()


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.one_host
def test_a_pytorch_tensor_is_shared_in_place(link: Link, place: str, dtype: str) -> None:
    torch = pytest.importorskip("torch", reason="needs PyTorch: pip install torch")
    if place == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a build of PyTorch for CUDA")
    source = torch.arange(256, device=place).to(getattr(torch, dtype)).reshape(16, 16)
    target = torch.zeros_like(source)
    carry(link, source, target)
    assert target.flatten().tolist() == list(range(256))


def test_register_keeps_the_array_alive_until_close(dev: Device) -> None:
    array = numpy.arange(100)
    buffer, alive = dev.register(array), weakref.ref(array)
    del array
    assert buffer.read().tolist() == list(range(100))
    assert alive() is not None
    buffer.close()
    gc.collect()
    assert alive() is None


def test_register_refuses_an_array_with_gaps(dev: Device) -> None:
    with pytest.raises(gpunetio.UsageError, match="contiguous"):
        dev.register(numpy.zeros((8, 8))[:, ::2])
