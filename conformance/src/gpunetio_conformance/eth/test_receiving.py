"""Every way to take packets gives each to one taker, whole and in order."""

import time

import pytest

from gpunetio_conformance.eth.child import takes_all
from gpunetio_conformance.eth.launches import HELD, Run, Scope, Shape, take, words
from gpunetio_conformance.eth.traffic import SMALL_RING, Feed, dropped
from gpunetio_conformance.eth.wires import Wire
from gpunetio_conformance.link import QUIET
from gpunetio_conformance.script import eventually

each_scope = pytest.mark.parametrize("scope", Scope, ids=lambda scope: scope.name)


@pytest.mark.guarantee(1, 2, 9)
@each_scope
@pytest.mark.parametrize(("grid", "block"), [(1, 1), (3, 64), ((1, 2), (3, 5, 3))], ids=["alone", "blocks", "odd"])
def test_each_packet_is_taken_once_and_in_order(wire: Wire, scope: Scope, grid: Shape, block: Shape) -> None:
    feed = Feed(wire, wire.frames(200))
    rx, log = feed.receiver(depth=256), feed.log()
    run = take(rx, log, scope, grid=grid, block=block)
    feed.finish()
    run.ends("closed")
    feed.check(rx, log)


@pytest.mark.guarantee(1, 2, 9, 10)
@each_scope
def test_divergent_takers_that_break_and_return_go_round_a_small_ring(wire: Wire, scope: Scope) -> None:
    feed = Feed(wire, wire.frames(8 * SMALL_RING))
    rx, log = feed.receiver(depth=SMALL_RING), feed.log()
    grid, block = {Scope.thread: (2, 45), Scope.warp: (1, 128), Scope.block: (4, 33)}[scope]
    run = Run(feed.dev, feed.kernels.mingle, rx, log.buffer, scope, grid=grid, block=block)
    feed.finish(rx)
    run.ends("closed")
    feed.check(rx, log)


@pytest.mark.guarantee(1, 9)
def test_two_kernels_share_a_receiver(wire: Wire) -> None:
    feed = Feed(wire, wire.frames(5 * SMALL_RING))
    rx, log, stream = feed.receiver(depth=SMALL_RING), feed.log(), feed.dev.stream()
    runs = take(rx, log, block=96), take(rx, log, Scope.warp, block=64, stream=stream)
    feed.finish(rx)
    for run in runs:
        run.ends("closed")
    feed.check(rx, log)


@pytest.mark.guarantee(9, 10)
@each_scope
def test_a_break_loses_nothing_and_the_next_launch_goes_on_from_there(wire: Wire, scope: Scope) -> None:
    launches, takers, quota = 12, {Scope.thread: 7, Scope.warp: 2, Scope.block: 1}[scope], 2
    each = takers * quota
    feed = Feed(wire, wire.frames(launches * each + 5))
    rx, log = feed.receiver(depth=SMALL_RING), feed.log()
    feed.send(5)
    for launch in range(1, launches + 1):
        feed.send(each)
        take(rx, log, scope, block=7 if scope == Scope.thread else 64, quota=quota).ends("ok")
        assert rx.stats().received == launch * each
    feed.finish()
    take(rx, log).ends("closed")
    feed.check(rx, log)


@pytest.mark.guarantee(9, 10)
def test_held_packets_outlast_a_full_ring_and_go_back_in_any_order(wire: Wire) -> None:
    feed = Feed(wire, wire.frames(6 * SMALL_RING))
    rx, log, go = feed.receiver(depth=SMALL_RING), feed.log(), words(feed.dev, [0])
    run = Run(feed.dev, feed.kernels.hold, rx, log.buffer, go)
    feed.send(3 * SMALL_RING)
    eventually(lambda: rx.stats().received >= rx.depth, "the kernel to take a ring's worth")
    time.sleep(QUIET)
    assert (rx.stats().received, dropped(rx)) == (rx.depth, 3 * SMALL_RING - rx.depth if wire.live else 0)
    go.write(1)
    run.await_mark()
    feed.finish(rx)
    run.ends("closed")
    held = [wire.content(packet.frame) for packet in log.packets()[:HELD]]
    assert held == [wire.content(frame.data) for frame in feed.frames[:HELD]]
    feed.check(rx, log)


@pytest.mark.guarantee(9)
def test_every_length_arrives_whole(wire: Wire) -> None:
    lengths = [*range(66, 100), 127, 128, 129, 255, 256, 257, 1023, 1024, 1025, 1513, 1514]
    feed = Feed(wire, [wire.frame(number, min(length, wire.longest)) for number, length in enumerate(lengths)])
    rx, log = feed.receiver(depth=128), feed.log()
    feed.finish()
    take(rx, log).ends("closed")
    feed.check(rx, log)
    assert [(packet.wire_size, packet.payload) for packet in log.packets()] == [
        (len(frame.data), frame.payload) for frame in feed.frames
    ]


@pytest.mark.guarantee(9)
@pytest.mark.carries("headers")
def test_many_flows_all_arrive_and_each_keeps_its_order(wire: Wire) -> None:
    """An interface spreads flows over its queues."""
    feed = Feed(wire, [wire.frame(number, source_port=5000 + number % 40) for number in range(200)])
    rx, log = feed.receiver(depth=256), feed.log()
    run = take(rx, log, block=64)
    feed.finish()
    run.ends("closed")
    feed.check(rx, log, ordered=False)
    by_flow = sorted((packet.frame for packet in log.packets()), key=lambda frame: frame[34:36])
    assert by_flow == sorted((frame.data for frame in feed.frames), key=lambda frame: frame[34:36])


@pytest.mark.guarantee(9)
def test_a_receiver_with_every_default_works(wire: Wire) -> None:
    feed = Feed(wire, wire.frames(50))
    takes_all(feed, feed.receiver())
