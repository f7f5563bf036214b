"""Random collectives, checked against NumPy, while ranks are killed, stopped and resumed at random moments.

A seed fixes the calls, the victims and the pauses, though not where in a call a blow lands."""

import collections
import contextlib
import importlib.util
import random
import time

import pytest

import gpunetio

from .chaos import DEADLINE, ROUTES, SIZE, AllOutError, Job

pytestmark = pytest.mark.slow

STEPS = 12  # that the living must finish between two blows


class Director:
    """Each public method is one misfortune, and ends when the job has got over it."""

    def __init__(self, job, seed):
        self._job, self._random = job, random.Random(seed)
        self.living = list(range(SIZE))
        self._settle()

    def suspend(self):
        """The whole job, for longer than the deadline."""
        self._job.stop(*self._shuffled())
        before = self._troubles()
        time.sleep(DEADLINE * self._random.uniform(1.1, 1.5))
        self._job.resume(*self._shuffled())
        self._settle()
        assert self._troubles() == before, self._job.story()

    def kill(self):
        victim, *survivors = self._shuffled()
        self._job.kill(victim)
        epoch = self._job.log(victim)[-1].epoch
        self._settle(survivors)
        first = {
            next(one[:2] for one in self._job.log(r) if (one.epoch, one.event) == (epoch, "failed")) for r in survivors
        }
        assert len(first) == 1, f"One death failed different collectives.\n{self._job.story()}"

    def kill_two(self):
        """The second dies in the same collective as the first, or while the rest shrink."""
        first, second, *survivors = self._shuffled()
        self._job.kill(first)
        time.sleep(self._random.choice([0, 0.003, 0.03, DEADLINE / 2]) * self._random.uniform(0.5, 1.5))
        self._job.kill(second)
        self._settle(survivors)

    def evict(self):
        """A rank sleeps until the others have gone on without it, and wakes in their midst."""
        victim, *survivors = self._shuffled()
        self._job.stop(victim)
        self._settle(survivors)
        self._job.resume(victim)
        self._await_out([victim])
        self._settle(survivors)

    def doze(self):
        """A rank wakes at about the time when the others give it up, so it may stay or go."""
        self._job.stop(victim := self._shuffled()[0])
        time.sleep(DEADLINE * self._random.uniform(0.3, 1.1))
        self._job.resume(victim)
        self._settle()

    def stutter(self):
        """Short stops, which leave ranks far apart within a collective."""
        for _ in range(25):
            victims = self._shuffled()[: self._random.randint(1, 2)]
            self._job.stop(*victims)
            time.sleep(self._random.uniform(0, 0.08))
            self._job.resume(*victims)
            time.sleep(self._random.uniform(0, 0.02))
        self._settle()

    def partition(self):
        """A majority sleeps, and the rest must not go on. Once awake, it goes on without them."""
        ranks = self._shuffled()
        minority, majority = ranks[: (len(ranks) - 1) // 2], ranks[(len(ranks) - 1) // 2 :]
        self._job.stop(*majority)
        self._await_out(minority)
        self._job.resume(*majority)
        try:
            self._settle(majority)
        except AllOutError:
            if not self._has_overlooked(minority, majority):
                raise
            self.living = []

    def _has_overlooked(self, awake, asleep):
        """A rank that slept just before its vote, when most had cast theirs, is rightly given up. The call ends well
        without it, and too few may be left."""
        ended_well = {one[:2] for rank in awake for one in self._job.log(rank) if one.event == "ok"}
        return any(
            one[:2] in ended_well for rank in asleep for one in self._job.log(rank) if "gave it up" in one.detail
        )

    def _shuffled(self):
        return self._random.sample(self.living, len(self.living))

    def _troubles(self):
        return [one for rank in range(SIZE) for one in self._job.log(rank) if one.event != "ok"]

    def _await_out(self, ranks):
        self._job.until(lambda logs: all(logs[rank][-1].event == "out" for rank in ranks), f"{ranks} are out")

    def _settle(self, expected=None):
        """Waits until one group has all of its members working again, and then for the next blow's moment."""
        marks = [len(self._job.log(rank)) for rank in range(SIZE)]

        def working(logs):
            latest = [log[mark:][-STEPS:] for log, mark in zip(logs, marks, strict=True)]
            busy = [rank for rank, some in enumerate(latest) if [one.event for one in some] == ["ok"] * STEPS]
            return busy if all(latest[rank][-1].living == busy for rank in busy) else []

        self.living = working(self._job.until(working, "the living work again"))
        assert expected is None or self.living == sorted(expected), self._job.story()
        time.sleep(self._random.uniform(0, 0.2))
        if self._random.random() < 0.8:
            self._job.await_a_collective(self.living)


def assert_one_line_of_groups(job):
    groups = collections.defaultdict(set)
    for rank in range(SIZE):
        for record in job.log(rank):
            assert rank in record.living, job.story()
            groups[record.epoch].add(tuple(record.living))
    assert all(len(found) == 1 for found in groups.values()), f"Two groups went on.\n{job.story()}"
    for epoch in range(1, len(groups)):
        (before,), (after,) = groups[epoch - 1], groups[epoch]
        assert set(after) <= set(before), job.story()
        assert 2 * len(after) > len(before), f"A minority went on.\n{job.story()}"


def random_story(seed):
    """Three ranks at most are lost, one or two at a time, so that a majority always remains."""
    chance = random.Random(seed)
    heavy = chance.choice([["kill_two"], ["partition"], chance.choices(["kill", "evict", "doze"], k=2)])
    story = [*heavy, chance.choice(["kill", "evict", "doze"])]
    for light in ("suspend", "stutter"):
        story.insert(chance.randint(0, len(story)), light)
    return story


STORIES = [
    ("p2p", 1, ["stutter", "evict", "suspend", "kill", "doze"]),
    ("soft", 2, ["kill", "suspend", "stutter", "evict"]),
    ("groups", 3, ["suspend", "partition", "stutter", "kill"]),
]
MORE = [(route, seed, random_story(seed)) for seed, route in enumerate(list(ROUTES) * 6, 10)]


@pytest.mark.parametrize(
    ("route", "seed", "story"),
    [
        pytest.param(*row, id=f"{row[0]}-{row[1]}", marks=[pytest.mark.thorough] * (row in MORE))
        for row in STORIES + MORE
    ],
)
def test_no_result_is_wrong_and_only_one_group_goes_on(tmp_path, missing_tool, route, seed, story):
    if not importlib.util.find_spec("torch"):
        missing_tool("pip install torch")
    for team in gpunetio.Team.local(2, also=["dma"], p2p=route != "soft"):
        team.close()  # it has compiled the kernels, once for all
    with contextlib.closing(Job(tmp_path, route, seed)) as job:
        director = Director(job, seed)
        for misfortune in story:
            if director.living:
                getattr(director, misfortune)()
        assert_one_line_of_groups(job)
