"""The `rc` protocol's fields in addresses and descriptors. docs/rc.md describes them for other programs."""

from ipaddress import IPv6Address
from typing import Literal

from pydantic import Field

from gpunetio.backend import Wire
from gpunetio_verbs_open.verbs.ports import Link


class Ece(Wire):
    """Enhanced connection establishment: a vendor's own options, such as selective repeat."""

    vendor: int = Field(ge=0, lt=2**32)
    options: int = Field(ge=0, lt=2**32)


class Mailbox(Wire):
    """What a proxy needs of its peer, to carry signals without atomics."""

    number: int = Field(ge=0, lt=2**24)  # of the QP for sends
    address: int = Field(ge=0, lt=2**64)
    key: int = Field(ge=0, lt=2**32)


class Address(Wire):
    number: int = Field(ge=0, lt=2**24)
    psn: int = Field(ge=0, lt=2**24)
    lid: int = Field(ge=0, lt=2**16)
    gid: IPv6Address
    link: Link
    mtu: Literal[256, 512, 1024, 2048, 4096]
    pkey: int = Field(ge=0, lt=2**16)
    read_depth: int = Field(ge=0, lt=2**8)
    routed: bool = False  # it sends a global header even within its subnet, so its peer must too
    ece: Ece | None = None
    atomics: bool = True
    mailbox: Mailbox | None = None


class Descriptor(Wire):
    address: int = Field(ge=0, lt=2**64)
    key: int = Field(ge=0, lt=2**32)
