"""Joins groups, for their sources alone where a filter names a few."""

import socket
import struct
from ipaddress import IPv4Address, IPv6Address, ip_network

from gpunetio import UsageError
from gpunetio.backend import eth

MCAST_JOIN_GROUP, MCAST_JOIN_SOURCE_GROUP = 42, 46
MOST_SOURCES = 10  # Linux's default for a socket, net.ipv4.igmp_max_msf
SOURCE_SPECIFIC = ip_network("232.0.0.0/8")

Address = IPv4Address | IPv6Address


def groups_of(wanted: eth.Filter) -> list[Address]:
    """Less those of an IP version that the rest of the filter rules out."""
    allowed = wanted.ethertypes() or ()
    return [group for group in wanted.values("group") if (eth.IPV4 if group.version == 4 else eth.IPV6) in allowed]


def join(handle: socket.socket, interface: int, group: Address, wanted: eth.Filter) -> None:
    """Raises OSError. With more sources than a socket can name, all are let in, and the filter chooses."""
    level = socket.IPPROTO_IP if group.version == 4 else socket.IPPROTO_IPV6
    request = struct.pack("I0P", interface) + _storage(group)
    networks = [network for network in wanted.values("source") if network.version == group.version]
    count = sum(network.num_addresses for network in networks)
    if count > MOST_SOURCES and _is_source_specific(group):
        raise UsageError(
            f"Routers carry {group} only from sources that are named one by one, and source= has {count:,}. "
            f"Name at most {MOST_SOURCES} for each receiver."
        )
    if not 0 < count <= MOST_SOURCES:
        handle.setsockopt(level, MCAST_JOIN_GROUP, request)
        return
    for source in {address for network in networks for address in network}:
        handle.setsockopt(level, MCAST_JOIN_SOURCE_GROUP, request + _storage(source))


def _is_source_specific(group: Address) -> bool:
    """RFC 4607."""
    return group in SOURCE_SPECIFIC if group.version == 4 else int(group) >> 96 & ~0xF0000 == 0xFF300000


def _storage(address: Address) -> bytes:
    """A sockaddr_storage."""
    if address.version == 4:
        return struct.pack("H2x124s", socket.AF_INET, address.packed)
    return struct.pack("H6x120s", socket.AF_INET6, address.packed)
