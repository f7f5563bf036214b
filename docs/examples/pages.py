"""Moves a request's pages of every layer between two caches, and on to host memory and a file. The two ends of the link
could as well be in two processes, or on two hosts."""

import tempfile
from pathlib import Path

import numpy

import gpunetio

LAYERS, SHAPE = 4, (1000, 16, 8, 64)  # pages, tokens, heads, channels


def make_cache(dev):
    names, memory = [f"{kind}{n}" for n in range(LAYERS) for kind in "kv"], "host" if dev.info.gpu is None else "gpu"
    cache = {name: dev.alloc(SHAPE, "float16", memory=memory) for name in names}
    for buffer in cache.values():
        buffer.write(numpy.random.default_rng().random(SHAPE, "float32"))
    return cache


with gpunetio.open("rdma") as dev:
    computed, wanted = make_cache(dev), make_cache(dev)
    prefill, decode = gpunetio.Link(dev, computed), gpunetio.Link(dev, wanted)
    prefill.connect(decode.address)  # bytes: send them any way you like
    decode.connect(prefill.address)

    prefill.put_pages([7, 8, 500], [30, 2, 1], notice=b"request 17")  # destinations, then sources
    assert decode.notices(timeout=10) == [b"request 17"]
    for name in wanted:
        assert numpy.array_equal(wanted[name].read()[[7, 8, 500]], computed[name].read()[[30, 2, 1]])

with gpunetio.open("dma") as dev, tempfile.TemporaryDirectory() as folder:
    cache, spilt = make_cache(dev)["k0"], dev.alloc(SHAPE, "float16", memory="host")
    before, queue, file = cache.read(), dev.queue(), dev.file(Path(folder, "pages"), "w+")
    queue.copy_pages(spilt, cache, [0, 1], [40, 12])
    queue.write_pages(file, spilt, [5, 6], [0, 1])
    queue.read_pages(cache, file, [3, 4], [5, 6]).wait()
    assert numpy.array_equal(cache.read()[[3, 4]], before[[40, 12]])
    print(f"Pages of {2 * LAYERS} arrays crossed a link, and two came back from a file.")
