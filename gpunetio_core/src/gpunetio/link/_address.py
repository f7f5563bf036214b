"""A link's address, and the memory that it describes."""

import zlib
from dataclasses import dataclass
from typing import Any

from gpunetio import rdma
from gpunetio._core import wire
from gpunetio._core.pages.layout import Layout
from gpunetio._errors import WireError
from gpunetio.link import _inbox
from gpunetio.rdma._remote import WORD, Remote, RemoteSignals

DAMAGED = "The address is damaged: {}. Send the peer's .address unchanged."


def encode(**fields: Any) -> bytes:
    address = wire.LinkAddress(gpunetio="link", version=wire.VERSION, checksum=0, **fields)
    return wire.encode(address.model_copy(update={"checksum": _checksum(address)}))


def decode(data: bytes) -> wire.LinkAddress:
    address = wire.decode(data, wire.LinkAddress)
    if address.checksum != _checksum(address):
        raise WireError(DAMAGED.format("its checksum is wrong"))
    return address


def _checksum(address: wire.LinkAddress) -> int:
    return zlib.crc32(wire.encode(address.model_copy(update={"checksum": 0})))


@dataclass(frozen=True)
class FarEnd:
    heartbeat: Remote
    status: Remote
    inbox: Remote
    arrived: Remote
    lease: Remote  # while it is attached by p2p, the peer knows that this end may touch its pages
    arrays: dict[str, tuple[Remote, Layout]]  # those that both ends have

    @classmethod
    def attach(cls, device: rdma.Device, address: wire.LinkAddress, own: dict[str, Layout]) -> "FarEnd":
        def attach(descriptor: str, nbytes: int, kind: type[Remote] = Remote) -> Remote:
            if type(remote := device.attach(descriptor.encode())) is not kind or remote.nbytes != nbytes:
                raise WireError(DAMAGED.format("its memory does not match its sizes"))
            return remote

        if not (shared := [array for array in address.arrays if array.name in own]) and own and address.arrays:
            names = [array.name for array in address.arrays]
            raise WireError(f"The ends have no name in common: {list(own)!r:.200} here, and {names!r:.200} there.")
        lease, arrays = attach(address.lease, 1), {}
        for array in shared:
            if array.dtype != own[array.name].dtype:
                raise WireError(
                    f"The types of {array.name!r} differ: {own[array.name].dtype} here, and {array.dtype!s:.60} at the "
                    "other end. Make them alike."
                )
            if array.stride < array.page_bytes:
                raise WireError(DAMAGED.format("its pages overlap"))
            sizes = array.pages, array.page_bytes, array.stride, array.dtype
            remote = attach(array.descriptor, Layout(*sizes).nbytes)
            arrays[array.name] = remote, Layout(*sizes, remote._alias)
        heartbeat, status = attach(address.heartbeat, WORD), attach(address.status, _inbox.STATUS_BYTES)
        inbox, arrived = attach(address.inbox, _inbox.INBOX_BYTES), attach(address.arrived, WORD, RemoteSignals)
        return cls(heartbeat, status, inbox, arrived, lease, arrays)

    @property
    def remotes(self) -> list[Remote]:
        return [
            self.heartbeat,
            self.status,
            self.inbox,
            self.arrived,
            self.lease,
            *(r for r, _ in self.arrays.values()),
        ]
