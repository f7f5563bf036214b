"""Arrays as frameworks really hand them over: their true types, views, and storage that may move."""

import json
import mmap
import random
import warnings
import weakref

import ml_dtypes
import numpy
import pytest

import gpunetio
from gpunetio import UsageError
from gpunetio._runtime import arrays, tensors

from .support import Rig

NARROW = ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"]


@pytest.fixture
def place(dev, torch):
    """Where tensors that kernels take directly lie."""
    if dev.info.executor == "cuda" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return dev.info.executor


@pytest.mark.parametrize("name", [*NARROW, "float32", "int64", "bool"])
def test_a_type_is_the_same_by_every_name_and_on_every_way_out(dev, torch, place, name):
    expected = numpy.dtype(getattr(ml_dtypes, name, name))
    values = numpy.array([0.5, 1, 3, 12] if "float" in name else [0, 1, 1, 0]).astype(expected)
    for spelling in (name, expected, getattr(torch, name), f"torch.{name}"):
        with dev.alloc(4, spelling, memory=dev._executor.own_memory) as buffer:
            buffer.write(values.tolist())
            tensor = torch.from_dlpack(buffer)
            assert buffer.dtype == buffer.read().dtype == buffer.array.dtype == dev.register(tensor).dtype == expected
            assert tensor.dtype == getattr(torch, name)
            assert tensor.cpu().double().tolist() == buffer.read().astype("float64").tolist() == values.tolist()


def test_write_converts_values_and_never_passes_bits_off(dev, torch):
    target = dev.alloc(4, "float8_e5m2")
    for given in (
        torch.tensor([1, 3, 0.5, 12]).to(torch.float8_e4m3fn),
        numpy.array([1, 3, 0.5, 12], ml_dtypes.bfloat16),
    ):
        target.write(0)
        target.write(given)
        assert target.read().astype("float32").tolist() == [1, 3, 0.5, 12]
    for dtype, values in (("float8_e4m3fn", 1000), ("float8_e4m3fn", numpy.inf), ("bfloat16", 1e300), ("int32", given)):
        with pytest.raises(UsageError, match=f"do not fit {dtype}"):
            dev.alloc(4, dtype).write(values)


def test_a_type_that_numpy_lacks_is_kept_but_never_converted(dev, torch):
    with warnings.catch_warnings(action="ignore"):
        tensor = torch.zeros(3, dtype=torch.complex32)
    with dev.register(tensor) as buffer:
        assert torch.from_dlpack(buffer[1:]).dtype == torch.complex32
        with pytest.raises(UsageError, match="cannot convert float64 to complex32"):
            buffer.write(numpy.ones(3))
    with pytest.raises(TypeError, match="no type that a buffer can hold"):
        dev.alloc(3, torch.complex32)


def test_views_of_views_name_the_rows_that_numpy_does(rig):
    draw, values = random.Random(0), numpy.arange(60, dtype="int32").reshape(20, 3)
    src, dst = (rig.dev.alloc((20, 3), "int32") for _ in range(2))
    src.write(values)
    for _ in range(30):
        outer, inner = (slice(*(draw.choice([None, draw.randint(-22, 22)]) for _ in range(2))) for _ in range(2))
        expected, target = numpy.zeros_like(values), dst[outer][inner]
        expected[outer][inner] = values[outer][inner]
        dst.write(0)
        rig.a.put(rig.attach(target), src[outer][inner])
        assert (dst.read() == expected).all()
        assert target.read().tolist() == target.array.tolist() == values[outer][inner].tolist()


def test_a_view_is_bounded_and_keeps_its_buffer_open_until_that_is_closed(rig):
    whole = rig.dev.alloc(16, "int32")
    view = whole[4:8]
    rig.kernels.store_late(1, 1, (view, 3, 0))
    whole[8:].write(9)
    assert whole.read().tolist() == [0] * 4 + [3, 0, 0, 0] + [9] * 8
    with pytest.raises(gpunetio.QueueError, match="remote buffer, which has 16"):
        rig.kernels.put(1, 1, (rig.a, rig.attach(view), rig.src, 17)).wait()
    whole[:2].close()
    kept = rig.dev.alloc(16, "int32")[2:]
    assert [whole.closed, kept.closed] == [False, False]
    whole.close()
    with pytest.raises(UsageError, match="closed"):
        rig.kernels.store_late(1, 1, (view, 3, 0))
    for rows, error in ((slice(None, None, 2), UsageError), (1, TypeError), ((slice(1), slice(1)), TypeError)):
        with pytest.raises(error, match="view"):
            kept[rows]


def test_only_a_views_descriptor_needs_a_newer_reader_and_its_part_is_checked(dev):
    whole = dev.alloc(16)
    assert json.loads(whole.descriptor).keys() == {"gpunetio", "version", "device", "nbytes", "routes"}
    assert [json.loads(each.descriptor)["version"] for each in (whole, whole[1:])] == [1, 2]
    with pytest.raises(gpunetio.WireError, match="outside its memory"):
        dev.attach(json.dumps(json.loads(whole[1:].descriptor) | {"part": [1, 16]}).encode())


def test_a_tensor_with_no_storage_is_refused(dev, torch, place):
    kernel = Rig(dev).kernels.store_late
    kernel(1, 1, (torch.zeros(1, dtype=torch.int32, device=place), 0, 0))  # later ones take the quick way
    for rows in (slice(None), slice(8, None)):
        tensor = torch.ones(64, dtype=torch.int32, device=place)[rows]
        tensor.untyped_storage().resize_(0)
        for use in (dev.register, dev.alloc(tensor.shape, "int32").write, lambda it: kernel(1, 1, (it, 0, 0))):
            with pytest.raises(TypeError, match="no storage"):
                use(tensor)


