"""The settings of one connection, whichever library applies them."""

import itertools
import secrets
from dataclasses import dataclass
from typing import Any

from gpunetio_verbs_open.verbs import wire
from gpunetio_verbs_open.verbs.fabric import Fabric

RETRIES = 7  # the most
RNR_RETRIES = 7  # for ever, for a send that finds no receive: the kernel's deadline decides
RNR_PAUSE = 12  # 0.64 ms before such a send is tried again
FIRST_SOURCE_PORT = 0xC000  # RoCE v2's; Linux adds a flow label of 14 bits to it

_connections = itertools.count(secrets.randbelow(1 << 14))


@dataclass(frozen=True, kw_only=True)
class Terms:
    path: dict[str, Any]  # the fields of an ibv_ah_attr
    mtu: int  # in bytes
    reads_served: int
    reads_issued: int
    ack_timeout: int
    retries: int
    rnr_retries: int = RNR_RETRIES
    rnr_pause: int = RNR_PAUSE
    source_port: int  # 0 unless the link is RoCE v2
    ece: wire.Ece | None


def agree(fabric: Fabric, ece: wire.Ece | None, peer: wire.Address) -> Terms:
    """`ece` is what this end's QP can offer. Only firmware can find what two different offers have in common, and
    that takes a second exchange. So ECE is used where the offers are the same."""
    path, source_port = fabric.path_to(peer), 0
    if fabric.gid.link == "roce_v2":  # switches choose among equal routes by the port
        path["grh"]["flow_label"] = 1 + next(_connections) % 0x3FFF  # 0 would leave the choice to the driver
        source_port = FIRST_SOURCE_PORT | path["grh"]["flow_label"]
    return Terms(
        path=path,
        mtu=min(fabric.mtu, peer.mtu),
        reads_served=fabric.port.reads_served,
        reads_issued=min(fabric.port.reads_issued, peer.read_depth),
        ack_timeout=fabric.ack_timeout,
        retries=_retries(fabric),
        source_port=source_port,
        ece=peer.ece if peer.ece == fabric.offer(ece) else None,
    )


def patience(fabric: Fabric) -> float:
    """The least seconds for which a silent peer is tried."""
    return (_retries(fabric) + 1) * 4.096e-6 * (1 << fabric.ack_timeout)


def _retries(fabric: Fabric) -> int:
    """Soft-RoCE takes the most to mean for ever, and a lost peer would then have no cause."""
    return RETRIES - fabric.is_software
