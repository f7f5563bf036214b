"""Captures written and read by hand, so that the driver is not its own witness."""

import struct
from typing import NamedTuple

import gpunetio

NANOSECONDS, MICROSECONDS = 0xA1B23C4D, 0xA1B2C3D4
SECOND = 10**9
EPOCH = 1_700_000_000 * SECOND
MACS = bytes.fromhex("020000000002 020000000001")

KERNELS = r"""
#include <gpunetio/eth.cuh>
using namespace gpunetio;

// `facts` has each packet's time, size, wire size, address and place in `bytes`.
extern "C" __global__ void take(eth::Receiver rx, uint64_t first, uint64_t* facts, Buffer bytes,
                                unsigned long long* used) {
    for (eth::Packet p : rx.each()) {
        uint64_t* mine = facts + 5 * (p.index() - first);
        mine[0] = p.time(), mine[1] = p.frame().size(), mine[2] = p.wire_size(), mine[3] = uint64_t(p.frame().data());
        mine[4] = atomicAdd(used, (unsigned long long)p.frame().size());
        eth::copy(eth::Bytes(bytes).slice(mine[4]), p.frame());
    }
}

// Holds packets until no more come, and only then reads their last bytes.
extern "C" __global__ void hoard(eth::Receiver rx, int least, uint64_t* lasts) {
    eth::HeldPacket held[65];
    int count = 0;
    while (count < 65 && (held[count] = rx.receive(Timeout::ms(count < least ? 10000 : 30)))) ++count;
    for (int i = 0; i < count; ++i) lasts[i] = held[i].frame().be<uint8_t>(held[i].frame().size() - 1);
}

// Frames of `bytes` that start with `mark` and their number. A `time` of 0 sends them untimed.
extern "C" __global__ void write_frames(eth::Sender tx, uint8_t mark, uint32_t count, uint32_t bytes, uint64_t time) {
    uint8_t room[200] = {mark};
    eth::Bytes frame(room, bytes);
    for (uint32_t n = 0; n < count && frame.set_be(1, n); ++n)
        if ((time ? tx.send_at(time + n, frame) : tx.send(frame)).was_refused()) break;
    tx.flush();
}
"""


class Record(NamedTuple):
    frame: bytes
    time: int = EPOCH
    wire: int = 0

    def whole(self):
        return self._replace(wire=self.wire or len(self.frame))


def whole(records):
    return [record.whole() for record in records]


def udp(payload=b"", port=4991, *, to="127.0.0.1", vlan=None, fragment=0):
    addresses = bytes([127, 0, 0, 1, *map(int, to.split("."))])
    ip = struct.pack(">BxHHHBB2x", 0x45, 28 + len(payload), 1, fragment, 64, 17) + addresses
    tag = b"" if vlan is None else struct.pack(">HH", 0x8100, vlan)
    return MACS + tag + b"\x08\x00" + ip + struct.pack(">4H", port, port, 8 + len(payload), 0) + payload


