"""Frames, each with what a filter and a view should make of it. That comes from how it was built, not from a parser."""

import random
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from ipaddress import ip_address, ip_network
from typing import Any

IPV4, IPV6, EXPERIMENTAL = 0x0800, 0x86DD, 0x88B5
UDP, TCP = 17, 6
HOP_BY_HOP, ROUTING, FRAGMENT, OPTIONS = 0, 43, 44, 60
SHORTEST = 60  # a NIC pads anything shorter
SOURCE_PORT = 4000
SOURCE_MAC = bytes.fromhex("02677075696f")  # tells the suite's frames from others on a cable
ADDRESSES = {4: ("198.18.0.1", "198.18.0.2"), 6: ("2001:db8::1", "2001:db8::2")}  # set aside for tests


@dataclass(frozen=True)
class Frame:
    data: bytes
    ethertype: int
    vlan: int | None = None
    udp_port: int | None = None
    group: str | None = None
    ip: bytes = b""
    payload: bytes = b""
    source: str | None = None

    def matches(self, wanted: dict[str, Any]) -> bool:
        return all(self._has(name, value) for name, value in wanted.items())

    def _has(self, name: str, value: Any) -> bool:
        if isinstance(value, list | range):
            return any(self._has(name, one) for one in value)
        if name == "source":
            return self.source is not None and ip_address(self.source) in ip_network(value)
        if name in ("mac", "source_mac"):
            return bool(self.data[6 * (name == "source_mac") :][:6].hex(":") == value)
        return bool(getattr(self, name) == value)

    def malformed(self, offset: int, value: int, *, ip_survives: bool = False) -> "Frame":
        """With 16 bits changed, so that it has no UDP payload."""
        data = self.data[:offset] + value.to_bytes(2) + self.data[offset + 2 :]
        return replace(self, data=data, payload=b"", ip=data[14 : 14 + len(self.ip)] if ip_survives else b"")


def noise(number: int, nbytes: int) -> bytes:
    """Starts with its number, so that a failure can say which frame it was."""
    return (number.to_bytes(4) + random.Random(number).randbytes(nbytes))[:nbytes]


def ethernet(mac: bytes, ethertype: int, body: bytes, tags: Sequence[int] = ()) -> Frame:
    kinds = [0x88A8] * (len(tags) - 1) + [0x8100]
    # A priority shares each tag's word with its id.
    labels = b"".join(struct.pack("!HH", kind, 0x6000 | tag) for kind, tag in zip(kinds, tags, strict=False))
    data = mac + SOURCE_MAC + labels + ethertype.to_bytes(2) + body
    return Frame(data.ljust(SHORTEST, b"\xee"), ethertype, tags[0] if tags else None)


def datagram(
    mac: bytes,
    port: int,
    payload: bytes,
    *,
    version: int = 4,
    group: str | None = None,
    origin: str | None = None,
    tags: Sequence[int] = (),
    source_port: int = SOURCE_PORT,
    protocol: int = UDP,
    options: int = 0,
    extensions: Sequence[int] = (),
    fragment: int | None = None,
) -> Frame:
    """`options` counts IPv4's, in words. `fragment` is the offset, in eights, of a fragment that has more behind it.
    Whatever the protocol or offset, what follows the IP headers looks like a UDP header."""
    version = ip_address(group).version if group else version
    origin = origin or ADDRESSES[version][0]
    source, destination = ip_address(origin).packed, ip_address(group or ADDRESSES[version][1]).packed
    if group:
        mac = (
            b"\x33\x33" + destination[-4:]
            if version == 6
            else bytes([1, 0, 0x5E, destination[1] & 0x7F, *destination[2:]])
        )
    length = 8 + len(payload) + (0 if fragment is None else 800)
    header = struct.pack("!HHH", source_port, port, length)
    checksum = _checksum(source + destination + struct.pack("!HH", UDP, length) + header + payload)
    body = header + checksum.to_bytes(2) + payload
    if version == 4:
        ip = _ipv4(source + destination, protocol, body, options, fragment)
    else:
        ip = _ipv6(source + destination, protocol, body, extensions, fragment)
    frame = replace(ethernet(mac, IPV4 if version == 4 else IPV6, ip, tags), group=group, ip=ip, source=origin)
    return replace(frame, udp_port=port, payload=payload) if protocol == UDP and not fragment else frame


def header_bytes(version: int) -> int:
    return 42 if version == 4 else 62


def _ipv4(addresses: bytes, protocol: int, body: bytes, options: int, fragment: int | None) -> bytes:
    flags = 0 if fragment is None else 0x2000 | fragment
    start = struct.pack(
        "!BBHHHBB", 0x45 + options, 0, 20 + 4 * options + len(body), _identification(fragment), flags, 1, protocol
    )
    rest = addresses + b"\1" * (4 * options)
    return start + _checksum(start + rest).to_bytes(2) + rest + body


def _ipv6(addresses: bytes, protocol: int, body: bytes, extensions: Sequence[int], fragment: int | None) -> bytes:
    if fragment is not None:
        body, protocol = struct.pack("!BxHI", protocol, fragment << 3 | 1, _identification(fragment)) + body, FRAGMENT
    for kind in reversed(extensions):
        body, protocol = bytes([protocol, 1]) + bytes(14) + body, kind
    return struct.pack("!IHBB", 6 << 28, len(body), protocol, 1) + addresses + body


def _identification(fragment: int | None) -> int:
    """A later fragment belongs to no first one."""
    return 2 if fragment else 1


def _checksum(data: bytes) -> int:
    return 0xFFFF - int.from_bytes(data + bytes(len(data) % 2)) % 0xFFFF
