"""Guarantee 4: every wait ends, and what its end does to the queue."""

import threading
import time

import numpy
import pytest

import gpunetio
from gpunetio_conformance.fixtures import MakeLink
from gpunetio_conformance.link import QUIET, SHORT, Link, failure, promptly
from gpunetio_conformance.script import kernels
from gpunetio_conformance.steps import NEVER, Call

pytestmark = pytest.mark.guarantee(4)


@pytest.mark.parametrize("milliseconds", [0, 50])
def test_an_explicit_timeout_leaves_the_queue_working(link: Link, milliseconds: int) -> None:
    start = time.monotonic()
    with promptly():
        run = link.near.start(Call.wait_signal(timeout=milliseconds), Call.status(), Call.put(bytes=8), Call.wait())
        assert run.wait().answers() == ["timeout", "ok", "ok"]
    assert time.monotonic() - start >= milliseconds / 2000
    assert link.near.queue.error is None
    link.far.expect((0, link.near.before[:8]))


def test_a_timeout_may_be_given_in_nanoseconds(link: Link) -> None:
    near, timed_out = link.near, link.near.dev.alloc(1, "uint64")
    kernel = kernels("direct", near.dev).wait_ns
    with promptly():
        kernel(1, 1, (near.queue, near.signals, 2_000_000, timed_out)).wait()
    assert timed_out.read().tolist() == [1]


@pytest.mark.parametrize("timeout", [60_000, 2**62, NEVER], ids=["a minute", "beyond 64 bits of ns", "never"])
def test_an_explicit_timeout_outlasts_the_default_deadline(make_link: MakeLink, timeout: int) -> None:
    link = make_link(timeout=QUIET)
    waiter = link.near.start(Call.mark(), Call.wait_signal(timeout=timeout)).await_mark()
    time.sleep(3 * QUIET)
    link.far.run(Call.signal(), Call.wait(timeout=NEVER))
    assert waiter.wait().answers() == ["ok"]


def test_the_default_deadline_fails_the_queue(make_link: MakeLink) -> None:
    link = make_link(timeout=SHORT)
    with promptly():
        run = link.near.start(Call.wait_signal(), Call.status(), Call.put(bytes=8), Call.test(), Call.wait())
        error = run.fails("timeout", "timed out")
    assert error.queue is link.near.queue
    assert run.answers() == ["timeout", "timeout", True, "timeout"]
    link.far.expect()


def test_the_deadline_ends_every_waiter_and_the_next_kernel_runs(make_link: MakeLink) -> None:
    link = make_link(timeout=SHORT)
    wait = Call.wait_signal(index=numpy.arange(1024) % 8)
    run = link.near.start(wait, blocks=4, threads=256)
    run.fails("timeout")
    assert run.statuses(wait) == {"timeout"}
    link.reconnect()
    link.near.run(Call.put(bytes=8), Call.wait(timeout=NEVER))
    link.far.expect((0, link.near.before[:8]))


def test_one_signal_wakes_every_waiter(link: Link) -> None:
    wait = Call.wait_signal(value=1 + numpy.arange(1024) % 3)
    waiters = link.near.start(Call.mark(), wait, blocks=4, threads=256).await_mark()
    link.far.run(Call.signal(value=3), Call.wait())
    assert waiters.wait().statuses(wait) == {"ok"}


def test_abort_ends_endless_waits_and_fails_every_queue(link: Link) -> None:
    idle, wait = link.more_queues()[0], Call.wait_signal(timeout=NEVER)
    run = link.near.start(Call.mark(), wait, blocks=2, threads=128).await_mark()
    with promptly():
        link.near.dev.abort()
        run.fails("aborted")
    assert run.statuses(wait) == {"aborted"}
    assert (failure(link.near.queue), failure(idle)) == ("aborted", "aborted")


def test_the_first_post_after_an_abort_is_refused(link: Link) -> None:
    link.near.run(Call.put(), Call.wait())
    link.near.dev.abort()
    run = link.near.start(Call.put(bytes=8), Call.wait())
    run.fails("aborted")
    assert run.answers() == ["aborted"]
    link.far.expect()


@pytest.mark.one_host
def test_abort_leaves_another_device_alone(link: Link) -> None:
    waiter = link.far.start(Call.mark(), Call.wait_signal()).await_mark()
    link.near.dev.abort()
    time.sleep(QUIET)
    assert not waiter.launch.done()
    assert link.far.queue.error is None


def test_a_launch_s_own_timeout_leaves_the_kernel_running(link: Link) -> None:
    waiter = link.near.start(Call.wait_signal())
    with pytest.raises(gpunetio.WaitTimeout):
        waiter.launch.wait(timeout=QUIET)
    link.far.run(Call.signal(), Call.wait())
    assert waiter.wait().answers() == ["ok"]


def test_a_host_wait_ends_at_the_deadline(make_link: MakeLink) -> None:
    near = make_link(timeout=SHORT).near
    with promptly(), pytest.raises(gpunetio.QueueError) as raised:
        near.signals.wait(0, 1)
    assert raised.value.status == "timeout"


def test_abort_from_another_thread_ends_a_host_wait(link: Link) -> None:
    over = threading.Event()

    def keep_aborting() -> None:  # one abort might come before the wait has begun
        while not over.wait(QUIET):
            link.near.dev.abort()

    aborter = threading.Thread(target=keep_aborting)
    aborter.start()
    try:
        with promptly(), pytest.raises(gpunetio.QueueError) as raised:
            link.near.signals.wait(0, 1)
    finally:
        over.set()
        aborter.join()
    assert raised.value.status == "aborted"
