"""Guarantee 4 from the host: a launch's `wait` returns only if that launch did all that it was asked."""

import gc
import time

import numpy
import pytest

import gpunetio
from gpunetio.rdma import Device
from gpunetio_conformance.fixtures import MakeLink
from gpunetio_conformance.link import QUIET, End, Link, assert_same, random_bytes
from gpunetio_conformance.script import eventually
from gpunetio_conformance.steps import NEVER, Call, Step

pytestmark = pytest.mark.guarantee(4)

OUT_OF_RANGE = Call.put(remote=1 << 40, bytes=8)
DEADLINE, LAG, POSTS = 1.0, 0.1, 16  # the posts take longer than the deadline in all, and each far less


@pytest.mark.parametrize("order", [1, -1], ids=["first to last", "last to first"])
def test_each_launch_in_flight_has_its_own_outcome(link: Link, order: int) -> None:
    near, good, later = link.near, 20, 20
    gate = near.start(Call.hold())
    runs = [near.start(Call.put(remote=8 * n, local=8 * n, bytes=8), Call.wait()) for n in range(good)]
    runs.append(near.start(OUT_OF_RANGE))
    runs += [near.start(Call.put(remote=1024, bytes=8), Call.wait()) for _ in range(later)]
    gate.release()
    eventually(runs[-1].launch.done, "the last kernel's end")
    for place, run in 2 * list(enumerate(runs))[::order]:
        run.succeeds() if place < good else run.fails("error")
    gate.succeeds()
    link.far.expect((0, near.words[:good]))


def test_a_failure_is_not_charged_to_a_launch_on_another_queue(link: Link) -> None:
    other = link.more_queues()[0]
    steps = Call.mark(), Call.hold(), Call.put(bytes=8), Call.wait()
    healthy = link.near.start(*steps, queues=[other], stream=link.near.dev.stream()).await_mark()
    failing = link.near.start(OUT_OF_RANGE)
    eventually(failing.launch.done, "the failing kernel's end")
    healthy.release().succeeds()
    assert failing.fails("error").queue is link.near.queue
    link.far.expect((0, link.near.before[:8]))


@pytest.mark.parametrize("then", [[], [Call.wait()]], ids=["not awaited", "awaited"])
def test_a_kernel_s_put_on_a_failed_queue_raises(link: Link, then: list[Step]) -> None:
    link.near.start(OUT_OF_RANGE).fails("error")
    link.near.start(Call.put_signal(bytes=8), *then).fails("error")
    time.sleep(QUIET)
    link.far.expect()
    link.far.expect_signals()


def test_a_put_from_python_on_a_failed_queue_raises(link: Link) -> None:
    near = link.near
    near.dev.preload()
    near.start(OUT_OF_RANGE).fails("error")
    for _ in range(2):
        with pytest.raises(gpunetio.QueueError):
            near.queue.put(near.peer_memory, near.memory, 8).wait()
    link.far.expect()
    link.reconnect()
    near.queue.put(near.peer_memory, near.memory, 8).wait()
    link.far.expect((0, near.before[:8]))


def test_close_raises_a_failure_that_nobody_collected(link: Link) -> None:
    eventually(link.near.start(OUT_OF_RANGE).launch.done, "the kernel's end")
    with pytest.raises(gpunetio.QueueError, match="out of range"):
        link.near.dev.close()
    link.near.dev.close()


def test_close_raises_the_failure_of_a_post_that_outlived_its_kernel(link: Link) -> None:
    with link.far.dev.alloc(8) as closed:
        stale = link.near.dev.attach(closed.descriptor)
    eventually(link.near.start(Call.put(bytes=8), peer_memory=stale).launch.done, "the kernel's end")
    eventually(lambda: link.near.queue._look(), "the post's failure")  # unlike `error`, it collects nothing
    with pytest.raises(gpunetio.QueueError):
        link.near.dev.close()


@pytest.mark.guarantee(1)
@pytest.mark.parametrize("threads", [1, 64])
def test_a_post_left_deferred_at_a_kernel_s_end_is_started_or_its_launch_raises(link: Link, threads: int) -> None:
    at = 8 * numpy.arange(threads)
    run = link.near.start(Call.put_signal(remote=at, local=at, bytes=8, defer=True), threads=threads)
    try:
        run.wait()
    except gpunetio.QueueError as error:
        assert "defer" in str(error)  # noqa: PT017 - either outcome is right
        return
    link.far.signals.wait(0, threads)
    link.far.expect((0, link.near.words[:threads]))


