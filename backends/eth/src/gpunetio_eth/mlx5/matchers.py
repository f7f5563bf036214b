"""Flow rules and their counter in the NIC's own formats, as Linux's mlx5_ifc.h gives them.
A VLAN needs a rule for each kind of outer tag."""

import contextlib
import errno
import socket
import struct
from typing import Any

from gpunetio import Unavailable
from gpunetio.backend import eth
from gpunetio_eth.mlx5 import commands
from gpunetio_eth.mlx5.rules import Headers, rules_for
from gpunetio_verbs_open.mlx5 import Object, library

# Of fte_match_set_lyr_2_4: source MAC, ethertype, MAC, tag, IP protocol, flags, UDP destination port, IP addresses.
HEADERS = struct.Struct(">6sH6sHBxH10xH16s16s")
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
    matchers = {}
    for rule in rules_for(wanted):
        value = _pack(rule.value, socket.IPPROTO_UDP * rule.is_udp, rule.ip_version, tag)
        mask = _pack(rule.mask, 0xFF * rule.is_udp, 0xF * bool(rule.ip_version), tag)
        if mask not in matchers:
            criteria, masked = MATCH_OUTER_HEADERS * any(mask), _parameters(mask)
            shape = {"type": mlx5.IBV_FLOW_ATTR_NORMAL, "match_criteria_enable": criteria, "match_mask": masked}
            made = mlx5.mlx5dv_create_flow_matcher(context, ffi.new("struct mlx5dv_flow_matcher_attr*", shape))
            matchers[mask] = library.made(made, "Creating a flow matcher")
            undo.callback(mlx5.mlx5dv_destroy_flow_matcher, matchers[mask])
        made = mlx5.mlx5dv_create_flow(
            matchers[mask], _parameters(value), len(actions), ffi.new("struct mlx5dv_flow_action_attr[]", actions)
        )
        if not made and ffi.errno == errno.EPERM:
            raise Unavailable(NEEDS_NET_RAW)
        undo.callback(library.later_verbs(context).ibv_destroy_flow, library.made(made, "Adding a flow rule"))


def _pack(headers: Headers, protocol: int, version: int, tag: int) -> bytes:
    link = headers.source_mac.to_bytes(6), headers.ethertype, headers.mac.to_bytes(6), headers.vlan
    addresses = headers.source.to_bytes(16), headers.group.to_bytes(16)
    return HEADERS.pack(*link, protocol, tag | version << IP_VERSION_SHIFT, headers.udp_port, *addresses)


def _parameters(headers: bytes) -> Any:
    words = memoryview(headers).cast("Q").tolist()
    return library.declarations().new("struct mlx5dv_flow_match_parameters*", (len(headers), words))
