"""Fuzzes the header views and the filters against a model, and checks the model against TShark."""

import ipaddress
import random
import shutil
import signal
import struct
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy
import pytest

import gpunetio
from gpunetio._core.handle import pack
from gpunetio._runtime.program import INCLUDE
from gpunetio.backend import eth

NATIVE = Path(__file__).with_name("native")
TAGS, IPV4, IPV6, UDP = (0x8100, 0x88A8, 0x9100), 0x0800, 0x86DD, 17
HOP_BY_HOP, ROUTING, FRAGMENT, AUTHENTICATION, OPTIONS = EXTENSIONS = 0, 43, 44, 51, 60
MOST_TAGS, MOST_EXTENSIONS = 4, 8
PORT, VLAN = 50_001, 5
GROUPS = {4: ipaddress.ip_address("239.1.2.3").packed, 6: ipaddress.ip_address("ef01:203::1").packed}  # alike at first
FILTERS = [
    {},
    *({"udp_port": port} for port in (PORT, 0)),
    *({"vlan": vlan} for vlan in (VLAN, 0)),
    *({"ethertype": ethertype} for ethertype in (IPV4, IPV6, 0xAEFE, 0x8100)),
    *({"group": group} for group in GROUPS.values()),
    {"udp_port": PORT, "vlan": VLAN, "ethertype": IPV6, "group": GROUPS[6]},
]
SEEN = struct.Struct("3i9I")


@dataclass
class Model:
    """What a frame holds. Views are ranges of it, and the last four fields are those that filters name."""

    ip_version: int = 0
    ip: range | None = None
    udp_header: range | None = None
    udp_payload: range | None = None
    vlan: int = -1
    ethertype: int = 0
    group: bytes | None = None
    udp_port: int | None = None


class Reader:
    def __init__(self, frame):
        self.frame, self.at = frame, 0

    def read(self, layout):
        """Raises struct.error at the frame's end."""
        fields = struct.unpack_from(f"!{layout}", self.frame, self.at)
        self.at += struct.calcsize(f"!{layout}")
        return fields


def read_link(reader, found):
    (kind,), tags = reader.read("12xH"), 0
    while kind in TAGS:
        if (tags := tags + 1) > MOST_TAGS:
            return
        (control,) = reader.read("H")
        found.vlan = control % 4096 if tags == 1 else found.vlan
        (kind,) = reader.read("H")
    found.ethertype = kind if kind >= 1536 else 0


def read_extensions(reader, protocol):
    """The protocol whose header follows, if one does, and whether the datagram goes on in another fragment."""
    goes_on = False
    for _ in range(MOST_EXTENSIONS):
        if protocol not in EXTENSIONS or reader.at + 8 > len(reader.frame):
            break
        kind, (protocol, length, fragment) = protocol, reader.read("BBH4x")
        reader.at += {FRAGMENT: 0, AUTHENTICATION: 4 * length}.get(kind, 8 * length)
        if kind == FRAGMENT and fragment >= 8:
            return None, goes_on
        goes_on |= kind == FRAGMENT and fragment % 2 == 1
    return protocol, goes_on


def read_layers(reader, wire_size, found):
    read_link(reader, found)
    start, size = reader.at, len(reader.frame)
    if found.ethertype == IPV4:
        first, length, fragment, protocol, group = reader.read("BxH2xHxB6x4s")
        if not 0x45 <= first <= 0x4F:
            return
        found.ip_version, end, goes_on = 4, start + length if length else wire_size, fragment & 0x2000
        reader.at, protocol = start + first % 16 * 4, None if fragment % 0x2000 else protocol
    elif found.ethertype == IPV6:
        first, length, protocol, group = reader.read("B3xHB17x16s")
        if first // 16 != 6:
            return
        found.ip_version, end = 6, reader.at + length
        protocol, goes_on = read_extensions(reader, protocol)
    else:
        return
    found.group, header = group, reader.at
    if header <= end <= wire_size:
        found.ip = range(start, min(end, size))
    if protocol == UDP:
        found.udp_port, length = reader.read("2xHH2x")
        if found.ip and reader.at <= end and length >= 8 and (goes_on or header + length <= end):
            found.udp_header = range(header, reader.at)
            found.udp_payload = range(reader.at, min(header + length, end, size))


