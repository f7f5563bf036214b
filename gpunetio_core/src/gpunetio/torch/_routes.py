"""Which stream a send or receive runs on. It waits only for earlier ones on its own routes."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpunetio.torch._work import Call


class Route(NamedTuple):
    """Transfers on one match in order."""

    peer: int
    tag: int
    is_send: bool


class Routes:
    """Of one communicator. Hold `lock` from choosing a stream until the call is added."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.last: dict[Route, Call] = {}  # on each route
        self.tails: list[Call] = []  # the last on each stream
        self._count_at_last_sweep = 0

    def pending(self) -> set[Route]:
        return {route for route, call in self.last.items() if call.is_pending()}

    def ahead_on(self, routes: Sequence[Route]) -> list[Call]:
        return list({call: None for route in routes if (call := self.last.get(route)) and call.is_pending()})

    def stream_after(self, ahead: Sequence[Call]) -> Any:
        """One that ends with one of those calls, or else is idle; or else None."""
        tail = next((call for call in ahead if call in self.tails), None)
        tail = tail or next((call for call in self.tails if not call.is_pending()), None)
        return tail and tail.stream

    def add(self, call: Call, routes: Sequence[Route]) -> None:
        self.tails = [*(tail for tail in self.tails if tail.stream is not call.stream), call]
        if len(self.last) > 2 * self._count_at_last_sweep + 16:
            self.last = {route: last for route, last in self.last.items() if last.is_pending()}
            self._count_at_last_sweep = len(self.last)
        self.last.update(dict.fromkeys(routes, call))
