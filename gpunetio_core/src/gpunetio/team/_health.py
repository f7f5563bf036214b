"""Which peers are dead."""

from collections.abc import Mapping, Sequence

from gpunetio._native import lib
from gpunetio._runtime.lifetimes import CONTROL
from gpunetio.team._queue import TeamQueue


class Health:
    """A peer is dead once a queue to it has failed. Ranks are those of the whole team, never a subteam's."""

    def __init__(self, rank: int, size: int) -> None:
        self._rank = rank
        self._links: dict[int, Sequence[TeamQueue]] = {}  # to the living
        self._dead = dict.fromkeys(range(size), "It was dead when the team last met.")
        self.queues: list[TeamQueue] = []

    def watch(self, links: Mapping[int, Sequence[TeamQueue]]) -> None:
        """These replace any earlier queues to their ranks."""
        with CONTROL:
            self._links.update(links)
            self._dead = {rank: reason for rank, reason in self._dead.items() if rank not in links}
            self._list_queues()

    def dead(self) -> dict[int, str]:
        with CONTROL:
            for rank in [rank for rank, queues in self._links.items() if any(queue._look() for queue in queues)]:
                self._examine(rank)
            return dict(sorted(self._dead.items()))

    def drop(self, rank: int) -> None:
        with CONTROL:
            for queue in self._links.get(rank, ()):
                queue._fail(lib.GPUNETIO_CAUSE_PEER_LOST)
            self.dead()

    def _list_queues(self) -> None:
        self.queues = [queue for queues in self._links.values() for queue in queues]

    def _examine(self, rank: int) -> None:
        queues = self._links[rank]
        failed = sorted((q for q in queues if q._failure), key=lambda q: q._cause == lib.GPUNETIO_CAUSE_PEER_LOST)
        reason = failed[0]._failure and failed[0]._failure.error
        is_aborted = getattr(reason, "status", None) == "aborted"
        # A peer that cannot read the heartbeat learns of an abort only from a closed queue.
        if rank == self._rank or (is_aborted and "get" in queues[0]._port.candidate.capabilities):
            return
        if not is_aborted:
            self._dead[rank] = str(reason)
        del self._links[rank]
        self._list_queues()
        for queue in queues:  # should it wake up again, it can then post nothing here
            queue._fail(lib.GPUNETIO_CAUSE_PEER_LOST)
            queue.device._note_failed(queue)
            queue._shut()