def test_a_tensor_like_an_earlier_one_is_checked_natively_and_as_strictly(dev, torch, place, monkeypatch):
    kernel, checked, inspect = Rig(dev).kernels.store_late, [], arrays.inspect
    monkeypatch.setattr(arrays, "inspect", lambda value, *more: checked.append(value) or inspect(value, *more))

    def zeros(*shape):
        return torch.zeros(shape, dtype=torch.int32, device=place)

    good = [zeros(1), zeros(), zeros(3, 1, 4).transpose(0, 1), zeros(8)[5:], torch.nn.Parameter(zeros(2), False)]
    for tensor in good * 2:
        kernel(1, 1, (tensor, 7, 0)).wait()
        assert tensor.view(-1)[0] == 7
    assert list(map(id, checked)) == [id(good[0]), id(good[-1])]

    shrunk = zeros(8)[4:]
    shrunk.untyped_storage().resize_(31)
    with warnings.catch_warnings(action="ignore"):
        bad = [
            (zeros(2).float(), "are float32"),
            (zeros(2, 2).T, "not contiguous"),
            (zeros(1).expand(2), "not contiguous"),
            (torch._neg_view(zeros(2)), "resolve_neg"),
            (shrunk, "no storage"),
            (zeros(2).to_sparse(), "is sparse"),
            (torch.nested.nested_tensor([zeros(1), zeros(2)]), "nested"),
            (zeros(2).to("meta"), "neither host nor CUDA"),
            (zeros(0).set_(zeros(4).untyped_storage()[1:], 0, (2,)), "not aligned"),
            *[(zeros(2).cpu(), "cannot reach")] * (place == "cuda"),
        ]
    for tensor, words in bad:
        with pytest.raises(TypeError, match=words):
            kernel(1, 1, (tensor, 7, 0))


def test_a_launch_keeps_a_host_tensor_s_storage(cpu_device, torch):
    kernel = Rig(cpu_device).kernels.store_late
    for _ in range(2):
        tensor = torch.zeros(1, dtype=torch.int32)
        storage = weakref.ref(tensor.untyped_storage())
        launch = kernel(1, 1, (tensor, 1, 100))
        launch.release_arrays()
        tensor.set_()
        assert storage() is not None or launch.done()
        launch.wait()
        assert storage() is None


@pytest.mark.parametrize("can_swap", [True, False])
def test_a_registered_storage_cannot_be_resized_until_its_last_buffer_closes(dev, torch, place, monkeypatch, can_swap):
    if not can_swap:
        monkeypatch.setattr(tensors, "_take_allocation", tensors._forbid_resizing)
    flat = torch.arange(64.0, device=place)
    for buffer in [dev.register(flat[:32]), dev.register(flat[32:])]:
        with pytest.raises(RuntimeError, match="not resizable"):
            flat.untyped_storage().resize_(0)
        buffer.close()
    flat.untyped_storage().resize_(1 << 20)
    assert flat.tolist() == list(range(64))


@pytest.mark.parametrize("use", ["read", "launch", "table", "put", "descriptor"])
def test_once_a_tensor_has_other_memory_the_next_use_raises_and_peers_are_cut_off(rig, torch, use):
    tensor = torch.zeros(64, dtype=torch.uint8)
    buffer = rig.dev.register(tensor)
    far, table = rig.attach(buffer), rig.dev.table([buffer])
    take = gpunetio.compile(
        '#include <gpunetio/rdma.cuh>\nextern "C" __global__ void take(gpunetio::Span<gpunetio::Buffer>) {}', rig.dev
    ).take
    uses = {
        "read": buffer.read,
        "launch": lambda: rig.kernels.put(1, 1, (rig.a, rig.far, buffer, 64)).wait(),
        "table": lambda: take(1, 1, (table,)).wait(),
        "put": lambda: rig.a.put(far, rig.src).wait(),
        "descriptor": lambda: buffer.descriptor,
    }
    uses[use]()
    tensor.share_memory_()
    others = [torch.zeros(64, dtype=torch.uint8) for _ in range(64)]
    with pytest.raises(UsageError, match="given other memory"):
        uses[use]()
    with pytest.raises(gpunetio.QueueError):
        rig.a.put(far, rig.src).wait()
    assert not any(other.any() for other in others)


def test_a_read_only_mapping_is_never_written(cpu_device, torch, tmp_path):
    (tmp_path / "weights").write_bytes(bytes(8192))
    with (tmp_path / "weights").open("rb") as file, warnings.catch_warnings(action="ignore"):
        tensor = torch.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), dtype=torch.int32)
    with cpu_device.register(tensor) as buffer:
        with pytest.raises(UsageError, match="read-only"):
            buffer.write(1)
        with pytest.raises(UsageError, match="read-only"):
            cpu_device.register(tensor, access="write")
        kernel = Rig(cpu_device).kernels.store_late
        kernel(1, 1, (tensor.clone(), 1, 0)).wait()  # later ones take the quick way
        for target in (buffer, tensor):
            with pytest.raises(TypeError, match="read-only"):
                kernel(1, 1, (target, 1, 0))


def test_jax_arrays_go_in_and_out(cpu_device):
    jnp = pytest.importorskip("jax.numpy")
    jax = pytest.importorskip("jax")
    with jax.default_device(jax.devices("cpu")[0]):
        with cpu_device.register(jnp.arange(4, dtype=jnp.bfloat16) + 1) as buffer:
            assert buffer.dtype == ml_dtypes.bfloat16
            assert buffer.read().tolist() == [1, 2, 3, 4]
        with cpu_device.alloc(4, "bfloat16") as buffer:
            buffer.write(jnp.arange(4.0))
            assert jnp.from_dlpack(buffer).tolist() == [0, 1, 2, 3]
