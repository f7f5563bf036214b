"""Gives each queue and team room for events, and collects them."""

import contextlib
import os
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import numpy
from numpy.typing import NDArray

from gpunetio._core.checks import whole_number
from gpunetio._core.device import Device
from gpunetio._core.device_state import KEPT_LAUNCHES, OPEN, Observer
from gpunetio._core.recorder import EVENT_BYTES, Recorded
from gpunetio._diagnostics.traces import clock, merging, parts
from gpunetio._errors import Error, UsageError
from gpunetio._native import lib
from gpunetio._runtime.activity import ACTIVITY
from gpunetio._runtime.executor import Memory
from gpunetio._runtime.lifetimes import CONTROL

LEAST_MEMORY, MOST_MEMORY = 4096, 1 << 36
LARGEST_SHARE = 16  # one queue or team gets at most the memory over this
TRACED_LAUNCHES = 1 << 17  # on each device


@contextlib.contextmanager
def trace(path: str | os.PathLike[str], *, memory: int = 256 << 20) -> Iterator[None]:
    """Writes the launches, posts, waits and collectives of the `with` block to a file that Perfetto opens.

    It covers all of the process's devices. Processes that give the same `path` share one timeline, which the last to
    leave writes. Events take at most `memory` bytes, 48 each, and a trace that needs more says what it has dropped.
    Leaving the block waits for no kernel."""
    if not LEAST_MEMORY <= (memory := whole_number(memory, "memory")) <= MOST_MEMORY:
        raise UsageError(f"A trace's memory is {LEAST_MEMORY} to {MOST_MEMORY} bytes, not {memory}.")
    with CONTROL:
        if Trace.current:
            raise UsageError("This process is tracing already, and one trace covers all of it. Leave that one first.")
        current = Trace.current = Trace(memory)
    try:
        place = merging.Place(Path(path).expanduser().absolute())
    except BaseException:
        current.finish()
        raise
    try:
        current.start()
        yield
    finally:
        if Trace.current is current:  # else this is a forked child
            place.leave(current.finish())


