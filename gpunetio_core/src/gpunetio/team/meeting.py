"""A call that all ranks make, as rounds of letters. Whatever goes wrong on one rank is raised on all.

Each call is a generator that yields what it says in a round. So one thread can make it for every rank in turn."""

import collections
import threading
from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from pydantic import ValidationError

from gpunetio.backend import Wire
from gpunetio.errors import Error, TeamError
from gpunetio.team.mail import Mailbox
from gpunetio.team.mail.base import polls
from gpunetio.team.words import name_ranks

LONGEST_LETTER = 1 << 20  # bytes
LONGEST_QUOTE = 500  # characters of a peer's text

Body = TypeVar("Body", bound=Wire)
Result = TypeVar("Result")


class Letter(Wire):
    """Every version keeps this form, so that ranks of different versions can say so."""

    gpunetio: Literal["team"] = "team"
    error: str | None = None
    facts: dict[str, str] = {}  # noqa: RUF012 - pydantic copies it
    body: str = "{}"


@dataclass(frozen=True)
class Round:
    ranks: Sequence[int]
    body: Wire
    facts: Mapping[str, object] = field(default_factory=dict)  # on which all must agree
    personal: Mapping[int, Wire] = field(default_factory=dict)  # for every rank or for none
    dead: Callable[[], Collection[int]] = frozenset  # those to go on without


Steps = Generator[Round, dict[int, tuple[Any, Any]], Result]


def say(ranks: Sequence[int], body: Body, **more: Any) -> Steps[dict[int, Body]]:
    """One round. Gives what each rank said."""
    return {rank: common for rank, (common, _) in (yield Round(ranks, body, **more)).items()}


def say_to_each(common: Wire, personal: Mapping[int, Body]) -> Steps[dict[int, tuple[Any, Body]]]:
    return (yield Round(list(personal), common, personal=personal))


def failing(error: BaseException) -> Steps[None]:
    """For a call that failed before its first round."""
    yield from ()
    raise error


