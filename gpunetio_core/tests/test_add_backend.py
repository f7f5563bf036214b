"""A device that gains a backend after it has opened."""

import pytest

import gpunetio

SOURCE = r"""
#include <gpunetio/rdma.cuh>
using namespace gpunetio;

extern "C" __global__ void put(rdma::Queue q, rdma::Remote dst, Span<Buffer> table, Buffer src, const Buffer* kept) {
    q.put(dst, table[0], 1);
    q.wait(q.put(dst + 1, kept ? *kept : src, 1));
}
"""


def test_earlier_buffers_and_tables_serve_the_new_backend():
    with gpunetio.open("rdma") as dev:
        src, dst, closed = dev.alloc(1), dev.alloc(2), dev.alloc(1)
        src.write(7)
        table, stale, old_remote = dev.table([src, closed]), dev.alloc(len(src.handle)), dev.attach(dst.descriptor)
        stale.write(src.handle)
        closed.close()
        for _ in range(2):
            dev.add_backend("dma")
        assert [candidate.backend for candidate in dev.info.also] == ["dma"]
        queue, remote = dev.queue(backend="dma"), dev.attach(dst.descriptor)
        queue.connect(queue.address)
        assert (old_remote.backends, remote.backends) == (("verbs_open",), ("verbs_open", "dma"))
        put = gpunetio.compile(SOURCE, dev).put
        put(1, 1, (queue, remote, table, src, None)).wait()
        assert dst.read().tolist() == [7, 7]
        with pytest.raises(gpunetio.QueueError, match="closed"):  # a handle's bytes from before: an error, not a fault
            put(1, 1, (queue, remote, table, src, stale)).wait()


def test_a_backend_that_cannot_be_added_changes_nothing():
    with gpunetio.open("rdma") as dev:
        with pytest.raises(gpunetio.UsageError, match="Did you mean 'dma'"):
            dev.add_backend("dmo")
        with pytest.raises(gpunetio.Unavailable):
            dev.add_backend("eth")
        assert dev.info.also == ()
