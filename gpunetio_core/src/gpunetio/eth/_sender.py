import contextlib
import functools
import time
from dataclasses import dataclass
from typing import Any

from gpunetio._core.handle import pack
from gpunetio._core.kernels.launch import Launch
from gpunetio._core.outcomes import Failure
from gpunetio._errors import Error, QueueError
from gpunetio._native import ffi
from gpunetio._runtime.activity import ACTIVITY
from gpunetio._runtime.waiting import wait_for
from gpunetio.backend import QueueRequest, eth
from gpunetio.eth._flow import Flow
from gpunetio.eth._queue import TAKEN, Queue
from gpunetio.eth._sending import ArraySender

SKIPPED = ffi.offsetof("gpunetio_eth_outbox", "skipped")
# As a sender closes, its frames have this long to leave, unless none does for the shorter time.
LONGEST_DRAIN, STILL_SECONDS = 2.0, 0.25
LAST_LAUNCH_SECONDS = 0.05


@dataclass(frozen=True, kw_only=True)
class SenderStats:
    """Frames that have left."""

    sent: int  #: all of them
    late: int  #: of those: timed ones that left more than info.limits["send_precision_ns"] after their time


class Sender(Queue[SenderStats]):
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