def model(frame, wire_size):
    found = Model()
    try:
        read_layers(Reader(frame), wire_size, found)
    except struct.error:
        return found
    return found


def expected(frame, wire_size):
    """As struct Seen."""
    found = model(frame, wire_size)
    views = [
        (0, 0) if view is None else (view.start, len(view)) for view in (found.ip, found.udp_header, found.udp_payload)
    ]
    matches = sum((wanted.items() <= vars(found).items()) << bit for bit, wanted in enumerate(FILTERS))
    start, size = views[2]
    last_word = int.from_bytes(frame[start + size - 4 : start + size]) if size >= 4 else 0
    return found.vlan, found.ethertype, found.ip_version, *views[0], *views[1], *views[2], matches, last_word, 0


def build_extension(chance, kind, following, fragment):
    if kind == FRAGMENT:
        return struct.pack("!BxHI", following, fragment, 1)
    eights = chance.randrange(3)
    if kind == AUTHENTICATION:
        return bytes([following, 2 * eights + 2]) + bytes(14 + 8 * eights)
    return bytes([following, eights, 253 if kind == ROUTING else 0]) + bytes(5 + 8 * eights)


def build(chance, most_tags=MOST_TAGS, most_extensions=MOST_EXTENSIONS):
    """A well-formed frame, and the UDP payload in it or None."""
    version, protocol = chance.choice([4, 6]), chance.choice([UDP] * 7 + [253])
    offset, goes_on = chance.choice([(0, False)] * 4 + [(0, True), (1, True), (0x1000, False)])
    payload = chance.randbytes(chance.choice([0, 1, 4, 7, 16, 41]))
    port = chance.choice([PORT, PORT, PORT + 256, 0])
    # A later fragment starts with what looks like a header.
    body = struct.pack("!4H", PORT, port, 8 + len(payload) + 1000 * (goes_on and not offset), 0) + payload
    group = GROUPS[version][:-1] + chance.choice([GROUPS[version][-1:], b"\x09"])
    if version == 4:
        words = chance.choice([5, 5, 6, 15])
        fragment = goes_on << 13 | offset | chance.choice([0, 0x4000]) * (not goes_on and not offset)
        header = struct.pack("!BxHHHBB6x", 0x40 + words, 4 * words + len(body), 1, fragment, 64, protocol)
        packet = header + group + b"\1" * (4 * words - 20) + body
    else:
        count = chance.choice([0, 0, 1, 2, most_extensions - 1])
        kinds = chance.choices([ROUTING, AUTHENTICATION, OPTIONS], k=count)
        if kinds and chance.random() < 0.5:
            kinds[0] = HOP_BY_HOP
        if offset or goes_on or chance.random() < 0.3:
            kinds.insert(chance.randint(min(1, count), count), FRAGMENT)
        following = protocol
        for kind in reversed(kinds):
            body, following = build_extension(chance, kind, following, offset << 3 | goes_on) + body, kind
        packet = struct.pack("!IHBB16x", 6 << 28, len(body), following, 64) + group + body
    tags = b"".join(
        struct.pack("!HH", chance.choice(TAGS), chance.choice([VLAN, 0xF000 | VLAN, 0, 4094]))
        for _ in range(chance.choice([0, 0, 1, 2, most_tags]))
    )
    ethertype = chance.choice([{4: IPV4, 6: IPV6}[version]] * 12 + [0xAEFE])
    frame = b"\2" * 12 + tags + ethertype.to_bytes(2) + packet + chance.randbytes(chance.choice([0, 0, 1, 18]))
    return frame, payload if ethertype != 0xAEFE and protocol == UDP and not offset else None


def mutations(chance, frame):
    """Every byte in turn, with a value near its own or one that means something; and then several at once."""
    for at in range(12, len(frame)):
        value = chance.choice([frame[at] + 1, frame[at] - 1, 0, 0, 255, 7, 0x81, UDP, FRAGMENT, chance.randrange(256)])
        yield frame[:at] + bytes([value % 256]) + frame[at + 1 :]
    for _ in range(20):
        yield bytes(byte if chance.random() < 0.95 else chance.randrange(64) for byte in frame)


