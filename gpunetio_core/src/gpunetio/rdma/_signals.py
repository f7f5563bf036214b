"""Counters that peers raise, to say that their earlier puts have landed."""

import contextlib
import time
from typing import Any, overload

import numpy
from numpy.typing import NDArray

from gpunetio._core.buffer import Buffer
from gpunetio._core.checks import whole_number
from gpunetio._core.device_state import DeviceState
from gpunetio._core.handle import Handle, pack
from gpunetio._core.kernels.calls import CallingDevice, check_word
from gpunetio._core.kernels.launch import Launch
from gpunetio._core.recorder import Record
from gpunetio._core.registration import Lease, Registration
from gpunetio._core.waits import Wait
from gpunetio._errors import Error, QueueError, UsageError, WaitTimeout
from gpunetio._native import ffi, lib
from gpunetio._runtime.activity import ACTIVITY
from gpunetio._runtime.executor import Memory
from gpunetio._runtime.lifetimes import CONTROL
from gpunetio._runtime.waiting import SLICE, Vigil, stop
from gpunetio.rdma._holds import Arrivals, Holds
from gpunetio.rdma._remote import WORD


class SignalWords(Buffer):
    """A buffer whose words peers raise as signals, for the core's own protocols."""

    def __init__(self, device: DeviceState, memory: Memory, *arguments: Any) -> None:
        memory.holds_signals = True
        super().__init__(device, memory, *arguments)


