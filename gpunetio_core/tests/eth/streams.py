"""Captures of numbered datagrams, and what an assembler makes of them."""

import random
import struct

import gpunetio
from gpunetio import eth

PAYLOAD_BYTES = 48


def payload(number, nbytes=PAYLOAD_BYTES):
    return random.Random(number).randbytes(nbytes)


def datagram(number, width=8, nbytes=PAYLOAD_BYTES):
    return (number % 256**width).to_bytes(width).ljust(8, b"\0") + payload(number % 256**width, nbytes)


def frame(udp):
    return struct.pack("!12x3H4xBB10x4H", 0x800, 0x4500, 28 + len(udp), 1, 17, 1, 4991, 8 + len(udp), 0) + udp


def capture(folder, datagrams, make_frame=frame):
    records = (struct.pack("<4I", 1, n, len(one), len(one)) + one for n, one in enumerate(map(make_frame, datagrams)))
    (folder / "stream.pcap").write_bytes(struct.pack("<IHH8xII", 0xA1B2C3D4, 2, 4, 65535, 1) + b"".join(records))
    return folder / "stream.pcap"


def on_host(array):
    return array.get() if hasattr(array, "get") else array


def rows_of(block):
    """Each present row's number and bytes."""
    data, present = on_host(block.data), on_host(block.present)
    assert not data[~present].any()
    assert block.missing == (~present).sum()
    return [(block.index * len(data) + row, data[row].tobytes()) for row in present.nonzero()[0].tolist()]


def assemble(folder, datagrams, packets=16, payload_bytes=PAYLOAD_BYTES, depth=None, **options):
    with gpunetio.open("eth", source=capture(folder, datagrams)) as dev:
        assembler = eth.Assembler(dev.receiver(depth=depth), packets, payload_bytes, header_bytes=8, **options)
        rows, stats = [row for block in assembler for row in rows_of(block)], assembler.stats()
    assert sum(list(vars(stats).values())[:7]) == len(datagrams)
    assert stats.placed == len(rows)
    return rows, stats
