"""The counters of team-scale, on work whose size is known."""

import pytest

import gpunetio
from gpunetio_benchmarks.harness import loopback
from gpunetio_benchmarks.teams import scale

PUTS = r"""
#include <gpunetio/rdma.cuh>
using namespace gpunetio;

extern "C" __global__ void put_some(rdma::Queue q, rdma::Remote dst, Buffer src, int count) {
    for (int i = 0; i < count; ++i) q.put(dst, src, src.size());
    q.get(src, dst, 8);
    q.flush();
}
"""


def test_each_put_counts_as_one_wqe_and_a_read_as_none():
    with gpunetio.open("rdma", executor="cpu", **scale.SOFT) as dev, loopback(dev) as (near, _):
        source, target, kernel = dev.alloc(4096), dev.alloc(4096), gpunetio.compile(PUTS, dev).put_some
        for count in (near.depth - 4, 7):  # the second goes past the ring's end
            posts = scale.Posts(dev)
            kernel(1, 1, (near, dev.attach(target.descriptor), source, count)).wait()
            assert posts.writes() == count


def test_memory_that_is_known_twice_counts_once():
    with gpunetio.open("rdma", executor="cpu", **scale.SOFT) as dev:
        earlier = set(scale.live_memory())
        with dev.alloc(1 << 20) as whole, dev.register(whole.array[4096:8192]), dev.alloc(1 << 16):
            new = [memory for memory in scale.live_memory() if memory not in earlier]
            assert scale.bytes_covered(new) == (1 << 20) + (1 << 16)


def test_the_peak_of_a_store_outlasts_its_keys():
    store = scale.CountingStore(pytest.importorskip("torch.distributed").HashStore())
    store.multi_set(["a", "b", "c"], ["1", "2", "3"])
    store.delete_key("a")
    assert (store.num_keys(), store.most_keys) == (2, 3)
