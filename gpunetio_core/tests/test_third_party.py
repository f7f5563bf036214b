"""The backend contract, as the manual's tiny backend and the ringed one in plugins/ use it."""

import os
import shlex
import subprocess
from pathlib import Path

import numpy
import pytest
from gpunetio_core.tests.test_nvrtc import quickly

import gpunetio
from gpunetio._core.kernels.compile import make_program
from gpunetio.backend import DeviceCode

PLUGINS = Path(__file__).parent / "plugins"
TINY = Path(__file__).parents[2] / "docs/examples/tiny_backend/gpunetio_tiny"
SOURCE = r"""
#include <gpunetio/rdma.cuh>
using namespace gpunetio;
#define ME (blockIdx.x * blockDim.x + threadIdx.x)

extern "C" __global__ void scatter(Span<rdma::Queue> queues, rdma::Remote dst, Buffer src, rdma::RemoteSignal done) {
    size_t which = ME % queues.size();
    rdma::Queue q = queues[which];
    q.wait(q.put_signal(dst + 16 * ME, src + 16 * ME, 16, done[which], 3, ME % 3 ? Post::defer : Post::now));
}
extern "C" __global__ void values(rdma::Queue q, rdma::Remote dst) {
    q.put_value(dst + 4 * ME, uint16_t(ME + 1000));
    q.flush();
}
extern "C" __global__ void optional(rdma::Queue q, rdma::Remote far, Buffer near, int verb, int* status) {
    if (verb == 0) q.get(near, far, 8);
    if (verb == 1) q.fetch_add(near, far, 1);
    if (verb == 2) q.compare_swap(near, far, 0, 1);
    if (verb == 3) q.send(near, 8);
    if (verb == 4) q.wait(q.recv(near, 8));
    *status = int(q.status());
}
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("ringed") / "ringed.so"
    flags = ["-shared", "-fPIC", "-O1", f"-I{gpunetio.get_include()}", "-o", path, PLUGINS / "ringed_backend.cpp"]
    subprocess.run([*shlex.split(os.environ.get("CXX", "c++")), *flags], check=True)
    return str(path)


@pytest.fixture
def open_with(install, library):
    install(backends={"tiny": "gpunetio_tiny:Tiny", "ringed": "ringed_backend:Ringed"})
    tables = {"ringed": {"library": library}, "verbs_open": {"driver": "soft"}}
    return lambda backend, **keywords: gpunetio.open("rdma", backend=backend, backends=tables, **keywords)


@pytest.fixture(params=["tiny", "ringed"])
def dev(request, open_with):
    with open_with(request.param) as device:
        yield device


def looped(dev, **keywords):
    queue, peer = dev.queue(**keywords), dev.queue(**keywords)
    queue.connect(peer.address)
    peer.connect(queue.address)
    return queue


def check_scatter(dev, queues, blocks=3, threads=96):
    data = numpy.random.default_rng(1).integers(256, size=16 * blocks * threads, dtype="uint8")
    src, dst, done = dev.alloc(data.size), dev.alloc(data.size), dev.signals(len(queues))
    src.write(data)
    arguments = (dev.table(queues), dev.attach(dst.descriptor), src, dev.attach(done.descriptor))
    gpunetio.compile(SOURCE, dev).scatter(blocks, threads, arguments).wait()
    numpy.testing.assert_array_equal(dst.read(), data)
    assert done.read().tolist() == [3 * blocks * threads // len(queues)] * len(queues)


def test_put_signal_falls_back_to_a_put_and_a_signal(dev):
    check_scatter(dev, [looped(dev, depth=1)])


def test_put_value_falls_back_to_a_put_of_exactly_its_bytes_also_after_a_reset(dev):
    dst, queue = dev.alloc((700, 2), "uint16"), dev.queue()
    for _ in range(2):
        dst.write(7)
        queue.connect(queue.address)
        gpunetio.compile(SOURCE, dev).values(4, 175, (queue, dev.attach(dst.descriptor))).wait()
        assert dst.read().tolist() == [[1000 + thread, 7] for thread in range(700)]
        queue.reset()


@pytest.mark.parametrize(("number", "verb"), list(enumerate(["get", "fetch_add", "compare_swap", "send", "recv"])))
def test_a_call_that_the_backend_lacks_fails_the_queue(dev, number, verb):
    buffer, status = dev.alloc(8), dev.alloc(1, "int32")
    arguments = (looped(dev), dev.attach(buffer.descriptor), buffer, number, status)
    with pytest.raises(gpunetio.QueueError, match=f"in {verb}: the backend does not support.*require="):
        gpunetio.compile(SOURCE, dev).optional(1, 1, arguments).wait()
    assert status.read()[0] != 0
    assert not buffer.read().any()


def test_a_backends_own_error_is_put_in_its_own_words_and_reset_clears_it(dev):
    queue, dst = looped(dev), dev.alloc(4, access="read")
    with pytest.raises(gpunetio.QueueError, match="not writable"):
        gpunetio.compile(SOURCE, dev).values(1, 1, (queue, dev.attach(dst.descriptor))).wait()
    assert not dst.read().any()
    queue.reset()
    queue.connect(queue.address)
    check_scatter(dev, [queue])


@pytest.mark.parametrize("first_index", [2**31 - 100, 2**32 - 100, 2**40 - 1])
def test_the_public_ring_crosses_wraps_with_more_threads_than_slots(open_with, first_index):
    with open_with("ringed") as dev:
        check_scatter(dev, [looped(dev, depth=64, first_index=first_index) for _ in range(2)], 4, 256)


def test_features_that_need_a_capability_are_refused_without_it(open_with):
    with open_with("tiny") as dev:
        with pytest.raises(gpunetio.Unavailable, match="seeded_indices"):
            dev.queue(first_index=5)
        with pytest.raises(gpunetio.Unavailable, match="fault_injection"):
            dev.queue().inject(stall=True)


def test_one_table_mixes_three_backends_queues_over_the_same_buffers(open_with):
    with open_with("verbs_open", also=["tiny", "ringed"]) as dev:
        assert [candidate.backend for candidate in dev.info.also] == ["tiny", "ringed"]
        check_scatter(dev, [looped(dev, backend=name) for name in ("tiny", "verbs_open", "ringed")])


def test_memory_shared_by_one_backend_fails_the_queues_of_another(open_with):
    with open_with("verbs_open", also=["tiny", "ringed"]) as dev:
        dst = dev.alloc(4)
        remote = dev.attach(dst.descriptor.replace(b'"tiny"', b'"other"'))
        with pytest.raises(gpunetio.QueueError, match="not registered for this queue's backend"):
            gpunetio.compile(SOURCE, dev).values(1, 1, (looped(dev, backend="tiny"), remote)).wait()
        assert not dst.read().any()


def test_a_queue_of_a_backend_that_was_not_added_is_refused(open_with):
    with open_with("verbs_open") as dev, pytest.raises(gpunetio.UsageError, match=r"also=\['tiny'\]"):
        dev.queue(backend="tiny")


def test_another_protocols_address_and_descriptor_are_refused_naming_both(open_with):
    with open_with("tiny") as tiny, open_with("verbs_open") as soft:
        with pytest.raises(gpunetio.WireError, match=r"foreign.*'soft'.*'tiny'"):
            tiny.queue().connect(soft.queue().address)
        with pytest.raises(gpunetio.WireError, match=r"foreign.*'tiny'.*'soft'"):
            soft.attach(tiny.alloc(8).descriptor)


def test_a_queue_whose_backend_was_not_compiled_in_is_refused_at_launch(open_with):
    with open_with("tiny") as tiny, open_with("ringed") as ringed:
        module, dst, queue = gpunetio.compile(SOURCE, tiny), ringed.alloc(16), looped(ringed)
        remote, done = ringed.attach(dst.descriptor), ringed.signals(1)
        with pytest.raises(TypeError, match="compiled without ringed"):
            module.values(1, 1, (queue, remote))
        with pytest.raises(TypeError, match="compiled without ringed"):
            module.scatter(1, 1, (ringed.table([queue]), remote, dst, ringed.attach(done.descriptor)))


@pytest.mark.parametrize("call", ["put", "signal", "last", "test"])
def test_a_missing_required_call_is_a_sentence(stub, tmp_path, call):
    (tmp_path / "lacking.cuh").write_text((TINY / "tiny.cuh").read_text().replace(f" {call}(", " other("))
    stub("lacking", families={"rdma": DeviceCode("lacking.cuh", "tiny::Queue", (tmp_path,))})
    with gpunetio.open("rdma", backend="lacking") as dev, pytest.raises(gpunetio.CompileError) as caught:
        gpunetio.compile(SOURCE, dev)
    assert f"An rdma backend needs {call}(Control" in str(caught.value)


@pytest.mark.slow
def test_both_backends_build_for_a_gpu(open_with, nvrtc):
    program = make_program(SOURCE, tuple(map(Path, gpunetio.include_dirs())), {}, [])
    assert {PLUGINS, TINY} <= set(program.include_dirs)
    assert b"gpunetio-kernel scatter(" in nvrtc.build(quickly(program))
