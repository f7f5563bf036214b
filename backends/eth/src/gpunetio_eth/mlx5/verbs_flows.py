"""Flow rules for a QP that libmlx5 made. Linux's mlx5_ib turns their specs into matches like those of matchers.py.

An IP spec asks for its version even with an empty mask. A VLAN mask also asks that the outer tag be an 802.1Q one, so
matchers are added for the other kind."""

import contextlib
import socket
import warnings
from collections.abc import Callable
from typing import Any

from gpunetio import FallbackWarning, Unavailable
from gpunetio.backend import eth
from gpunetio_eth.mlx5 import matchers
from gpunetio_eth.mlx5.rules import Headers, Rule, rules_for
from gpunetio_verbs_open.mlx5 import Nic, library


class Steering:
    """Sends what matches to the ibv_qp `qp`, until `undo` runs."""

    def __init__(self, nic: Nic, qp: Any, wanted: eth.Filter, undo: contextlib.ExitStack) -> None:
        self._calls = library.later_verbs(nic.context)
        self._counters = [self._add(nic, qp, _specs(rule), undo) for rule in rules_for(wanted)]
        self._service_counter = None if wanted.vlan is None else _add_service_tags(nic, qp, wanted, undo)

    def matched(self) -> int:
        packets, total = library.declarations().new("uint64_t*"), 0
        for counters in self._counters:
            packets[0] = 0
            library.check(self._calls.read_counters(counters, packets, 1, 0), "Reading a flow's counter")
            total += packets[0]
        return total + (self._service_counter.packets() if self._service_counter else 0)

    def _add(self, nic: Nic, qp: Any, specs: list[bytes], undo: contextlib.ExitStack) -> Any:
        ffi, verbs, calls = library.declarations(), library.load("verbs"), self._calls
        made = calls.create_counters(nic.context, ffi.new("struct ibv_counters_init_attr*"))
        counters = library.made(made, "Creating a flow counter")
        undo.callback(calls.destroy_counters, counters)
        point = ffi.new("struct ibv_counter_attach_attr*", {"counter_desc": verbs.IBV_COUNTER_PACKETS})
        library.check(calls.attach_counters_point_flow(counters, point, ffi.NULL), "Setting up a flow counter")

        specs = [*specs, _spec("counter_action", verbs.IBV_FLOW_SPEC_ACTION_COUNT, counters=counters)]
        size = ffi.sizeof("struct ibv_flow_attr") + sum(map(len, specs))
        head = {"type": verbs.IBV_FLOW_ATTR_NORMAL, "size": size, "num_of_specs": len(specs), "port": nic.port.number}
        rule = ffi.new("char[]", bytes(ffi.buffer(ffi.new("struct ibv_flow_attr*", head))) + b"".join(specs))
        flow = library.made(calls.ibv_create_flow(qp, ffi.cast("struct ibv_flow_attr*", rule)), "Adding a flow rule")
        undo.callback(calls.ibv_destroy_flow, flow)
        return counters


def _add_service_tags(nic: Nic, qp: Any, wanted: eth.Filter, undo: contextlib.ExitStack) -> matchers.Counter | None:
    """Most networks have no such tags, so a NIC without DEVX is still of use."""
    try:
        counter = matchers.Counter(nic.context, undo)
    except Unavailable as error:
        words = f"{eth.Filter(vlan=wanted.vlan)} will match only 802.1Q tags, and leave 802.1ad ones to Linux"
        warnings.warn(f"{words}. Update the NIC's firmware, or set driver = 'xdp'. {error}", FallbackWarning, 2)
        return None
    destination = {"type": library.load("mlx5").MLX5DV_FLOW_ACTION_DEST_IBV_QP, "qp": qp}
    matchers.add_rules(nic.context, destination, wanted, matchers.SERVICE_TAG, counter, undo)
    return counter


def _specs(rule: Rule) -> list[bytes]:
    verbs = library.load("verbs")

    def spec(name: str, kind: int, fields: Callable[[Headers], dict[str, Any]]) -> bytes:
        return _spec(name, kind, val=fields(rule.value), mask=fields(rule.mask))

    specs = [spec("eth", verbs.IBV_FLOW_SPEC_ETH, _link)]
    if rule.ip_version == 4:
        specs.append(spec("ipv4", verbs.IBV_FLOW_SPEC_IPV4, _ipv4))
    elif rule.ip_version == 6:
        specs.append(spec("ipv6", verbs.IBV_FLOW_SPEC_IPV6, _ipv6))
    if rule.is_udp:
        specs.append(spec("tcp_udp", verbs.IBV_FLOW_SPEC_UDP, lambda of: {"dst_port": socket.htons(of.udp_port)}))
    return specs


def _link(headers: Headers) -> dict[str, Any]:
    macs = {"dst_mac": list(headers.mac.to_bytes(6)), "src_mac": list(headers.source_mac.to_bytes(6))}
    return macs | {"vlan_tag": socket.htons(headers.vlan), "ether_type": socket.htons(headers.ethertype)}


def _ipv4(headers: Headers) -> dict[str, Any]:
    return {"src_ip": socket.htonl(headers.source), "dst_ip": socket.htonl(headers.group)}


def _ipv6(headers: Headers) -> dict[str, Any]:
    return {"src_ip": list(headers.source.to_bytes(16)), "dst_ip": list(headers.group.to_bytes(16))}


def _spec(name: str, kind: int, **fields: Any) -> bytes:
    ffi, struct = library.declarations(), f"struct ibv_flow_spec_{name}"
    return bytes(ffi.buffer(ffi.new(f"{struct}*", {"type": kind, "size": ffi.sizeof(struct), **fields})))
