"""queue.stats() and team.stats()."""

import time

import pytest

import gpunetio
from gpunetio import QueueStats

from .support import kernels, local, looped, until


@pytest.fixture
def device():
    with gpunetio.open("rdma", also=["dma"]) as opened:
        yield opened


@pytest.mark.parametrize("backend", [None, "dma"])
def test_every_kind_of_post_counts_once_with_its_bytes(device, backend):
    queue, src, dst = looped(device, 1024, backend=backend), device.alloc(1 << 17), device.alloc(1 << 17)
    signals, blocks, threads = device.signals(), 18, 40
    far = device.attach(dst.descriptor), src, device.attach(signals.descriptor)
    assert queue.stats() == QueueStats()
    kernels(device).post_every_way(blocks, threads, (queue, *far)).wait()
    posts, nbytes = 4 * threads + 2 + 1, sum(t % 5 + 16 + 4 for t in range(threads)) + 2 * 100 + 1000
    assert (queue.stats().posts, queue.stats().bytes) == (blocks * posts, blocks * nbytes)
    kernels(device).post_exclusively(1, 1, (queue, *far, 77)).wait()
    queue.close()
    assert (queue.stats().posts, queue.stats().bytes) == (blocks * posts + 78, blocks * nbytes + 77 * 24)


def test_a_refused_post_is_an_error_and_no_post(device):
    queue, memory = looped(device), device.alloc(64)
    for errors in (1, 2):
        with pytest.raises(gpunetio.QueueError):
            kernels(device).put_and_flush(1, 33, (queue, device.attach(memory.descriptor), memory, 2**63, 2)).wait()
        queue.reset()
        queue.connect(queue.address)
        assert queue.stats() == QueueStats(errors=errors)


def test_threads_that_wait_together_count_their_time_once(device):
    queue, signals, module = looped(device), device.signals(), kernels(device)
    device.preload()
    start = time.monotonic()
    launch = module.await_signal(2, 64, (queue, signals, 0, 1), device.stream())
    until(lambda: queue.stats().waited > 0.2)
    queue.signal(device.attach(signals.descriptor)).wait()
    launch.wait()
    assert queue.stats().waited <= time.monotonic() - start


def test_a_dma_queue_counts_its_copies():
    with gpunetio.open("dma") as device:
        queue = device.queue()
        queue.copy(device.alloc(5000), device.alloc(5000)).wait()
        assert (queue.stats().posts, queue.stats().bytes) == (1, 5000)


@pytest.mark.parametrize("route", ["p2p", "hosts"])
def test_a_team_counts_by_peer(route):
    with local(4, route) as teams:
        memory, first = [team.alloc(100, "float32") for team in teams], teams[0]
        first.queue(1).put(memory[0].on(1), memory[0], 40).wait()
        assert [(peer.posts, peer.bytes) for peer in first.stats().values()] == [(0, 0), (1, 40), (0, 0), (0, 0)]
        launches = [team.all_reduce(x) for team, x in zip(teams[:3], memory, strict=False)]
        until(lambda: [wait.ranks for wait in first.device.waits()] == [(3,)])
        before = first.stats()
        until(lambda: first.stats()[3].waited > before[3].waited + 0.2)
        assert first.stats()[1].waited == before[1].waited
        for launch in [*launches, teams[3].all_reduce(memory[3]), *[team.barrier() for team in teams]]:
            launch.wait()
        stats = first.stats()
        assert (stats.collectives, stats.collective_bytes, stats.barriers) == (1, 400, 1)
        assert stats.waited > 0.2
        assert (stats[2].bytes + stats[3].bytes > 0) == (route == "hosts")


def test_a_late_rank_counts_as_its_error():
    with local(3, timeout=1) as teams:
        for launch in [team.barrier() for team in teams[:2]]:
            with pytest.raises(gpunetio.TeamError):
                launch.wait()
        assert [peer.errors for peer in teams[0].stats().values()] == [0, 0, 1]
