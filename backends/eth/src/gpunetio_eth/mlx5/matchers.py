"""Flow rules and their counter in the NIC's own formats, as Linux's mlx5_ifc.h gives them.

They match the NIC's own parse of a frame. The ethertype is the one after any tags, so one rule covers tagged and
untagged frames. A port needs a rule for each version of IP, and a VLAN one for each kind of outer tag."""

import contextlib
import errno
import socket
import struct
from typing import Any

from gpunetio import Unavailable
from gpunetio.backend import eth
from gpunetio_eth.mlx5 import commands
from gpunetio_verbs_open.mlx5 import Object, library

# Of fte_match_set_lyr_2_4: ethertype, tag, IP protocol, flags, UDP destination port, IP destination.
HEADERS = struct.Struct(">6xH6xHBxH10xH16x16s")
CUSTOMER_TAG, SERVICE_TAG, IP_VERSION_SHIFT = 0x8000, 0x4000, 9  # among those flags: 802.1Q and 802.1ad
MATCH_OUTER_HEADERS = 1
NEEDS_NET_RAW = "A raw packet queue takes CAP_NET_RAW. Run as root, or give a container --cap-add NET_RAW."


class Counter(Object):
    """Made through DEVX, as these rules take no other kind."""

    def __init__(self, context: Any, undo: contextlib.ExitStack) -> None:
        super().__init__(context, commands.ALLOC_FLOW_COUNTER, undo)

    def packets(self) -> int:
        return self.query(commands.QUERY_FLOW_COUNTER, flow_counter_id=self.answer["flow_counter_id"])["packets"]


def add_rules(
    context: Any,
    destination: dict[str, Any],
    wanted: eth.Filter,
    tag: int,
    counter: Counter,
    undo: contextlib.ExitStack,
) -> None:
    """Sends what matches to a mlx5dv_flow_action_attr, until `undo` runs. `tag` is the kind that has `wanted.vlan`."""
    ffi, mlx5 = library.declarations(), library.load("mlx5")
    actions = [destination, {"type": mlx5.MLX5DV_FLOW_ACTION_COUNTERS_DEVX, "obj": counter.native}]
    for value, mask in _rules(wanted, tag):
        criteria, masked = MATCH_OUTER_HEADERS * any(mask), _parameters(mask)
        shape = {"type": mlx5.IBV_FLOW_ATTR_NORMAL, "match_criteria_enable": criteria, "match_mask": masked}
        made = mlx5.mlx5dv_create_flow_matcher(context, ffi.new("struct mlx5dv_flow_matcher_attr*", shape))
        matcher = library.made(made, "Creating a flow matcher")
        undo.callback(mlx5.mlx5dv_destroy_flow_matcher, matcher)
        made = mlx5.mlx5dv_create_flow(
            matcher, _parameters(value), len(actions), ffi.new("struct mlx5dv_flow_action_attr[]", actions)
        )
        if not made and ffi.errno == errno.EPERM:
            raise Unavailable(NEEDS_NET_RAW)
        undo.callback(library.later_verbs(context).ibv_destroy_flow, library.made(made, "Adding a flow rule"))


def _rules(wanted: eth.Filter, tag: int) -> list[tuple[bytes, bytes]]:
    """Each one's value and mask."""
    vlan, vlan_mask = (wanted.vlan, 0xFFF) if tag else (0, 0)
    if wanted.udp_port is None and not wanted.group:
        value = HEADERS.pack(wanted.ethertype or 0, vlan, 0, tag, 0, b"")
        return [(value, HEADERS.pack(0xFFFF if wanted.ethertype else 0, vlan_mask, 0, tag, 0, b""))]
    has_port, group = wanted.udp_port is not None, wanted.group.packed if wanted.group else b""

    def headers(vlan: int | None, protocol: int, version: int, port: int | None, destination: bytes) -> bytes:
        protocol, port = (protocol, port) if has_port else (0, 0)
        return HEADERS.pack(0, vlan, protocol, tag | version << IP_VERSION_SHIFT, port, destination.rjust(16, b"\0"))

    mask = headers(vlan_mask, 0xFF, 0xF, 0xFFFF, b"\xff" * len(group))
    versions = [4 if kind == eth.IPV4 else 6 for kind in sorted(wanted.ethertypes() or ())]
    return [(headers(vlan, socket.IPPROTO_UDP, version, wanted.udp_port, group), mask) for version in versions]


def _parameters(headers: bytes) -> Any:
    words = memoryview(headers).cast("Q").tolist()
    return library.declarations().new("struct mlx5dv_flow_match_parameters*", (len(headers), words))
