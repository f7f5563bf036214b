"""How frames get into and out of each kind of source, and what that kind can carry."""

import contextlib
import fcntl
import ipaddress
import itertools
import socket
import struct
import tempfile
import urllib.parse
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gpunetio
from gpunetio.eth import Device
from gpunetio_conformance.eth import captures, frames
from gpunetio_conformance.eth.frames import Frame

TRAITS = {
    "file": "a capture file",
    "live": "a live source",
    "headers": "a source that carries whole frames, which a socket does not",
    "groups": "multicast that cannot leave the host: udp://127.0.0.1, with every route on lo and one for 224.0.0.0/4",
}

_DEADLINE = 20.0  # seconds for what should take milliseconds, on a machine that may be busy

# Linux's, where Python has no name for them.
_SO_RCVBUFFORCE, _SO_TIMESTAMPNS, _SIOCGIFMTU, _ETH_P_ALL = 33, 35, 0x8921, 3
_SOL_PACKET, _PACKET_ADD_MEMBERSHIP, _PACKET_AUXDATA, _PACKET_MR_PROMISC, _TP_STATUS_VLAN_VALID = 263, 1, 8, 1, 16


@dataclass(frozen=True)
class Heard:
    content: bytes
    time: int  # a file's own, or else on CLOCK_REALTIME


class Wire(contextlib.ExitStack, ABC):
    """Closing it closes the devices that it opened."""

    traits: frozenset[str]
    longest = 60000  # of the frames that it can carry
    version = 4  # of IP, in its ordinary frames
    mac = bytes.fromhex("020000000002")
    ports: Sequence[int] = (4991, 4992, 4993)

    def __init__(self, **keywords: Any) -> None:
        super().__init__()
        self._keywords: dict[str, Any] = {"timeout": _DEADLINE} | keywords

    @property
    def live(self) -> bool:
        return "live" in self.traits

    def frame(self, number: int, nbytes: int | None = None, *, port: int = 0, **shape: Any) -> Frame:
        """A datagram for `ports[port]`. With no `shape`, `nbytes` is the length of the whole frame."""
        size = 24 + number * 7 % 113 if nbytes is None else nbytes - frames.header_bytes(self.version)
        shape = {"version": self.version} | shape
        return frames.datagram(self.mac, self.ports[port], frames.noise(number, size), **shape)

    def frames(self, count: int) -> list[Frame]:
        return [self.frame(number) for number in range(count)]

    def content(self, frame: bytes) -> bytes:
        """The part of a frame that crosses unchanged."""
        return frame

    @abstractmethod
    def open(
        self, coming: Sequence[Frame] = (), *, receives: bool = True, sends: bool = False, **keywords: Any
    ) -> Device:
        """A file must be told now what is `coming`. A live source is given it later, by `put`."""

    @abstractmethod
    def put(self, frame: Frame) -> None: ...

    @abstractmethod
    def hear(self) -> Iterator[Heard]:
        """What has been sent since the last call. On a file, this closes the device that writes it."""

    def _open(self, **keywords: Any) -> Device:
        device: Device = self.enter_context(gpunetio.open("eth", **(self._keywords | keywords)))
        return device


class Capture(Wire):
    traits = frozenset({"file", "headers", "groups"})

    def __init__(self, **keywords: Any) -> None:
        super().__init__(**keywords)
        folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="gpunetio-conformance-")))
        self._paths = (folder / f"{number}.pcap" for number in itertools.count())
        self._writers: list[tuple[Device, Path]] = []

    def open(
        self, coming: Sequence[Frame] = (), *, receives: bool = True, sends: bool = False, **keywords: Any
    ) -> Device:
        source, sink = next(self._paths), next(self._paths)
        captures.write(source, (frame.data for frame in coming))
        device = self._open(source=source, sink=sink if sends else None, **keywords)
        if sends:
            self._writers.append((device, sink))
        return device

    def put(self, frame: Frame) -> None:
        """It is in the file already."""

    def hear(self) -> Iterator[Heard]:
        while self._writers:
            device, sink = self._writers.pop(0)
            device.close()
            yield from itertools.starmap(Heard, captures.read(sink))


class _Live(Wire):
    """One socket is the far end, in both directions."""

    def _listen(self, far: socket.socket) -> None:
        self._far = self.enter_context(far)
        far.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
        far.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 23)
        with contextlib.suppress(PermissionError):
            far.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 1 << 23)

    def _messages(self) -> Iterator[tuple[bytes, int, dict[int, bytes]]]:
        """Each one's bytes, time, and ancillary data by level."""
        with contextlib.suppress(BlockingIOError):
            while True:
                data, ancillary, _, _ = self._far.recvmsg(1 << 16, 256, socket.MSG_DONTWAIT)
                extras = {level: value for level, _, value in ancillary}
                seconds, nanoseconds = struct.unpack("ll", extras[socket.SOL_SOCKET])
                yield data, seconds * 10**9 + nanoseconds, extras


