"""Headers and checksums that kernels build, against a model in Python and against TShark."""

import ipaddress
import random
import shutil
import struct
import subprocess

import numpy
import pytest

import gpunetio
from gpunetio.eth import Flow

SOURCE = r"""
#include <gpunetio/eth.cuh>
using namespace gpunetio;

// Gives what the call returned. For a draft, that is the frame's size and the payload's place.
extern "C" __global__ void apply(int call, uint8_t* memory, size_t start, size_t size, eth::Flow flow, size_t number,
                                 long long* result) {
    eth::Bytes view(memory + start, size);
    eth::Draft draft;
    if (call == 0) draft = eth::write_ethernet(view, flow, 0xaefe, number);
    if (call == 1) draft = eth::write_udp(view, flow, number);
    result[0] = draft.frame.size();
    result[1] = draft ? draft.payload.data() - draft.frame.data() : 0;
    result[2] = draft.payload.size();
    if (call == 2) result[0] = eth::checksum(view.slice(number), eth::checksum(view.slice(0, number)));
    if (call == 3) result[0] = eth::set_checksums(view);
    if (call == 4) result[0] = eth::turn_around(view);
}
"""
WRITE_ETHERNET, WRITE_UDP, CHECKSUM, SET_CHECKSUMS, TURN_AROUND = range(5)
MARGIN = 48


@pytest.fixture(scope="module")
def apply(any_device):
    """Makes a call on some bytes, at a random alignment. Gives them back, with its results."""
    module, chance = gpunetio.compile(SOURCE, any_device), random.Random(0)
    memory, result = any_device.alloc(2**16 + 400), any_device.alloc(3, "int64")
    noise = chance.randbytes(memory.nbytes)

    def run(call, data, flow=None, number=0):
        start = chance.randrange(MARGIN)
        end = start + len(data)
        memory.write(numpy.frombuffer(noise[:start] + data + noise[end:], "uint8"))
        module.apply(1, 1, (call, memory, start, len(data), flow or Flow(), number, result)).wait()
        after = memory.read().tobytes()
        assert (after[:start], after[end:]) == (noise[:start], noise[end:])
        return after[start:end], *result.read().tolist()

    return run


def checksum(data):
    total = int.from_bytes(data + bytes(len(data) % 2))
    return 0xFFFF - (total % 0xFFFF or (0xFFFF if total else 0))


def random_fields(chance):
    size, vlan = chance.choice([4, 16]), chance.choice([None, 0, 4095, chance.randrange(4096)])

    def end():
        address = ipaddress.ip_address(bytes([chance.randrange(1, 224)]) + chance.randbytes(size - 1))
        return b"\x02" + chance.randbytes(5), address, chance.randrange(65536)

    numbers = {"priority": 0 if vlan is None else chance.randrange(8), "traffic_class": chance.randrange(256)}
    return {"source": end(), "destination": end(), "vlan": vlan, "ttl": chance.randrange(256), **numbers}


def flow_of(fields):
    keywords = dict(fields)
    for name in ("source", "destination"):
        mac, address, port = fields[name]
        keywords[name] = f"{address}:{port}" if address.version == 4 else f"[{address}]:{port}"
        keywords[f"{name}_mac"] = mac.hex(":")
    return Flow(**keywords)


def ethernet_header(fields, ethertype):
    tag = b"" if fields["vlan"] is None else struct.pack("!HH", 0x8100, fields["priority"] << 13 | fields["vlan"])
    return fields["destination"][0] + fields["source"][0] + tag + ethertype.to_bytes(2)


def udp_frame(fields, payload, *, udp_sum=None, ip_sum=None, options=False, fragment=0):
    (_, source, source_port), (_, destination, destination_port) = fields["source"], fields["destination"]
    addresses, length = source.packed + destination.packed, 8 + len(payload)
    ports = struct.pack("!HHH", source_port, destination_port, length)
    if udp_sum is None:
        udp_sum = checksum(addresses + struct.pack("!HH", 17, length) + ports + payload) or 0xFFFF
    udp = ports + udp_sum.to_bytes(2) + payload
    if source.version == 4:
        rest = addresses + b"\1" * 8 * options
        words = (12 + len(rest)) // 4
        ip = struct.pack("!BBHH", 0x40 | words, fields["traffic_class"], 4 * words + length, 0)
        ip += struct.pack("!HBB", fragment or 0x4000, fields["ttl"], 17)
        ip_sum = checksum(ip + rest) if ip_sum is None else ip_sum
        return ethernet_header(fields, 0x0800) + ip + ip_sum.to_bytes(2) + rest + udp
    following, extension = (60, b"\x11\0\1\4\0\0\0\0") if options else (17, b"")
    if fragment:
        following, extension = 44, struct.pack("!BxHI", 17, (fragment & 0x1FFF) << 3 | fragment >> 13, 1)
    ip = struct.pack("!IHBB", 6 << 28 | fields["traffic_class"] << 20, len(extension + udp), following, fields["ttl"])
    return ethernet_header(fields, 0x86DD) + ip + addresses + extension + udp


