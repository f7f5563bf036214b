"""Queues, addresses, descriptors, tables and streams."""

import numpy
import pytest

import gpunetio
from gpunetio.rdma import Device
from gpunetio_conformance.fixtures import OpenDevice
from gpunetio_conformance.link import End, Link, assert_same, connect, promptly, random_bytes
from gpunetio_conformance.script import kernels
from gpunetio_conformance.steps import Call


def test_depth_is_rounded_up_as_far_as_the_advertised_limit(link: Link) -> None:
    deepest = link.near.dev.info.limits["max_depth"]
    depths = [1, min(100, deepest), deepest]
    for place, depth in enumerate(depths):
        queue = link.more_queues(depth=depth)[0]
        assert depth <= queue.depth <= deepest
        link.near.run(Call.put(remote=8 * place, local=8 * place, bytes=8), Call.wait(), queues=[queue])
    link.far.expect((0, link.near.before[:24]))
    for depth in (0, deepest + 1):
        with pytest.raises(gpunetio.UsageError, match="depth"):
            link.near.dev.queue(depth=depth)


def test_a_connected_queue_refuses_another_peer_and_goes_on(link: Link) -> None:
    with pytest.raises(gpunetio.UsageError, match="already connected"):
        link.near.queue.connect(link.far.dev.queue().address)
    link.near.run(Call.put(bytes=8), Call.wait())
    link.far.expect((0, link.near.before[:8]))


def test_a_post_waits_for_the_other_end_to_connect(link: Link) -> None:
    near, far = link.near.dev.queue(), link.far.dev.queue()
    near.connect(far.address)
    run = link.near.start(Call.put(bytes=8), Call.mark(), Call.wait(), queues=[near]).await_mark()
    far.connect(near.address)
    run.succeeds()
    link.far.expect((0, link.near.before[:8]))


def test_a_queue_may_connect_to_itself(dev: Device) -> None:
    end = End(dev, 1)
    end.meet(end.introduction())
    end.run(Call.put_signal(remote=100, bytes=50), Call.wait_signal())
    end.expect((100, end.before[:50]))


def test_a_remote_s_pointer_is_null_or_shows_the_peer_s_memory(link: Link) -> None:
    seen = link.near.dev.alloc(1, "uint64")
    kernels("direct", link.near.dev).peek(1, 1, (link.near.peer_memory, 16, seen)).wait()
    assert seen.read()[0] in (0, link.far.words[2])


def test_a_damaged_address_is_refused_and_the_queue_can_still_connect(link: Link) -> None:
    near, far = link.near.dev.queue(), link.far.dev.queue()
    address = far.address
    for damaged in (b"", address[:-1], address + b"x", bytes(len(address)), link.far.memory.descriptor):
        with promptly(), pytest.raises(gpunetio.WireError):
            near.connect(damaged)
    connect(near, far)
    link.near.run(Call.put(bytes=8), Call.wait(), queues=[near])
    link.far.expect((0, link.near.before[:8]))


def test_a_damaged_descriptor_is_refused(dev: Device) -> None:
    buffer = dev.alloc(8)
    for damaged in (b"", buffer.descriptor[:-1], buffer.descriptor + b"x", b"\xff" * 100, dev.queue().address):
        with pytest.raises(gpunetio.WireError):
            dev.attach(damaged)


@pytest.mark.parametrize(("offset", "expected"), [(0, [100, 200]), (99, [1, 101]), (150, [0, 50]), (2**64 - 1, [0, 0])])
def test_size_is_what_lies_past_the_offset(link: Link, offset: int, expected: list[int]) -> None:
    dev, theirs = link.near.dev, link.far.dev.alloc(50, "float32")
    sizes = dev.alloc(2, "uint64")
    kernels("direct", dev).measure(1, 1, (dev.alloc(100), dev.attach(theirs.descriptor), offset, sizes)).wait()
    assert sizes.read().tolist() == expected


@pytest.mark.guarantee(1)
def test_lanes_fan_out_to_several_peers_through_tables_with_a_gap(dev: Device, open_device: OpenDevice) -> None:
    peers = {entry: End(open_device(), entry, nbytes=1024) for entry in (0, 1, 3)}
    rows = {}
    for entry, peer in peers.items():
        queue, source = dev.queue(), dev.register(random_bytes(1024, 10 + entry))
        connect(queue, peer.queue)
        rows[entry] = queue, dev.attach(peer.memory.descriptor), source, dev.attach(peer.signals.descriptor)
    tables = [dev.table(rows[entry][column] if entry in rows else None for entry in range(4)) for column in range(4)]
    served, entries = dev.alloc(128), numpy.arange(128) % 4
    kernels("direct", dev).fan_out(2, 64, (*tables, served)).wait()
    assert_same(served.read(), entries != 2, "Which threads posted")
    for entry, peer in peers.items():
        peer.expect((0, numpy.where(entries == entry, random_bytes(1024, 10 + entry).view("uint64"), peer.words)))
        peer.expect_signals(32)


def test_a_table_entry_that_is_none_or_past_the_end_tests_false(link: Link) -> None:
    link.far.run(Call.signal(value=7), Call.wait())
    dev, values = link.near.dev, link.near.dev.alloc(4, "uint64")
    values.write(99)
    table = dev.table([None, link.near.signals, dev.signals(1)])
    kernels("direct", dev).count_in(1, 4, (link.near.queue, table, values)).wait()
    assert values.read().tolist() == [99, 7, 0, 99]


@pytest.mark.guarantee(4, 6)
@pytest.mark.parametrize("entry", [1, 2], ids=["None", "past the end"])
def test_an_absent_queue_does_nothing_and_reports_error(link: Link, entry: int) -> None:
    calls = Call.put_signal, Call.test, Call.wait, Call.flush, Call.wait_signal, Call.status
    run = link.near.start(*(call(queue=entry, bytes=8) for call in calls), queues=[link.near.queue, None])
    assert run.wait().answers() == [True, "error", "error", "error", "error"]
    link.far.expect()


@pytest.mark.one_host
def test_a_table_refuses_mixed_kinds_and_another_device_s_handles(link: Link) -> None:
    with pytest.raises(TypeError):
        link.near.dev.table([link.near.queue, link.near.memory])
    with pytest.raises(gpunetio.UsageError, match="another device"):
        link.near.dev.table([link.far.queue])


@pytest.mark.one_host
def test_a_handle_of_the_wrong_kind_is_refused_at_the_launch(link: Link) -> None:
    with pytest.raises(TypeError, match="rdma::Remote"):
        link.near.start(Call.put(bytes=8), peer_memory=link.far.memory)
    link.far.expect()


def test_launches_on_one_stream_run_in_order(link: Link) -> None:
    first = link.near.start(Call.hold(), Call.store(value=41))
    second = link.near.start(Call.load())
    first.release()
    assert second.succeeds().answers() == [41]


def test_kernels_of_one_device_wait_for_each_other_on_a_stream_each(dev: Device) -> None:
    ping, pong, streams = End(dev, 1), End(dev, 2), (dev.stream(), dev.stream())
    ping.meet(pong.introduction())
    pong.meet(ping.introduction())
    turns = [[Call.signal(), Call.wait_signal(value=n)] for n in range(1, 51)]
    answering = pong.start(*(step for turn in turns for step in reversed(turn)), Call.flush(), stream=streams[0])
    ping.run(*(step for turn in turns for step in turn), stream=streams[1])
    answering.succeeds()
    ping.expect_signals(50)
    pong.expect_signals(50)
