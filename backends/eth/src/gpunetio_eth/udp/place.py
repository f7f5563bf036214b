"""Where a udp:// URL points, and so what each receiver's socket is bound to."""

from __future__ import annotations

import errno
import socket
from dataclasses import dataclass, replace
from ipaddress import IPv4Address, IPv6Address, ip_address

from gpunetio import ConfigError, Unavailable, UsageError
from gpunetio.backend import eth, suggest
from gpunetio_eth import multicast
from gpunetio_eth.sources import URL_FORM, Url

Address = IPv4Address | IPv6Address
ETHERTYPES = {4: eth.IPV4, 6: eth.IPV6}
LOOPBACK = {4: ip_address("127.0.0.1"), 6: ip_address("::1")}
MOST_SOCKETS = 1024
INTERFACE_SETTING = "interface in [backends.eth.udp]"


@dataclass(frozen=True)
class Endpoint:
    address: Address
    port: int  # a sender's may be 0, for each frame's own
    interface: int  # its index, or 0 to leave it to Linux
    both_versions: bool = False  # every address of IPv4 and IPv6, on one IPv6 socket

    def __str__(self) -> str:
        return str(Url("" if self.both_versions else str(self.address), self.port or None))


@dataclass(frozen=True)
class Place:
    url: Url
    addresses: tuple[Address, ...]  # at most one of each IP version, IPv4's first
    interface: int

    @classmethod
    def resolve(cls, url: Url, interface: str | None) -> Place:
        host, _, zone = url.host.partition("%")
        addresses = _addresses(host) if host else (IPv4Address(0), IPv6Address(0))[: 1 + _has_ipv6()]
        place = cls(url, addresses, interface_index(zone or interface))
        if not place.interface and _needs_zone(addresses[0]):
            raise ConfigError(
                f"{host} is on every link. Name one, as in udp://[{host}%eth0], or set {INTERFACE_SETTING}."
            )
        return place

    def complete(self, wanted: eth.Filter) -> eth.Filter:
        if wanted.vlan is not None:
            raise UsageError(
                "A UDP socket sees no VLAN tags, so vlan= cannot work on a udp:// source. Put the address of the "
                "VLAN's interface in the URL, or use an interface as the source."
            )
        if wanted.mac or wanted.source_mac:
            raise UsageError(
                "A UDP socket sees no MAC addresses. Filter by source=, or use an interface as the source."
            )
        if wanted.udp_port is None:
            wanted = replace(wanted, udp_port=self.url.port or 0)
        if 0 in wanted.values("udp_port"):
            raise UsageError(
                f"A receiver on {self.url} needs a port from 1 to 65535. Pass udp_port=, or put it in the URL."
            )
        if wanted.group:
            return wanted
        address, *others = self._allowed(wanted)
        if others and not address.is_unspecified:  # a name with an address of each version, of which a socket has one
            wanted = replace(wanted, ethertype=ETHERTYPES[address.version])
        return replace(wanted, group=address) if address.is_multicast else wanted

    def to_listen_on(self, wanted: eth.Filter) -> list[Endpoint]:
        """`wanted` is from `complete`."""
        ports, addresses, both_versions = wanted.values("udp_port"), multicast.groups_of(wanted), False
        for group in addresses:
            if not self.interface and _needs_zone(group):
                raise UsageError(f"{group} is on every link. Name one: set {INTERFACE_SETTING}.")
        if not addresses:
            allowed = self._allowed(wanted)
            addresses, both_versions = allowed[-1:], len(allowed) > 1
        if (count := len(ports) * len(addresses)) > MOST_SOCKETS:
            raise UsageError(
                f"{wanted} takes {count:,} sockets, one for each port and group, and a receiver may have "
                f"{MOST_SOCKETS:,}. Ask for fewer, or use an interface as the source."
            )
        return [Endpoint(address, port, self.interface, both_versions) for address in addresses for port in ports]

    def to_send_to(self) -> Endpoint:
        address = self.addresses[0]
        return Endpoint(
            LOOPBACK[address.version] if address.is_unspecified else address, self.url.port or 0, self.interface
        )

    def _allowed(self, wanted: eth.Filter) -> list[Address]:
        kinds = wanted.ethertypes() or ()
        if allowed := [address for address in self.addresses if ETHERTYPES[address.version] in kinds]:
            return allowed
        unfit = eth.Filter(ethertype=wanted.ethertype, source=wanted.source)
        versions = " and ".join(f"IPv{address.version}" for address in self.addresses)
        raise UsageError(
            f"{self.url} carries only UDP over {versions}, so {unfit} never matches. Leave "
            "it out, or use an interface as the source."
        )


def interface_index(name: str | None) -> int:
    if name is None:
        return 0
    interfaces = socket.if_nameindex()
    for index, known in interfaces:
        if name in (known, str(index)):
            return index
    raise Unavailable(f"There is no interface named {name!r}. {suggest(name, [known for _, known in interfaces])}")


def _addresses(host: str) -> tuple[Address, ...]:
    try:
        found = [ip_address(host)]
    except ValueError:
        if not host.strip("0123456789.") or ":" in host:  # a resolver would take 239.1.2 for 239.1.0.2
            raise ConfigError(f"{host} is no IP address. {URL_FORM}") from None
        try:
            found = [ip_address(entry[4][0]) for entry in socket.getaddrinfo(host, None, type=socket.SOCK_DGRAM)]
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", error)
            raise Unavailable(
                f"The host {host!r} has no address: {cause}. Check the name, or give an address."
            ) from None
    found = [getattr(address, "ipv4_mapped", None) or address for address in found]
    first_of_each = {address.version: address for address in reversed(found)}
    return tuple(first_of_each[version] for version in sorted(first_of_each))


def _needs_zone(address: Address) -> bool:
    link_scope = 2  # the low bits of a group's second byte are its scope
    if address.version == 4:
        return False
    return address.packed[1] & 15 <= link_scope if address.is_multicast else address.is_link_local


def _has_ipv6() -> bool:
    try:
        socket.socket(socket.AF_INET6, socket.SOCK_DGRAM).close()
    except OSError as error:
        return error.errno != errno.EAFNOSUPPORT
    return True
