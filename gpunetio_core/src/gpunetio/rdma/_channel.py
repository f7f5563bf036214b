"""gpunetio.Channel. gpunetio/channel.cuh has the protocol, and its Python calls run the same code."""

import contextlib
import math
import struct
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpunetio._core import outcomes, wire
from gpunetio._core.checks import whole_number
from gpunetio._core.handle import Handle
from gpunetio._core.kernels.calls import THREADS
from gpunetio._core.kernels.compile import compile
from gpunetio._core.kernels.module import Kernel
from gpunetio._core.outcomes import Closing, Failure
from gpunetio._errors import QueueError, UsageError, WaitTimeout, WireError
from gpunetio._native import ffi, lib
from gpunetio._runtime.executor import Stream
from gpunetio._runtime.lifetimes import CONTROL
from gpunetio.rdma._device import Device
from gpunetio.rdma._liveness import Monitor, PeerWatch
from gpunetio.rdma._queue import Queue, QuietQueue
from gpunetio.rdma._remote import Remote, RemoteSignals

KERNELS = Path(__file__).with_name("channel.cu")
LARGEST_MESSAGE = 1 << 30
DEEPEST = 1 << 16
HEADER_BYTES = 16
ARRIVED, TAKEN = 0, 1  # the counters
SENDING, RECEIVING = 0, 8  # where channels::End counts its messages
LOOK_INTERVAL = 0.05  # seconds between a wait's looks at the queue's failure

_FAULTS = {
    1: "A kernel's message of {0} bytes was not sent: the channel takes up to {1}. Split it, or raise max_message.",
    2: "A kernel's message of {0} bytes was not sent: its buffer has only {1}.",
    3: "A kernel's buffer of {1} bytes is too small for the next message, which has {0} and is still in the channel.",
    4: "The peer wrote a length of {0} bytes to a channel that takes up to {1}. Make a new channel.",
}


class MessageQueue(Queue):
    """One end leaves first, and that is no failure of the other until a call needs it."""

    def _raise_kept(self) -> None:
        if self._failure and (self._failure.is_collected or self._failure.listed_in):
            super()._raise_kept()


