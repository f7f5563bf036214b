"""What an eth receiver asks for."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from itertools import accumulate, product
from typing import Any

IPV4 = 0x0800
"""Its EtherType."""
IPV6 = 0x86DD
"""Its EtherType."""
ETHERTYPES = {4: IPV4, 6: IPV6}
FIELDS = ("udp_port", "vlan", "ethertype", "group", "source", "mac", "source_mac")  # as in gpunetio_eth_field
VERSION_SHIFT = 128
"""An IP address's key has its version above this many bits."""
MOST_SHOWN = 8

Address = IPv4Address | IPv6Address
Network = IPv4Network | IPv6Network


@dataclass(frozen=True, kw_only=True)
class Filter:
    """Each field that is set must match. `matches` in gpunetio/eth/filter.h is the definition.

    Only a driver with the capability "filter_sets" is given the last three fields, or a frozenset in a field, which
    any of its values then matches."""

    udp_port: int | frozenset[int] | None = None  #: the destination port
    group: Address | frozenset[Address] | None = None  #: the destination address; a live driver joins it
    vlan: int | frozenset[int] | None = None  #: the outermost tag's id
    ethertype: int | frozenset[int] | None = None  #: the type after any tags
    source: Network | frozenset[Network] | None = None  #: the source address; one host is a network of one
    mac: bytes | frozenset[bytes] | None = None  #: the destination MAC address
    source_mac: bytes | frozenset[bytes] | None = None  #: the source MAC address

    def __str__(self) -> str:
        parts = (f"{name}={self._show(name)}" for name, value in vars(self).items() if value is not None)
        return ", ".join(parts) or "everything"

    def values(self, field: str) -> list[Any]:
        """In order. It is empty if the field is not set."""
        value = getattr(self, field)
        return [] if value is None else sorted(value, key=_keys) if isinstance(value, frozenset) else [value]

    def ranges(self, field: str) -> list[tuple[int, int]]:
        """The first and last number of each run of its values. An IP address has its version from bit 128 up."""
        merged: list[tuple[int, int]] = []
        for first, last in map(_keys, self.values(field)):
            if merged and first <= merged[-1][1] + 1:
                merged[-1] = merged[-1][0], max(last, merged[-1][1])
            else:
                merged.append((first, last))
        return merged

    def prefixes(self, field: str) -> Iterator[tuple[int, int]]:
        """Those runs for matching by masks: each is a number, and how many of its low bits may be anything."""
        for first, last in self.ranges(field):
            while first <= last:
                free = min((first & -first or 1 << VERSION_SHIFT).bit_length(), (last + 1 - first).bit_length()) - 1
                yield first, free
                first += 1 << free

    def fields(self) -> dict[str, Any]:
        """Those of a gpunetio_eth_filter."""
        ranges = [self.ranges(field) for field in FIELDS]
        return {
            "starts": list(accumulate(map(len, ranges), initial=0)),
            "ranges": [[_native_key(first), _native_key(last)] for one in ranges for first, last in one],
        }

    def ethertypes(self) -> frozenset[int] | None:
        """Those that a matching packet can have; None for any."""
        allowed = [frozenset(self.values("ethertype"))]
        allowed += (frozenset(ETHERTYPES[one.version] for one in self.values(name)) for name in ("group", "source"))
        if self.udp_port is not None:
            allowed.append(frozenset({IPV4, IPV6}))
        return frozenset.intersection(*filter(None, allowed)) if any(allowed) else None

    def overlaps(self, other: Filter) -> bool:
        """Whether one packet could match both."""
        for field in FIELDS:
            pairs = list(product(self.ranges(field), other.ranges(field)))
            if pairs and not any(ours[0] <= theirs[1] and theirs[0] <= ours[1] for ours, theirs in pairs):
                return False
        ours, theirs = self.ethertypes(), other.ethertypes()
        return ours is None or theirs is None or bool(ours & theirs)

    def _show(self, field: str) -> str:
        words: Iterable[str]
        if field in ("udp_port", "vlan", "ethertype"):
            form = "#06x" if field == "ethertype" else "d"
            words = ("-".join(f"{end:{form}}" for end in dict.fromkeys(ends)) for ends in self.ranges(field))
        else:
            words = map(_show_address, self.values(field))
        shown = list(words)
        return ",".join(shown[:MOST_SHOWN]) + f" and {len(shown) - MOST_SHOWN} more" * (len(shown) > MOST_SHOWN)


def _keys(value: int | bytes | Address | Network) -> tuple[int, int]:
    if isinstance(value, IPv4Network | IPv6Network):
        return _keys(value[0])[0], _keys(value[-1])[0]
    if isinstance(value, IPv4Address | IPv6Address):
        value = value.version << VERSION_SHIFT | int(value)
    key = int.from_bytes(value) if isinstance(value, bytes) else value
    return key, key


def _native_key(key: int) -> dict[str, list[int]]:
    return {"words": [key >> 128, (key >> 64) % 2**64, key % 2**64]}


def _show_address(value: bytes | Address | Network) -> str:
    if isinstance(value, IPv4Network | IPv6Network) and value.num_addresses == 1:
        return str(value[0])
    return value.hex(":") if isinstance(value, bytes) else str(value)
