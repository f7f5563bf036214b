"""Under check=True, finds ranks that wait for each other, without sitting out a deadline."""

import threading
import time
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, ClassVar, TypeVar

from gpunetio._core.device_state import OPEN, DeviceState
from gpunetio._core.waits import Wait
from gpunetio._errors import RaceError
from gpunetio._native import lib

STILL_SECONDS = 0.25  # in which a host thread would have moved a post

Node = TypeVar("Node", bound=Hashable)


def find_circle(edges: Mapping[Node, Iterable[Node]]) -> list[Node]:
    """Two or more nodes, each with an edge to the next and the last to the first; or none."""
    finished: set[Node] = set()
    for first in edges:
        path = {first: iter(edges[first])}
        while path:
            last = next(reversed(path))
            for node in path[last]:
                if node in path and node != last:
                    return list(path)[list(path).index(node) :]
                if node not in finished and node not in path:
                    path[node] = iter(edges.get(node, ()))
                    break
            else:
                finished.add(path.popitem()[0])
    return []


class CircleFinder:
    """For as long as a thread waits for a launch. A circle is a fault only if nothing can open it: no thread of any
    kernel, no post on its way, no other process, and no Python thread that could launch more."""

    _waiting_threads: ClassVar[set[threading.Thread]] = set()

    def __init__(self) -> None:
        self._mark: object = None
        self._since = 0.0

    def __enter__(self) -> "CircleFinder":
        self._waiting_threads.add(threading.current_thread())
        return self

    def __exit__(self, *_: object) -> None:
        self._waiting_threads.discard(threading.current_thread())

    def look(self) -> tuple[RaceError, list[DeviceState]] | None:
        """Also gives the devices in the circle."""
        devices = {device._id: device for device in list(OPEN)}
        queues = [queue for device in devices.values() for queue in list(device._queues)]
        mark = self._standstill(devices, queues)
        if not mark or mark != self._mark:
            self._mark, self._since = mark, time.monotonic()
        if time.monotonic() - self._since < STILL_SECONDS:
            return None
        self._mark = None
        edges = {device: _awaited(device, devices) for device in devices.values() if device._checker}
        if not (circle := find_circle(edges)):
            return None
        lines = (
            f"\n  {one._name}: {edges[one][after]}" for one, after in zip(circle, circle[1:] + circle, strict=False)
        )
        return RaceError(
            f"These wait for each other in a circle, and nothing else is running:{''.join(lines)}\n"
            "Have one of them send before it waits, and make the same calls on every rank, in order."
        ), circle

    def _standstill(self, devices: Mapping[int, DeviceState], queues: list[Any]) -> object:
        others = (one for one in threading.enumerate() if one not in self._waiting_threads)
        if any(not thread.name.startswith("gpunetio-") for thread in others):
            return None
        if any(queue._is_held_back or (queue._peer and queue._peer not in devices) for queue in queues):
            return None
        if any(device.info.executor != "cpu" or device.info.family == "eth" for device in devices.values()):
            return None
        moves = lib.gpunetio_cpu_standstill()
        return moves and (moves, [(queue._report.progress, queue._report.incoming) for queue in queues])


def _awaited(device: DeviceState, devices: Mapping[int, DeviceState]) -> dict[DeviceState, Wait]:
    teams = {team.id: team for team in list(device._teams)}
    awaited: dict[DeviceState, Wait] = {}
    for wait in device.waits():
        peers = [wait._peer] if wait.queue else map(teams[wait._team].device_of, wait.ranks)
        awaited |= {devices[peer]: wait for peer in peers if peer in devices}
    return awaited
