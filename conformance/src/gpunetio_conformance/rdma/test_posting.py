"""Guarantee 1: who may post, and what starts a deferred post."""

import numpy
import pytest

from gpunetio_conformance.fixtures import MakeLink
from gpunetio_conformance.link import Link, assert_same
from gpunetio_conformance.script import kernels
from gpunetio_conformance.steps import Call, Step

pytestmark = pytest.mark.guarantee(1)


@pytest.mark.parametrize(("blocks", "threads"), [(1, 1), (1, 31), (3, 33), (64, 1), (160, 4), (1, 1024), (3, 1024)])
@pytest.mark.parametrize("defer", [False, True], ids=["now", "deferred"])
def test_any_grid_posts_through_the_smallest_ring(make_link: MakeLink, blocks: int, threads: int, defer: bool) -> None:
    rounds = max(2, 1000 // (blocks * threads))
    nbytes = 8 * rounds * blocks * threads
    link = make_link(depth=1, nbytes=nbytes + 64)
    near = link.near
    kernels("direct", near.dev).flood(
        blocks, threads, (near.queue, near.peer_memory, near.memory, rounds, defer)
    ).wait()
    link.far.expect((0, near.before[:nbytes]))


def test_lanes_of_one_warp_make_different_calls(make_link: MakeLink) -> None:
    link, thread = make_link(depth=1), numpy.arange(256)
    calls = numpy.array([Call.put, Call.put_signal, Call.put_value, Call.signal, Call.idle])[thread % 5]
    post = Step(calls, remote=8 * thread, local=8 * thread, bytes=8, value=link.near.words[:256] >> 16)
    link.near.run(post, Call.wait(), threads=256)
    values = numpy.where(calls == Call.put_value, post.value, link.near.words[:256])
    link.far.expect((0, numpy.where(thread % 5 < 3, values, link.far.words[:256])))
    link.far.expect_signals(int(post.value[(calls == Call.put_signal) | (calls == Call.signal)].sum()))


def test_lanes_post_different_numbers_of_times(make_link: MakeLink) -> None:
    link = make_link(depth=1)
    cell = numpy.arange(32 * 96).reshape(32, 96)
    posts = numpy.arange(32)[:, None] < numpy.arange(96) * 7 % 33
    link.near.run(Call.put(remote=8 * cell, local=8 * cell, bytes=8).only(posts), Call.wait(), threads=96)
    link.far.expect((0, numpy.where(posts, link.near.words[cell], link.far.words[cell])))


def test_lanes_of_one_warp_post_to_different_queues(link: Link) -> None:
    queues = [link.more_queues(depth=1)[0] for _ in range(5)]
    cell, queue = numpy.arange(8 * 128).reshape(8, 128), numpy.arange(128) % 5
    post = Call.put_signal(queue=queue, remote=8 * cell, local=8 * cell, bytes=8, index=queue)
    link.near.run(post, Call.wait(queue=queue), threads=128, queues=queues)
    link.far.expect((0, link.near.words[: cell.size]))
    link.far.expect_signals(*(8 * numpy.bincount(queue)).tolist())


def test_kernels_on_different_streams_share_a_queue(make_link: MakeLink) -> None:
    link = make_link(depth=1)
    streams = [link.near.dev.stream() for _ in range(3)]
    cells = 8 * numpy.arange(3 * 20 * 64).reshape(3, 20, 64)
    runs = [
        link.near.start(Call.hold(), Call.put(remote=at, local=at, bytes=8), Call.wait(), threads=64, stream=stream)
        for at, stream in zip(cells, streams, strict=True)
    ]
    for run in [run.release() for run in runs]:
        run.succeeds()
    link.far.expect((0, link.near.words[: cells.size]))


def test_a_later_kernel_flushes_what_an_earlier_one_posted(link: Link) -> None:
    link.near.run(Call.put(bytes=64), Call.put(remote=64, local=64, bytes=64, defer=True))
    link.near.run(Call.flush())
    link.far.expect((0, link.near.before[:128]))


@pytest.mark.parametrize(
    "starter",
    [
        pytest.param(Call.ring(), id="ring"),
        pytest.param(Call.test(), id="test"),
        pytest.param(Call.wait(), id="wait"),
        pytest.param(Call.flush(), id="flush"),
        pytest.param(Call.wait_signal(value=0), id="wait_signal"),
        pytest.param(Call.put(), id="an undeferred post"),
    ],
)
@pytest.mark.parametrize("threads", [1, 96])
def test_deferred_posts_are_started_by(link: Link, starter: Step, threads: int) -> None:
    thread = numpy.arange(threads)
    post = Call.put_signal(remote=8 * thread, local=8 * thread, bytes=8, defer=True)
    # The kernel is held, so that neither its end nor another call can be what starts them.
    run = link.near.start(post, Call.barrier(), starter.only(thread == 0), Call.hold(), threads=threads)
    assert link.far.signals.wait(0, threads) == threads
    link.far.expect((0, link.near.words[:threads]))
    run.release().succeeds()


def test_a_full_ring_starts_deferred_posts(make_link: MakeLink) -> None:
    link = make_link(depth=1)
    at = 8 * numpy.arange(link.near.queue.depth + 1)[:, None]
    run = link.near.start(Call.put_signal(remote=at, local=at, bytes=8, defer=True), Call.hold())
    landed = link.far.signals.wait(0, 1)
    assert_same(link.far.memory.read()[: 8 * landed], link.near.before[: 8 * landed], "The signalled bytes")
    run.release().succeeds()


@pytest.mark.requires("send")
def test_waiting_for_a_reply_starts_the_deferred_request(link: Link) -> None:
    server = link.far.start(Call.recv(bytes=8), Call.wait_receipt(), Call.send(bytes=8), Call.wait())
    link.near.run(Call.recv(local=8, bytes=8), Call.send(bytes=8, defer=True), Call.wait_receipt())
    server.succeeds()
    link.near.expect((8, link.near.before[:8]))