def seeded(count):
    for seed in range(count):
        chance = random.Random(seed)
        yield chance, random_fields(chance), chance.randbytes(chance.choice([0, 1, chance.randrange(1500), 8971]))


def test_headers_are_written_if_the_whole_frame_fits(apply):
    for chance, fields, payload in seeded(40):
        frames = {WRITE_ETHERNET: ethernet_header(fields, 0xAEFE) + payload}
        frames[WRITE_UDP] = udp_frame(fields, payload, udp_sum=0)
        for call, frame in frames.items():
            headers, spare = len(frame) - len(payload), chance.randbytes(chance.randrange(3))
            room = chance.randbytes(headers) + payload + spare
            arguments = flow_of(fields), len(payload)
            assert apply(call, room, *arguments) == (frame + spare, len(frame), headers, len(payload))
            short = room[: chance.choice([len(frame) - 1, chance.randrange(headers)])]
            assert apply(call, short, *arguments) == (short, 0, 0, 0)


@pytest.mark.parametrize(("address", "longest"), [("10.0.0.1:1", 65507), ("[fd00::1]:1", 65527)])
def test_no_length_overflows_its_field(apply, address, longest):
    room, flow = bytes(2**16 + 100), Flow(address, address)
    frame, size, _, payload = apply(WRITE_UDP, room, flow, longest)
    assert payload == longest
    udp, addresses = frame[size - longest - 8 : size], 2 * ipaddress.ip_address(address[:-2].strip("[]")).packed
    summed = apply(SET_CHECKSUMS, frame[:size])[0][-len(udp) :]
    assert checksum(addresses + struct.pack("!HH", 17, len(udp)) + summed) == 0
    for call, too_long in (WRITE_UDP, longest + 1), (WRITE_UDP, 2**64 - 8), (WRITE_ETHERNET, 2**64 - 8):
        assert apply(call, room, flow, too_long) == (room, 0, 0, 0)


def test_udp_needs_addresses(apply):
    assert apply(WRITE_UDP, bytes(100), Flow(vlan=1), 1) == (bytes(100), 0, 0, 0)


