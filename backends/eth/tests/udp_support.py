"""Kernels, frames and sockets for the udp driver's tests."""

import socket
import struct
import time
from ipaddress import ip_address

import numpy

import gpunetio

SOURCE = r"""
#include <gpunetio/eth.cuh>
using namespace gpunetio;

// Each row of `notes` gets a frame's size, time and address.
extern "C" __global__ void take(eth::Receiver rx, unsigned count, uint8_t* frames, uint64_t* notes) {
    for (unsigned n = 0; n < count; ++n, notes += 3) {
        eth::HeldPacket p = rx.receive();
        if (!p) return;
        frames += eth::copy(eth::Bytes(frames, p.frame().size()), p.frame());
        notes[0] = p.frame().size(), notes[1] = p.time(), notes[2] = uint64_t(p.frame().data());
    }
}

extern "C" __global__ void send(eth::Sender tx, unsigned count, Buffer frames, const uint64_t* sizes, uint64_t at) {
    for (size_t n = 0, offset = 0; n < count; offset += sizes[n++]) {
        if (at) tx.send_at(at, frames + offset, sizes[n], Post::defer);
        else tx.send(frames + offset, sizes[n], Post::defer);
    }
    tx.flush();
}
"""
PATIENCE = 20


def open_udp(url, **settings):
    return gpunetio.open("eth", source=url, timeout=PATIENCE, backends={"eth": {"udp": settings}})


def take(rx, count):
    """The frames, and their times."""
    dev = rx.device
    with dev.alloc(count * (rx.mtu + 22)) as frames, dev.alloc(3 * count, "uint64") as notes:
        gpunetio.compile(SOURCE, dev).take(1, 1, (rx, count, frames, notes)).wait()
        data, (sizes, times, addresses) = frames.read().tobytes(), notes.read().reshape(-1, 3).T.tolist()
    assert all(sizes), "a packet never came"
    assert not any(address % 16 for address in addresses)
    return [data[end - size : end] for size, end in zip(sizes, numpy.cumsum(sizes), strict=True)], times


def payloads(rx, count):
    return [each[42 if each[12] == 8 else 62 :] for each in take(rx, count)[0]]


def send(tx, frames, at=0):
    dev, data = tx.device, b"".join(frames)
    with dev.alloc(len(data), memory="host") as buffer, dev.alloc(len(frames), "uint64") as sizes:
        buffer.write(data)
        sizes.write(numpy.array([len(each) for each in frames], "uint64"))
        gpunetio.compile(SOURCE, dev).send(1, 1, (tx, len(frames), buffer, sizes, at)).wait()


def frame(payload, source=("192.0.2.1", 7), destination=("192.0.2.2", 9), to_mac="020000000001"):
    """As the driver makes them up."""
    addresses = ip_address(source[0]).packed + ip_address(destination[0]).packed
    udp = struct.pack("!4H", source[1], destination[1], 8 + len(payload), 0) + payload
    macs = bytes.fromhex(to_mac + "020000000002")
    if len(addresses) == 32:
        return macs + struct.pack("!HIHBB", 0x86DD, 6 << 28, len(udp), 17, 64) + addresses + udp
    start = struct.pack("!4H2B", 0x4500, 20 + len(udp), 0, 0x4000, 64, 17)
    checksum = -int.from_bytes(start + addresses) % 0xFFFF
    return macs + b"\x08\x00" + start + checksum.to_bytes(2) + addresses + udp


def bound(host, port=0):
    made = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM)
    made.settimeout(PATIENCE)
    made.bind((host, port))
    return made


def free_port():
    with bound("::") as holder:
        return holder.getsockname()[1]


def url(host, port=None):
    return f"udp://{f'[{host}]' if ':' in host else host}" + (f":{port}" if port else "")


def counted(rx, total):
    """Its stats, once they account for that many packets. Linux may still be carrying some."""
    deadline = time.monotonic() + PATIENCE
    while sum(vars(stats := rx.stats()).values()) < total and time.monotonic() < deadline:
        time.sleep(0.002)
    assert sum(vars(stats).values()) == total
    return stats
