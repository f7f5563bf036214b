"""Receivers and senders: the core's counters, in front of a driver's ring."""

import contextlib
import functools
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from gpunetio._core import queue
from gpunetio._core.device_state import DeviceState
from gpunetio._core.handle import pack
from gpunetio._core.kernels.launch import Launch
from gpunetio._core.outcomes import Failure
from gpunetio._errors import Error, QueueError, UsageError
from gpunetio._native import ffi, lib
from gpunetio._runtime.activity import ACTIVITY
from gpunetio._runtime.lifetimes import CONTROL
from gpunetio._runtime.waiting import wait_for
from gpunetio.backend import BaseQueue, Memory, QueueRequest, Ring, eth
from gpunetio.eth._batches import Batch, Batches
from gpunetio.eth._flow import Flow
from gpunetio.eth._intake import Intake
from gpunetio.eth._sending import ArraySender

TAKEN = lib.GPUNETIO_ETH_RING_OFFSET + ffi.offsetof("gpunetio_ring", "reserved")
SKIPPED = ffi.offsetof("gpunetio_eth_outbox", "skipped")
# As a sender closes, its frames have this long to leave, unless none does for the shorter time.
LONGEST_DRAIN, STILL_SECONDS = 2.0, 0.25
LAST_LAUNCH_SECONDS = 0.05


@dataclass(frozen=True, kw_only=True)
class ReceiverStats:
    """Every packet that matched is in exactly one."""

    received: int  #: taken by a kernel
    waiting: int  #: in the ring, for the next kernel that asks
    ring_full: int  #: found no free slot; a file never drops
    nic_dropped: int  #: lost before the ring, where the driver can see it
    too_long: int  #: over the receiver's `mtu` + 22 bytes
    incomplete: int = 0  #: fragments in a file whose datagram is not all there


@dataclass(frozen=True, kw_only=True)
class SenderStats:
    """Frames that have left."""

    sent: int  #: all of them
    late: int  #: of those: timed ones that left more than info.limits["send_precision_ns"] after their time


Stats = TypeVar("Stats")


class _Queue(queue.Queue, Generic[Stats]):
    """A reset closes the driver's queue and makes another, so drivers need no way back to their first state."""

    mtu: int
    """As the driver has rounded it."""
    _live = False
    _last_stats: Stats | None = None

    def __init__(self, device: DeviceState, mtu: int | None, depth: int, first_index: int) -> None:
        self._wanted_mtu = mtu
        self._first = first_index
        self._drivers_memory: list[Memory] = []
        super().__init__(device, device._ports[0], depth, first_index)

    def stats(self) -> Stats:
        """Since it was made or reset. Kernels may be running. Once it is closed, these are its last counts."""
        with CONTROL:
            if self._last_stats:
                return self._last_stats
            if not self._live:
                raise UsageError(f"The last reset() of {self._name} failed. Reset it again, or make a new one.")
            return self._count()

    def _read_word(self, offset: int) -> int:
        """Of the core's state."""
        return int(self._state.read(lib.GPUNETIO_STATE_BYTES + offset, 8).view("uint64")[0])

    def _shut(self) -> None:
        with CONTROL, contextlib.ExitStack() as steps:
            steps.callback(super()._shut)
            if self._live and not self._closed:
                self._last_stats = self._count()

    @abstractmethod
    def _count(self) -> Stats: ...

    @abstractmethod
    def _make(self, request: QueueRequest) -> BaseQueue: ...

    @abstractmethod
    def _core_state(self) -> bytes: ...

    def _start(self, request: QueueRequest, undo: contextlib.ExitStack) -> None:
        self._ring = Ring(request)
        self.depth = self._ring.depth
        self._request = replace(request, depth=self.depth, memory=[])
        undo.callback(self._close_driver)
        self._open_driver()

    def _restart(self) -> None:
        self._close_driver()
        self._ring.reset()
        self._open_driver()

    def _open_driver(self) -> None:
        request = replace(self._request, memory=[])
        self._driver, self._live = self._make(request), True
        self._memory[:] = [memory for memory in self._memory if memory not in self._drivers_memory] + request.memory
        self._drivers_memory = list(request.memory)

    def _close_driver(self) -> None:
        if self._live:
            self._live = False
            self._driver.close()

    def _family_state(self) -> bytes:
        core = self._core_state().ljust(lib.GPUNETIO_ETH_RING_OFFSET, b"\0") + self._ring.state()
        return core.ljust(lib.GPUNETIO_ETH_STATE_BYTES, b"\0") + self._driver.state()