@pytest.mark.guarantee(6)
@pytest.mark.parametrize("poster", ["kernel", "python"])
@pytest.mark.parametrize(("dst", "src"), [(100, 0), (0, 100), (0, 0), (1 << 21, 0)], ids=["up", "down", "same", "edge"])
def test_an_overlapping_put_moves_the_right_bytes_or_is_refused(dev: Device, poster: str, dst: int, src: int) -> None:
    end, nbytes = End(dev, 1, nbytes=5 << 20), (1 << 21) + 1
    end.meet(end.introduction())
    try:
        if poster == "kernel":
            end.run(Call.put(remote=dst, local=src, bytes=nbytes), Call.wait())
        else:
            end.queue.put(end.peer_memory, end.memory, nbytes, dst_offset=dst, src_offset=src).wait()
    except gpunetio.Error as error:
        assert "overlap" in str(error)  # noqa: PT017 - either outcome is right
        end.expect()
    else:
        end.expect((dst, end.before[src : src + nbytes]))


@pytest.mark.guarantee(6)
def test_a_put_between_neighbours_in_one_buffer_is_no_overlap(dev: Device) -> None:
    end = End(dev, 1)
    end.meet(end.introduction())
    end.run(Call.put(remote=100, bytes=100), Call.put(remote=200, local=300, bytes=100), Call.wait())
    end.expect((100, end.before[:100]), (200, end.before[300:400]))


@pytest.mark.one_host
@pytest.mark.guarantee(6, 7)
def test_a_dropped_buffer_loses_its_peers_beside_a_running_kernel(link: Link) -> None:
    array = random_bytes(4096, 3)
    buffer = link.far.dev.register(array)
    remote = link.near.dev.attach(buffer.descriptor)
    server = link.far.start(Call.mark(), Call.hold(), queues=[link.far.dev.queue()]).await_mark()
    del buffer
    gc.collect()
    link.near.start(Call.put(bytes=4096), Call.wait(), peer_memory=remote).fails("error")
    assert not server.launch.done()
    server.release().succeeds()
    assert_same(array, random_bytes(4096, 3), "The array that its owner took back")


@pytest.mark.requires("fault_injection")
@pytest.mark.parametrize("wait", [Call.wait, Call.flush], ids=lambda call: call.name)
def test_a_wait_outlasts_the_deadline_while_posts_complete(make_link: MakeLink, wait: Call) -> None:
    link, at = make_link(timeout=DEADLINE), 8 * numpy.arange(POSTS)[:, None]
    link.near.queue.inject(delay=LAG)
    link.near.run(Call.put(remote=at, local=at, bytes=8), wait())
    link.far.expect((0, link.near.words[:POSTS]))


@pytest.mark.requires("fault_injection")
def test_put_value_outlasts_the_deadline_while_those_of_other_threads_complete(make_link: MakeLink) -> None:
    link, thread = make_link(timeout=DEADLINE, depth=1), numpy.arange(20 * POSTS)
    link.near.queue.inject(delay=LAG / 20)
    link.near.run(Call.put_value(remote=8 * thread, value=thread), Call.wait(), threads=thread.size)
    link.far.expect((0, thread))


@pytest.mark.requires("fault_injection")
def test_a_wait_for_a_signal_outlasts_the_deadline_while_it_rises(make_link: MakeLink) -> None:
    link = make_link(timeout=DEADLINE)
    link.near.queue.inject(delay=LAG)
    sender = link.near.start(Call.signal(value=numpy.ones((POSTS, 1))), Call.wait(timeout=NEVER))
    waiter = link.far.start(Call.wait_signal(value=POSTS))
    assert link.far.signals.wait(0, POSTS) == POSTS
    waiter.succeeds()
    sender.succeeds()


@pytest.mark.requires("fault_injection")
def test_the_deadline_still_ends_a_wait_once_progress_stops(make_link: MakeLink) -> None:
    link, at = make_link(timeout=DEADLINE), 8 * numpy.arange(POSTS)[:, None]
    link.near.queue.inject(stall=True, after=POSTS // 2)
    link.near.start(Call.put(remote=at, local=at, bytes=8), Call.wait()).fails("timeout")
    link.far.expect((0, link.near.words[: POSTS // 2]))


def test_one_wait_s_timeout_never_shortens_another_s(make_link: MakeLink) -> None:
    link = make_link(timeout=DEADLINE / 4)
    other = link.more_queues()[0]
    steps = Call.mark(), Call.wait_signal(index=1, timeout=60_000)
    patient = link.near.start(*steps, queues=[other], stream=link.near.dev.stream()).await_mark()
    link.near.start(Call.wait_signal()).fails("timeout")
    time.sleep(QUIET)
    assert not patient.launch.done()
    link.far.run(Call.signal(index=1), Call.wait(timeout=NEVER), queues=[link.more_queues()[1]])
    patient.succeeds()
