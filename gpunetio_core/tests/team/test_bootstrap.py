"""How ranks find each other and exchange messages. Each is a thread here, with no device."""

import concurrent.futures
import contextlib
import itertools
import os
import random
import threading
import types

import pytest

from gpunetio import TeamError
from gpunetio.backend import Wire
from gpunetio.team._bootstrap import LocalStore, StoreBootstrap, base, bootstrap_for
from gpunetio.team._exchange import Exchange, Scheduler, all_gather, all_to_all, failing

from .stores import PATIENCE, Crash, Mark, Member, Watched, crashing, greet, results, run, side_by_side

SHORT = 1  # seconds, for tests that sit one out


class WithoutAppend(LocalStore):
    def has_extended_api(self):
        return False


@pytest.fixture(params=[LocalStore, WithoutAppend])
def store(request):
    """Its `multi_get` raises where a real store's would block."""
    return request.param()


# torch asks DNS for the names of a TCPStore's sockets, so test_launchers.py runs those tests in a network namespace.
TORCH_STORES = ["file", "tcp"] if os.environ.get("IN_NETWORK_NAMESPACE") else ["file"]


@pytest.fixture(params=["local", *(pytest.param(kind, marks=pytest.mark.slow) for kind in TORCH_STORES)])
def connect(request, tmp_path, missing_tool):
    """Gives a new client of one store."""
    if request.param == "local":
        store = LocalStore()
        return lambda: store
    try:
        from torch.distributed import FileStore, TCPStore
    except ImportError:
        missing_tool("pip install torch")
    if request.param == "file":
        return lambda: FileStore(str(tmp_path / "store"), -1)
    server = TCPStore("127.0.0.1", 0, is_master=True)
    return lambda: TCPStore("127.0.0.1", server.port)


def start(connect, size, job):
    return results(lambda rank: Member(connect(), rank, size, job), range(size))


def raised(function, items):
    errors = [future.exception() for future in side_by_side(function, items)]
    assert all(isinstance(error, TeamError) for error in errors), errors
    return errors


def rejoin(connect, members, rank):
    def take_part(member):
        if member.bootstrap.rank == rank:
            return Member(connect(), rank, len(members), member.job)
        member.rejoin(rank)
        return member

    return results(take_part, members)


