"""The only calls that change which ranks a team's collectives cover."""

import contextlib
from collections.abc import Callable, Collection, Sequence

from gpunetio._core.wording import name_ranks
from gpunetio._errors import TeamError, UsageError
from gpunetio.team import _bootstrap, _survivors
from gpunetio.team._exchange import Exchange, Steps
from gpunetio.team._local import LocalRanks
from gpunetio.team._meeting import Meeting


class Membership(Meeting):
    _entry: _bootstrap.Entry
    _rejoins = 0
    _agreement: _survivors.Agreement

    def shrink(self, *, minority: bool = False) -> list[int]:
        """The living ranks agree who is dead, and go on without them. All of them call it, and it gives their numbers,
        which stay the same. It also ends any other failure that has halted the team.

        It raises unless more than half of the members take part, so that no two groups both go on. Pass `minority`
        only if you know that the others are dead."""
        self._check_open()
        workspace, dead = self._settled, self._watch()
        dead()
        self._probe_now(halts=True)
        workspace.await_kernels()
        if self._local:
            survivors = self._survivors_among(self._local, minority)
            self._await_peers = self._start_exchange("shrink()", self._go_on_with(survivors, dead), survivors)
            del self._settled  # its next use waits for the other ranks
            self.device._forget_arguments([self])
            return list(survivors)
        refusals: list[TeamError] = []

        def steps() -> Steps[None]:
            agreed = yield from self._agreement.reach(dead, minority=minority)
            if isinstance(agreed, TeamError):
                refusals.append(agreed)
            else:
                yield from self._go_on_with(agreed, dead)

        self._start_exchange("shrink()", steps())()
        if refusals:
            raise refusals[0]
        return list(workspace.members)

    def rejoin(self, rank: int) -> None:
        """Takes back a restarted rank. All survivors call it, while that rank makes its team on the same store and
        then each buffer and signals that are still open here, in their order."""
        self._check_open()
        workspace, bootstrap = self._settled, self._bootstrap
        if workspace.is_subteam or not (isinstance(bootstrap, _bootstrap.StoreBootstrap) and bootstrap.takes_back):
            raise UsageError("A rank can rejoin only through a store. Make the team from one, with rank= and size=.")
        if (rank := workspace.check_rank(rank)) == workspace.rank:
            raise UsageError("The survivors call rejoin(). The restarted rank makes a new Team on the same store.")
        workspace.connections.health.drop(rank)
        self._probe_now(halts=True)
        survivors = workspace.living()
        ranks = tuple(sorted((*survivors, rank)))
        if 2 * len(ranks) <= len({*workspace.members, rank}):
            raise TeamError(
                f"rejoin() would leave only {name_ranks(ranks)}, and the others may be going on without them. If you "
                "know that they are dead, call shrink(minority=True) first.",
                ranks=set(workspace.members).difference(ranks),
            )
        self._rejoins += 1
        entry = self._entry.model_copy(update={"rejoins": self._rejoins, "ranks": ranks})
        with bootstrap.inviting(rank, entry) if workspace.rank == survivors[0] else contextlib.nullcontext():
            self._enter(entry, self._connect(ranks))()
        try:
            for shared in list(workspace.shared):
                self._start_exchange("Sharing memory", shared._share(self._watch()))()
        except BaseException:
            workspace.connections.health.drop(rank)  # some buffers still lead to its former self
            raise

    def _enter(self, entry: _bootstrap.Entry, steps: Steps[None]) -> Callable[[], None]:
        """Gives the function that waits for the other ranks."""
        exchange = Exchange(self._bootstrap, f"{entry.topic}/0", "Team()", entry.ranks, steps)
        self._scheduler.add(self._bootstrap.rank, exchange)

        def wait() -> None:
            self._scheduler.wait(exchange, self.timeout)
            self._entry, self._rejoins = entry, entry.rejoins
            self._use_topic(entry.topic)

        return wait

    def _connect(self, ranks: Sequence[int]) -> Steps[None]:
        yield from self._workspace.connections.connect(ranks)
        yield from self._establish(ranks)

    def _establish(
        self,
        members: Sequence[int],
        dead: Callable[[], Collection[int]] = frozenset,
        drain: Callable[[], bool] | None = None,
    ) -> Steps[None]:
        yield from self._workspace.establish(members, dead, drain)
        self._agreement = _survivors.Agreement(self._workspace.rank, members)
        self._name, self._plans = (self._name, tuple(members)), {}

    def _go_on_with(self, survivors: Sequence[int], dead: Callable[[], Collection[int]]) -> Steps[None]:
        workspace = self._workspace
        gone = workspace.dead()  # those that have only closed a subteam keep their queues
        for rank in set(workspace.members).difference(survivors, gone):
            workspace.connections.health.drop(workspace.ranks[rank])
        yield from self._establish(survivors, dead, lambda: self._drain(workspace.members))

    def _survivors_among(self, local: LocalRanks, minority: bool) -> list[int]:
        """In one process, the first rank to call can see what all have lost."""
        workspace = self._workspace
        if self._name not in local.survivors:
            gone = set(workspace.dead()).difference(workspace.lost())
            living = [rank for rank in workspace.members if local.is_living(workspace.ranks[rank]) and rank not in gone]
            lost = {rank: local.connections[workspace.ranks[rank]].health.dead() for rank in living}
            links = {rank: [peer for peer in living if workspace.ranks[peer] in lost[rank]] for rank in living}
            local.survivors[self._name] = _survivors.choose(links)
        return _survivors.settle(workspace.rank, local.survivors[self._name], workspace.members, minority=minority)
