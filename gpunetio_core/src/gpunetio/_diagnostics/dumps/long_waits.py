"""The long waits that a device has had. One that ended just in time can still be why others gave up on it."""

import collections
import time
from collections.abc import Iterable

from gpunetio._core.waits import Wait
from gpunetio._diagnostics.dumps import format, taking

KEPT = 8


class LongWaits:
    def __init__(self, shortest: float) -> None:
        self.ended: collections.deque[format.EarlierWait] = collections.deque(maxlen=KEPT)
        self._shortest = shortest
        self._current: dict[object, format.Call] = {}

    def look(self, waits: Iterable[Wait]) -> None:
        before = self._current
        self._current = {wait._key: taking.describe_call(wait) for wait in waits if wait.seconds >= self._shortest}
        gone = (call for key, call in before.items() if key not in self._current)
        self.ended.extend(format.EarlierWait(call=call, until=time.time()) for call in gone)
