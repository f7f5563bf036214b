"""Many small puts and gets. `python page_scenes.py NAME [ARGUMENT ...]` runs one check."""

import contextlib
import ctypes
import os
import sys
import time

import numpy
import pytest
from scenes import device, joined, route_to, start_peer

import gpunetio

SOURCE = r"""
#include <gpunetio/rdma.cuh>
using namespace gpunetio;

struct Move {
    uint64_t gets, buffer, mine, theirs, bytes;
};

extern "C" __global__ void move(rdma::Queue q, rdma::Remote theirs0, rdma::Remote theirs1, Buffer mine0, Buffer mine1,
                                Buffer list, unsigned rounds) {
    for (unsigned round = 0; round < rounds && q.status() == Status::ok; ++round)
        for (size_t i = 0; i < list.size() / sizeof(Move); ++i) {
            const Move one = list.ptr<Move>()[i];
            const rdma::Remote theirs = (one.buffer ? theirs1 : theirs0) + one.theirs;
            const Buffer mine = (one.buffer ? mine1 : mine0) + one.mine;
            if (one.gets) q.get(mine, theirs, one.bytes, Post::defer);
            else q.put(theirs, mine, one.bytes, Post::defer);
        }
    q.flush();
}

extern "C" __global__ void put_and_signal(rdma::Queue q, rdma::Remote dst, Buffer src, rdma::RemoteSignal word) {
    for (size_t at = 0; at < src.size(); at += 4096) q.put(dst + at, src + at, 4096, Post::defer);
    q.signal(word, 1);
    q.flush();
}

extern "C" __global__ void read_after_signal(rdma::Queue q, Signal signal, Buffer arrived, Buffer seen) {
    q.wait_signal(signal, 1);
    for (size_t i = arrived.size() / 4096; i--;) seen.ptr<uint8_t>()[i] = arrived.ptr<uint8_t>()[i * 4096 + 4095];
}
"""
PAGE, BYTES = 4096, 24 << 20
random = numpy.random.default_rng(0)


class Ends:
    """Two devices with two buffers each, and what those should hold."""

    def __init__(self, near, far):
        self.near, self.far, self.queues = near, far, joined(near, far)
        self.arrays = [random.integers(1, 256, BYTES, "uint8") for _ in range(4)]
        self.expected = [array.copy() for array in self.arrays]
        self.mine, self.theirs = list(map(near.register, self.arrays[:2])), list(map(far.register, self.arrays[2:]))
        self.remotes = [near.attach(buffer.descriptor) for buffer in self.theirs]
        self.kernel = gpunetio.compile(SOURCE, near).move

    def start(self, moves, rounds=1):
        return self.kernel(1, 1, (self.queues[0], *self.remotes, *self.mine, listed(self.near, moves), rounds))

    def check(self, moves):
        self.start(moves).wait()
        for gets, buffer, mine, theirs, nbytes in moves:
            here, there = self.expected[buffer][mine:], self.expected[2 + buffer][theirs:]
            (here if gets else there)[:nbytes] = (there if gets else here)[:nbytes]
        assert all(map(numpy.array_equal, self.arrays, self.expected))


@contextlib.contextmanager
def two_ends(**config):
    with device(**config) as near, device(**config) as far:
        yield Ends(near, far)


def listed(dev, moves):
    return dev.register(numpy.array(moves, "uint64"))


def pages(verb, count, nbytes=PAGE):
    """Shuffled at both ends, and over both buffers."""
    places = [random.permutation(BYTES // nbytes)[:count] * nbytes for _ in range(2)]
    return [(verb == "get", i % 2, *pair, nbytes) for i, pair in enumerate(zip(*places, strict=True))]


@contextlib.contextmanager
def counted(shim):
    os.environ["SHIM_ONLY_COUNTS"] = "1"
    with two_ends(library=shim) as ends:
        ends.check(pages("get", 2))  # asks for the buffers' keys
        counts = ctypes.CDLL(shim)
        counts.shim_take_started()
        yield ends, counts


def pages_share_writes(shim):
    with counted(shim) as (ends, counts):
        for verb in ("put", "get"):
            ends.check(pages(verb, 1000))
            assert counts.shim_take_started() == 16, verb  # 64 pages in each
            ends.check(pages(verb, 12))
            assert counts.shim_take_started() == 3, verb  # too few to copy, and four in each


def each_write_shows_at_its_target(shim):
    """Otherwise the target's thread sleeps between them."""
    with counted(shim) as (ends, counts):
        ends.check(pages("put", 400, 32 << 10))
        ends.check(pages("get", 16))  # the target's thread answers this, so it has read its completions
        assert (counts.shim_take_started(), counts.shim_take_shown()) == (101, 100)


def any_mixture(driver):
    """Runs of either verb and of all lengths, with more posts than the queue holds."""
    with two_ends(driver=driver) as ends:
        for verb in ("put", "get"):
            ends.check(pages(verb, 5000))
            ends.check(pages(verb, 5000, 3))
        for _ in range(5):
            moves, at = [], 0
            while at < BYTES // 2:
                gets, longest = random.integers(2), random.choice([2, 100, 9000, 70_000])
                sizes = [*random.integers(longest, size=random.choice([1, 15, 16, 17, 150]))]
                for nbytes in sizes + [(256 << 10) + random.integers(-1, 2)] * int(random.integers(2)):
                    moves.append((gets, random.integers(2), at, BYTES - at - nbytes, nbytes))
                    at += nbytes
            ends.check(moves)


def a_signal_follows_its_pages():
    with two_ends() as ends:
        near, far, signals = ends.near, ends.far, ends.far.signals(1)
        seen, word = far.alloc(BYTES // PAGE, "uint8"), near.attach(signals.descriptor)
        put, read = gpunetio.compile(SOURCE, near).put_and_signal, gpunetio.compile(SOURCE, far).read_after_signal
        reading = read(1, 1, (ends.queues[1], signals, ends.theirs[0], seen), stream=far.stream())
        put(1, 1, (ends.queues[0], ends.remotes[0], ends.mine[0], word)).wait()
        reading.wait()
        assert numpy.array_equal(seen.read(), ends.arrays[0][PAGE - 1 :: PAGE])


def closing_the_destination(verb):
    """No page lands once close() has returned, and the queue says why."""
    with two_ends() as ends:
        buffer, array = (ends.mine[0], ends.arrays[0]) if verb == "get" else (ends.theirs[0], ends.arrays[2])
        array[:] = 0
        endless = ends.start(pages(verb, 5000), 10**9)
        while not array.any():
            assert not endless.done()
            time.sleep(0.001)
        buffer.close()
        array[:] = 0
        with pytest.raises(gpunetio.QueueError, match="closed"):
            endless.wait()
        assert not array.any()
        assert ends.queues[1].error is None


def a_killed_peer(verb):
    child = start_peer()
    try:
        with device(connect_timeout=2) as dev:
            (queue, remote), mine = route_to(child, dev), dev.alloc(PAGE, "uint8")
            move, moves = gpunetio.compile(SOURCE, dev).move, listed(dev, [(verb == "get", 0, 0, 0, PAGE)] * 1000)
            move(1, 1, (queue, remote, remote, mine, mine, moves, 1)).wait()
            endless = move(1, 1, (queue, remote, remote, mine, mine, moves, 10**9))
            child.kill()
            with pytest.raises(gpunetio.QueueError, match="peer") as raised:
                endless.wait()
            assert raised.value.status == "error"
    finally:
        child.kill()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