class Channel(Closing, Handle):
    """One end of a pipe for whole messages. Python and kernels, which take it as `Channel`, may both use it."""

    _kernel_type = "@Channel"
    _stamp_at = 8
    device: Device
    max_message: int
    """The longest message, in bytes."""
    depth: int
    """How many may be unread before a sender waits."""

    def __init__(self, dev: Device, *, max_message: int = 65536, depth: int = 16, backend: str | None = None) -> None:
        """Messages have up to `max_message` bytes, and a sender waits while `depth` of them are unread. Both ends must
        agree on these. `backend` picks one from `also=`."""
        if not isinstance(dev, Device):
            raise TypeError(f'A channel needs a device from gpunetio.open("rdma"), not {dev!r:.60}.')
        self.device = dev
        self.max_message, self.depth = whole_number(max_message, "max_message"), whole_number(depth, "depth")
        if not (1 <= self.max_message <= LARGEST_MESSAGE and 1 <= self.depth <= DEEPEST):
            raise UsageError(
                f"max_message must be 1 to 2**30 and depth 1 to {DEEPEST}, not {self.max_message} and {self.depth}."
            )
        self._slot_bytes = HEADER_BYTES + self.max_message + -self.max_message % HEADER_BYTES
        self._kernels = compile(KERNELS, dev)  # now, since no module loads beside a kernel that waits
        self._monitor = Monitor.of(dev)
        self._peer: PeerWatch | None = None
        self._lock = threading.Lock()  # over the staging buffer
        self._handle, self._kept = b"", list[object]()
        self._closed = False
        self._serial, self._unstamped = outcomes.enrol(self), dev._results.take()
        self._stream: Stream | None = dev.stream()
        self._stream._follows_caller = False  # the kernel that awaits a message may be on the caller's stream
        with CONTROL, contextlib.ExitStack() as undo:
            self._slots = undo.enter_context(dev.alloc(self.depth * self._slot_bytes))
            self._staging = undo.enter_context(dev.alloc(self.max_message, memory="host", access="none"))
            self._counters = undo.enter_context(contextlib.closing(dev.signals(2)))
            self._messages = MessageQueue._make(dev, backend or dev.info.backend)
            undo.callback(self._messages._shut)
            self._receipts = QuietQueue._make(dev, self._messages.backend)
            undo.callback(self._receipts._shut)
            self._undo = undo.pop_all()
            dev._watchers[self] = None  # which also keeps it alive, as its peer needs

    def __repr__(self) -> str:
        return f"<gpunetio.Channel, {self.depth} messages of {self.max_message} bytes{', closed' * self._closed}>"

    @property
    def closed(self) -> bool:
        """Whether it or its device was closed."""
        return self._closed

    @property
    def alive(self) -> bool:
        """Whether it is connected and open, and has not lost its peer. Messages that had arrived outlast the peer."""
        return bool(self._handle) and not self._closed and not self._messages._look()

    @property
    def address(self) -> bytes:
        """For the other end's `connect`."""
        self._check_open()
        address = wire.ChannelAddress(
            gpunetio="channel",
            version=wire.VERSION,
            max_message=self.max_message,
            depth=self.depth,
            messages=self._messages.address.decode(),
            receipts=self._receipts.address.decode(),
            slots=self._slots.descriptor.decode(),
            counters=self._counters.descriptor.decode(),
            heartbeat=self._monitor.heartbeat.buffer.descriptor.decode(),
        )
        return wire.encode(address)

    @property
    def handle(self) -> bytes:
        """The kernel's argument, for launchers of your own. Its layout is private."""
        self._check_open()
        if not self._handle:
            raise UsageError("The channel is not connected. Call connect() with the other end's address first.")
        return self._handle

    def connect(self, address: bytes) -> None:
        """Both ends connect, in either order, and only once."""
        peer = wire.decode(address, wire.ChannelAddress)
        if (peer.max_message, peer.depth) != (self.max_message, self.depth):
            raise WireError(
                f"The ends disagree: this one has max_message={self.max_message} and depth={self.depth}, and the other "
                f"max_message={peer.max_message} and depth={peer.depth}. Make them alike."
            )
        with CONTROL:
            self._check_open()
            if self._handle:
                raise UsageError("The channel is already connected. Make another for each peer.")
            heartbeat, *far = [
                self.device.attach(each.encode()) for each in (peer.heartbeat, peer.slots, peer.counters)
            ]
            shapes = [(Remote, 8), (Remote, self._slots.nbytes), (RemoteSignals, 16)]
            if [(type(remote), remote.nbytes) for remote in (heartbeat, *far)] != shapes:
                raise WireError("The address is damaged: its memory does not match its sizes. Send .address unchanged.")
            executor = self.device._executor
            parts = [self._messages, self._receipts, self._slots, self._counters, *far]
            failing = self._serial, executor.outcomes.address, self._unstamped
            sizes = struct.pack("8Q", 0, 0, self.max_message, self._slot_bytes, self.depth, *failing)
            state = sizes + b"".join(part.handle for part in parts)
            self._state = executor.allocate(len(state), executor.own_memory)
            self._state.write(state)
            self._messages.connect(peer.messages.encode())
            try:
                self._receipts.connect(peer.receipts.encode())
            except BaseException:
                self._messages.reset()
                raise
            self._kept = [self._state, self._unstamped, *(part._resources() for part in parts)]
            self._handle = struct.pack("2Q", self._state.address, 0)
            if heartbeat._mapped or "get" in self._receipts._port.candidate.capabilities:
                self._peer = PeerWatch(self._monitor, heartbeat, None if heartbeat._mapped else self._receipts)
                self._monitor.watch(self._watch)

    def send(self, message: Any, *, timeout: float | None = None) -> None:
        """Takes bytes, or anything with the buffer protocol, and returns once the other end has it to read.

        `timeout` bounds the wait for a free slot. If it expires, nothing was sent and the channel goes on."""
        data = memoryview(message).tobytes()
        if len(data) > self.max_message:
            raise UsageError(
                f"A message of {len(data)} bytes is over the channel's limit of {self.max_message}. Split it, or raise "
                "max_message at both ends."
            )
        deadline = self._begin(timeout)
        while self._await(SENDING, TAKEN, self.depth, deadline):
            with self._lock:
                self._staging._memory.write(data)
                if self._run(self._kernels.send_now, len(data)) is not None:
                    return
            if not deadline.left():
                break
        raise WaitTimeout(
            f"The channel had no free slot in {deadline.seconds:g} s, so nothing was sent. Check that the other end "
            "receives."
        )

    def recv(self, *, timeout: float | None = None) -> bytes:
        """The next message. If `timeout` expires, the channel goes on."""
        deadline = self._begin(timeout)
        while self._await(RECEIVING, ARRIVED, 0, deadline):
            with self._lock:
                if (nbytes := self._run(self._kernels.receive_now)) is not None:
                    return self._staging._memory.read(0, nbytes).tobytes()
            if not deadline.left():
                break
        raise WaitTimeout(f"No message came in {deadline.seconds:g} s. Check that the other end is alive, and sends.")

    def close(self) -> None:
        """Ends this end's waits, and raises a failure that nobody collected. The other end can still read what was
        sent."""
        self._shut()
        self._raise_uncollected(self._messages, every=True)

    def _shut(self) -> None:
        with CONTROL:
            if self._closed:
                return
            self._look()
            self._closed = True
            self.device._watchers.pop(self, None)
            self.device._forget_arguments([self])
            self._monitor.forget(self._watch)
            self._kept, self._stream, self._peer = [], None, None
        self._undo.close()

    def _raise_uncollected(self, queue: Queue | None = None, *, every: bool = False) -> None:
        self._look()
        if error := self.device._take_failure(lambda failure: failure.source in (self, queue or self), every=every):
            raise error

    def _begin(self, timeout: float | None) -> "_Deadline":
        """A failed queue is raised later, once what had arrived has been read."""
        self._raise_uncollected()
        return _Deadline(self.device._timeout(timeout), self._messages._report if timeout is None else None)

    def _await(self, turns: int, counter: int, ahead: int, deadline: "_Deadline") -> bool:
        """Whether the next message could take its turn in time. Waiting here leaves the GPU free."""
        while self.handle:
            needed = int.from_bytes(self._state.read(turns, 8).tobytes(), "little") // 2 + 1 - ahead
            failure = self._messages._look()  # first: what had arrived by then can still be read
            left = 0 if failure else deadline.left()
            with contextlib.suppress(WaitTimeout):
                self._counters.wait(counter, needed, timeout=min(left, LOOK_INTERVAL))
                return True
            if failure:
                raise failure.collect()
            if not left:
                break
        return False

    def _run(self, kernel: Kernel, *arguments: int) -> int | None:
        """The length that it leaves, or None if another thread took the turn."""
        result = self.device._results.take()
        kernel(1, THREADS[self.device.info.executor], (self, self._staging, *arguments, result), self._stream).wait()
        return None if result.first() else int(result.words[1])

    def _watch(self, now: float) -> float:
        """The monitor's look. A failed queue ends every wait, in kernels too."""
        peer = self._peer
        is_lost = peer and peer.why_lost(now)
        with CONTROL:
            if is_lost and not self._closed:
                self._messages._fail(lib.GPUNETIO_CAUSE_PEER_SILENT)
                self.device._note_failed(self._messages)
            if not self.alive:
                self._monitor.forget(self._watch)
        return math.inf

    def _look(self) -> None:
        outcomes.drain_outcome(ffi.cast("gpunetio_outcome*", self._unstamped.words))

    def _failure_for(self, code: int, details: Sequence[int]) -> Failure:
        if not code:
            return self._messages._failure_for(code, details)
        words = _FAULTS.get(code, "A stray store overwrote the channel's report.").format(*details)
        self.device._uncollected.add(failure := Failure(self, lambda: QueueError(words)))
        return failure

    def _check_open(self) -> None:
        if self._closed or self.device.closed:
            raise UsageError("The channel or its device is closed. Make a new one.")

    def _queues(self) -> Sequence[Queue]:
        return self._messages, self._receipts

    def _resources(self) -> object:
        return self._kept


class _Deadline:
    """With a queue's report, it starts again whenever bytes from the peer land."""

    def __init__(self, seconds: float, report: Any) -> None:
        self.seconds, self._report = seconds, report
        self._incoming, self._end = report and report.incoming, time.monotonic() + seconds

    def left(self) -> float:
        if self._report and self._report.incoming != self._incoming:
            self._incoming, self._end = self._report.incoming, time.monotonic() + self.seconds
        return max(self._end - time.monotonic(), 0)
