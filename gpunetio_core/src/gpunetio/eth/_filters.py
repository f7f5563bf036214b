"""Turns the keywords of `dev.receiver` into a filter."""

import ipaddress
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from gpunetio._core.checks import whole_number
from gpunetio._errors import UsageError
from gpunetio.backend import eth
from gpunetio.eth._flow import parse_mac

VLAN_TYPES = (0x8100, 0x88A8, 0x9100)
MOST_VALUES = 65536  # as given; every port
MOST_RANGES = MOST_GROUPS = 1024
ADDRESS_TYPES = (ipaddress.IPv4Address, ipaddress.IPv6Address, ipaddress.IPv4Network, ipaddress.IPv6Network)
NUMBERS = {"udp_port": (0, 0xFFFF), "vlan": (0, 0xFFF), "ethertype": (0x600, 0xFFFF)}


def make(**given: Any) -> eth.Filter:
    fields = {}
    for name, value in given.items():
        if value is not None:
            found = frozenset(islice(_values(name, value), MOST_VALUES + 1))
            fields[name] = next(iter(found)) if len(found) == 1 else found
    wanted = eth.Filter(**fields)
    for name in fields:
        _check_size(wanted, name)
    if tags := set(wanted.values("ethertype")).intersection(VLAN_TYPES):
        raise UsageError(f"ethertype is the type after any VLAN tags, so {min(tags):#06x} never matches. Use vlan=.")
    if wanted.ethertypes() == frozenset():
        cause = "the ethertype rules out the rest" if "ethertype" in fields else "their versions of IP differ"
        raise UsageError(f"No packet can match {wanted}: {cause}. Leave it out.")
    return wanted


def needs_sets(wanted: eth.Filter) -> bool:
    """Whether it takes the capability "filter_sets"."""
    has_set = any(isinstance(value, frozenset) for value in vars(wanted).values())
    return has_set or bool(wanted.source or wanted.mac or wanted.source_mac)


def _check_size(wanted: eth.Filter, name: str) -> None:
    if not (count := len(wanted.values(name))):
        raise UsageError(f"{name} is empty, so no packet could match. Give a value, or None for any.")
    if count > (MOST_GROUPS if name == "group" else MOST_VALUES) or len(wanted.ranges(name)) > MOST_RANGES:
        raise UsageError(f"{name} takes at most {MOST_RANGES:,} values or ranges. Use several receivers.")


def _values(name: str, given: object) -> Iterator[Any]:
    """A list may hold ranges."""
    read: Callable[[str, Any], Iterable[Any]] = _READERS.get(name, _number)
    for one in _listed(given):
        for value in one if isinstance(one, range) else [one]:
            yield from read(name, value)


def _listed(given: Any) -> Iterable[Any]:
    is_single = isinstance(given, (str, bytes, *ADDRESS_TYPES)) or getattr(given, "ndim", None) == 0
    return [given] if is_single or not isinstance(given, Iterable) else islice(given, MOST_VALUES + 1)


def _number(name: str, value: Any) -> list[int]:
    least, most = NUMBERS[name]
    if not least <= (number := whole_number(value, name)) <= most:
        raise UsageError(f"{name} must be {least} to {most}, not {number}.")
    return [number]


def _network(name: str, value: object, example: str) -> ipaddress.IPv4Network | ipaddress.IPv6Network:
    address, slash, length = str(value).strip().partition("/")
    try:
        return ipaddress.ip_network(address.strip("[]").partition("%")[0] + slash + length)  # less an IPv6 zone
    except ValueError as error:
        cause = " Its last bits must be 0." if "host bits" in str(error) else ""
        raise UsageError(f"{name} must be {example}, not {value!r:.80}.{cause}") from None


def _groups(name: str, value: object) -> Iterable[Any]:
    network = _network(name, value, "a multicast address, such as '239.1.2.3', or several as '239.1.2.0/26'")
    if not network.is_multicast:
        shown = network[0] if network.num_addresses == 1 else network
        raise UsageError(f"{shown} is no multicast group: those are in 224.0.0.0/4 and ff00::/8. Leave group out.")
    return islice(network, MOST_GROUPS + 1)


def _sources(name: str, value: object) -> Iterable[Any]:
    network = _network(name, value, "an address, such as '10.0.0.7', or a network, such as '10.0.0.0/24'")
    if network.is_multicast:
        raise UsageError(f"No packet comes from the group {value}. Pass it as group=.")
    return [network]


def _macs(name: str, value: object) -> Iterable[Any]:
    return [value if isinstance(value, bytes) and len(value) == 6 else parse_mac(name, value)]


_READERS = {"group": _groups, "source": _sources, "mac": _macs, "source_mac": _macs}