class Receiver(_Queue[ReceiverStats]):
    """From `dev.receiver`. Kernels take it as `eth::Receiver`. `reset()` drops what is waiting and zeroes the
    counts; a file starts again."""

    _kernel_type = "@eth::Receiver"
    _word = "Receiver"
    _after_deadline = "No packet came: check the sender and the filter. To outlast silence, give the loop a Timeout"
    _driver: eth.Receiver

    def __init__(self, device: DeviceState, wanted: eth.Filter, mtu: int | None, depth: int, first_index: int) -> None:
        self.filter = wanted
        self._intake: Callable[[], Intake | None] = lambda: None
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


class Sender(_Queue[SenderStats]):
    """From `dev.sender`. Kernels take it as `eth::Sender`. `close()` sends the frames that are due, and raises if
    any are left. `reset()` drops them."""

    _kernel_type = "@eth::Sender"
    _word = "Sender"
    _after_deadline = "Check that the link is up, and that no turn was left out"
    _driver: eth.Sender
    _is_settled = False

    def send_array(
        self,
        flow: Flow,
        array: Any,
        payload_bytes: int = 8192,
        headers: Any = None,
        rate: float | None = None,
        stream: object = None,
    ) -> Launch:
        """Sends a contiguous array's bytes as datagrams of `payload_bytes`, of which the last may be shorter.

        `headers` go before the payloads: an array with a row for each packet, or bytes for all. `rate` is in bytes of
        the array a second, and holds across calls that follow each other. The launch ends once every frame has left."""
        self._check_open()
        return self._arrays.send(flow, array, payload_bytes, headers, rate, stream)

    @functools.cached_property
    def _arrays(self) -> ArraySender:
        return ArraySender(self)

    def _settle(self) -> None:
        """A kernel of the caller's that goes on running is aborted instead, which its launch reports."""
        with contextlib.suppress(Error):  # CUDA may have failed, which a launch reports too
            if self._is_settled or self._closed or self.device.closed or not self._live or self._look():
                return
            self._is_settled = True
            if not wait_for(ACTIVITY.using(self), LAST_LAUNCH_SECONDS) and not self._is_sending_an_array():
                return
            sent, start = self.stats().sent, time.monotonic()
            moved_at = start
            while self._unsent() and (now := time.monotonic()) < min(start + LONGEST_DRAIN, moved_at + STILL_SECONDS):
                time.sleep(0.001)
                before, sent = sent, self.stats().sent
                moved_at = now if sent != before else moved_at
            if (unsent := self._unsent()) and not self._look():
                error = QueueError(
                    f"{self._name} was closed with {unsent}, or call reset() to drop them.", "error", self
                )
                self._keep(Failure(self, lambda: error))

    def _is_sending_an_array(self) -> bool:
        return "_arrays" in vars(self) and self._arrays.is_running()

    def _unsent(self) -> str:
        """In words, with the remedy."""
        if self._is_sending_an_array():
            return "frames of an array unsent. Wait for send_array's launch"
        posted = self._read_word(TAKEN) - self._first - self._read_word(SKIPPED)
        left = posted - self.stats().sent
        return f"{left:,} of its {posted:,} frames unsent. End the kernel with flush()" if left > 0 else ""

    def _count(self) -> SenderStats:
        counts = self._driver.counts()
        return SenderStats(sent=counts.sent, late=counts.late)

    def _make(self, request: QueueRequest) -> eth.Sender:
        driver: eth.Sender = self._port.driver.sender(request, self._wanted_mtu)
        self.mtu = driver.mtu
        return driver

    def _core_state(self) -> bytes:
        return pack("gpunetio_eth_timer", clock=self._driver.clock)

    def _header_fields(self) -> dict[str, int]:
        return {"max_send_bytes": self.mtu + eth.FRAME_OVERHEAD}
