"""Addresses for the headers that kernels write. gpunetio/eth/headers.cuh has the same structs."""

import ctypes
import ipaddress
import re
from ipaddress import IPv4Address, IPv6Address

from gpunetio._core.checks import whole_number
from gpunetio._errors import UsageError

NO_MAC = bytes(6)  # as on loopback


class _Endpoint(ctypes.Structure):
    _fields_ = (("mac", ctypes.c_uint8 * 6), ("port", ctypes.c_uint16), ("address", ctypes.c_uint8 * 16))


class Flow(ctypes.Structure):
    """Where frames come from and go to. Kernels take it as `eth::Flow`; `bytes(flow)` is an element of an array.

    `source` and `destination` are "10.0.0.1:5000" or "[fd00::1]:5000", or both left out for Ethernet alone. Nothing
    is looked up: a MAC that is left out is all zeros, or the group's own for a multicast destination.
    """

    _fields_ = (
        ("_source", _Endpoint),
        ("_destination", _Endpoint),
        ("_vlan", ctypes.c_int16),
        ("_priority", ctypes.c_uint8),
        ("_ip_version", ctypes.c_uint8),
        ("_traffic_class", ctypes.c_uint8),
        ("_ttl", ctypes.c_uint8),
    )

    def __init__(
        self,
        source: str | None = None,
        destination: str | None = None,
        *,
        source_mac: str | None = None,
        destination_mac: str | None = None,
        vlan: int | None = None,
        priority: int = 0,
        traffic_class: int = 0,
        ttl: int = 64,
    ) -> None:
        super().__init__()
        if source is not None or destination is not None:
            origin, self._source.port = _socket_address("source", source)
            target, self._destination.port = _socket_address("destination", destination)
            if origin.version != target.version:
                raise UsageError(f"source is IPv{origin.version} and destination is IPv{target.version}. Use one.")
            if origin.is_multicast:
                raise UsageError(f"source cannot be the group {origin}. Give an address of the sending interface.")
            self._ip_version = origin.version
            self._source.address[:] = origin.packed.ljust(16, b"\0")
            self._destination.address[:] = target.packed.ljust(16, b"\0")
            self._destination.mac[:] = _group_mac(target) if target.is_multicast else NO_MAC
        if source_mac is not None:
            self._source.mac[:] = parse_mac("source_mac", source_mac)
        if destination_mac is not None:
            self._destination.mac[:] = parse_mac("destination_mac", destination_mac)
        self._vlan = -1 if vlan is None else _number("vlan", vlan, 0xFFF)
        self._priority = _number("priority", priority, 7)
        self._traffic_class = _number("traffic_class", traffic_class, 255)
        self._ttl = _number("ttl", ttl, 255)
        if priority and vlan is None:
            raise UsageError("A priority travels in a VLAN tag. Give vlan= too; 0 is the tag for a priority alone.")


def _socket_address(name: str, text: object) -> tuple[IPv4Address | IPv6Address, int]:
    parts = re.fullmatch(r"(?:([0-9.]+)|\[(.*:.*)\]):([0-9]{1,5})", str(text).strip())
    try:
        if parts and int(parts[3]) <= 0xFFFF:
            return ipaddress.ip_address(parts[1] or parts[2]), int(parts[3])
    except ValueError:
        pass
    raise UsageError(f"{name} must be an address and a port, as '10.0.0.1:5000' or '[fd00::1]:5000', not {text!r}.")


def parse_mac(name: str, text: object) -> bytes:
    if not re.fullmatch(r"([0-9a-f]{2}[:-]){5}[0-9a-f]{2}", written := str(text).strip().lower()):
        raise UsageError(f"{name} must be six bytes, as '02:00:00:00:00:01', not {text!r}.")
    return bytes.fromhex(re.sub("[:-]", "", written))


def _group_mac(group: IPv4Address | IPv6Address) -> bytes:
    if group.version == 4:
        return b"\x01\x00\x5e" + (int(group) & 0x7FFFFF).to_bytes(3)  # RFC 1112
    return b"\x33\x33" + group.packed[-4:]  # RFC 2464


def _number(name: str, value: int, most: int) -> int:
    if not 0 <= (value := whole_number(value, name)) <= most:
        raise UsageError(f"{name} must be 0 to {most}, not {value}.")
    return value
