import collections
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence

from gpunetio._core.wording import name_ranks
from gpunetio._errors import TeamError
from gpunetio.backend import Wire

MOST_RANKS = 4096
LONGEST_PAUSE = 0.01  # seconds
LONGEST_TURN = 1.0  # seconds
SEPARATOR = b"\0"  # in no topic and no JSON


class Entry(Wire):
    """Which team a rank joins, and with whom."""

    team: int  # no other team on its store or communicator has it, of this job or an earlier one
    rejoins: int = 0  # how many were tried before
    ranks: tuple[int, ...]

    @property
    def topic(self) -> str:
        return f"{self.team:x}.{self.rejoins}"


class Bootstrap(ABC):
    """Only `enter` waits for a peer. Ranks take its topics in one order, and post on each before they read it."""

    rank: int
    size: int

    @abstractmethod
    def enter(self, timeout: float) -> Entry: ...

    @abstractmethod
    def subset(self, ranks: Sequence[int], name: str) -> "Bootstrap":
        """A view in which `ranks[i]` is rank i. It needs no `enter`, and its topics are private to `name`."""

    @abstractmethod
    def post(self, topic: str, to: Sequence[int], common: bytes, personal: Mapping[int, bytes]) -> None: ...

    @abstractmethod
    def have_posted(self, topic: str, senders: Sequence[int]) -> bool: ...

    @abstractmethod
    def read(self, topic: str, senders: Sequence[int]) -> list[bytes]:
        """What each posted to all."""

    @abstractmethod
    def read_personal(self, topic: str, senders: Sequence[int]) -> list[bytes]:
        """What each posted to this rank alone."""

    @abstractmethod
    def finish(self, topic: str, senders: Sequence[int]) -> None:
        """These have posted on this topic, so they need no earlier one."""


def check_agreement(call: str, name: str, values: Mapping[int, str]) -> None:
    """Blames all but the largest group."""
    groups = collections.defaultdict(list)
    for rank, value in values.items():
        groups[value].append(rank)
    if len(groups) > 1:
        ordered = sorted(groups.items(), key=lambda group: -len(group[1]))
        sides = "; ".join(f"{value:.100} on {name_ranks(ranks)}" for value, ranks in ordered[:8])
        odd = [rank for _, ranks in ordered[1:] for rank in ranks]
        raise TeamError(f"{call}: the ranks disagree on {name:.100}: {sides}. Make it the same.", ranks=odd)


def polls(timeout: float) -> Iterator[None]:
    """A turn at once, and then with growing pauses until the time is up.

    A long turn counts for little: the process was suspended in it, and so may its peers have been."""
    longest = max(min(timeout / 8, LONGEST_TURN), 2 * LONGEST_PAUSE)
    waited, last = 0.0, time.monotonic()
    yield
    while waited < timeout:
        time.sleep(min(waited / 8 + 0.0001, LONGEST_PAUSE))
        now = time.monotonic()
        waited, last = waited + min(now - last, longest), now
        yield
