"""What Linux knows of an interface. Sockets answer for the calling thread's namespace, as /sys/class/net may not."""

import contextlib
import ctypes
import errno
import fcntl
import os
import socket
import struct
from dataclasses import dataclass

from gpunetio import Unavailable
from gpunetio.backend import eth
from gpunetio_eth import multicast
from gpunetio_eth.sources import Interface

SIOCGIFFLAGS, SIOCGIFMTU, SIOCGIFHWADDR, SIOCETHTOOL = 0x8913, 0x8921, 0x8927, 0x8946
ETHTOOL_GDRVINFO, ETHTOOL_GFLAGS, ETHTOOL_GCHANNELS, ETHTOOL_GET_TS_INFO = 0x03, 0x25, 0x3C, 0x41
ETH_FLAG_RXVLAN = 1 << 8
IFF_UP, IFF_RUNNING = 0x1, 0x40
ARPHRD_ETHER, ARPHRD_LOOPBACK = 1, 772
SOL_PACKET, PACKET_ADD_MEMBERSHIP = 263, 1
PACKET_MR_MULTICAST, PACKET_MR_PROMISC, PACKET_MR_UNICAST = 0, 1, 3
NAME_BYTES, ANSWER_BYTES = 16, 24  # the halves of a struct ifreq


@dataclass(frozen=True, kw_only=True)
class Facts:
    mtu: int
    mac: bytes
    up: bool  # as set by `ip link`
    running: bool  # up, and with a carrier
    type: int  # an ARPHRD_ number
    receive_queues: int
    strips_vlan: bool  # the NIC takes the outer tag off each frame
    driver: str  # Linux's, such as "veth"; empty if it does not say

    @property
    def ethernet(self) -> bool:
        """Whether frames start with Ethernet's header, as the loopback's do too."""
        return self.type in (ARPHRD_ETHER, ARPHRD_LOOPBACK)


def facts(interface: Interface) -> Facts:
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
            flags, *_ = struct.unpack_from("H", _ask(handle, interface, SIOCGIFFLAGS))
            kind, mac = struct.unpack_from("H6s", _ask(handle, interface, SIOCGIFHWADDR))
            receiving, combined = struct.unpack_from("20xI8xI", _ethtool(handle, interface, ETHTOOL_GCHANNELS))
            offloads, *_ = struct.unpack_from("4xI", _ethtool(handle, interface, ETHTOOL_GFLAGS))
            return Facts(
                mtu=struct.unpack_from("i", _ask(handle, interface, SIOCGIFMTU))[0],
                mac=mac,
                up=bool(flags & IFF_UP),
                running=bool(flags & IFF_RUNNING),
                type=kind,
                receive_queues=max(receiving + combined, 1),
                strips_vlan=bool(offloads & ETH_FLAG_RXVLAN),
                driver=_ethtool(handle, interface, ETHTOOL_GDRVINFO)[4:36].split(b"\0")[0].decode(errors="replace"),
            )
    except OSError as error:
        raise Unavailable(f"Linux does not describe {interface.name}: {error.strerror}. Check `ip link`.") from None


def open_ptp_clock(interface: Interface, undo: contextlib.ExitStack) -> int:
    """Its PTP hardware clock's id for clock_gettime, until `undo` runs."""
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
            features, index = struct.unpack_from("4xIi", _ethtool(handle, interface, ETHTOOL_GET_TS_INFO))
    except OSError:
        features, index = 0, -1
    if not features or index < 0:
        raise Unavailable(f"{interface.name} has no PTP clock. Check `ethtool -T {interface.name}`.")
    path = f"/dev/ptp{index}"
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError as error:
        raise Unavailable(
            f"{path} cannot be opened: {error.strerror}. Allow reading it; a container needs --device {path}."
        ) from None
    undo.callback(os.close, descriptor)
    return ~descriptor << 3 | 3  # Linux's FD_TO_CLOCKID


def subscribe(interface: Interface, wanted: eth.Filter, undo: contextlib.ExitStack) -> None:
    """The NIC accepts the filter's groups and MAC addresses, and switches hear of the groups, until `undo` runs."""
    for group in multicast.groups_of(wanted):
        try:
            handle = socket.socket(socket.AF_INET if group.version == 4 else socket.AF_INET6, socket.SOCK_DGRAM)
            multicast.join(undo.enter_context(handle), interface.index, group, wanted)
        except OSError as error:
            remedy = f"Check that it has IPv{group.version} enabled, and that ulimit -n allows a socket for each group"
            raise Unavailable(f"{interface.name} cannot join {group}: {error.strerror}. {remedy}.") from None
    if wanted.mac:
        try:
            handle = undo.enter_context(socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0))
            for mac in wanted.values("mac"):
                kind = PACKET_MR_MULTICAST if mac[0] & 1 else PACKET_MR_UNICAST
                handle.setsockopt(
                    SOL_PACKET, PACKET_ADD_MEMBERSHIP, struct.pack("iHH8s", interface.index, kind, 6, mac)
                )
        except OSError as error:
            raise Unavailable(
                f"{interface.name} cannot accept further MAC addresses: {error.strerror}. It takes CAP_NET_RAW."
            ) from None


def go_promiscuous(interface: Interface) -> socket.socket:
    """The NIC accepts frames for every address, until the socket closes or the process ends."""
    handle = None
    try:
        handle = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)  # protocol 0 receives nothing
        handle.setsockopt(SOL_PACKET, PACKET_ADD_MEMBERSHIP, struct.pack("iH10x", interface.index, PACKET_MR_PROMISC))
    except OSError as error:
        if handle:
            handle.close()
        raise Unavailable(
            f"{interface.name} cannot be made promiscuous: {error.strerror}. It takes root, or CAP_NET_RAW."
        ) from None
    return handle


def _ask(handle: socket.socket, interface: Interface, request: int, argument: bytes = b"") -> bytes:
    packed = struct.pack(f"{NAME_BYTES}s{ANSWER_BYTES}s", interface.name.encode(errors="surrogateescape"), argument)
    return fcntl.ioctl(handle, request, packed)[NAME_BYTES:]


def _ethtool(handle: socket.socket, interface: Interface, command: int) -> bytes:
    """The command's struct, with only zeros in it if the driver has no answer."""
    answer = ctypes.create_string_buffer(struct.pack("I", command), 256)
    try:
        _ask(handle, interface, SIOCETHTOOL, struct.pack("P", ctypes.addressof(answer)))
    except OSError as error:
        if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL, errno.EPERM):
            raise
    return answer.raw