class Signals(Handle):
    """From `dev.signals`. 64-bit counters that start at 0 and only rise. Kernels take them as `Signal`."""

    _kernel_type = "@Signal"
    device: CallingDevice

    def __init__(self, device: CallingDevice, words: Memory, parts: int = 1) -> None:
        """`words` holds each part in turn, and a counter is the sum of its parts. A NIC's adds and a GPU's can lose
        each other in one word, so each kind gets a part of its own."""
        if parts < 1 or words.nbytes % (parts * WORD):
            raise UsageError(f"{words.nbytes} bytes are not {parts} equal parts of whole words. Allocate a multiple.")
        executor = device._executor
        self.device = device
        self._count = count = words.nbytes // (parts * WORD)
        self._parts = parts
        self._mirrors = None
        self._awaited: Memory | None = None
        if words.kind == "host":
            self._mirrors = executor.allocate(count * ffi.sizeof("gpunetio_mirror"), executor.own_memory)
        self._lease = Lease()
        words.holds_signals = True
        self._registration = Registration(device, words, "write", "signals", self._lease)
        self._registration.handles.add(self)
        mirrors = self._mirrors.address if self._mirrors else 0
        identity = self._registration.short_identity
        device._signals[identity] = self
        self._handle = pack(
            "gpunetio_signal",
            words=words.address,
            mirrors=mirrors,
            count=count,
            parts=parts,
            identity=identity,
            device=device._id,
        )

    def __len__(self) -> int:
        return self._count

    def __repr__(self) -> str:
        return f"<gpunetio.Signals, {self._count}{', closed' if self._registration.closed else ''}>"

    @property
    def handle(self) -> bytes:
        """The kernel's argument, for launchers of your own. Its layout is private."""
        self._resources()
        return self._handle

    @property
    def descriptor(self) -> bytes:
        """For a peer's `dev.attach`."""
        return self._registration.descriptor()

    def read(self) -> NDArray[numpy.uint64]:
        """Every counter, after the work on the caller's stream. The puts before each value read have landed."""
        words = self._registration.memory
        self.device._await_caller(reading=True)
        values = self._values_in(words)
        if checker := self.device._checker:
            for index in numpy.flatnonzero(values).tolist():
                checker.saw_signal(words.address + index * WORD, int(values[index]))
        return values

    @overload
    def wait(self, index: int, at_least: int, *, timeout: float | None = None) -> int: ...

    @overload
    def wait(
        self, index: int, at_least: int | None = None, *, timeout: float | None = None, stream: object
    ) -> Launch: ...

    def wait(
        self, index: int, at_least: int | None = None, *, timeout: float | None = None, stream: object = None
    ) -> int | Launch:
        """Blocks the calling thread until counter `index` has reached `at_least`, and returns its value. Ctrl-C aborts
        the device's running kernels, as it does in a launch's `wait`. With no `timeout`, it gives up once the
        configured deadline has passed without the counter rising or all peers sending.

        With a `stream`, it holds that instead, and returns a launch at once. With no `at_least` it then waits for one
        more than the last such wait on this counter, so that each replay of a graph waits anew.
        """
        if not 0 <= (index := index if type(index) is int else whole_number(index, "index")) < self._count:
            raise UsageError(f"There is no signal {index}: these are 0 to {self._count - 1}.")
        if stream is not None:
            holds: Holds = self.device._holds or Holds.of(self.device)
            if at_least is None:
                return holds.start(self, index, 0, (self._awaited or self._awaited_counts()).address, timeout, stream)
            return holds.start(self, index, check_word(at_least, "at_least"), 0, timeout, stream)
        if at_least is None:
            raise TypeError("wait() needs at_least, unless it is given a stream.")
        at_least = whole_number(at_least, "at_least")
        try:
            return self._poll(index, at_least, timeout)
        except KeyboardInterrupt:
            if (running := ACTIVITY.using(self.device)) or ACTIVITY.in_graph(self.device):
                self.device.abort()
                stop(running)
            raise

    def close(self) -> None:
        """Peers lose access at once. Dropping the last reference closes them too."""
        self._registration.close()
        self.device._executor.tidy()

    def _values_in(self, words: Memory) -> NDArray[numpy.uint64]:
        if words.kind == "gpu":
            values = words.read().view(numpy.uint64)
        else:
            values = words.host_bytes().view(numpy.uint64).copy()
            lib.gpunetio_fence()  # the caller's next reads are of those puts
        return values if self._parts == 1 else values.reshape(self._parts, -1).sum(axis=0)

    def _value_now(self, index: int) -> int | None:
        """None if they are closed, or a kernel's fault has made the GPU unreadable."""
        with contextlib.suppress(Error):
            if words := self._registration._memory:
                return _sum(words, range(index, self._parts * self._count, self._count))
        return None

    def _poll(self, index: int, at_least: int, timeout: float | None) -> int:
        words, aborts, limit = self._registration.memory, self.device._aborts, self.device._timeout(timeout)
        arrivals, vigil = Arrivals(self.device), Vigil()
        start = moved = looked = time.monotonic()
        seen, places = None, range(index, self._parts * self._count, self._count)
        while (value := _sum(words, places)) < at_least:
            now = time.monotonic()
            if self.device._aborts != aborts or self._registration.closed:
                raise QueueError(f"The wait for signal {index} was aborted, at {value} of {at_least}.", "aborted")
            if timeout is None and value != seen:
                seen, moved = value, now
            if now - looked >= SLICE:
                looked, moved = now, max(moved, arrivals.latest() if timeout is None else 0)
                vigil.look()
            if now - moved >= limit:
                error = WaitTimeout(
                    f"Signal {index} reached only {value} of {at_least} in {limit:g} s. "
                    "Check the sender for a failed queue, or pass a longer timeout."
                )
                if timeout is None:
                    record = Record("wait_signal", 0, index, at_least, value, now - start)
                    self.device._note_raised(error, "late", Wait._of(record))
                raise error
            time.sleep(min((now - start) / 32, 0.001))
        if checker := self.device._checker:
            checker.saw_signal(words.address + index * WORD, at_least)
        return value

    def _awaited_counts(self) -> Memory:
        """For each counter, how many stream waits have left out `at_least`."""
        if self._awaited is None:
            with CONTROL:
                executor = self.device._executor
                self._awaited = self._awaited or executor.allocate(self._count * WORD, executor.own_memory)
                self.device._forget_arguments([self])
        return self._awaited

    def _resources(self) -> object:
        return self._registration.memory, self._mirrors, self._awaited


def _sum(words: Memory, places: range) -> int:
    total = 0
    for place in places:
        total += _load(words, place)
    return total % 2**64


def _load(words: Memory, index: int) -> int:
    if words.kind == "gpu":
        return int(words.read(index * WORD, WORD).view(numpy.uint64)[0])
    return int(lib.gpunetio_load_acquire(ffi.cast("uint64_t*", words.address + index * WORD)))