class Trace:
    current: ClassVar["Trace | None"] = None

    def __init__(self, memory: int) -> None:
        self._largest, self.left = memory // LARGEST_SHARE, memory
        self._began = time.time_ns()
        self._devices: dict[Device, _TracedDevice] = {}
        self._unserved = 0  # queues and teams that are open, and still to get their share

    def start(self) -> None:
        devices = [device for device in list(OPEN) if isinstance(device, Device)]
        self._unserved = sum(len(device._queues) + len(device._teams) for device in devices)
        for device in devices:
            self.add(device)

    def add(self, device: Device) -> None:
        if not device._config.recorder:
            words = f"The trace leaves out {device._name}, which was opened with recorder=False. Turn it on."
            warnings.warn(words, RuntimeWarning, stacklevel=1)
            return
        is_known = any(one.readings for other, one in self._devices.items() if other._executor is device._executor)
        readings = [] if is_known else clock.read(device)
        with CONTROL:
            if device not in self._devices and not device.closed:
                self._devices[device] = _TracedDevice(self, device, readings)
                self._devices[device].start()

    def take_share(self) -> int:
        """Half is left for those to come."""
        share = min(self._largest, self.left // (2 * max(self._unserved, 1)))
        share = max(share - share % EVENT_BYTES, EVENT_BYTES)
        self.left, self._unserved = self.left - share, max(self._unserved - 1, 0)
        return share

    def finish(self) -> parts.Part:
        Trace.current = None
        for device, traced in self._devices.items():
            if device._observers.pop(traced, False) is None:
                traced.closing()
        ended = [traced for traced in self._devices.values() if hasattr(traced, "described")]  # others are closing now
        description = parts.Description(
            gpunetio="trace part",
            version=parts.VERSION,
            began_ns=self._began,
            ended_ns=time.time_ns(),
            devices=[traced.described for traced in ended],
        )
        events = [events for traced in ended for events in traced.events]
        return parts.Part(description, numpy.concatenate([numpy.empty(0, parts.EVENT), *events]))


class _TracedDevice(Observer):
    described: parts.Device  # once it has ended

    def __init__(self, trace: Trace, device: Device, readings: list[tuple[int, int]]) -> None:
        self._trace, self._device, self.readings = trace, device, readings
        self._open: dict[Recorded, Memory] = {}
        self._sources: list[parts.Source] = []
        self.events: list[NDArray[Any]] = []
        self._began, self._launches = time.time_ns(), device._owner.launches
        self._wall_offset = self._began - time.monotonic_ns()
        unfinished = ACTIVITY.unfinished(device._executor.launcher)
        self._earlier = [(one._kernel.name, 0, one._outcome) for one in unfinished if one._owner is device._owner]
        self._signals = {
            identity: signals._values_in(words)
            for identity, signals in list(device._signals.items())
            if (words := signals._registration._memory)
        }

    def start(self) -> None:
        device = self._device
        device._observers[self] = None
        device._owner.keep_launches(TRACED_LAUNCHES)
        for recorded in (*device._queues, *device._teams):
            self.added(recorded)

    def added(self, recorded: Recorded) -> None:
        executor = self._device._executor
        self._open[recorded] = events = executor.allocate(self._trace.take_share(), executor.own_memory)
        recorded._recorder.start_trace(events)

    def removed(self, recorded: Any) -> None:
        with CONTROL:
            if (memory := self._open.pop(recorded, None)) is None:
                return
            # A kernel may have taken its place in it, and not have written yet.
            self._device._executor.put_off(lambda: memory)
            with contextlib.suppress(Error):  # a kernel's fault has made the GPU unreadable, and its launch says so
                taken = recorded._recorder.stop_trace()
                events = memory.read(0, min(taken * EVENT_BYTES, memory.nbytes)).view(parts.EVENT)
                events = events[(events["start_ns"] != 0) & (events["call_and_stamp"] != 0)]
                self._trace.left += memory.nbytes - events.nbytes
                self.events.append(events)
                self._sources.append(_describe(recorded, len(events), max(taken - memory.nbytes // EVENT_BYTES, 0)))

    def closing(self) -> None:
        device = self._device
        for recorded in list(self._open):
            self.removed(recorded)
        count = device._owner.launches - self._launches
        kept = device._owner.history()[-count:] if count else []
        device._owner.keep_launches(KEPT_LAUNCHES)
        launches = [(name, start + self._wall_offset, outcome) for name, start, outcome in kept if name != clock.KERNEL]
        self.described = parts.Device(
            id=device._id,
            name=device._name,
            rank=device._rank,
            driver=device._drivers,
            hardware=device.info.hardware,
            clock=clock.name_of(device),
            readings=self.readings and self.readings + clock.read(device),
            began_ns=self._began,
            signals=dict(self._awaited_signals()),
            launches=self._earlier + launches,
            dropped_launches=count - len(kept),
            sources=self._sources,
        )
        device._executor.tidy()

    def _awaited_signals(self) -> Iterator[tuple[int, int]]:
        for events in self.events:
            waits = events[events["call_and_stamp"] % 256 == lib.GPUNETIO_CALL_WAIT_SIGNAL]
            for subject in numpy.unique(waits["subject"]).tolist():
                identity, index = divmod(subject, 2**32)
                if index < len(values := self._signals.get(identity, ())):
                    yield subject, int(values[index])


def _describe(recorded: Any, events: int, dropped: int) -> parts.Source:
    if not hasattr(recorded, "_peer"):
        return parts.Source(name=recorded.name, events=events, dropped=dropped)
    name = f"{recorded._name}, to rank {recorded._ranks[0]}" if recorded._ranks else recorded._name
    return parts.Source(name=name, peer=recorded._peer, events=events, dropped=dropped)


os.register_at_fork(after_in_child=lambda: setattr(Trace, "current", None))
