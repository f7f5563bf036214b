"""SPEAD, as spead2 sends and receives it; VITA 49; and RTP."""

import random
import socket
import struct

import numpy
import pytest
from gpunetio_core.tests.eth.streams import PAYLOAD_BYTES, assemble, payload

import gpunetio
from gpunetio import eth
from gpunetio.eth import placements

HEAP_BYTES, STAMP, SAMPLES = 4 * PAYLOAD_BYTES, 0x1600, 0x3300


@pytest.fixture
def spead2(missing_tool):
    try:
        import spead2.recv
        import spead2.send
    except ImportError:
        missing_tool("Install spead2.")
    return spead2


def heap_of(spead2, flavour, number):
    heap = spead2.send.Heap(flavour)
    heap.repeat_pointers = True
    data = numpy.frombuffer(b"".join(payload(4 * number + n) for n in range(4)), "uint8")
    stamp = [("u", flavour.heap_address_bits)]
    heap.add_item(spead2.Item(STAMP, "stamp", "", (), format=stamp, value=1000 + 256 * number))
    heap.add_item(spead2.Item(SAMPLES, "samples", "", data.shape, data.dtype, value=data))
    return heap


@pytest.mark.parametrize("address_bits", [40, 48])
@pytest.mark.parametrize(
    "numbering", [{"first": 7}, {"item": STAMP, "first": 1000, "step": 256}], ids=["counter", "item"]
)
def test_spead_heaps_fill_their_rows_and_other_heaps_are_left_out(spead2, tmp_path, address_bits, numbering):
    flavour = spead2.Flavour(4, 64, address_bits, 0)
    group = spead2.send.ItemGroup(flavour=flavour)
    group.add_item(SAMPLES, "samples", "", (HEAP_BYTES,), "uint8")
    others = [group.get_start(), group.get_heap(descriptors="all", data="none"), group.get_end()]
    size = 8 + 6 * 8 + PAYLOAD_BYTES
    datagrams = [
        one for n in range(12) for one in spead2.send.PacketGenerator(heap_of(spead2, flavour, n), 7 + n, size)
    ]
    foreign = [one for heap in others for one in spead2.send.PacketGenerator(heap, 9, 1000)]
    datagrams[5:5] = [*foreign, datagrams[9][:-1], datagrams[9][:20], b"\x53\x04\0\0\0\0\xff\xff"]
    rows, stats = assemble(tmp_path, datagrams, place=placements.spead(HEAP_BYTES, **numbering))
    assert rows == [(n, payload(n)) for n in range(48)]
    assert (stats.ignored, stats.malformed) == (len(foreign), 3)


def test_spead2_receives_what_send_array_sends(spead2):
    heaps, each = 20, 4
    data = numpy.random.default_rng(0).integers(256, size=(heaps, each * 1024), dtype="uint8")
    packet, immediate = numpy.arange(heaps * each), 1 << 15
    items = {immediate | 1: 1 + packet // each, immediate | 2: data.shape[1], immediate | 3: packet % each * 1024}
    items |= {immediate | 4: 1024, SAMPLES: 0}
    headers = numpy.full((packet.size, 1 + len(items)), 0x5304020600000000 | len(items), ">u8")
    for column, (name, values) in enumerate(items.items(), 1):
        headers[:, column] = numpy.uint64(name << 48) | numpy.asarray(values, "uint64")
    stream = spead2.recv.Stream(spead2.ThreadPool(), ring_config=spead2.recv.RingStreamConfig(heaps=heaps))
    with socket.socket(type=socket.SOCK_DGRAM) as ear:
        ear.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
        ear.bind(("127.0.0.1", 0))
        stream.add_udp_reader(ear)
        with gpunetio.open("eth", source=f"udp://127.0.0.1:{ear.getsockname()[1]}") as dev:
            dev.sender().send_array(eth.Flow("127.0.0.1:1", "127.0.0.1:2"), data, 1024, headers, rate=5e6).wait()
    group = spead2.ItemGroup()
    item = group.add_item(SAMPLES, "samples", "", data.shape[1:], "uint8")
    for row in data:
        group.update(stream.get())
        assert (item.value == row).all()
    stream.stop()


def vita(number, stream=7, kind=1):
    """Odd ones have a class id and timestamps, and every third a trailer."""
    flags = (0x08E00000 if number % 2 else 0) | (number % 3 == 0) << 26
    body = stream.to_bytes(4) * (kind > 0) + bytes(20 * (number % 2)) + payload(number) + b"tail" * (number % 3 == 0)
    return (kind << 28 | flags | number % 16 << 16 | 1 + len(body) // 4).to_bytes(4) + body


def test_vita49_data_of_one_stream_is_placed_across_the_wraps_of_its_count(tmp_path):
    order = [14, 16, 15, *range(17, 30), *range(36, 80), 77]
    others = [vita(3, kind=4), vita(3, stream=8), vita(3, kind=0), vita(3)[:-4], b"ab"]
    rows, stats = assemble(tmp_path, [*others, *map(vita, order)], place=placements.vita49(7))
    assert rows == [(n, payload(n)) for n in sorted(set(order))]
    assert (stats.ignored, stats.malformed, stats.repeated) == (3, 2, 1)


def test_vita49_data_needs_no_stream_id(tmp_path):
    assert assemble(tmp_path, [vita(n, kind=0) for n in range(40)], place=placements.vita49())[1].placed == 40


def rtp(number, kind=96, ssrc=5):
    chance = random.Random(number)
    sources, extension, padding = chance.randrange(3), chance.choice([None, 0, 2]), chance.choice([0, 0, 1, 4])
    first = 0x80 | bool(padding) << 5 | (extension is not None) << 4 | sources
    header = struct.pack("!BBH4xI", first, number % 2 << 7 | kind, number % 65536, ssrc) + bytes(4 * sources)
    header += b"" if extension is None else struct.pack("!2xH", extension) + bytes(4 * extension)
    return header + b"own" + payload(number) + bytes([padding] * padding)


def test_rtp_is_placed_past_sources_extensions_and_padding(tmp_path):
    others = [rtp(1, kind=97), rtp(1, ssrc=6), rtp(1, kind=72), b"\x40" + rtp(1)[1:], rtp(1)[:11]]
    sent = range(65500, 65600)
    rows, stats = assemble(tmp_path, [*others, *map(rtp, sent)], place=placements.rtp(96, 5, skip=3))
    assert (rows, stats.ignored, stats.malformed) == ([(n, payload(n)) for n in sent], 3, 2)


@pytest.mark.parametrize("place", [placements.rtp(), placements.vita49(), placements.spead(HEAP_BYTES)], ids=range(3))
@pytest.mark.filterwarnings("ignore:None of")
def test_random_bytes_are_all_accounted_for(tmp_path, place):
    chance = random.Random(0)
    starts = [b"", b"\x53\x04\x02\x06\0\0\0\3", b"\xbf", b"\x1c\xf0\0\x0f"]
    datagrams = [chance.choice(starts) + chance.randbytes(chance.randrange(90)) for _ in range(3000)]
    assert assemble(tmp_path, datagrams, place=place)[1].malformed > 500


@pytest.mark.parametrize("make", [lambda: placements.rtp("96); evil(("), lambda: placements.spead(8, step=0)])
def test_a_placement_takes_only_numbers_in_range(make):
    with pytest.raises((TypeError, gpunetio.UsageError), match="must be"):
        make()
