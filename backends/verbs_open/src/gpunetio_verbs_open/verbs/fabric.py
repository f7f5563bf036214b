"""Chooses how a port joins its fabric, and checks that a peer has chosen compatibly."""

from dataclasses import dataclass
from ipaddress import IPv6Address
from typing import Any

from gpunetio import Unavailable, WireError
from gpunetio_verbs_open import sysfs
from gpunetio_verbs_open.config import NicConfig
from gpunetio_verbs_open.verbs import wire
from gpunetio_verbs_open.verbs.ports import Gid, Port

FULL_MEMBER = 0x8000  # a partition key's top bit; two limited members cannot talk
PARTITION = 0x7FFF
HOP_LIMIT = 255


@dataclass(frozen=True, kw_only=True)
class Fabric:
    port: Port
    gid: Gid
    routed: bool  # packets always carry a global header
    mtu: int
    pkey_index: int
    service_level: int
    traffic_class: int
    ack_timeout: int
    is_software: bool

    @property
    def pkey(self) -> int:
        return self.port.pkeys[self.pkey_index]

    def details(self) -> dict[str, str]:
        return {
            "firmware": self.port.firmware,
            "link": self.gid.link,
            "gid": str(self.gid.address.ipv4_mapped or self.gid.address),
            "gid_index": str(self.gid.index),
            "mtu": str(self.mtu),
            "pkey": f"{self.pkey:#06x}",
            "pkey_index": str(self.pkey_index),
            "service_level": str(self.service_level),
            "traffic_class": str(self.traffic_class),
        }

    def address(self, number: int, psn: int, ece: wire.Ece | None) -> wire.Address:
        fields = {"lid": self.port.lid, "gid": self.gid.address, "link": self.gid.link, "mtu": self.mtu}
        own = {"number": number, "psn": psn, "pkey": self.pkey, "read_depth": self.port.reads_served}
        return wire.Address.model_validate(fields | own | {"routed": self.routed, "ece": self.offer(ece)})

    def offer(self, ece: wire.Ece | None) -> wire.Ece | None:
        """What the peer is told of a QP's ECE options."""
        return ece if ece and ece.options and self.port.is_ethernet else None

    def path_to(self, peer: wire.Address) -> dict[str, Any]:
        """The fields of an ibv_ah_attr. A mismatch found here would otherwise show only as silence."""
        if peer.link != self.gid.link:
            raise WireError(
                f"The peer is on {peer.link}, and {self.port.name} on {self.gid.link}. Name ports of one fabric with "
                "nic, or GIDs of one RoCE version with gid_index."
            )
        if peer.link == "roce_v2" and _family(peer.gid) != _family(self.gid.address):
            raise WireError(
                f"The peer's GID is {_family(peer.gid)}, and this end's is {self.gid}. Name GIDs of one family with "
                "gid_index."
            )
        if (peer.pkey ^ self.pkey) & PARTITION or not (peer.pkey | self.pkey) & FULL_MEMBER:
            raise WireError(
                f"The peer's partition key is {peer.pkey:#06x}, and this end's {self.pkey:#06x}. Name one partition "
                "with pkey, in which one end or both are full members."
            )
        other_subnet = peer.gid.packed[:8] not in (self.gid.address.packed[:8], bytes(8))
        route = {
            "dgid": {"raw": list(peer.gid.packed)},
            "sgid_index": self.gid.index,
            "hop_limit": HOP_LIMIT,
            "traffic_class": self.traffic_class,
        }
        path = {"dlid": peer.lid, "sl": self.service_level, "port_num": self.port.number}
        return path | ({"is_global": 1, "grh": route} if self.routed or peer.routed or other_subnet else {})


def choose(port: Port, config: NicConfig) -> Fabric:
    if not port.state.startswith("active"):
        remedy = "Check its cable and `ip link`." if port.is_ethernet else "Check its cable and the subnet manager."
        raise Unavailable(f"The port is {port.state}. {remedy}")
    if config.mtu and config.mtu > port.mtu:
        raise Unavailable(f"The config names an MTU of {config.mtu}, and the port's is {port.mtu}. Lower the first.")
    return Fabric(
        port=port,
        gid=_gid(port, config.gid_index),
        routed=port.needs_grh or bool(config.traffic_class),  # the class travels in that header
        mtu=config.mtu or port.mtu,
        pkey_index=_pkey_index(port, config.pkey),
        service_level=config.service_level or 0,
        traffic_class=config.traffic_class or 0,
        ack_timeout=config.ack_timeout,
        is_software=sysfs.is_software(port.device),
    )


def _family(address: IPv6Address) -> str:
    return "IPv4" if address.ipv4_mapped else "IPv6"


def _gid(port: Port, named: int | None) -> Gid:
    def rank(gid: Gid) -> tuple[bool, bool, bool, int]:
        address = gid.address.ipv4_mapped or gid.address
        return gid.link == "roce_v1", address.is_link_local, address.version == 6, gid.index

    if not port.gids:
        raise Unavailable("The port has no readable GID. Give its network interface an address in this namespace.")
    if named is None:
        return min(port.gids, key=rank) if port.is_ethernet else port.gids[0]
    for gid in port.gids:
        if gid.index == named:
            return gid
    usable = "; ".join(map(str, port.gids[:8]))
    raise Unavailable(f"The config names GID index {named}, which is empty or unreadable. Usable: {usable}.")


def _pkey_index(port: Port, named: int | None) -> int:
    usable = [index for index, key in enumerate(port.pkeys) if key & PARTITION]
    fitting = [index for index in usable if named is None or not (port.pkeys[index] ^ named) & PARTITION]
    if not fitting:
        keys = ", ".join(f"{port.pkeys[index]:#06x}" for index in usable) or "none"
        wanted = "in no partition" if named is None else f"not in the partition {named:#06x}"
        raise Unavailable(f"The port is {wanted}; its keys are: {keys}. Set pkey, or ask the fabric's manager.")
    return min(fitting, key=lambda index: (not port.pkeys[index] & FULL_MEMBER, index))
