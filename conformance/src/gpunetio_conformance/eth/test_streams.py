"""Packets as arrays: batches, blocks and send_array."""

import random
from collections.abc import Iterable
from typing import Any

import numpy
import pytest

import gpunetio
from gpunetio import eth
from gpunetio_conformance.eth import frames
from gpunetio_conformance.eth.frames import Frame
from gpunetio_conformance.eth.traffic import SMALL_RING, Feed, dropped, expect
from gpunetio_conformance.eth.wires import Wire
from gpunetio_conformance.script import eventually

PACKETS, PAYLOAD_BYTES = 16, 1001


def payload(number: int) -> bytes:
    return frames.noise(number, PAYLOAD_BYTES)


def numbered(wire: Wire, numbers: Iterable[int]) -> list[Frame]:
    return [frames.datagram(wire.mac, wire.ports[0], n.to_bytes(8) + payload(n), version=wire.version) for n in numbers]


def assemble(rx: eth.Receiver, **options: Any) -> eth.Assembler:
    return eth.Assembler(rx, PACKETS, PAYLOAD_BYTES, header_bytes=8, **options)


def on_host(array: Any) -> Any:
    return array.get() if hasattr(array, "get") else array


def numbers_in(block: eth.Block) -> list[int]:
    """Checks each row against its number."""
    data, present, first = on_host(block.data), on_host(block.present), block.index * PACKETS
    for row in range(PACKETS):
        assert data[row].tobytes() == (payload(first + row) if present[row] else bytes(PAYLOAD_BYTES)), first + row
    assert block.missing == PACKETS - present.sum()
    return [first + row for row in range(PACKETS) if present[row]]


@pytest.mark.guarantee(1, 2)
def test_batches_have_each_payload_once_and_in_order(wire: Wire) -> None:
    feed = Feed(wire, wire.frames(200))
    rx = feed.receiver(depth=256)
    feed.finish()
    batches, payloads = list(rx.batches(packets=48, linger=None)), []
    assert [len(batch) for batch in batches] == [48, 48, 48, 48, 8]
    for batch in batches:
        rows, sizes = on_host(batch.payloads), on_host(batch.sizes)
        assert rows.shape[1] == sizes.max()
        assert not any(row[size:].any() for row, size in zip(rows, sizes, strict=True))
        assert on_host(batch.times).all()
        payloads += [row[:size].tobytes() for row, size in zip(rows, sizes, strict=True)]
    assert payloads == [frame.payload for frame in feed.frames]
    assert (rx.stats().received, rx.stats().waiting) == (200, 0)


@pytest.mark.guarantee(4)
@pytest.mark.carries("live")
def test_a_partial_batch_and_a_partial_block_come_out_after_linger(wire: Wire) -> None:
    feed = Feed(wire, numbered(wire, range(10)))
    rx = feed.receiver(depth=SMALL_RING)
    feed.send(3)
    assert len(next(rx.batches(linger=0.01))) == 3
    feed.send()
    with assemble(rx, linger=0.01) as assembler:
        assert numbers_in(next(assembler)) == list(range(3, 10))


@pytest.mark.guarantee(1, 2)
def test_blocks_are_right_through_loss_repeats_and_reordering(wire: Wire) -> None:
    chance = random.Random(0)
    kept = [n for n in range(1000, 1400) if chance.random() > 0.05 and n // PACKETS != 70]
    order = sorted(kept + kept[::9], key=lambda n: n + chance.uniform(0, 10))
    feed = Feed(wire, numbered(wire, order))
    rx = feed.receiver(depth=SMALL_RING if not wire.live else 512)
    with assemble(rx) as assembler:
        feed.finish()
        assert [n for block in assembler for n in numbers_in(block)] == kept
    stats = assembler.stats()
    assert (stats.placed, stats.repeated, stats.late, stats.restarts) == (len(kept), len(kept[::9]), 0, 0)
    assert stats.lost == (kept[-1] // PACKETS + 1 - kept[0] // PACKETS) * PACKETS - len(kept)


@pytest.mark.guarantee(9)
def test_a_consumer_that_holds_a_block_keeps_it_and_loses_only_what_is_counted(wire: Wire) -> None:
    count = 40 * PACKETS
    feed = Feed(wire, numbered(wire, range(count)))
    rx = feed.receiver(depth=SMALL_RING)
    with assemble(rx, window=2, blocks=4) as assembler:
        feed.send(PACKETS)
        held = next(assembler)
        for _ in range(count // 8 - 2):
            feed.send(8)
            eventually(lambda: not wire.live or rx.stats().waiting <= SMALL_RING - 8, "room in the ring")
        feed.finish()
        taken = numbers_in(held)
        for block in assembler:
            assert not block.missing or dropped(rx)
            taken += numbers_in(block)
    stats = assembler.stats()
    assert taken == sorted(set(taken))
    assert len(taken) + stats.dropped + dropped(rx) == count
    assert bool(stats.dropped) == wire.live


@pytest.mark.guarantee(7)
@pytest.mark.carries("live")
@pytest.mark.parametrize("ending", ["abort", "close"])
def test_an_abort_or_closing_ends_an_assembler_after_its_whole_blocks(wire: Wire, ending: str) -> None:
    feed = Feed(wire, numbered(wire, range(PACKETS + 1)))
    assembler = assemble(feed.receiver(depth=SMALL_RING))
    feed.send()
    eventually(lambda: assembler.stats().placed > PACKETS, "the packets to be placed")
    getattr(feed.dev, ending)()
    assert numbers_in(next(assembler)) == list(range(PACKETS))
    with pytest.raises(gpunetio.QueueError, match="aborted" if ending == "abort" else "closed"):
        next(assembler)


@pytest.mark.guarantee(2, 3)
@pytest.mark.parametrize("rate", [None, pytest.param(2e6, marks=pytest.mark.requires("timed_send"))])
def test_an_array_leaves_as_datagrams_in_order_and_never_early(wire: Wire, rate: float | None) -> None:
    dev = wire.open(receives=False, sends=True)
    count, size, addresses = 300, 101, frames.ADDRESSES[wire.version]
    ends = [f"[{one}]" if wire.version == 6 else one for one in addresses]
    macs = {"source_mac": frames.SOURCE_MAC.hex(":"), "destination_mac": wire.mac.hex(":")}
    flow = eth.Flow(f"{ends[0]}:{frames.SOURCE_PORT}", f"{ends[1]}:{wire.ports[0]}", **macs)  # type: ignore[arg-type]
    data, tx = frames.noise(0, count * size - 40), dev.sender(SMALL_RING)
    dev.preload()
    start = dev.now()
    array = dev.xp.asarray(numpy.frombuffer(data, "uint8"))
    tx.send_array(flow, array, size, numpy.arange(count, dtype=">u4"), rate).wait()
    assert dev.now() - start >= (1e9 * (count - 1) * size / rate if rate else 0)
    assert tx.stats().sent == count
    headers = frames.header_bytes(wire.version) * ("headers" in wire.traits)
    heard = list(wire.hear())
    eventually(lambda: heard.extend(wire.hear()) or len(heard) >= count, "the frames")  # type: ignore[func-returns-value]
    assert [one.content[headers:] for one in heard] == [n.to_bytes(4) + data[n * size :][:size] for n in range(count)]
    expect(wire, [])
