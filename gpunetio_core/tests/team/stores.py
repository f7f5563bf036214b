"""Stores that count or crash, and a team's rounds with no device behind them."""

import collections
import concurrent.futures
import contextlib
import itertools

from gpunetio.backend import Wire
from gpunetio.team._bootstrap import Entry, bootstrap_for
from gpunetio.team._exchange import Exchange, Scheduler, all_gather, all_to_all

PATIENCE = 60  # seconds, for what should not time out


class Crash(BaseException):
    pass


class Watched:
    """Calls `before(name)` ahead of each call to the store, and counts the calls and the bytes both ways."""

    def __init__(self, store, before=lambda name: None):
        self._store, self.before = store, before
        self.calls, self.bytes = collections.Counter(), collections.Counter()

    def __getattr__(self, name):
        method = getattr(self._store, name)

        def call(*arguments):
            self.before(name)
            result = method(*arguments)
            self.calls[name] += 1
            self.bytes[name] += length((arguments, result))
            return result

        return call


def length(value):
    if isinstance(value, list | tuple):
        return sum(map(length, value))
    return len(value) if isinstance(value, str | bytes) else 0


def crashing(store, calls):
    """As for a process that is killed: after so many calls, not even its clean-up reaches the store."""
    made = itertools.count()

    def before(name):
        if next(made) >= calls:
            raise Crash

    return Watched(store, before)


class Mark(Wire):
    job: str
    sender: int
    receiver: int = -1


def greet(bootstrap, ranks, job, facts=None):
    """Rounds of each kind, which check that every message is this job's and reached the right rank."""
    me = bootstrap.rank
    facts = {"the team's size": bootstrap.size} | (facts or {})
    heard = yield from all_gather(ranks, Mark(job=job, sender=me), facts=facts)
    assert heard == {rank: Mark(job=job, sender=rank) for rank in ranks}
    heard = yield from all_to_all(Wire(), {rank: Mark(job=job, sender=me, receiver=rank) for rank in ranks})
    assert heard == {rank: (Wire(), Mark(job=job, sender=rank, receiver=me)) for rank in ranks}
    yield from all_gather(ranks, Wire())


def run(bootstrap, topic, steps, timeout=PATIENCE):
    scheduler, exchange = Scheduler(), Exchange(bootstrap, topic, "Team()", range(bootstrap.size), steps)
    scheduler.add(bootstrap.rank, exchange)
    scheduler.wait(exchange, timeout)


class Member:
    """What a Team does with its bootstrap."""

    def __init__(self, store, rank, size, job, timeout=PATIENCE, facts=None):
        self.bootstrap, self.job, self.timeout = bootstrap_for(store, rank, size), job, timeout
        self._exchanges = itertools.count()
        self.entry = self.bootstrap.enter(timeout)
        self.meet(facts)

    def meet(self, facts=None):
        topic = f"{self.entry.topic}/{next(self._exchanges)}"
        run(self.bootstrap, topic, greet(self.bootstrap, self.entry.ranks, self.job, facts), self.timeout)

    def rejoin(self, rank, dead=()):
        ranks = tuple(other for other in range(self.bootstrap.size) if other not in dead)
        self.entry = Entry(team=self.entry.team, rejoins=self.entry.rejoins + 1, ranks=ranks)
        self._exchanges = itertools.count()
        invites = self.bootstrap.rank == min(set(ranks) - {rank})
        with self.bootstrap.inviting(rank, self.entry) if invites else contextlib.nullcontext():
            self.meet()


def side_by_side(function, items):
    """Each call's future, once all have ended."""
    with concurrent.futures.ThreadPoolExecutor(max(len(items), 1)) as pool:
        return [pool.submit(function, item) for item in items]


def results(function, items):
    return [future.result() for future in side_by_side(function, items)]