def fragments(payload, port=4991, *, version=4, identity=1, size=1480):
    """A datagram's frames, in order. With a `size` of None, the one frame that has it whole."""
    body, frames = struct.pack(">4H", 4000, port, 8 + len(payload), 0) + payload, []
    for at in range(0, len(body), size or len(body)):
        part = body[at : at + (size or len(body))]
        more = at + len(part) < len(body)
        if version == 4:
            ip = struct.pack(">BxHHHBB", 0x45, 20 + len(part), identity, more << 13 | at // 8, 64, 17)
            addresses = bytes([127, 0, 0, 1] * 2)
            ip += (-sum(struct.unpack(">9H", ip + addresses)) % 0xFFFF).to_bytes(2) + addresses
        else:
            options = bytes([44 if size else 17]) + bytes(7)
            options += struct.pack(">BxHI", 17, at | more, identity) if size else b""
            ip = struct.pack(">IHBB", 6 << 28, len(options + part), 0, 64) + (1).to_bytes(16) * 2 + options
        frames.append(MACS + (b"\x08\x00" if version == 4 else b"\x86\xdd") + ip + part)
    return frames


def raw(nbytes, fill=0, ethertype=0x88B5):
    return (MACS + ethertype.to_bytes(2) + bytes([fill % 256]) * nbytes)[:nbytes]


def numbered(count, gap=1001):
    return [Record(udp(n.to_bytes(4) * (5 + n % 50)), EPOCH + n * gap) for n in range(count)]


def pcap(records, *, link=1, order="<", magic=NANOSECONDS, snap=262144):
    parts = [struct.pack(f"{order}IHHiIII", magic, 2, 4, 0, 0, snap, link)]
    for frame, time, wire in whole(records):
        fraction = time % SECOND // (1 if magic == NANOSECONDS else 1000)
        parts += struct.pack(f"{order}4I", time // SECOND, fraction, len(frame), wire), frame
    return b"".join(parts)


def block(kind, body, order="<"):
    body += bytes(-len(body) % 4)
    length = struct.pack(f"{order}I", len(body) + 12)
    return struct.pack(f"{order}I", kind) + length + body + length


def option(code, value, order="<"):
    return struct.pack(f"{order}HH", code, len(value)) + value + bytes(-len(value) % 4)


def section(order="<"):
    return block(0x0A0D0D0A, struct.pack(f"{order}IHHq", 0x1A2B3C4D, 1, 0, -1), order)


def interface(link=1, snap=0, options=b"", order="<"):
    return block(1, struct.pack(f"{order}HHI", link, 0, snap) + options, order)


def packet(record, on=0, options=b"", order="<"):
    frame, time, wire = record.whole()
    header = struct.pack(f"{order}5I", on, time >> 32, time % 2**32, len(frame), wire)
    return block(6, header + frame + bytes(-len(frame) % 4) + options, order)


def pcapng(records, *, link=1, order="<", snap=262144):
    in_nanoseconds = option(9, b"\x09", order) + bytes(4)
    packets = b"".join(packet(record, order=order) for record in records)
    return section(order) + interface(link, snap, in_nanoseconds, order) + packets


def saved(folder, contents, name="in.pcap"):
    (folder / name).write_bytes(contents if isinstance(contents, bytes) else pcap(contents))
    return folder / name


def records_in(path):
    """Those of a file that the driver wrote, which must end with a whole one."""
    data, at, records = path.read_bytes(), 24, []
    assert data[:at] == pcap([])
    while at < len(data):
        seconds, nanoseconds, nbytes, wire = struct.unpack_from("<4I", data, at)
        at += 16 + nbytes
        records.append(Record(data[at - nbytes : at], seconds * SECOND + nanoseconds, wire))
    assert at == len(data)
    return records


def take(rx, *, first=0, most=4000, room=1 << 20, threads=33):
    """All that a kernel gets. A failure is left in `rx.error`."""
    dev = rx.device
    memory = "gpu" if dev.info.executor == "cuda" else "host"
    with (
        dev.alloc((most, 5), "uint64") as facts,
        dev.alloc(room) as data,
        dev.alloc(1, "uint64", memory=memory) as used,
    ):
        try:
            gpunetio.compile(KERNELS, dev).take(1, threads, (rx, first, facts, data, used)).wait()
        except gpunetio.QueueError:
            assert rx.error
        rows, frames = facts.read()[: rx.stats().received].tolist(), data.read()
    assert all(address % 16 == 0 for *_, address, _ in rows)
    return [Record(frames[at : at + nbytes].tobytes(), time, wire) for time, nbytes, wire, _, at in rows]


def read(path, **filters):
    with gpunetio.open("eth", source=path) as dev:
        rx = dev.receiver(**filters)
        records = take(rx)
        assert not rx.error
        return records
