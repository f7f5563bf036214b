"""The RDMA devices of this machine, and what each of their ports says about itself."""

import contextlib
import errno
import ipaddress
import os
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from gpunetio import Unavailable
from gpunetio_verbs_open.verbs import library

Link = Literal["infiniband", "roce_v1", "roce_v2"]

STATES = ("unknown", "down", "initialising", "armed", "active", "active, deferred")


@dataclass(frozen=True)
class Gid:
    index: int
    address: ipaddress.IPv6Address
    link: Link

    def __str__(self) -> str:
        return f"{self.address.ipv4_mapped or self.address} (index {self.index}, {self.link})"


@dataclass(frozen=True, kw_only=True)
class Port:
    device: str
    number: int
    is_mlx5: bool
    firmware: str
    state: str
    is_ethernet: bool
    needs_grh: bool
    lid: int
    mtu: int
    gids: tuple[Gid, ...]
    pkeys: tuple[int, ...]  # by index; 0 where empty or unreadable
    has_atomics: bool
    max_message: int
    max_depth: int
    reads_served: int  # at once, atomics included
    reads_issued: int

    @property
    def name(self) -> str:
        return f"{self.device}:{self.number}"


@contextlib.contextmanager
def _devices() -> Iterator[dict[str, Any]]:
    ffi, verbs = library.declarations(), library.load("verbs")
    count = ffi.new("int*")
    listed = library.made(verbs.ibv_get_device_list(count), "Listing RDMA devices")
    try:
        yield {ffi.string(device.name).decode(): device for device in listed[0 : count[0]]}
    finally:
        verbs.ibv_free_device_list(listed)


@contextlib.contextmanager
def listed_device(name: str) -> Iterator[Any]:
    """Its ibv_device, which is good for opening until the block ends."""
    verbs = library.load("verbs")
    with _devices() as devices:
        if name not in devices:
            raise Unavailable(
                f"Linux has {name}, but libibverbs does not offer it. Install its provider (apt install "
                "ibverbs-providers), load ib_uverbs, and give a container --device /dev/infiniband."
            )
        if devices[name].transport_type != verbs.IBV_TRANSPORT_IB:
            raise Unavailable(f"{name} is neither InfiniBand nor RoCE. If it can be, switch it to RoCE.")
        yield devices[name]


def open_context(name: str) -> Any:
    """The caller closes it."""
    with listed_device(name) as device:
        context = library.load("verbs").ibv_open_device(device)
        if not context and library.declarations().errno == errno.ENOENT:  # libibverbs says that for EACCES too
            raise Unavailable(
                f"The device file of {name} is missing or forbidden. Check access to /dev/infiniband; a container "
                "needs --device /dev/infiniband."
            )
        return library.made(context, f"Opening {name}, which allocates a doorbell page,")


def open_devx_context(name: str) -> Any:
    """The same, for firmware commands too."""
    ffi, mlx5 = library.declarations(), library.load("mlx5")
    with listed_device(name) as device:
        if not mlx5.mlx5dv_is_supported(device):
            raise Unavailable(f"{name} is no ConnectX or BlueField, so it has no DEVX.")
        wanted = ffi.new("struct mlx5dv_context_attr*", {"flags": mlx5.MLX5DV_CONTEXT_FLAGS_DEVX})
        if not (context := mlx5.mlx5dv_open_device(device, wanted)):
            raise Unavailable(
                f"Opening {name} with DEVX failed: {os.strerror(ffi.errno)}. Upgrade Linux or the NIC's firmware."
            )
        return context


def ports_of(name: str) -> list[Port]:
    ffi, verbs = library.declarations(), library.load("verbs")
    context = open_context(name)
    try:
        device = ffi.new("struct ibv_device_attr*")
        library.check(verbs.ibv_query_device(context, device), f"Querying {name}")
        return [_port(context, name, device, number) for number in range(1, device.phys_port_cnt + 1)]
    finally:
        verbs.ibv_close_device(context)


def _port(context: Any, name: str, device: Any, number: int) -> Port:
    ffi, verbs = library.declarations(), library.load("verbs")
    port = ffi.new("struct ibv_port_attr*")
    library.check(verbs.ibv_query_port(context, number, port), f"Querying {name}:{number}")
    is_ethernet = port.link_layer == verbs.IBV_LINK_LAYER_ETHERNET
    return Port(
        device=name,
        number=number,
        is_mlx5=_is_mlx5(context),
        firmware=ffi.string(device.fw_ver).decode(errors="replace"),
        state=STATES[port.state] if 0 <= port.state < len(STATES) else STATES[0],
        is_ethernet=is_ethernet,
        needs_grh=is_ethernet or bool(port.flags & verbs.IBV_QPF_GRH_REQUIRED),
        lid=port.lid,
        mtu=128 << port.active_mtu,
        gids=tuple(_gids(context, number, min(port.gid_tbl_len, 256), is_ethernet)),  # an index has 8 bits
        pkeys=tuple(_pkey(context, number, index) for index in range(port.pkey_tbl_len)),
        has_atomics=device.atomic_cap != verbs.IBV_ATOMIC_NONE,
        max_message=port.max_msg_sz,
        max_depth=min(device.max_qp_wr, device.max_cqe // 2),
        reads_served=min(device.max_qp_rd_atom, 128),
        reads_issued=min(device.max_qp_init_rd_atom, 128),
    )


def _is_mlx5(context: Any) -> bool:
    try:
        return bool(library.load("mlx5").mlx5dv_is_supported(context.device))
    except Unavailable:
        return False


def _gids(context: Any, port: int, count: int, is_ethernet: bool) -> Iterator[Gid]:
    """In a container, the entries of other network namespaces are empty or unreadable."""
    ffi, verbs = library.declarations(), library.load("verbs")
    entry = ffi.new("struct ibv_gid_entry*")
    for index in range(count):
        if verbs._ibv_query_gid_ex(context, port, index, entry, 0, ffi.sizeof(entry[0])):
            continue
        raw = bytes(entry.gid.raw)
        if any(raw[8:]):
            roce: Link = "roce_v2" if entry.gid_type == verbs.IBV_GID_TYPE_ROCE_V2 else "roce_v1"
            yield Gid(index, ipaddress.IPv6Address(raw), roce if is_ethernet else "infiniband")


def _pkey(context: Any, port: int, index: int) -> int:
    key = library.declarations().new("uint16_t*")
    return 0 if library.load("verbs").ibv_query_pkey(context, port, index, key) else socket.ntohs(key[0])