@pytest.mark.parametrize("seed", range(4))
def test_a_job_starts_wherever_earlier_ones_crashed(connect, seed, monkeypatch):
    monkeypatch.setattr(base, "LONGEST_PAUSE", 0.0005)
    chance, topics = random.Random(seed), set()

    def live(job, size, lost, rank, calls):
        """Until it crashes: a team, a rejoin, and a second team."""
        store = crashing(connect(), calls)
        with contextlib.suppress(Crash):
            member = Member(store, rank, size, job)
            if rank == lost:
                Member(store, rank, size, job)
            else:
                member.rejoin(lost)
            Member(store, rank, size, f"{job}, again")

    for turn in range(6):
        for crash in range(chance.randint(1, 3)):
            size, span = chance.randint(2, 5), chance.choice([10, 40, 80, 160])
            came = chance.sample(range(size), chance.choice([size, size, chance.randint(1, size)]))
            job, lost = f"crash {turn}.{crash}", chance.randrange(size)
            lives = [(job, size, lost, rank, chance.randint(span // 2, span)) for rank in came]
            results(lambda life: live(*life), lives)
        members = start(connect, size := chance.randint(1, 5), f"job {turn}")
        if size > 1:
            members = rejoin(connect, members, chance.randrange(size))
        (topic,) = {member.entry.topic for member in members}
        assert topic not in topics
        topics.add(topic)


def test_teams_of_different_sizes_live_on_one_store_at_once(connect):
    def make_all(rank):
        store = connect()
        return [Member(store, rank, size, f"team {n}") for n, size in enumerate([4, 2, 4, 3, 1]) if rank < size]

    ranks = results(make_all, range(4))
    results(lambda members: [member.meet() for member in reversed(members)], ranks)
    results(Member.meet, rejoin(connect, [members[0] for members in ranks], 1))


def test_an_admission_outlasts_rank_0_s_next_team(store):
    """Rank 1 is held from just before it is admitted until rank 0 has long been looking for the next team."""
    looked, reads = threading.Event(), itertools.count()
    stores = [Watched(store), Watched(store)]

    def hold(name):
        if b'"team":0' not in store.multi_get(["gpunetio/hello/1"])[0]:
            assert looked.wait(PATIENCE)

    def enter_twice(rank):
        bootstraps = [bootstrap_for(stores[rank], rank, 2) for _ in range(2)]
        if rank:
            stores[1].before = lambda name: store.check(["gpunetio/answer/1"]) and hold(name)
        first = bootstraps[0].enter(PATIENCE)
        if not rank:
            stores[0].before = lambda name: next(reads) > 20 and looked.set()
        return first, bootstraps[1].enter(SHORT * 10)

    store.set("gpunetio/hello/1", b'{"team":0}')
    ours, theirs = results(enter_twice, range(2))
    assert ours == theirs
    assert ours[0] != ours[1]


def test_ranks_that_were_restarted_together_rejoin_one_by_one(connect):
    members = start(connect, 4, "job")
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        first, second = (pool.submit(Member, connect(), rank, 4, "job") for rank in (0, 2))
        results(lambda member: member.rejoin(2, dead=[0]), [members[1], members[3]])
        results(lambda member: member.rejoin(0), [members[1], second.result(), members[3]])
    assert (first.result().entry, first.result().entry.rejoins) == (members[1].entry, 2)


def test_an_invitation_serves_one_process(store):
    survivor, _ = start(lambda: store, 2, "job")
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        survivor.timeout = 3 * SHORT
        rejoining = pool.submit(survivor.rejoin, 1)
        assert bootstrap_for(store, 1, 2).enter(PATIENCE).rejoins == 1
        with pytest.raises(TeamError, match=r"must call rejoin\(1\)"):
            bootstrap_for(store, 1, 2).enter(SHORT)
        assert rejoining.exception().ranks == (1,)


@pytest.mark.parametrize(("came", "absent"), [([0, 1, 3], (2,)), ([1, 2, 3], (0,)), ([0], (1, 2, 3))])
def test_those_who_never_come_are_named_whatever_the_store_holds_and_all_may_try_again(came, absent):
    store = LocalStore()
    start(lambda: store, 4, "earlier")
    errors = raised(lambda rank: Member(store, rank, 4, "job", SHORT), came)
    assert {(error.status, error.ranks) for error in errors} == {("timeout", absent)}
    start(lambda: store, 4, "later")


@pytest.mark.parametrize("sizes", [(2, 3), (3, 2), (2, 3, 3), (3, 3, 4), (3, 2, 3), (4, 4, 3, 4)], ids=str)
def test_ranks_that_disagree_on_the_size_all_raise(sizes):
    store = LocalStore()
    start(lambda: store, 5, "earlier")
    for error in raised(lambda rank: Member(store, rank, sizes[rank], "job", SHORT), range(len(sizes))):
        assert "the ranks disagree on the team's size" in str(error)


def test_a_rank_beyond_the_others_size_is_told_so():
    store = LocalStore()
    start(lambda: store, 2, "job")
    with pytest.raises(TeamError, match="size: it is 3 here, and was 2 when rank 0 last came"):
        Member(store, 2, 3, "job", 0.01)


def test_ranks_that_disagree_on_the_version_all_raise(connect):
    for error in raised(lambda rank: Member(connect(), rank, 3, "job", facts={"the version": rank // 2}), range(3)):
        assert "the version: 0 on ranks 0, 1; 1 on rank 2" in str(error)


def test_a_version_that_says_no_hello_is_told_and_named():
    store = LocalStore()
    store.set("gpunetio/entries/1", b"1")

    def make(rank):
        if rank == 0:
            Member(store, 0, 2, "job", SHORT)
        earlier = StoreBootstrap(store, 1, 2, takes_back=True)
        run(earlier, "1.0/0", all_gather(range(2), Wire()))

    later, earlier = raised(make, range(2))
    assert "An earlier version of gpunetio has entered this store as rank 1" in str(later)
    assert "failed on rank 0: It runs a later version" in str(earlier)


def test_a_rank_0_that_lingers_gives_way_to_the_next_job_s():
    store, entered = LocalStore(), threading.Event()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        lingering = pool.submit(Member, Watched(store, lambda name: name == "multi_get" and entered.set()), 0, 3, "old")
        assert entered.wait(PATIENCE)
        start(lambda: store, 2, "new")
    assert "another process or thread has entered this store as rank 0" in str(lingering.exception())


JUNK = [b"", b"\xff\xfe", b'{"facts": 3, "size": 99999999999, "nonce": "x"}', b"[" * 10**5, b" " * (2 << 20) + b"{}"]


@pytest.mark.parametrize("junk", JUNK, ids=range(len(JUNK)))
def test_junk_from_earlier_jobs_is_passed_over_and_a_peer_s_names_it(store, junk):
    for kind, rank in itertools.product(["hello", "answer", "invitation"], range(2)):
        store.set(f"gpunetio/{kind}/{rank}", junk)
    reader, sender = (member.bootstrap for member in start(lambda: store, 2, "job"))
    sender.post("topic/1", range(2), junk, {})
    with pytest.raises(TeamError, match="what rank 1 sent cannot be read"):
        run(reader, "topic", all_gather(range(2), Wire()))


def test_a_store_that_fails_is_a_team_error():
    def fail(name):
        if name == "multi_get":
            raise RuntimeError("Connection reset by peer.\nA long trace")

    with pytest.raises(TeamError, match=r"The store failed: Connection reset by peer\. Keep"):
        Member(Watched(LocalStore(), fail), 0, 2, "job")


@pytest.mark.parametrize("size", [8, 80])
def test_keys_grow_with_the_ranks_and_not_with_the_calls(store, size):
    counts = []
    watched = Watched(store, lambda name: counts.append(len(store._values)))
    members = start(lambda: watched, size, "job")
    after_one = len(store._values)
    results(lambda member: [member.meet() for _ in range(2)], members)
    assert len(store._values) == after_one == 3 * size
    assert max(counts) <= 5 * size


def test_a_rank_s_bytes_grow_with_the_ranks_where_the_store_appends():
    def bytes_read(size):
        store = LocalStore()
        ranks = Ranks([Watched(store), *[store] * (size - 1)])
        for rank in reversed(range(size)):
            ranks.begin(rank, "a", greet(ranks[rank], range(size), "job"))
        ranks.assert_done()
        return ranks.stores[0].bytes["multi_get"] + ranks.stores[0].bytes["compare_set"]

    assert bytes_read(80) < 12 * bytes_read(8)


class Ranks(list):
    """Bootstraps that one thread drives, so that a test sets the order of events."""

    def __init__(self, stores):
        super().__init__(StoreBootstrap(store, rank, len(stores), False) for rank, store in enumerate(stores))
        self.stores, self.scheduler, self.exchanges, self.heard = stores, Scheduler(), [], {}

    def begin(self, rank, topic, steps, view=None, scheduler=None):
        def keeping():
            self.heard[topic, rank] = yield from steps

        view = view or self[rank]
        self.exchanges.append(exchange := Exchange(view, topic, "call", range(view.size), keeping()))
        (scheduler or self.scheduler).add(rank, exchange)
        return exchange

    def assert_done(self):
        assert [(exchange.over, exchange.error) for exchange in self.exchanges] == [(True, None)] * len(self.exchanges)


@pytest.mark.parametrize("seed", range(10))
def test_views_and_their_parent_interleave_in_any_order(store, seed):
    ranks, chance, lines = Ranks([store] * 4), random.Random(seed), []
    for rank, parent in enumerate(ranks):
        views = {"all": parent, "twin": parent.subset(range(4), "twin")}
        if rank != 1:
            views["some"] = parent.subset([3, 0, 2], "1.a")
            assert (views["some"].rank, views["some"].size) == ([3, 0, 2].index(rank), 3)
        if rank in (2, 3):
            views["nested"] = views["some"].subset([2, 0], "twin")
        lines += [(rank, name, view, itertools.count()) for name, view in views.items()] * 3
    chance.shuffle(lines)
    for rank, name, view, turns in lines:
        ranks.begin(rank, str(next(turns)), greet(view, range(view.size), name), view)
    ranks.assert_done()
    assert len(store._values) == 4 + 4 + 3 + 2


def swap(rank, ranks, dead=()):
    marks = {other: Mark(job="", sender=rank, receiver=other) for other in ranks}
    heard = yield from all_to_all(Wire(), marks, dead=lambda: dead)
    assert all((mark.sender, mark.receiver) == (other, rank) for other, (_, mark) in heard.items())
    return list(heard)


@pytest.mark.parametrize("posted", ["nothing", "a message", "an error"])
def test_the_dead_are_left_out_whatever_they_posted(store, posted):
    ranks = Ranks([store] * 3)
    if posted != "nothing":
        ranks.begin(1, "a", failing(ValueError("no")) if posted == "an error" else swap(1, range(3)))
    for rank in (0, 2):
        ranks.begin(rank, "a", swap(rank, range(3), dead=[1]))
    assert ranks.heard["a", 0] == ranks.heard["a", 2] == [0, 2]


def test_a_timeout_blames_neither_the_dead_nor_their_errors(store):
    ranks = Ranks([store] * 4)
    ranks.begin(1, "a", failing(ValueError("no")))
    with pytest.raises(TeamError, match="for rank 3 in vain"):
        ranks.scheduler.wait(ranks.begin(0, "a", swap(0, range(4), dead=[1, 2])), 0.01)


def test_a_rank_that_wakes_much_later_finds_the_rounds_that_were_meant_for_it(store):
    ranks = Ranks([store] * 3)
    ranks.begin(0, "a", swap(0, range(3), dead=[2]))
    ranks.begin(1, "a", swap(1, range(3), dead=[2]))
    counts = []
    for topic in "bcde":
        for rank in (0, 1):
            ranks.begin(rank, topic, greet(ranks[rank], [0, 1], "job"))
        counts.append(len(store._values))
    assert len(set(counts)) == 1
    ranks.begin(2, "a", swap(2, range(3)))
    assert ranks.heard["a", 2] == [0, 1, 2]

    for rank in range(3):
        ranks.begin(rank, "f", greet(ranks[rank], range(3), "job"))
    ranks.assert_done()
    assert len(store._values) == 3 + 1  # the last round, and the note that rank 2 was once left out


def test_a_rank_that_waits_for_more_than_the_others_loses_no_message(store):
    ranks, dead = Ranks([store] * 3), []
    ranks.begin(0, "a", swap(0, range(3), dead=[1, 2]))
    ranks.begin(0, "b", swap(0, range(3), dead=[1, 2]))
    ranks.begin(1, "a", swap(1, range(3), dead))
    assert ("a", 1) not in ranks.heard
    dead.append(2)
    ranks.begin(1, "b", swap(1, range(3), dead))
    assert ranks.heard == {("a", 0): [0], ("b", 0): [0], ("a", 1): [0, 1], ("b", 1): [0, 1]}


@pytest.mark.parametrize("calls", range(12))
def test_a_rank_that_was_left_out_never_reads_a_deleted_key(store, calls):
    """It is stopped before one of its calls to the store, while the other rank goes on."""
    ranks, made = Ranks([store, Watched(store)]), itertools.count()
    ranks.begin(0, "a", swap(0, [0]))
    ranks.stores[1].before = lambda name: next(made) == calls and ranks.begin(0, "b", swap(0, [0]))
    exchange = ranks.begin(1, "a", swap(1, [0, 1]), scheduler=Scheduler())
    assert not exchange.over or "Rank 0 took this rank for dead" in str(exchange.error)


def test_a_call_that_gave_up_before_its_turn_still_tells_the_others(store):
    ranks = Ranks([store] * 2)
    ranks.begin(0, "a", greet(ranks[0], range(2), "job"))
    with pytest.raises(TeamError, match="its turn"):
        ranks.scheduler.wait(ranks.begin(0, "b", swap(0, range(2))), 0.01)
    ranks.begin(1, "a", greet(ranks[1], range(2), "job"))
    assert "failed on rank 0" in str(ranks.begin(1, "b", swap(1, range(2))).error)


def test_time_in_which_the_process_was_suspended_does_not_count(monkeypatch):
    slept, suspensions = [], {5: 60, 50: 3600}

    def monotonic():
        return sum(slept) + sum(seconds for turn, seconds in suspensions.items() if turn <= len(slept))

    monkeypatch.setattr(base, "time", types.SimpleNamespace(monotonic=monotonic, sleep=slept.append))
    for _ in base.polls(4):
        pass
    assert 2.9 < sum(slept) < 4