class Meeting:
    def __init__(self, mailbox: Mailbox, topic: str, call: str, ranks: Sequence[int], steps: Steps[None]) -> None:
        self._mailbox, self._topic, self._call, self._steps = mailbox, topic, call, steps
        self._round = Round(ranks, Wire())
        self.rounds = 0
        self.over = False
        self.error: BaseException | None = None

    def advance(self) -> bool:
        """Whether it got any further. It waits for no peer."""
        try:
            heard = self._listen() if self.rounds else None
            if self.rounds and heard is None:
                return False
            self._round = self._steps.send(heard)  # type: ignore[arg-type]
            facts = {name: str(value) for name, value in ({"the call": self._call} | dict(self._round.facts)).items()}
            self._post(Letter(facts=facts, body=self._round.body.model_dump_json()), self._round.personal)
        except StopIteration:
            self.over = True
        except BaseException as error:
            self.abandon(error)
            if not isinstance(error, Exception):
                raise
        return True

    def abandon(self, error: BaseException) -> None:
        self.over, self.error = True, error
        self._steps.close()
        try:
            self._post(Letter(error=f"{error}" or type(error).__name__), {})
        except Error as also:
            error.add_note(f"The other ranks were not told: {also}")

    def expire(self, timeout: float) -> None:
        absent = self._absent() if self.rounds else []
        present = [rank for rank in self._round.ranks if rank not in absent]
        try:
            if absent:  # the cause may be among the letters that did come, such as another size
                self._read_letters(present)
            message = f"{self._call} waited {timeout:g} s for {name_ranks(absent) if absent else 'its turn'} in vain."
            raise TeamError(
                f"{message} Every rank must make the same calls, in order; or raise timeout=.", "timeout", absent
            )
        except TeamError as error:
            self.abandon(error)

    @property
    def _subject(self) -> str:
        return f"{self._topic}/{self.rounds}"

    def _post(self, letter: Letter, personal: Mapping[int, Wire]) -> None:
        self.rounds += 1
        parts = {rank: part.model_dump_json().encode() for rank, part in personal.items()}
        self._mailbox.post(self._subject, self._round.ranks, letter.model_dump_json().encode(), parts)

    def _absent(self) -> list[int]:
        return [rank for rank in self._round.ranks if not self._mailbox.have_posted(self._subject, [rank])]

    def _listen(self) -> dict[int, tuple[Any, Any]] | None:
        ranks = self._round.ranks
        if not self._mailbox.have_posted(self._subject, ranks):
            dead = self._round.dead()
            ranks = [rank for rank in ranks if rank not in dead]
            if len(ranks) == len(self._round.ranks) or not self._mailbox.have_posted(self._subject, ranks):
                return None
        letters = self._read_letters(ranks)
        bodies = [self._parse(type(self._round.body), letter.body, rank) for rank, letter in letters.items()]
        parts: Iterable[Wire | None] = [None] * len(ranks)
        if own := self._round.personal.get(self._mailbox.rank):
            texts = self._mailbox.read_personal(self._subject, ranks)
            parts = [self._parse(type(own), text, rank) for rank, text in zip(ranks, texts, strict=True)]
        self._mailbox.finish(self._subject)
        return dict(zip(ranks, zip(bodies, parts, strict=True), strict=True))

    def _read_letters(self, ranks: Sequence[int]) -> dict[int, Letter]:
        texts = self._mailbox.read(self._subject, ranks)
        letters = {rank: self._parse(Letter, text, rank) for rank, text in zip(ranks, texts, strict=True)}
        if failed := {rank: letter.error for rank, letter in letters.items() if letter.error}:
            first = min(failed)
            more = f" It also failed on {name_ranks(set(failed) - {first})}." if len(failed) > 1 else ""
            raise TeamError(
                f"{self._call} failed on rank {first}: {failed[first]:.{LONGEST_QUOTE}}{more}", ranks=failed
            )
        for name in dict.fromkeys(name for letter in letters.values() for name in letter.facts):
            self._compare(name, {rank: letter.facts.get(name, "missing") for rank, letter in letters.items()})
        return letters

    def _compare(self, name: str, values: Mapping[int, str]) -> None:
        groups = collections.defaultdict(list)
        for rank, value in values.items():
            groups[value].append(rank)
        if len(groups) > 1:
            ordered = sorted(groups.items(), key=lambda group: -len(group[1]))
            sides = "; ".join(f"{value:.100} on {name_ranks(ranks)}" for value, ranks in ordered[:8])
            odd = [rank for _, ranks in ordered[1:] for rank in ranks]
            raise TeamError(f"{self._call}: the ranks disagree on {name:.100}: {sides}. Make it the same.", ranks=odd)

    def _parse(self, model: type[Body], text: str | bytes, rank: int) -> Body:
        try:
            if len(text) <= LONGEST_LETTER:
                return model.model_validate_json(text)
            problem = f"it has {len(text)} bytes"
        except ValidationError as invalid:
            problem = invalid.errors()[0]["msg"]
        raise TeamError(
            f"{self._call}: what rank {rank} sent cannot be read: {problem}. Run the same gpunetio on every rank, and "
            "keep other traffic off its keys and its MPI tag.",
            ranks=[rank],
        )


class Agenda:
    """The meetings under way, in order for each rank. Ranks in one process have one between them."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._waiting: collections.defaultdict[int, collections.deque[Meeting]]
        self._waiting = collections.defaultdict(collections.deque)

    def add(self, rank: int, meeting: Meeting) -> None:
        with self._lock:
            self._waiting[rank].append(meeting)
            self._advance()

    def wait(self, meeting: Meeting, timeout: float) -> None:
        """Raises what went wrong. The timeout is for each round."""
        try:
            while not meeting.over:
                self._await_round(meeting, timeout)
        except KeyboardInterrupt as interrupt:
            with self._lock:
                if not meeting.over:
                    meeting.abandon(interrupt)
            raise
        if meeting.error:
            raise meeting.error

    def _await_round(self, meeting: Meeting, timeout: float) -> None:
        rounds = meeting.rounds
        for _ in polls(timeout):
            self._advance()
            if meeting.over or meeting.rounds > rounds:
                return
        with self._lock:
            if not meeting.over:
                meeting.expire(timeout)

    def _advance(self) -> None:
        with self._lock:
            progress = True
            while progress:
                progress = False
                for meetings in self._waiting.values():
                    while meetings and (meetings[0].over or meetings[0].advance()):
                        progress = True
                        if meetings[0].over:
                            meetings.popleft()
