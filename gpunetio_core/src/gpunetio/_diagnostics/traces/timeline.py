"""Turns parts into Chrome's JSON trace format, which Perfetto opens."""

import bisect
import collections
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy
from numpy.typing import NDArray

from gpunetio._core.failures import call_name
from gpunetio._core.recorder import KINDS
from gpunetio._diagnostics.traces import parts
from gpunetio._native import lib
from gpunetio._version import __version__

VERSION = 1
SHORTEST_SLOPE_NS = 10**8  # between two readings of a clock; over less, their error would outweigh its drift
LAUNCH_SLACK_NS = 2 * 10**6  # a launch is timed once its call returns, when its kernel may have begun
WAITS = {"wait", "flush", "wait_signal", "wait_receipt", "collective", "barrier", "team_send", "team_recv"}
STATUSES = ("ok", "timeout", "aborted", "error", "closed")

Json = dict[str, Any]


class Clock:
    """One GPU's or host's, from all processes' readings, so that events on it keep their exact order."""

    def __init__(self, readings: list[tuple[int, int]]) -> None:
        """With none, it is taken for the wall clock, which a GPU's is roughly."""
        (self._own, self._wall), (own, wall) = min(readings, default=(0, 0)), max(readings, default=(0, 0))
        is_long = own - self._own >= SHORTEST_SLOPE_NS
        self._drift = ((wall - self._wall) - (own - self._own)) / (own - self._own) if is_long else 0

    def to_wall(self, times: NDArray[numpy.uint64]) -> NDArray[numpy.int64]:
        since = times.astype(numpy.int64) - self._own
        return since + (since * self._drift).astype(numpy.int64) + self._wall


class Events(NamedTuple):
    """One source's, with times by the wall clock."""

    device: parts.Device
    source: parts.Source
    raw: NDArray[Any]
    starts: NDArray[numpy.int64]
    ends: NDArray[numpy.int64]  # of those that are waits


def write(file: BinaryIO, found: Sequence[parts.Part]) -> int:
    """Gives the number of events that were dropped."""
    devices = [device for part in found for device in part.description.devices]
    devices.sort(key=lambda device: (device.rank is None, device.rank or 0))
    every = list(_events(found, devices))
    origin = min(
        [*(part.description.began_ns for part in found), *(int(one.starts.min()) for one in every if len(one.raw))]
    )
    arrows, by_device = Arrows(every), collections.defaultdict(list)
    for number, events in enumerate(every):
        by_device[events.device.id].append((number, events))
    dropped = sum(_dropped(device) for device in devices)
    about = {"gpunetio": "trace", "version": VERSION, "release": __version__, "dropped": dropped, "origin_ns": origin}
    file.write(json.dumps({"metadata": about, "displayTimeUnit": "ns"}).encode()[:-1] + b', "traceEvents": [')
    # Perfetto keeps rows apart by their ids alone, and takes one that equals a process's for its main thread.
    row_ids = itertools.count(len(devices) + 1)
    rows = (Rows(place, device, origin, arrows, row_ids) for place, device in enumerate(devices, 1))
    for index, event in enumerate(event for one in rows for event in one.all(by_device[one.device.id])):
        file.write((",\n" if index else "\n").encode() + json.dumps(event, separators=(",", ":")).encode())
    file.write(b"\n]}\n")
    return dropped


def _dropped(device: parts.Device) -> int:
    return device.dropped_launches + sum(source.dropped for source in device.sources)


def _events(found: Sequence[parts.Part], devices: Sequence[parts.Device]) -> Iterator[Events]:
    readings: dict[str, list[tuple[int, int]]] = collections.defaultdict(list)
    for device in devices:
        readings[device.clock] += device.readings
    clocks = {name: Clock(own) for name, own in readings.items()}
    for part in found:
        end = 0
        for device in part.description.devices:
            for source in device.sources:
                raw, end, clock = part.events[end : end + source.events], end + source.events, clocks[device.clock]
                yield Events(device, source, raw, clock.to_wall(raw["start_ns"]), clock.to_wall(raw["extent"]))


class Arrows:
    """Matches each wait for a signal with the add that brought the counter to the value wanted."""

    def __init__(self, every: Sequence[Events]) -> None:
        self.posts: dict[tuple[int, int], int] = {}  # an arrow's id, by its source's number and the event's index
        self.waits: dict[tuple[int, int], tuple[int, int]] = {}  # its id, and when it was posted
        adds: dict[tuple[int, int], list[tuple[int, int, int, int]]] = collections.defaultdict(list)
        waits = collections.defaultdict(list)
        for number, (device, source, raw, starts, _) in enumerate(every):
            calls = raw["call_and_stamp"] % 256
            for index in (
                numpy.isin(calls, (lib.GPUNETIO_CALL_SIGNAL, lib.GPUNETIO_CALL_PUT_SIGNAL)).nonzero()[0].tolist()
            ):
                adds[source.peer, int(raw["subject"][index])].append(
                    (int(starts[index]), int(raw["value"][index]), number, index)
                )
            for index in ((calls == lib.GPUNETIO_CALL_WAIT_SIGNAL) & (raw["count"] == 0)).nonzero()[0].tolist():
                waits[device.id, int(raw["subject"][index])].append((int(raw["value"][index]), number, index))
        devices = {events.device.id: events.device for events in every}
        for (owner, subject), waiting in waits.items():
            posts, device = sorted(adds[owner, subject]), devices[owner]
            early = sum(add for time, add, *_ in posts if time < device.began_ns)  # its first value has those
            before = max(device.signals.get(subject, 0) - early, 0)
            reached = list(itertools.accumulate((add for _, add, *_ in posts), initial=before))
            for wanted, number, index in waiting:
                if 0 < (place := bisect.bisect_left(reached, wanted)) <= len(posts):
                    time, _, *post = posts[place - 1]
                    self.waits[number, index] = self.posts.setdefault((post[0], post[1]), len(self.posts) + 1), time


