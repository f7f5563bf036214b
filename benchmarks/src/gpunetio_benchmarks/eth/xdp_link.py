"""What the xdp benchmarks stand on: a device at one end of a private veth pair, and native traffic at the other."""

import contextlib
import errno
import os
import socket
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy

import gpunetio
from gpunetio_benchmarks._native import ffi
from gpunetio_benchmarks.harness import Session, WrongResult
from gpunetio_eth.private_network import FAR, NEAR, ip, private_network

SOURCE = Path(__file__).with_name("xdp.cu")
NEAR_MAC, FAR_MAC = bytes.fromhex("020000000001"), bytes.fromhex("020000000002")
NEAR_ADDRESS, FAR_ADDRESS, PORT = "192.0.2.1", "192.0.2.2", 4991
PAYLOAD_OFFSET, NUMBER_BYTES = 42, 4
SOL_PACKET, PACKET_QDISC_BYPASS = 263, 20


@dataclass(frozen=True)
class Link:
    device: gpunetio.eth.Device
    kernels: gpunetio.Module
    far: socket.socket


@contextlib.contextmanager
def open_link(session: Session, mtu: int = 1500) -> Iterator[Link]:
    settings = {"eth": {"driver": "xdp", "xdp": {"queue": 0}}}
    with (
        private_network(mtu=mtu),
        gpunetio.open("eth", source=NEAR, backends=settings, **session.where) as device,
        socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as far,
    ):
        far.setsockopt(SOL_PACKET, PACKET_QDISC_BYPASS, 1)
        far.bind((FAR, 0))
        yield Link(device, gpunetio.compile(SOURCE, device), far)


def let_linux_receive() -> None:
    """Until then, the traffic is for some other host, and Linux drops it at once."""
    ip(f"link set {NEAR} address {NEAR_MAC.hex(':')}", f"address add {NEAR_ADDRESS}/24 dev {NEAR}")


class Traffic:
    """UDP frames whose payload has a number at `number_offset`. `sum` is that of its 16-bit words, less two."""

    @classmethod
    def of_size(cls, link: Link, size: int) -> "Traffic":
        return cls(link, bytes(NUMBER_BYTES) + numpy.random.default_rng().bytes(size - PAYLOAD_OFFSET - NUMBER_BYTES))

    def __init__(self, link: Link, payload: bytes, number_offset: int = 0) -> None:
        size, self.sum = (
            PAYLOAD_OFFSET + len(payload),
            int(numpy.frombuffer(payload[NUMBER_BYTES:], numpy.uint16).sum()),
        )
        addresses = socket.inet_aton(FAR_ADDRESS) + socket.inet_aton(NEAR_ADDRESS)
        header = struct.pack("!BxH4xBB", 0x45, size - 14, 64, socket.IPPROTO_UDP)
        checksum = -sum(struct.unpack("!9H", header + addresses)) % 0xFFFF
        udp = struct.pack("!4H", PORT, PORT, size - 34, 0) + payload
        frame = NEAR_MAC + FAR_MAC + b"\x08\0" + header + checksum.to_bytes(2) + addresses + udp
        self._frame = ffi.new("uint8_t[]", frame)
        fields = {
            "fd": link.far.fileno(),
            "frame": self._frame,
            "bytes": size,
            "payload_offset": PAYLOAD_OFFSET + number_offset,
        }
        self.native = ffi.new("gpunetio_xdp_traffic*", fields)


def check(result: int) -> None:
    """Of a call in csrc/xdp.cpp."""
    if result == errno.ETIMEDOUT:
        raise WrongResult("A packet's number never came back. Run `gpunetio conformance`.")
    if result < 0:
        raise gpunetio.KernelError(f"The baseline failed with CUDA error {-result}.")
    if result:
        raise OSError(result, os.strerror(result))
