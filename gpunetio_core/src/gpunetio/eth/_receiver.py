from collections.abc import Iterator
from dataclasses import dataclass

from gpunetio._core.device_state import DeviceState
from gpunetio._core.handle import pack
from gpunetio._native import lib
from gpunetio.backend import QueueRequest, eth
from gpunetio.eth._batches import Batch, Batches
from gpunetio.eth._queue import TAKEN, Queue


@dataclass(frozen=True, kw_only=True)
class ReceiverStats:
    """Every packet that matched is in exactly one."""

    received: int  #: taken by a kernel
    waiting: int  #: in the ring, for the next kernel that asks
    ring_full: int  #: found no free slot; a file never drops
    nic_dropped: int  #: lost before the ring, where the driver can see it
    too_long: int  #: over the receiver's `mtu` + 22 bytes
    incomplete: int = 0  #: fragments in a file whose datagram is not all there


class Receiver(Queue[ReceiverStats]):
    """From `dev.receiver`. Kernels take it as `eth::Receiver`. `reset()` drops what is waiting and zeroes the
    counts; a file starts again."""

    _kernel_type = "@eth::Receiver"
    _word = "Receiver"
    _after_deadline = "No packet came: check the sender and the filter. To outlast silence, give the loop a Timeout"
    _driver: eth.Receiver

    def __init__(self, device: DeviceState, wanted: eth.Filter, mtu: int | None, depth: int, first_index: int) -> None:
        self.filter = wanted
        super().__init__(device, mtu, depth, first_index)

    def _count(self) -> ReceiverStats:
        received = self._read_word(TAKEN) - self._first
        counts = self._driver.counts()  # after `received`, which therefore cannot be ahead of it
        return ReceiverStats(
            received=received,
            waiting=counts.arrived - received,
            ring_full=counts.ring_full,
            nic_dropped=counts.nic_dropped,
            too_long=counts.too_long,
            incomplete=counts.incomplete,
        )

    def batches(self, packets: int = 4096, linger: float | None = 0.01) -> Iterator[Batch]:
        """Gives up to `packets` at a time, until the source ends or `stop()`. It outlasts any silence.

        A batch comes out when it is full, or `linger` seconds after its first packet. No kernel of yours may read the
        receiver while this does."""
        return Batches(self, packets, linger)

    def stop(self) -> None:
        """Ends the source as a file ends, with no error: kernels take what is waiting, and then their loops end
        with `Status::closed`. It lasts until `reset()`. Any thread or signal handler may call it."""
        self._report.stopping = 1

    def _make(self, request: QueueRequest) -> eth.Receiver:
        driver: eth.Receiver = self._port.driver.receiver(request, self.filter, self._wanted_mtu)
        self.mtu = driver.mtu
        return driver

    def _core_state(self) -> bytes:
        return pack("gpunetio_eth_inbox", arrived=self._first << lib.GPUNETIO_ETH_ARRIVED_SHIFT)