def with_each_length(frame):
    found = model(frame, len(frame))
    fields = [found.ip.start + (2 if found.ip_version == 4 else 4)] if found.ip else []
    for at in fields + ([found.udp_header.start + 4] if found.udp_header else []):
        for length in [*range(len(frame) - found.ip.start + 2), 0xFFFF]:
            yield frame[:at] + length.to_bytes(2) + frame[at + 2 :]


@pytest.fixture(scope="module")
def cases():
    """Pairs of captured bytes and the length on the wire."""
    chance, made = random.Random(1), []
    for number in range(3000):
        frame, _ = build(chance, MOST_TAGS + number % 2, MOST_EXTENSIONS + number // 2 % 2)
        made.append((frame, len(frame)))
        if number < 60:
            made += [(frame[:size], wire) for size in range(len(frame)) for wire in (size, len(frame))]
            made += [(one, len(one)) for one in (*mutations(chance, frame), *with_each_length(frame))]
            made += [(one[: chance.randrange(len(one))], len(one)) for one in mutations(chance, frame)]
        else:
            start = chance.choice([b"", b"\x08\0\x45", b"\x86\xdd\x60", b"\x81\0", b"\x05\xff", b"\x06\0"])
            noise = bytes(12) + start + chance.randbytes(chance.randrange(90))
            made.append((noise, chance.choice([len(noise), 0, 70_000])))  # a file may claim any length
    return made


@pytest.fixture(scope="module")
def inputs(cases):
    """Frames, structs Case and filters. The frames lie end to end, and so at every alignment."""
    sizes = numpy.array([(len(frame), wire_size) for frame, wire_size in cases])
    table = numpy.column_stack([sizes[:, 0].cumsum() - sizes[:, 0], sizes]).astype("uint32")
    filters = b""
    for wanted in FILTERS:
        group = {"group": ipaddress.ip_address(wanted["group"])} if "group" in wanted else {}
        filters += pack("gpunetio_eth_filter", **eth.Filter(**wanted | group).fields()).ljust(1024, b"\0")
    return b"".join(frame for frame, _ in cases), table.tobytes(), filters


@pytest.fixture(scope="module")
def answers(cases):
    return [expected(*case) for case in cases]


@pytest.fixture(scope="module")
def module(any_device):
    return gpunetio.compile(NATIVE / "views.cu", any_device)


def holding(device, data):
    buffer = device.alloc(len(data))
    buffer.write(data)
    return buffer


def assert_agree(cases, seen, answers):
    for (frame, wire_size), got, wanted in zip(cases, seen, answers, strict=True):
        assert got == wanted, f"{frame.hex()}, of {wire_size} bytes on the wire"


def test_the_model_finds_the_payload_that_was_built_in():
    chance = random.Random(2)
    for frame, payload in (build(chance) for _ in range(2000)):
        view = model(frame, len(frame)).udp_payload
        assert (None if view is None else frame[view.start : view.stop]) == payload, frame.hex()


def test_a_kernel_sees_what_the_model_sees(any_device, module, cases, inputs, answers):
    seen = any_device.alloc(SEEN.size * len(cases))
    module.views(1, 64, (*(holding(any_device, data) for data in inputs), seen)).wait()
    assert_agree(cases, SEEN.iter_unpack(seen.read().tobytes()), answers)
    taken = {bit for matches in {answer[9] for answer in answers} for bit in range(len(FILTERS)) if matches >> bit & 1}
    assert [wanted for bit, wanted in enumerate(FILTERS) if bit not in taken] == [{"ethertype": 0x8100}]


def test_nothing_outside_the_frame_is_read(tmp_path, missing_tool, cases, inputs, answers):
    if not shutil.which("g++"):
        missing_tool("Install g++.")
    program, files = tmp_path / "guarded_views", [tmp_path / name for name in ("frames", "cases", "filters")]
    for file, data in zip(files, inputs, strict=True):
        file.write_bytes(data)
    # Unoptimised, so that every read in the source takes place.
    flags = ["-std=c++17", "-O0", "-DGPUNETIO_CPU", f"-I{INCLUDE}", "-include", "gpunetio/cpu/prelude.h"]
    subprocess.run(["g++", *flags, NATIVE / "guarded_views.cpp", "-o", program], check=True, timeout=120)
    seen = list(SEEN.iter_unpack(subprocess.check_output([program, *files], timeout=60)))
    assert_agree(cases, seen[::2], answers)
    assert_agree(cases, seen[1::2], answers)
    one_short = subprocess.run([program, *files, "short"], capture_output=True, cwd=tmp_path, timeout=60)
    assert one_short.returncode == -signal.SIGSEGV


def test_bytes_are_read_written_and_copied_only_within_their_view(any_device, module):
    chance, size = random.Random(3), 200
    target, source = bytearray(chance.randbytes(size)), chance.randbytes(size)
    buffers = holding(any_device, bytes(target)), holding(any_device, source)
    steps, wanted = [], []

    def number(most):
        return chance.choice([chance.randrange(most)] * 6 + [size, 2**32, 2**64 - chance.randint(1, 9)])

    def read(view, at, count, signed):
        return int.from_bytes(view[at : at + count], signed=signed) % 2**64 if at + count <= len(view) else 0

    for _ in range(3000):
        steps.append(step := [number(most) for most in (size + 9, size, size + 9, size, 40, 40)])
        to, of = memoryview(target)[step[0] :][: step[1]], source[step[2] :][: step[3]]
        copied, fits = min(len(to), len(of)), step[4] + 4 <= len(to)
        to[:copied] = of[:copied]
        wanted.append([copied, read(to, step[4], 8, False), read(of, step[5], 2, True), fits])
        if fits:
            struct.pack_into("!f", to, step[4], -1.5)
    table, results = any_device.alloc(6 * len(steps), "uint64"), any_device.alloc(4 * len(steps), "uint64")
    table.write(numpy.array(steps, "uint64").ravel())
    module.edit(1, 1, (*buffers, table, len(steps), results)).wait()
    assert results.read().reshape(-1, 4).tolist() == wanted
    assert buffers[0].read().tobytes() == target


@pytest.mark.slow
def test_tshark_sees_what_the_model_sees(tmp_path, missing_tool):
    if not shutil.which("tshark"):
        missing_tool("Install TShark: apt install tshark.")
    chance, capture = random.Random(4), tmp_path / "sample.pcap"
    frames = [build(chance, most_tags=2)[0] for _ in range(1500)]
    sample = [(frame, len(frame)) for frame in frames] + [(frame[:-2], len(frame)) for frame in frames[:500]]
    records = (struct.pack("4I", 0, 0, len(frame), wire_size) + frame for frame, wire_size in sample)
    capture.write_bytes(struct.pack("IHH4I", 0xA1B2C3D4, 2, 4, 0, 0, 65535, 1) + b"".join(records))
    fields = ["eth.type", "vlan.id", "ieee8021ad.id", "ieee8021ad.svid", "ip.dst", "ipv6.dst"]
    fields += ["udp.dstport", "udp.payload"]
    command = ["tshark", "-nr", capture, "-Tfields", "-Eoccurrence=f"]
    command += ["-oip.defragment:FALSE", "-oipv6.defragment:FALSE"]
    done = subprocess.run([*command, *(f"-e{field}" for field in fields)], capture_output=True, text=True, timeout=120)
    for (frame, wire_size), line in zip(sample, done.stdout.splitlines(), strict=True):
        outer, vlan, service_vlan, first_of_pair, ipv4, ipv6, port, payload = line.split("\t")
        found = model(frame, wire_size)
        view = found.udp_payload or range(0)
        assert found.vlan == int((first_of_pair or service_vlan if outer == "0x88a8" else vlan) or -1), frame.hex()
        assert found.group == (ipaddress.ip_address(ipv4 or ipv6).packed if ipv4 or ipv6 else None), frame.hex()
        assert frame[view.start : view.stop].hex() == payload, frame.hex()
        # TShark also names the port of a header that was cut short.
        assert found.udp_port == (int(port) if port else None) or len(frame) < wire_size, frame.hex()