class Sockets(_Live):
    def __init__(self, url: str, **keywords: Any) -> None:
        super().__init__(**keywords)
        family, self._address = _local_address(url)
        self._url = url.rstrip("/")
        self.version = 4 if family == socket.AF_INET else 6
        self._listen(socket.socket(family, socket.SOCK_DGRAM))
        self._far.bind(self._address)
        with contextlib.ExitStack() as held:
            spare = [held.enter_context(socket.socket(family, socket.SOCK_DGRAM)) for _ in self.ports]
            for one in spare:
                one.bind(self._address)
            self.ports = [one.getsockname()[1] for one in spare]
        confined = self._address[0].startswith("127.") and _groups_stay_here()
        self.traits = frozenset({"live", "groups"} if confined else {"live"})

    def content(self, frame: bytes) -> bytes:
        start = frames.header_bytes(4 if int.from_bytes(frame[12:14]) == frames.IPV4 else 6)
        return frame[start : start - 8 + int.from_bytes(frame[start - 4 : start - 2])]

    def open(
        self, coming: Sequence[Frame] = (), *, receives: bool = True, sends: bool = False, **keywords: Any
    ) -> Device:
        if sends:  # a device that does both can only reply
            return self._open(
                source=f"{self._url}:{self.ports[0] if receives else self._far.getsockname()[1]}", **keywords
            )
        return self._open(source="udp://0.0.0.0" if any(frame.group for frame in coming) else self._url, **keywords)

    def put(self, frame: Frame) -> None:
        assert not frame.group or "groups" in self.traits
        self._far.sendto(frame.payload, (frame.group or self._address[0], frame.udp_port, *self._address[2:]))

    def hear(self) -> Iterator[Heard]:
        return (Heard(data, time) for data, time, _ in self._messages())


class Cable(_Live):
    traits = frozenset({"live", "headers", "groups"})

    def __init__(self, near: str, far: str, **keywords: Any) -> None:
        super().__init__(**keywords)
        self._near = near
        try:
            self._listen(socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0))
        except PermissionError:
            raise gpunetio.Unavailable(
                f"The suite needs a packet socket on {far}. Run it as root, or with CAP_NET_RAW."
            ) from None
        self._far.bind((near, 0))
        self.mac = self._far.getsockname()[4]
        self._far.bind((far, _ETH_P_ALL))
        self._far.setsockopt(_SOL_PACKET, _PACKET_AUXDATA, 1)
        everything = struct.pack("iHH8x", socket.if_nametoindex(far), _PACKET_MR_PROMISC, 0)
        self._far.setsockopt(_SOL_PACKET, _PACKET_ADD_MEMBERSHIP, everything)
        self.longest = 14 + min(self._mtu(near), self._mtu(far))

    def open(
        self, coming: Sequence[Frame] = (), *, receives: bool = True, sends: bool = False, **keywords: Any
    ) -> Device:
        return self._open(source=self._near, **keywords)

    def put(self, frame: Frame) -> None:
        self._far.send(frame.data)

    def hear(self) -> Iterator[Heard]:
        for data, time, extras in self._messages():
            status, tag, kind = struct.unpack("I12xHH", extras[_SOL_PACKET])
            if status & _TP_STATUS_VLAN_VALID:  # Linux took the outer tag off
                data = data[:12] + struct.pack("!HH", kind, tag) + data[12:]
            if frames.SOURCE_MAC in (data[:6], data[6:12]):
                yield Heard(data, time)

    def _mtu(self, name: str) -> int:
        answer = fcntl.ioctl(self._far, _SIOCGIFMTU, struct.pack("40s", name.encode()))
        return int(struct.unpack_from("i", answer, 16)[0])


def connect(source: str | None, peer: str | None, **keywords: Any) -> Wire:
    """From the command's arguments. `keywords` go to `gpunetio.open`."""
    if source is None or source.startswith("udp://"):
        if peer:
            raise gpunetio.UsageError("--peer goes with an interface. Name one with --source, or leave --peer out.")
        return Sockets(source, **keywords) if source else Capture(**keywords)
    interfaces = [name for _, name in socket.if_nameindex()]
    if source not in interfaces:
        raise gpunetio.UsageError(
            f"--source takes udp://ADDRESS or an interface ({', '.join(interfaces)}), not {source!r}. "
            "Without it, the suite writes capture files of its own."
        )
    if peer is None or peer == source or peer not in interfaces:
        raise gpunetio.UsageError(
            f"The suite sends and listens at the other end of {source}'s cable. Name that interface with --peer: "
            f"this machine has {', '.join(interfaces)}."
        )
    return Cable(source, peer, **keywords)


def _local_address(url: str) -> tuple[socket.AddressFamily, tuple[Any, ...]]:
    with contextlib.suppress(ValueError, OSError):
        parts = urllib.parse.urlsplit(url)
        if parts.hostname and parts.port is None:
            family, _, _, _, found = socket.getaddrinfo(parts.hostname, 0, type=socket.SOCK_DGRAM)[0]
            address = ipaddress.ip_address(found[0])
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.bind(found)
                probe.connect((found[0], 9, *found[2:]))  # sends nothing, and fails for a broadcast address
            if not address.is_multicast and not address.is_unspecified:
                return family, found
    raise gpunetio.UsageError(
        f"{url} should be one address of this host with no port, as the suite picks free ones. Try udp://127.0.0.1."
    )


def _groups_stay_here() -> bool:
    """Even joining a group sends a report, on the interface that the group is routed to."""
    routes = [line.split() for line in Path("/proc/thread-self/net/route").read_text().splitlines()[1:]]
    everything_multicast = f"{socket.htonl(0xE0000000):08X}"
    return {route[0] for route in routes} == {"lo"} and any(route[1] == everything_multicast for route in routes)
