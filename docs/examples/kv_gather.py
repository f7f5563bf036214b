"""Gathers scattered KV-cache pages from host memory, by a page table that lives on the GPU. The host is never told
which pages were wanted."""

import numpy

import gpunetio

PAGE = 4096  # bytes
CACHED, WANTED = 4096, 1024  # pages

SOURCE = r"""
#include <gpunetio/dma.cuh>
using namespace gpunetio;

// Each thread posts one page. The lanes of a warp that post at once copy their pages together, in wide accesses.
extern "C" __global__ void gather(dma::Queue q, Buffer batch, Buffer cache, const int* table, int pages, size_t page) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < pages) q.wait(q.copy(batch + i * page, cache + table[i] * page, page));   // a bad entry fails the queue
}
"""

random = numpy.random.default_rng()
with gpunetio.open("dma") as dev:
    cache = dev.alloc((CACHED, PAGE // 2), "float16", memory="host")
    cache.write(random.random(cache.shape, "float32"))
    table = dev.alloc(WANTED, "int32")  # in a server, an earlier kernel would fill it
    table.write(random.choice(CACHED, WANTED, replace=False))
    batch = dev.alloc((WANTED, PAGE // 2), "float16")

    module = gpunetio.compile(SOURCE, dev)
    module.gather(((WANTED + 63) // 64,), (64,), (dev.queue(), batch, cache, table, WANTED, PAGE)).wait()
    assert numpy.array_equal(batch.read(), cache.read()[table.read()])
    print(f"{WANTED:,} pages of {PAGE:,} bytes reached {batch.memory} memory, on the {dev.info.executor} executor")
