"""tx.send_array(): an array as a stream of datagrams."""

import math
import numbers
import threading
from collections import deque
from typing import Any, cast

import numpy

from gpunetio._core.buffer import Buffer
from gpunetio._core.kernels.calls import CallingDevice
from gpunetio._core.kernels.launch import Launch
from gpunetio._errors import Unavailable, UsageError
from gpunetio._runtime import arrays
from gpunetio._runtime._launch import CAPTURED
from gpunetio._runtime.executor import Stream
from gpunetio._runtime.waiting import SLICE, Vigil
from gpunetio.eth._flow import Flow
from gpunetio.eth._intake import THREADS
from gpunetio.eth._limits import check_count
from gpunetio.eth._queue import Queue

FRAMES = 2 * 128  # in the stage, as calls.cu has it
IP_HEADER_BYTES = {4: 20, 6: 40}
UDP_HEADER_BYTES, LONGEST_DATAGRAM = 8, 65507
SLOT_ALIGNMENT = 128
COPIED_BYTES = 64 << 20  # of host arrays that wait their turn


class ArraySender:
    """One sender's calls share a stage, and so run one after another."""

    def __init__(self, tx: Queue[Any]) -> None:
        self._tx, self._device = tx, cast("CallingDevice", tx.device)
        self._stage: Buffer | None = None
        self._next_time = self._device.alloc(1, "uint64", memory="host")
        self._last: Launch | None = None
        self._copies: deque[tuple[Launch, int]] = deque()  # each launch that holds some, and their size
        self._copied_bytes = 0
        self._lock = threading.Lock()

    def send(
        self, flow: Flow, array: Any, payload_bytes: int, headers: Any, rate: float | None, stream: object
    ) -> Launch:
        tx, device, executor = self._tx, self._device, self._device._executor
        if not isinstance(flow, Flow) or not flow._ip_version:
            raise UsageError('flow must have addresses, as gpunetio.eth.Flow("10.0.0.1:5000", "239.1.2.3:4991").')
        payload_bytes = check_count("payload_bytes", payload_bytes, 1, LONGEST_DATAGRAM)
        given = array, headers
        array, _, nbytes = self._reachable("array", array, stream)
        packets = -(-nbytes // payload_bytes)
        headers, header_bytes, stride = self._headers(headers, packets, stream)
        ip_bytes = IP_HEADER_BYTES[flow._ip_version] + UDP_HEADER_BYTES
        self._check_size(ip_bytes, header_bytes + min(payload_bytes, nbytes))
        link_bytes = 14 + 4 * (flow._vlan >= 0) + ip_bytes
        lead, ns_per_byte = -(link_bytes + header_bytes) % 16, self._pace(rate)  # so that the array's bytes align
        slot_bytes = -(-(lead + link_bytes + header_bytes + payload_bytes) // SLOT_ALIGNMENT) * SLOT_ALIGNMENT

        device._raise_failure_of(tx)
        tx._check_working()
        kernel = device._call("send_array")
        with self._lock:
            if self._stage is None or self._stage.nbytes < FRAMES * slot_bytes:
                self._stage = device.alloc(FRAMES * slot_bytes, access="none")
            if self._last and not executor.is_capturing(stream):
                for handle in executor.each_caller_stream() if stream is None else [executor.handle_of(stream)]:
                    self._last._join(handle)
            source = array, nbytes, payload_bytes, headers, header_bytes, stride
            arguments = tx, flow, *source, ns_per_byte, self._stage, lead, link_bytes, self._next_time
            self._last = kernel(1, THREADS[executor.name], arguments, stream)
            launch = self._last
            copied = sum(now.nbytes for now, before in zip((array, headers), given, strict=True) if now is not before)
            if copied and launch._state != CAPTURED:
                self._copies.append((launch, copied))
                self._copied_bytes += copied
        self._limit_copies()
        return launch

    def is_running(self) -> bool:
        return self._last is not None and self._last._state != CAPTURED and not self._last.done()

    def _limit_copies(self) -> None:
        """Holds back a loop that outruns the sender. It may always be one array ahead, which keeps the pace."""
        vigil = Vigil()
        while True:
            with self._lock:
                while self._copies and self._copies[0][0].done():
                    self._copied_bytes -= self._copies.popleft()[1]
                if len(self._copies) <= 2 or self._copied_bytes <= COPIED_BYTES:
                    return
                oldest = self._copies[0][0]
            oldest._ends_within(SLICE)
            vigil.look()

    def _reachable(self, name: str, given: Any, stream: object) -> tuple[Any, tuple[int, ...], int]:
        """With its shape and size. A plain host array is copied, so the caller may reuse it at once."""
        executor = self._device._executor
        if is_bytes := isinstance(given, bytes | bytearray | memoryview):
            given = numpy.frombuffer(bytes(given), "uint8")
        if isinstance(given, Buffer):
            return given, given.shape, given.nbytes
        if not arrays.is_array(given):
            raise TypeError(f"{name} must be an array, a buffer or bytes, not {type(given).__name__}.")
        view = arrays.inspect(given, executor.stream_of)
        if view.gpu is not None:
            return given, view.shape, view.nbytes
        if executor.gpu is None and not is_bytes:  # there, an earlier kernel may be writing it
            executor.await_caller(self._device.timeout, also=stream if isinstance(stream, Stream) else None)
        copy = self._device.alloc(view.nbytes, memory="host", access="none")
        executor.fetch(view, copy._host_bytes())
        return copy, view.shape, view.nbytes

    def _headers(self, given: Any, packets: int, stream: object) -> tuple[Any, int, int]:
        """With the size of one, and the distance between two."""
        if given is None:
            return None, 0, 0
        headers, shape, nbytes = self._reachable("headers", given, stream)
        if isinstance(given, bytes | bytearray | memoryview):
            return headers, nbytes, 0
        if not shape or shape[0] != packets:
            raise UsageError(
                f"headers has the shape {shape}, and the array makes {packets:,} packets. Give a row for each packet, "
                "or bytes that go before every one."
            )
        return headers, nbytes // max(packets, 1), nbytes // max(packets, 1)

    def _check_size(self, ip_bytes: int, udp_bytes: int) -> None:
        if udp_bytes > (most := min(self._tx.mtu - ip_bytes, LONGEST_DATAGRAM)):
            raise UsageError(
                f"A header and payload of {udp_bytes:,} bytes do not fit {self._tx._name}, whose mtu of "
                f"{self._tx.mtu:,} leaves {most:,}. Lower payload_bytes, or raise the mtu."
            )

    def _pace(self, rate: float | None) -> float:
        if rate is None:
            return 0.0
        if not isinstance(rate, numbers.Real) or not 1 <= float(rate) < math.inf:
            raise UsageError(f"rate must be 1 or more bytes a second, or None for no pacing, not {rate!r}.")
        port = self._tx._port
        if "timed_send" not in port.candidate.capabilities and not port.driver.replays:
            raise Unavailable(f"{port.candidate.label} cannot keep time. Open with require=['timed_send'].")
        return 1e9 / float(rate)