class Rows:
    """One device's: a row for its launches, and one for each thread of each kernel that made calls."""

    def __init__(self, place: int, device: parts.Device, origin: int, arrows: Arrows, row_ids: Iterator[int]) -> None:
        self.device, self._place, self._origin, self._arrows = device, place, origin, arrows
        self._rows: dict[str, int] = collections.defaultdict(row_ids.__next__)
        self._launches: dict[int, list[tuple[int, str]]] = collections.defaultdict(list)
        for name, start, outcome in device.launches:
            self._launches[outcome].append((start, name))

    def all(self, every: Sequence[tuple[int, Events]]) -> Iterator[Json]:
        device = self.device
        name = f"{device.name} ({device.driver}; {device.hardware})"
        yield {"ph": "M", "pid": self._place, "name": "process_name", "args": {"name": name}}
        for kernel, start, _ in device.launches:
            if start:
                yield self._slice(kernel, "launch", "launches", start, start, {})
        if dropped := _dropped(device):
            yield self._slice(
                f"{dropped} events were dropped", "dropped", "launches", device.began_ns, device.began_ns, {}
            )
        for number, events in every:
            yield from self._calls(number, events)
        for name, row in self._rows.items():
            yield {"ph": "M", "pid": self._place, "tid": row, "name": "thread_name", "args": {"name": name}}

    def _calls(self, number: int, events: Events) -> Iterator[Json]:
        for index in numpy.argsort(events.starts, kind="stable").tolist():
            _, extent, subject, value, call_and_stamp, line, block, thread, count = events.raw[index].item()
            call, start = call_name(call_and_stamp), int(events.starts[index])
            kernel = self._kernel(call_and_stamp >> lib.GPUNETIO_STAMP_SHIFT, start)
            more: Json = {"on": events.source.name} | ({"line": line} if line else {})
            row = f"{kernel}, block {block}, thread {thread}"
            if call not in WAITS:
                more |= {"posts": count, "bytes": extent} | (
                    {"signal": subject % 2**32, "add": value} if subject else {}
                )
                post = self._slice(call, "post", row, start, start, more)
                arrow = self._arrows.posts.get((number, index))
                yield post | {"bind_id": arrow, "flow_out": True} if arrow else post
                continue
            end, name = max(int(events.ends[index]), start), call
            more["status"] = STATUSES[count % len(STATUSES)]
            if call == "wait_signal":
                more |= {"signal": subject % 2**32, "wanted": value}
            elif call == "collective":
                name, more = KINDS[(subject >> 56) % len(KINDS)], more | {"number": subject % 2**56, "bytes": value}
            elif call == "barrier":
                more["number"] = subject
            elif call.startswith("team_"):
                name, more = (
                    call.removeprefix("team_"),
                    more | {"rank": subject >> 32, "tag": subject % 2**32, "bytes": value},
                )
            if call in ("collective", "barrier") and not line:  # whichever block leaves last records it
                row = events.source.name
            yield self._slice(name, "wait", row, start, end, more)
            if found := self._arrows.waits.get((number, index)):
                # Perfetto ends an arrow at a slice's start, and drops one that goes back in time.
                arrival = max(end, found[1] + 1)
                reached = self._slice(f"signal {subject % 2**32} reached {value}", "signal", row, arrival, arrival, {})
                yield reached | {"bind_id": found[0], "flow_in": True}

    def _kernel(self, outcome: int, time: int) -> str:
        """Outcomes are reused, so it is the last launch before then that had this one."""
        if not (launches := self._launches.get(outcome) if outcome else None):
            return "a kernel"
        return launches[max(bisect.bisect_left(launches, (time + LAUNCH_SLACK_NS, "")) - 1, 0)][1]

    def _slice(self, name: str, category: str, row: str, start: int, end: int, more: Json) -> Json:
        times = {"ts": (start - self._origin) / 1e3, "dur": (end - start) / 1e3}
        return {
            "ph": "X",
            "name": name,
            "cat": category,
            "pid": self._place,
            "tid": self._rows[row],
            **times,
            "args": more,
        }
