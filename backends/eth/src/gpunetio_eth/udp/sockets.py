"""Makes the driver's sockets, and puts Linux's refusals into words."""

import contextlib
import errno
import socket
import struct
from collections.abc import Iterator
from socket import IPPROTO_IP, IPPROTO_IPV6, SOL_SOCKET
from typing import Any

from gpunetio import Unavailable
from gpunetio.backend import eth
from gpunetio_eth import multicast
from gpunetio_eth.udp.config import LARGEST_BUFFER, UdpConfig
from gpunetio_eth.udp.place import INTERFACE_SETTING, Endpoint

# Linux's numbers for the options that Python does not name.
SO_RCVBUFFORCE, SO_TIMESTAMPNS, SO_MEMINFO = 33, 35, 55
IP_PKTINFO, IP_MULTICAST_ALL, IPV6_MULTICAST_ALL = 8, 49, 29
UDP_SEGMENT, UDP_GRO = 103, 104
MEMINFO = struct.Struct("32xI")  # its ninth word counts drops

PRIVILEGED_BUFFER = 32 << 20  # where Linux sets no limit
NO_ROUTE = f"Add a route to it; for a group you may set {INTERFACE_SETTING} instead"
REMEDIES = {
    errno.EADDRINUSE: "Stop the program that has the port (`ss -ulpn` names it), or choose another",
    errno.EADDRNOTAVAIL: "A receiver needs an address of this host (`ip address` lists them), a group, or no host at "
    "all, as in udp://:4991",
    errno.EACCES: "Choose a port from 1024 up, or run it with CAP_NET_BIND_SERVICE",
    errno.ENODEV: f"No route says where to join the group: set {INTERFACE_SETTING}",
    errno.EAFNOSUPPORT: "This host has no IPv6: use an IPv4 address",
    errno.EMFILE: "Close some files, or raise ulimit -n: a receiver has a socket for each port and group",
}


def listening(endpoint: Endpoint, wanted: eth.Filter, config: UdpConfig) -> socket.socket:
    address = endpoint.address
    with _new_socket(endpoint, config, "received") as made:
        size_buffer(made, config.socket_buffer)
        made.setsockopt(SOL_SOCKET, SO_TIMESTAMPNS, 1)
        if config.coalesce:
            made.setsockopt(socket.IPPROTO_UDP, UDP_GRO, 1)
        # Otherwise it would get the groups that any other socket has joined.
        made.setsockopt(IPPROTO_IP, IP_MULTICAST_ALL, 0)
        if address.version == 6:
            made.setsockopt(IPPROTO_IPV6, IPV6_MULTICAST_ALL, 0)
            made.setsockopt(IPPROTO_IPV6, socket.IPV6_V6ONLY, not endpoint.both_versions)
        if address.is_unspecified:  # any other socket knows each datagram's destination, and is spared the cost
            made.setsockopt(
                *(IPPROTO_IP, IP_PKTINFO) if address.version == 4 else (IPPROTO_IPV6, socket.IPV6_RECVPKTINFO), 1
            )
        made.setsockopt(SOL_SOCKET, socket.SO_REUSEADDR, address.is_multicast)
        made.bind((str(address), endpoint.port, *(() if address.version == 4 else (0, endpoint.interface))))
        if address.is_multicast:
            multicast.join(made, endpoint.interface, address, wanted)
        return made


def sending(endpoint: Endpoint, config: UdpConfig) -> socket.socket:
    """It is not connected, so ICMP errors never reach it. Its buffer stays small, so that it fills and makes the
    sender wait before the interface's queue overflows, which would drop in silence."""
    with _new_socket(endpoint, config, "sent to") as made:
        made.setsockopt(SOL_SOCKET, socket.SO_BROADCAST, 1)
        return made


def size_buffer(receiving: socket.socket, wanted: int | None) -> int:
    """Returns the size that it got, in the units of net.core.rmem_max."""

    def size() -> int:
        return receiving.getsockopt(SOL_SOCKET, socket.SO_RCVBUF) // 2  # Linux doubles it for its own overhead

    receiving.setsockopt(SOL_SOCKET, socket.SO_RCVBUF, wanted or LARGEST_BUFFER)
    if size() < (wanted or PRIVILEGED_BUFFER):
        with contextlib.suppress(PermissionError):
            receiving.setsockopt(SOL_SOCKET, SO_RCVBUFFORCE, wanted or PRIVILEGED_BUFFER)
    if wanted and size() < wanted:
        raise Unavailable(
            f"socket_buffer is {wanted} bytes, and Linux allows this user {size()}. Ask for less, or raise the limit: "
            f"sysctl -w net.core.rmem_max={wanted}."
        )
    return size()


def buffer_bytes(config: UdpConfig) -> int:
    """What each receiver will get."""
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as trial:
            return size_buffer(trial, config.socket_buffer)
    except OSError as error:
        raise _refusal("No UDP socket can be made", error) from None


def drops(receiving: socket.socket) -> int:
    """Datagrams that Linux dropped at this socket, modulo 2**32."""
    return int(MEMINFO.unpack(receiving.getsockopt(SOL_SOCKET, SO_MEMINFO, MEMINFO.size))[0])


def native_fields(made: socket.socket, endpoint: Endpoint) -> dict[str, Any]:
    """Those of a gpunetio_eth_udp_socket."""
    return {
        "fd": made.fileno(),
        "ipv4": endpoint.address.version == 4 or endpoint.both_versions,
        "ipv6": endpoint.address.version == 6,
        "port": endpoint.port,
        "address": list(endpoint.address.packed),
        "zone": endpoint.interface,
    }


@contextlib.contextmanager
def _new_socket(endpoint: Endpoint, config: UdpConfig, verb: str) -> Iterator[socket.socket]:
    """Set up for sending, which a receiver's socket does for replies. It is closed only if the block fails."""
    ipv6 = endpoint.address.version == 6
    try:
        with contextlib.ExitStack() as undo:
            made = undo.enter_context(socket.socket(socket.AF_INET6 if ipv6 else socket.AF_INET, socket.SOCK_DGRAM))
            made.setsockopt(IPPROTO_IP, socket.IP_MULTICAST_IF, struct.pack("8xi", endpoint.interface))
            if ipv6:
                made.setsockopt(IPPROTO_IPV6, socket.IPV6_MULTICAST_IF, endpoint.interface)
            if config.hop_limit:
                options = [(IPPROTO_IP, socket.IP_TTL), (IPPROTO_IP, socket.IP_MULTICAST_TTL)]
                if ipv6:
                    options += [(IPPROTO_IPV6, socket.IPV6_UNICAST_HOPS), (IPPROTO_IPV6, socket.IPV6_MULTICAST_HOPS)]
                for level, option in options:
                    made.setsockopt(level, option, config.hop_limit)
            yield made
            undo.pop_all()
    except OSError as error:
        raise _refusal(f"{endpoint} cannot be {verb}", error) from None


def _refusal(what: str, error: OSError) -> Unavailable:
    remedy = REMEDIES.get(error.errno or 0, "Check the URL and [backends.eth.udp]")
    return Unavailable(f"{what}: {error.strerror}. {remedy}.")
