"""put, put_signal, signal and put_value."""

import numpy
import pytest

from gpunetio.rdma import Device
from gpunetio_conformance.fixtures import MakeLink
from gpunetio_conformance.link import Link, assert_same, connect, random_bytes, word
from gpunetio_conformance.script import kernels
from gpunetio_conformance.steps import Call


def test_a_kernel_scatters_between_two_queues_of_one_device(dev: Device) -> None:
    src, dst = dev.alloc(4096, "uint8"), dev.alloc(4096, "uint8")
    src.write(random_bytes(4096, 0))
    a, b = dev.queue(), dev.queue()
    connect(a, b)
    kernels("direct", dev).scatter((1,), (64,), (a, dev.attach(dst.descriptor), src, 64)).wait()
    assert_same(dst.read(), random_bytes(4096, 0), "The target")


@pytest.mark.parametrize("nbytes", [0, 1, 7, 8, 63, 64, 65, 4097, 65537, (5 << 20) + 3])
@pytest.mark.parametrize(("local", "remote"), [(0, 0), (3, 4093)])
@pytest.mark.guarantee(3)
@pytest.mark.any_near_end
def test_put_moves_exactly_its_bytes(make_link: MakeLink, nbytes: int, local: int, remote: int) -> None:
    link = make_link(nbytes=nbytes + 8192)
    link.near.run(Call.put(remote=remote, local=local, bytes=nbytes), Call.wait())
    link.far.expect((remote, link.near.before[local : local + nbytes]))
    link.near.expect()


@pytest.mark.any_near_end
def test_put_reaches_the_last_byte_and_an_empty_one_the_end(link: Link) -> None:
    size = link.near.memory.nbytes
    link.near.run(Call.put(remote=size - 1, local=size - 1, bytes=1), Call.put(remote=size, local=size), Call.wait())
    link.far.expect((size - 1, link.near.before[-1:]))


@pytest.mark.any_near_end
def test_both_ends_put_at_once(link: Link) -> None:
    at, half = 64 * numpy.arange(512), 1 << 15
    runs = [
        end.start(Call.put(remote=half + at, local=at, bytes=64), Call.wait(), blocks=4, threads=128)
        for end in (link.near, link.far)
    ]
    for run in runs:
        run.succeeds()
    link.far.expect((half, link.near.before[:half]))
    link.near.expect((half, link.far.before[:half]))


@pytest.mark.parametrize("nbytes", [1, 4099])
@pytest.mark.any_near_end
def test_put_signal_moves_its_bytes_and_adds_to_one_signal(link: Link, nbytes: int) -> None:
    link.near.run(Call.put_signal(remote=5, local=9, bytes=nbytes, index=2, value=7), Call.wait())
    link.far.expect((5, link.near.before[9 : 9 + nbytes]))
    link.far.expect_signals(0, 0, 7)


@pytest.mark.guarantee(2)
@pytest.mark.any_near_end
def test_an_empty_put_still_signals(link: Link) -> None:
    link.near.run(Call.put_signal(bytes=0), Call.wait())
    link.far.expect()
    link.far.expect_signals(1)


@pytest.mark.guarantee(5)
@pytest.mark.any_near_end
def test_signals_add_in_64_bits(link: Link) -> None:
    amounts = [0, 2**32 - 1, 1, 2**63]
    link.near.run(*(Call.signal(index=1, value=amount) for amount in amounts), Call.wait())
    link.far.expect_signals(0, sum(amounts))
    run = link.far.start(
        Call.read_signal(index=1),
        Call.wait_signal(index=1, value=sum(amounts)),
        Call.wait_signal(index=1, value=2**32 - 1),
        Call.wait_signal(index=1, value=sum(amounts) + 2**32, timeout=1),
    )
    assert run.wait().answers() == [sum(amounts), "ok", "ok", "timeout"]
    link.near.expect()
    link.far.expect()


def test_a_signal_adds_one_unless_told_otherwise(link: Link) -> None:
    near = link.near
    kernels("direct", near.dev).short_forms(1, 1, (near.queue, near.peer_memory, near.memory, near.peer_signals)).wait()
    link.far.expect_signals(1, 1, 1)
    link.far.expect((0, near.before))


@pytest.mark.guarantee(1)
@pytest.mark.any_near_end
def test_no_signal_is_lost_among_many_threads_and_queues(link: Link) -> None:
    thread = numpy.arange(512)
    queues = [link.near.queue, link.more_queues()[0]]
    signal = Call.signal(queue=thread % 2, index=thread % 3, value=thread)
    link.near.run(signal, Call.wait(queue=thread % 2), blocks=4, threads=128, queues=queues)
    link.far.expect_signals(*(int(thread[index::3].sum()) for index in range(3)))


@pytest.mark.parametrize("width", range(1, 9))
def test_put_value_writes_exactly_its_width(link: Link, width: int) -> None:
    near, offsets = link.near, (0, 61, link.far.memory.nbytes - width)
    kernel = kernels("values", near.dev).put_value
    for offset in offsets:
        kernel(1, 1, (near.queue, near.peer_memory, near.memory, offset, width)).wait()
    link.far.expect(*((offset, near.before[:width]) for offset in offsets))


@pytest.mark.any_near_end
def test_each_thread_puts_a_value_of_its_own(link: Link) -> None:
    values = link.near.words[:256]
    link.near.run(Call.put_value(remote=8 * numpy.arange(256), value=values), Call.wait(), blocks=2, threads=128)
    link.far.expect((0, values))


@pytest.mark.any_near_end
def test_put_value_needs_no_wait_before_the_next(link: Link) -> None:
    link.near.run(Call.put_value(remote=0, value=11), Call.put_value(remote=8, value=22), Call.flush())
    link.far.expect((0, word(11)), (8, word(22)))
