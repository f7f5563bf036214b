"""What lands, when and how often, shown with no race to win and no injected fault.

A peer that has yet to connect holds a queue's posts back, and a read-only target makes one fail."""

import time

import numpy
import pytest

from gpunetio_conformance.link import QUIET, Link, assert_same, connect
from gpunetio_conformance.steps import Call


@pytest.mark.guarantee(2)
@pytest.mark.parametrize("fused", [False, True], ids=["put, then signal", "put_signal"])
def test_no_signal_follows_a_put_that_failed(link: Link, fused: bool) -> None:
    target = link.far.dev.alloc(64, access="read")
    posts = [Call.put_signal(bytes=64)] if fused else [Call.put(bytes=64, defer=True), Call.signal()]
    link.near.start(*posts, Call.flush(), peer_memory=link.near.dev.attach(target.descriptor)).fails("error")
    time.sleep(QUIET)
    link.far.expect_signals()


def complete_only_once_landed(link: Link, wait: Call, puts: int, first_index: int = 0) -> None:
    near, far = link.near.dev.queue(first_index=first_index), link.far.dev.queue(first_index=first_index)
    near.connect(far.address)
    at, sent = 8 * numpy.arange(puts)[:, None], link.near.before[: 8 * puts]
    steps = Call.put(remote=at, local=at, bytes=8), wait(timeout=50), Call.mark(), Call.wait()
    run = link.near.start(*steps, queues=[near]).await_mark()
    if run.answers()[0] == "ok":  # a driver need not wait for the peer, if the bytes land without it
        assert_same(link.far.memory.read()[: sent.size], sent, "The bytes of puts that were reported complete")
    far.connect(near.address)
    assert run.wait().answers() in (["ok", "ok"], ["timeout", "ok"])
    link.far.expect((0, sent))


@pytest.mark.guarantee(3)
@pytest.mark.parametrize("wait", [Call.wait, Call.flush], ids=lambda call: call.name)
def test_a_put_that_is_held_back_is_not_complete(link: Link, wait: Call) -> None:
    complete_only_once_landed(link, wait, 1)


@pytest.mark.guarantee(5)
@pytest.mark.requires("seeded_indices")
@pytest.mark.parametrize("bits", [16, 24, 31, 32], ids="2^{}".format)
def test_a_held_ticket_is_not_complete_across(link: Link, bits: int) -> None:
    complete_only_once_landed(link, Call.wait, 8, first_index=2**bits - 4)


@pytest.mark.guarantee(3)
@pytest.mark.any_near_end
def test_a_completed_put_never_lands_again(link: Link) -> None:
    """A second copy would be harmless, had the target's owner not written there since."""
    rounds = range(200)
    writer, owner = [], []
    for n in rounds:
        put = Call.put(remote=8 * n, local=8 * n, bytes=8)
        writer += [put, Call.wait(), Call.signal(), Call.wait_signal(value=n + 1)]
        owner += [Call.wait_signal(value=n + 1), Call.store(local=8 * n, value=n), Call.signal()]
    overwriting = link.far.start(*owner, Call.flush())
    link.near.run(*writer, Call.flush())
    overwriting.succeeds()
    time.sleep(QUIET)
    link.far.expect((0, numpy.array(rounds, numpy.uint64)))


@pytest.mark.guarantee(7)
def test_what_a_reset_dropped_stays_off_the_next_connection(link: Link) -> None:
    near = link.near.dev.queue()
    near.connect(link.far.dev.queue().address)
    link.near.start(Call.put_signal(bytes=64), Call.wait(timeout=50), queues=[near]).wait()
    near.reset()
    landed, signalled = link.far.memory.read()[:64], link.far.signals.read().tolist()
    connect(near, link.far.dev.queue())
    link.near.run(Call.put(remote=64, local=64, bytes=8), Call.wait(), queues=[near])
    link.far.expect((0, landed), (64, link.near.before[64:72]))
    link.far.expect_signals(*signalled)


@pytest.mark.requires("send")
@pytest.mark.any_near_end
def test_sends_fill_the_receives_that_were_posted_first(link: Link) -> None:
    order = numpy.arange(8)[:, None]
    receives, waits = Call.recv(local=64 * order, bytes=64), Call.wait_receipt(of=order)
    receiver = link.far.start(receives, Call.mark(), waits).await_mark()
    link.near.run(Call.send(bytes=1 + order), Call.flush())
    assert receiver.wait().answers() == [("ok", 1 + n) for n in range(8)]
    link.far.expect(*((64 * n, link.near.before[: 1 + n]) for n in range(8)))
