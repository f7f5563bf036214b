"""A driver's device, receiver and sender for the eth family. gpunetio/eth/backend.cuh is their device half.

A `QueueRequest` for either has a depth that is a power of two, 64 or more, and the driver's ring has exactly that.
To reset a queue, the core closes it and asks for another."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from gpunetio.backend._device import BaseDevice, BaseQueue, QueueRequest
from gpunetio.backend._eth_filter import IPV4, IPV6, VERSION_SHIFT, Filter

__all__ = [
    "FRAME_OVERHEAD",
    "IPV4",
    "IPV6",
    "VERSION_SHIFT",
    "Device",
    "Filter",
    "ReceiveCounts",
    "Receiver",
    "SendCounts",
    "Sender",
]

FRAME_OVERHEAD = 22
"""A frame may exceed its MTU by this many bytes: Ethernet's header and two VLAN tags."""


@dataclass(frozen=True, kw_only=True)
class ReceiveCounts:
    """Every matching packet is in exactly one."""

    arrived: int  #: put in the ring
    ring_full: int = 0  #: found no free slot
    nic_dropped: int = 0  #: lost before the ring, for any other reason that the driver can see
    too_long: int = 0  #: over the receiver's mtu and FRAME_OVERHEAD
    incomplete: int = 0  #: fragments in a file whose datagram is not all there


@dataclass(frozen=True, kw_only=True)
class SendCounts:
    """Frames that have left."""

    sent: int  #: all of them
    late: int = 0  #: timed frames that left more than limits["send_precision_ns"] after their time


class Receiver(BaseQueue):
    """A ring that the driver fills with matching packets."""

    mtu: int  #: as rounded up. A frame of more than this and FRAME_OVERHEAD is too long
    may_pause = True  #: False if every packet is there already, as in a file, so that no gap is silence

    @abstractmethod
    def counts(self) -> ReceiveCounts:
        """Since it was made. Kernels may be running."""


class Sender(BaseQueue):
    """A ring of frames for the driver to send."""

    clock: int  #: the address of a gpunetio_eth_clock that a host thread keeps new
    mtu: int  #: as rounded up

    @abstractmethod
    def counts(self) -> SendCounts:
        """Since it was made. Kernels may be running."""


class Device(BaseDevice):
    """Its `limits` have "max_depth", "max_mtu", and "send_precision_ns" with the capability "timed_send". Its
    `details` name the "clock". An `mtu` of None leaves the choice to the driver."""

    replays: ClassVar[bool] = False  #: each receiver gets every packet, as of a file; else filters may not overlap
    diverts: ClassVar[bool] = False  #: Linux no longer sees what a receiver takes

    def complete(self, wanted: Filter) -> Filter:
        """Adds what the source itself implies, such as a URL's port. Raises UsageError if no packet could match."""
        return wanted

    @abstractmethod
    def receiver(self, request: QueueRequest, wanted: Filter, mtu: int | None) -> Receiver:
        """`wanted` is from `complete`. Packets are taken from the moment that it returns."""

    @abstractmethod
    def sender(self, request: QueueRequest, mtu: int | None) -> Sender:
        """A new sender, for frames of up to `mtu` and FRAME_OVERHEAD bytes."""

    @abstractmethod
    def now(self) -> int:
        """In nanoseconds, on the clock of timed sends and of live packets."""
