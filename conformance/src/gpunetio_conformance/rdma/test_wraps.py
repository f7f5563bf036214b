"""Guarantee 5: narrow counters wrap unseen, and offsets and lengths are 64 bits wide."""

import numpy
import pytest

from gpunetio_conformance.fixtures import MakeLink
from gpunetio_conformance.link import GIB, Link, assert_same, need_memory
from gpunetio_conformance.script import kernels
from gpunetio_conformance.steps import Call

pytestmark = pytest.mark.guarantee(5)

WRAP = 1 << 16
each_wrap = pytest.mark.parametrize("bits", [16, 24, 31, 32], ids="2^{}".format)


def test_a_queue_outlasts_a_16_bit_counter(make_link: MakeLink) -> None:
    """No ticket may be early. One thread makes the first posts and those at the wrap, and whole warps make the rest."""
    launches = (1, 128), (128, WRAP // 128 - 2), (1, 256), (128, 8)
    posts = sum(threads * rounds for threads, rounds in launches)
    link, first = make_link(nbytes=8 * posts, depth=128), 0
    near = link.near
    for threads, rounds in launches:
        kernels("direct", near.dev).reuse(1, threads, (near.queue, near.peer_memory, near.memory, first, rounds)).wait()
        first += threads * rounds
    link.far.expect((0, numpy.arange(1, posts + 1)))


def near_the_wrap(make_link: MakeLink, left: int) -> Link:
    """A link whose near queue has made all but `left` of 2^16 posts. Its far memory is as it started."""
    link = make_link(nbytes=8 * WRAP, depth=128)
    near = link.near
    near.run(*[Call.put(), Call.wait()] * (128 - left))
    kernels("direct", near.dev).flood(1, 128, (near.queue, near.peer_memory, near.memory, WRAP // 128 - 1, True)).wait()
    link.far.memory.write(link.far.before)
    return link


@pytest.mark.large
@pytest.mark.guarantee(2)
def test_signals_follow_their_data_while_a_queue_outlasts_a_16_bit_counter(make_link: MakeLink) -> None:
    link, order = near_the_wrap(make_link, 101), numpy.arange(256)[:, None]
    loads = [Call.load(local=8 * n) for n in range(order.size)]
    reader = link.far.start(
        Call.mark(), *(step for n, load in enumerate(loads) for step in (Call.wait_signal(value=n + 1), load))
    )
    reader.await_mark()
    link.near.run(Call.put_signal(remote=8 * order, local=8 * order, bytes=8, defer=order % 8 < 7), Call.flush())
    reader.succeeds()
    assert_same(
        [reader.values(load) for load in loads], link.near.words[: order.size], "The words read after each signal"
    )
    link.far.expect_signals(order.size)


@pytest.mark.guarantee(3)
@pytest.mark.requires("send")
def test_no_ticket_behind_a_held_send_is_complete_while_a_queue_outlasts_a_16_bit_counter(make_link: MakeLink) -> None:
    link, test = near_the_wrap(make_link, 4), Call.wait(of=numpy.arange(40)[:, None], timeout=1)
    run = link.near.start(Call.send(bytes=8), Call.put(bytes=numpy.zeros((39, 1))), test, Call.mark(), Call.flush())
    assert run.await_mark().statuses(test) == {"timeout"}
    link.far.run(Call.recv(bytes=8), Call.wait_receipt())
    assert run.wait().answers()[-1] == "ok"


@pytest.mark.large
@pytest.mark.guarantee(4)
def test_an_error_is_reported_while_a_queue_outlasts_a_16_bit_counter(make_link: MakeLink) -> None:
    link = near_the_wrap(make_link, 0)
    target = link.far.dev.alloc(64, access="read")
    run = link.near.start(Call.put_signal(bytes=64), Call.wait(), peer_memory=link.near.dev.attach(target.descriptor))
    run.fails("error")
    assert run.answers() == ["error"]
    link.far.expect_signals()


@pytest.mark.large
@pytest.mark.guarantee(3)
@pytest.mark.requires("send")
def test_each_receipt_shows_its_message_while_a_queue_outlasts_a_16_bit_counter(make_link: MakeLink) -> None:
    rounds, threads = WRAP // 128 + 8, 128
    link = make_link(nbytes=8 * rounds * threads, depth=threads)
    cells = 8 * numpy.arange(rounds * threads).reshape(rounds, threads)
    loads = [Call.load(local=row) for row in cells]
    steps = (step for load in loads for step in (Call.recv(local=load.local, bytes=8), Call.wait_receipt(), load))
    receiver = link.far.start(*steps, threads=threads)
    link.near.run(Call.send(local=cells, bytes=8), Call.flush(), threads=threads)
    receiver.succeeds()
    seen = numpy.sort([receiver.values(load) for load in loads], axis=None)
    assert_same(seen, numpy.sort(link.near.words), "The words read after each receipt, sorted")


@pytest.mark.requires("seeded_indices")
@each_wrap
def test_many_posters_keep_a_ring_full_across(make_link: MakeLink, bits: int) -> None:
    link, at = make_link(depth=1, first_index=2**bits - 201), 8 * numpy.arange(4 * 260).reshape(4, 260)
    post = Call.put_signal(remote=at, local=at, bytes=8, defer=at % 3 == 0)
    link.near.run(post, Call.wait(), blocks=4, threads=65)
    link.far.expect((0, link.near.words[: at.size]))
    link.far.expect_signals(at.size)


@pytest.mark.requires("seeded_indices", "atomics")
@each_wrap
def test_each_ticket_completes_no_sooner_than_its_post_across(make_link: MakeLink, bits: int) -> None:
    link, load = make_link(depth=1, first_index=2**bits - 5), Call.load()
    run = link.near.run(*[Call.fetch_add(), Call.wait(), load] * 10, Call.wait(of=0, timeout=0))
    assert_same(run.values(load) - link.far.words[0], range(10), "The old values, less the first")


@pytest.mark.requires("seeded_indices", "send")
@each_wrap
def test_messages_stay_in_order_across(make_link: MakeLink, bits: int) -> None:
    link, order = make_link(depth=1, first_index=2**bits - 70), numpy.arange(160).reshape(4, 40, 1)
    steps = [step for n in order for step in (Call.recv(local=256 * n, bytes=256), Call.wait_receipt(of=n + n[0]))]
    receiver = link.far.start(*steps)
    link.near.run(Call.send(local=order.reshape(-1, 1), bytes=order.reshape(-1, 1)), Call.flush())
    assert receiver.wait().answers() == [("ok", n) for n in range(160)]
    link.far.expect(*((256 * n, link.near.before[n : 2 * n]) for n in range(160)))


@pytest.mark.requires("seeded_indices", "fault_injection")
@each_wrap
def test_an_error_is_decoded_across(make_link: MakeLink, bits: int) -> None:
    link, at = make_link(depth=1, first_index=2**bits - 10), 8 * numpy.arange(40)[:, None]
    link.near.queue.inject(error="remote_access", after=10)
    link.near.start(Call.put(remote=at, local=at, bytes=8, defer=True), Call.wait()).fails("error", "remote access")
    link.far.expect((0, link.near.words[:10]))


@pytest.mark.large
@pytest.mark.parametrize(
    "call",
    [Call.put, Call.put_signal, pytest.param(Call.get, marks=pytest.mark.requires("get"))],
    ids=lambda call: call.name,
)
def test_a_transfer_of_over_a_gibibyte_is_split(link: Link, call: Call) -> None:
    nbytes = GIB + 4099
    need_memory(2 * GIB)
    source = numpy.arange(1, nbytes // 8 + 2, dtype=numpy.uint64).view(numpy.uint8)
    target = numpy.zeros(source.size, numpy.uint8)
    local, remote = (target, source) if call == Call.get else (source, target)
    with link.near.dev.register(local) as mine, link.far.dev.register(remote) as theirs:
        attached = link.near.dev.attach(theirs.descriptor)
        link.near.run(call(bytes=nbytes), Call.wait(), memory=mine, peer_memory=attached)
    source[nbytes:] = 0
    for start in range(0, source.size, 1 << 26):
        part = slice(start, start + (1 << 26))
        assert_same(target[part], source[part], f"The bytes from {start}")
    link.far.expect_signals(int(call == Call.put_signal))


@pytest.mark.large
@pytest.mark.requires("send")
def test_a_send_may_be_as_long_as_the_advertised_limit_and_no_longer(link: Link) -> None:
    longest = link.near.dev.info.limits["max_send_bytes"]
    need_memory(2 * longest)
    source, target = numpy.full(longest + 1, 7, numpy.uint8), numpy.zeros(longest + 1, numpy.uint8)
    with link.near.dev.register(source) as mine, link.far.dev.register(target) as theirs:
        receiver = link.far.start(Call.recv(bytes=longest + 1), Call.wait_receipt(), memory=theirs)
        link.near.run(Call.send(bytes=longest), Call.wait(), memory=mine)
        assert receiver.wait().answers() == [("ok", longest)]
        link.near.start(Call.send(bytes=longest + 1), memory=mine).fails("error", "over the limit")
    assert (target[:-1].min(), target[:-1].max(), target[-1]) == (7, 7, 0)


@pytest.mark.large
def test_offsets_above_four_gibibytes(link: Link) -> None:
    need_memory(4 * GIB)
    big, high = numpy.zeros(4 * GIB + 4096, numpy.uint8), 4 * GIB + 64
    with link.far.dev.register(big) as buffer:
        link.near.run(Call.put(remote=high, bytes=64), Call.wait(), peer_memory=link.near.dev.attach(buffer.descriptor))
        link.far.run(Call.put(remote=1000, local=high, bytes=64), Call.wait(), memory=buffer)
    assert_same(big[high : high + 64], link.near.before[:64], "The bytes above 4 GiB")
    assert_same(big[:4096], [0] * 4096, "The bytes that a 32-bit offset would reach")
    link.near.expect((1000, link.near.before[:64]))