def test_the_checksum_is_right_at_any_size_and_in_parts(apply):
    chance = random.Random(1)
    assert apply(CHECKSUM, bytes.fromhex("0001f203f4f5f6f7"))[1] == 0xFFFF - 0xDDF2  # RFC 1071's example
    for data in [*map(chance.randbytes, [*range(70), 1501, 65535]), bytes(40), b"\xff" * 65536]:
        assert apply(CHECKSUM, data, number=chance.randint(0, len(data) // 2) * 2)[1] == checksum(data)


def test_checksums_are_set_and_replies_keep_them(apply):
    for chance, fields, payload in seeded(40):
        options, padding = chance.random() < 0.5, chance.randbytes(chance.choice([0, 5]))
        right = udp_frame(fields, payload, options=options) + padding
        wrong = udp_frame(fields, payload, options=options, udp_sum=1, ip_sum=2) + padding
        assert apply(SET_CHECKSUMS, wrong)[:2] == (right, True)
        back = fields | {"source": fields["destination"], "destination": fields["source"], "ttl": 64}
        assert apply(TURN_AROUND, right)[:2] == (udp_frame(back, payload, options=options) + padding, True)


def test_a_udp_checksum_of_zero_is_written_as_all_ones(apply):
    fields = random_fields(random.Random(0))
    cancelling = udp_frame(fields, bytes(2))[-4:-2]
    assert apply(SET_CHECKSUMS, udp_frame(fields, cancelling, udp_sum=0))[0][-4:-2] == b"\xff\xff"


@pytest.mark.parametrize("call", [SET_CHECKSUMS, TURN_AROUND])
def test_less_than_a_whole_datagram_is_left_alone(apply, call):
    for chance, fields, payload in seeded(12):
        whole = udp_frame(fields, payload, udp_sum=1)
        fragments = [udp_frame(fields, payload, udp_sum=1, fragment=field) for field in (0x2000, 5)]
        for frame in b"", whole[:-1], whole[: chance.randrange(42)], ethernet_header(fields, 0x806) + whole, *fragments:
            assert apply(call, frame)[:2] == (frame, False)


@pytest.mark.parametrize("call", [SET_CHECKSUMS, TURN_AROUND])
def test_damaged_headers_are_refused_or_change_only_header_fields(apply, call):
    outcomes = set()
    for chance, fields, _ in seeded(150):
        frame = bytearray(udp_frame(fields, b"payload", options=chance.random() < 0.5))
        for _ in range(3):
            frame[chance.randrange(12, len(frame))] = chance.choice([0, 255, chance.randrange(256)])
        after, done, *_ = apply(call, bytes(frame))
        changed = sum(old != new for old, new in zip(frame, after, strict=True))
        assert changed <= done * (4 if call == SET_CHECKSUMS else 12 + 32 + 4 + 1)
        outcomes.add(done)
    assert outcomes == {False, True}


@pytest.mark.parametrize(
    ("flow", "mac"),
    [
        (Flow("10.0.0.1:1", "239.129.2.3:2"), "01:00:5e:01:02:03"),
        (Flow("[fd00::1]:1", "[ff05::102:304]:2"), "33:33:01:02:03:04"),
        (Flow("10.0.0.1:1", "239.1.2.3:2", destination_mac="02-00-00-00-00-0A"), "02:00:00:00:00:0a"),
        (Flow("10.0.0.1:1", "10.0.0.255:2", destination_mac="ff:ff:ff:ff:ff:ff"), "ff:ff:ff:ff:ff:ff"),
    ],
)
def test_a_group_has_its_own_mac_and_makes_no_reply(apply, flow, mac):
    frame = apply(WRITE_UDP, bytes(70), flow, 1)[0]
    assert frame[:6].hex(":") == mac
    assert apply(TURN_AROUND, frame)[:2] == (frame, False)


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"source": "10.0.0.1:1"}, "destination must be an address and a port"),
        *(
            ({"source": text, "destination": "10.0.0.2:1"}, "source must be an address and a port")
            for text in ("10.0.0.1", "10.0.0.1:65536", "10.0.0.256:1", "fd00::1:1", "localhost:1", ("10.0.0.1", 1))
        ),
        ({"source": "10.0.0.1:1", "destination": "[::1]:1"}, "source is IPv4 and destination is IPv6"),
        ({"source": "239.1.1.1:1", "destination": "10.0.0.1:1"}, "source cannot be the group"),
        ({"source_mac": "02:00:00:00:00"}, "source_mac must be six bytes"),
        ({"vlan": 4096}, "vlan must be 0 to 4095"),
        ({"vlan": 1, "priority": 8}, "priority must be 0 to 7"),
        ({"priority": 1}, "Give vlan= too"),
        ({"ttl": -1}, "ttl must be 0 to 255"),
        ({"traffic_class": 256}, "traffic_class must be 0 to 255"),
    ],
)
def test_a_bad_flow_is_refused(keywords, words):
    with pytest.raises(gpunetio.UsageError, match=words):
        Flow(**keywords)


@pytest.mark.slow
def test_tshark_accepts_the_checksums(apply, missing_tool, tmp_path):
    if not shutil.which("tshark"):
        missing_tool("Install tshark.")
    frames, expected = [], []
    for _, fields, payload in seeded(20):
        room = bytes(len(udp_frame(fields, b""))) + payload
        request = apply(SET_CHECKSUMS, apply(WRITE_UDP, room, flow_of(fields), len(payload))[0])[0]
        frames += [request, apply(TURN_AROUND, request)[0], request[:-1] + bytes([request[-1] ^ 1])]
        ip_status = "1" if fields["source"][1].version == 4 else ""
        there, back = fields["destination"][2], fields["source"][2]
        expected += [f"{ip_status},1,{there}", f"{ip_status},1,{back}", f"{ip_status},0,{there}"]
    records = (struct.pack("<4I", 0, 0, len(frame), len(frame)) + frame for frame in frames)
    (tmp_path / "built.pcap").write_bytes(struct.pack("<IHH8xII", 0xA1B2C3D4, 2, 4, 65535, 1) + b"".join(records))
    command = ["tshark", "-nr", "built.pcap", "-oip.check_checksum:TRUE", "-oudp.check_checksum:TRUE", "-Tfields"]
    command += ["-Eseparator=,", "-Eoccurrence=f", "-eip.checksum.status", "-eudp.checksum.status", "-eudp.dstport"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=100, check=True)
    assert result.stdout.splitlines() == expected
