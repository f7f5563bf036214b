"""The calls that a team's hosts make together, through the bootstrap."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

from gpunetio._core.recorder import Record
from gpunetio._core.waits import Wait
from gpunetio._errors import TeamError
from gpunetio.team._bootstrap import Bootstrap
from gpunetio.team._exchange import Exchange, Scheduler, Steps
from gpunetio.team._probing import Probing


class Meeting(Probing):
    timeout: float
    """How long the host waits for other ranks, in seconds."""
    _bootstrap: Bootstrap
    _scheduler: Scheduler
    _topic: str
    _exchanges: Iterator[int]

    def _use_topic(self, topic: str) -> None:
        self._topic, self._exchanges = topic, itertools.count(1)

    def _start_exchange(self, call: str, steps: Steps[None], ranks: Sequence[int] = ()) -> Callable[[], None]:
        """Gives the function that waits for the other ranks. By default those are the members."""
        topic = f"{self._topic}/{next(self._exchanges)}"
        exchange = Exchange(self._bootstrap, topic, call, ranks or self._workspace.members, steps)
        self._scheduler.add(self._workspace.rank, exchange)
        if exchange.error:
            raise exchange.error
        return functools.partial(self._await_exchange, self._scheduler, exchange, self.timeout)

    def _await_exchange(self, scheduler: Scheduler, exchange: Exchange, timeout: float) -> None:
        try:
            scheduler.wait(exchange, timeout)
        except TeamError as error:
            if error.status == "timeout":
                call = Wait._of(Record(exchange.call, 0, ranks=error.ranks), _team=self._workspace.recording.id)
                self.device._note_raised(error, "late", call)
            raise
