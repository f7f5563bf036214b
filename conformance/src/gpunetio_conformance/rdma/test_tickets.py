"""Each post of a warp, a block or a deferred batch has a ticket and a failure of its own.

A driver may ask its NIC for fewer completions than posts. No kernel may notice."""

import re

import numpy
import pytest

import gpunetio
from gpunetio_conformance.fixtures import MakeLink
from gpunetio_conformance.launcher import own_stream
from gpunetio_conformance.link import Link, promptly
from gpunetio_conformance.script import PATIENCE, kernels
from gpunetio_conformance.steps import NEEDS, Call, Step

CALLS = Call.put, Call.put_signal, Call.signal, Call.put_value, Call.get, Call.fetch_add

each_call = pytest.mark.parametrize(
    "call",
    [pytest.param(one, id=one.name, marks=[pytest.mark.requires(NEEDS[one])] if one in NEEDS else []) for one in CALLS],
)
each_way = pytest.mark.parametrize("defer", [False, True], ids=["now", "deferred"])


@pytest.mark.guarantee(1, 3)
@each_call
def test_any_one_ticket_of_a_warp_or_block_completes_with_no_other_awaited(make_link: MakeLink, call: Call) -> None:
    link = make_link(depth=256)
    for threads, waiters in (32, range(32)), (80, (0, 31, 32, 50, 64, 79)):
        thread = numpy.arange(threads)
        steps: list[Step] = []
        for waiter in waiters:
            for defer in False, True:
                at = 8 * (len(steps) // 4 * threads + thread)
                post = call(remote=at, local=at, bytes=8, defer=defer)
                steps += [post, Call.barrier(), Call.wait().only(thread == waiter), Call.barrier()]
        with promptly():
            link.near.run(*steps, Call.flush(), threads=threads)


@pytest.mark.guarantee(1, 3)
@each_call
def test_any_one_ticket_of_a_deferred_batch_completes_with_no_later_post(make_link: MakeLink, call: Call) -> None:
    link, batch = make_link(depth=1), 9
    steps: list[Step] = []
    for n in range(2 * batch):
        at = 8 * (n * batch + numpy.arange(batch)[:, None])
        complete = (Call.wait, Call.poll)[n // batch](of=n * (batch + 1) + n % batch)
        steps += [call(remote=at, local=at, bytes=8, defer=True), complete]
    with promptly():
        link.near.run(*steps, Call.flush())


@pytest.mark.guarantee(3)
@pytest.mark.requires("send")
@each_way
def test_a_lane_s_ticket_completes_while_the_sends_of_later_lanes_have_no_receive(link: Link, defer: bool) -> None:
    near, side = link.near, link.more_queues()[0]
    kernel = kernels("direct", near.dev).send_and_tell
    turns = [(Call.recv(bytes=8), Call.wait_receipt(), Call.wait_signal(value=n + 1)) for n in range(32)]
    receiver = link.far.start(*(step for turn in turns for step in turn))
    sender = kernel(1, 32, (near.queue, side, near.memory, near.peer_signals, defer), stream=own_stream(near.dev))
    receiver.succeeds()
    sender.wait(PATIENCE)


@pytest.mark.guarantee(3)
@pytest.mark.requires("send")
@pytest.mark.parametrize("first", [Call.put, Call.send], ids=lambda call: call.name)
def test_a_deferred_post_s_ticket_completes_while_the_send_behind_it_has_no_receive(link: Link, first: Call) -> None:
    receive = Call.recv(bytes=8), Call.wait_receipt()
    receiver = link.far.start(*receive * (first == Call.send), Call.hold(), *receive)
    posts = first(local=64, remote=64, bytes=8, defer=True), Call.send(bytes=8, defer=True)
    sender = link.near.start(*posts, Call.wait(of=0), Call.test(of=1), Call.mark(), Call.wait(of=1)).await_mark()
    receiver.release().succeeds()
    assert sender.wait().answers() == ["ok", False, "ok"]


@pytest.mark.guarantee(4)
@pytest.mark.parametrize(
    ("threads", "defer"),
    [(32, False), (32, True), (64, False), (1, True)],
    ids=["warp", "deferred warp", "block", "batch"],
)
def test_a_failure_in_any_lane_s_post_is_reported_with_its_cause(link: Link, threads: int, defer: bool) -> None:
    near, count = link.near, max(threads, 32)
    target = link.far.dev.alloc(8 * count, access="read")
    forbidden, kernel = near.dev.attach(target.descriptor), kernels("direct", near.dev).await_one

    def cause(threads: int, count: int, bad: int) -> str:
        queue = link.more_queues()[0]
        targets = near.dev.table([forbidden if n == bad else near.peer_memory for n in range(count)])
        with promptly(), pytest.raises(gpunetio.QueueError) as raised:
            kernel(1, threads, (queue, targets, near.memory, defer, bad)).wait(3 * PATIENCE)
        assert raised.value.status == "error", str(raised.value)
        return re.sub(r"\b(0x[0-9a-f]+|\d+)\b", "N", str(raised.value))  # it may number the queue and the post

    alone = cause(1, 1, 0)
    for bad in 0, 13, count - 2, count - 1:
        assert cause(threads, count, bad) == alone
    assert not target.read().any()
