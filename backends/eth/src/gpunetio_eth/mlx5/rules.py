"""A filter as the values and masks that a NIC matches. No frame matches two of them.

They match the NIC's own parse of a frame. The ethertype is the one after any tags, so one rule covers tagged and
untagged frames. A port needs a rule for each version of IP."""

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from gpunetio import Unavailable
from gpunetio.backend import eth

MOST_RULES = 4096
BITS = {"udp_port": 16, "vlan": 12, "ethertype": 16, "mac": 48, "source_mac": 48}
VERSIONS = {eth.IPV4: 4, eth.IPV6: 6}


class Headers(NamedTuple):
    """Values, or their masks."""

    udp_port: int
    vlan: int
    ethertype: int
    group: int
    source: int
    mac: int
    source_mac: int


class Rule(NamedTuple):
    ip_version: int  # 0 for any frame
    is_udp: bool
    value: Headers
    mask: Headers


def rules_for(wanted: eth.Filter) -> Iterator[Rule]:
    is_udp = wanted.udp_port is not None
    is_ip = is_udp or wanted.group or wanted.source
    versions = sorted(VERSIONS[kind] for kind in wanted.ethertypes() or ()) if is_ip else [0]
    choices = {version: [_choices(wanted, field, version) for field in Headers._fields] for version in versions}
    if (count := sum(math.prod(map(len, fields)) for fields in choices.values())) > MOST_RULES:
        raise Unavailable(
            f"{wanted} takes {count:,} flow rules, one for each combination of its values, and a receiver may have "
            f"{MOST_RULES:,}. Leave a field out, or use ranges."
        )
    for version, fields in choices.items():
        for pairs in product(*fields):
            values, masks = zip(*pairs, strict=True)
            yield Rule(version, is_udp, Headers(*values), Headers(*masks))


def _choices(wanted: eth.Filter, field: str, version: int) -> list[tuple[int, int]]:
    if getattr(wanted, field) is None or (version and field == "ethertype"):
        return [(0, 0)]
    size = 1 << BITS.get(field, 32 if version == 4 else 128)
    prefixes = [(key, free) for key, free in wanted.prefixes(field) if key >> eth.VERSION_SHIFT in (0, version)]
    if field == "vlan" and prefixes == [(0, 12)]:  # with no mask, Linux would not ask for a tag at all
        prefixes = [(0, 11), (size // 2, 11)]
    return [(key % size, size - (1 << free)) for key, free in prefixes]
