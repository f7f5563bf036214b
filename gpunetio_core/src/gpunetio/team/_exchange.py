"""A call that all ranks make, as rounds of messages. Whatever goes wrong on one rank is raised on all.

Each call is a generator that yields what it says in a round. So one thread can make it for every rank in turn."""

import collections
import threading
from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from pydantic import ValidationError

from gpunetio._core.wording import name_ranks
from gpunetio._errors import Error, TeamError
from gpunetio.backend import Wire
from gpunetio.team._bootstrap import Bootstrap
from gpunetio.team._bootstrap.base import check_agreement, polls

LONGEST_MESSAGE = 1 << 20  # bytes
LONGEST_QUOTE = 500  # characters of a peer's text

Body = TypeVar("Body", bound=Wire)
Result = TypeVar("Result")


class Message(Wire):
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
    dead: Callable[[], Collection[int]] = frozenset  # those to go on without, whatever they have posted


Steps = Generator[Round, dict[int, tuple[Any, Any]], Result]


def all_gather(ranks: Sequence[int], body: Body, **more: Any) -> Steps[dict[int, Body]]:
    """One round. Gives what each rank said."""
    return {rank: common for rank, (common, _) in (yield Round(ranks, body, **more)).items()}


def all_to_all(common: Wire, personal: Mapping[int, Body], **more: Any) -> Steps[dict[int, tuple[Any, Body]]]:
    return (yield Round(list(personal), common, personal=personal, **more))


def failing(error: BaseException) -> Steps[None]:
    """For a call that failed before its first round."""
    yield from ()
    raise error


class Exchange:
    def __init__(self, bootstrap: Bootstrap, topic: str, call: str, ranks: Sequence[int], steps: Steps[None]) -> None:
        self.bootstrap, self._topic, self.call, self._steps = bootstrap, topic, call, steps
        self._round = Round(ranks, Wire())
        self._has_turn = False
        self.rounds = 0
        self.over = False
        self.error: BaseException | None = None

    def advance(self) -> bool:
        """Whether it got any further. It waits for no peer."""
        had_turn, self._has_turn = self._has_turn, True
        if self.over:
            if self.error and not had_turn:
                self._tell(self.error)
            return True
        try:
            heard = self._listen() if self.rounds else None
            if self.rounds and heard is None:
                return False
            self._round = self._steps.send(heard)  # type: ignore[arg-type]
            facts = {name: str(value) for name, value in ({"the call": self.call} | dict(self._round.facts)).items()}
            self._post(Message(facts=facts, body=self._round.body.model_dump_json()), self._round.personal)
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
        if self._has_turn:  # a post out of turn would be deleted before its readers came to it
            self._tell(error)

    def expire(self, timeout: float) -> None:
        try:
            awaited = self._awaited() if self.rounds else []
            present = [rank for rank in awaited if self.bootstrap.have_posted(self._subject, [rank])]
            absent = sorted(set(awaited).difference(present))
            if absent:  # the cause may be among the messages that did come, such as another size
                self._read_messages(present)
            message = f"{self.call} waited {timeout:g} s for {name_ranks(absent) if absent else 'its turn'} in vain."
            raise TeamError(
                f"{message} Every rank must make the same calls, in order; or raise timeout=.", "timeout", absent
            )
        except TeamError as error:
            self.abandon(error)

    @property
    def _subject(self) -> str:
        return f"{self._topic}/{self.rounds}"

    def _tell(self, error: BaseException) -> None:
        try:
            self._post(Message(error=f"{error}" or type(error).__name__), {})
        except Error as also:
            error.add_note(f"The other ranks were not told: {also}")

    def _post(self, message: Message, personal: Mapping[int, Wire]) -> None:
        self.rounds += 1
        parts = {rank: part.model_dump_json().encode() for rank, part in personal.items()}
        self.bootstrap.post(self._subject, self._round.ranks, message.model_dump_json().encode(), parts)

    def _awaited(self) -> list[int]:
        dead = self._round.dead()
        return [rank for rank in self._round.ranks if rank not in dead]

    def _listen(self) -> dict[int, tuple[Any, Any]] | None:
        ranks = self._awaited()
        if not self.bootstrap.have_posted(self._subject, ranks):
            return None
        messages = self._read_messages(ranks)
        bodies = [self._parse(type(self._round.body), message.body, rank) for rank, message in messages.items()]
        parts: Iterable[Wire | None] = [None] * len(ranks)
        if own := self._round.personal.get(self.bootstrap.rank):
            texts = self.bootstrap.read_personal(self._subject, ranks)
            parts = [self._parse(type(own), text, rank) for rank, text in zip(ranks, texts, strict=True)]
        self.bootstrap.finish(self._subject, ranks)
        return dict(zip(ranks, zip(bodies, parts, strict=True), strict=True))

    def _read_messages(self, ranks: Sequence[int]) -> dict[int, Message]:
        texts = self.bootstrap.read(self._subject, ranks)
        messages = {rank: self._parse(Message, text, rank) for rank, text in zip(ranks, texts, strict=True)}
        if failed := {rank: message.error for rank, message in messages.items() if message.error}:
            first = min(failed)
            more = f" It also failed on {name_ranks(set(failed) - {first})}." if len(failed) > 1 else ""
            raise TeamError(f"{self.call} failed on rank {first}: {failed[first]:.{LONGEST_QUOTE}}{more}", ranks=failed)
        for name in dict.fromkeys(name for message in messages.values() for name in message.facts):
            values = {rank: message.facts.get(name, "missing") for rank, message in messages.items()}
            check_agreement(self.call, name, values)
        return messages

    def _parse(self, model: type[Body], text: str | bytes, rank: int) -> Body:
        try:
            if len(text) <= LONGEST_MESSAGE:
                return model.model_validate_json(text)
            problem = f"it has {len(text)} bytes"
        except ValidationError as invalid:
            problem = invalid.errors()[0]["msg"]
        raise TeamError(
            f"{self.call}: what rank {rank} sent cannot be read: {problem}. Run the same gpunetio on every rank, and "
            "keep other traffic off its keys and its MPI tag.",
            ranks=[rank],
        )


class Scheduler:
    """The exchanges under way, in order for each rank of each team. Ranks in one process have one between them."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._waiting: dict[tuple[int, Bootstrap], collections.deque[Exchange]] = {}

    def add(self, rank: int, exchange: Exchange) -> None:
        with self._lock:
            self._waiting.setdefault((rank, exchange.bootstrap), collections.deque()).append(exchange)
            self._advance()

    def wait(self, exchange: Exchange, timeout: float) -> None:
        """Raises what went wrong. The timeout is for each round."""
        try:
            while not exchange.over:
                self._await_round(exchange, timeout)
        except KeyboardInterrupt as interrupt:
            with self._lock:
                if not exchange.over:
                    exchange.abandon(interrupt)
            raise
        if exchange.error:
            raise exchange.error

    def _await_round(self, exchange: Exchange, timeout: float) -> None:
        rounds = exchange.rounds
        for _ in polls(timeout):
            self._advance()
            if exchange.over or exchange.rounds > rounds:
                return
        with self._lock:
            if not exchange.over:
                exchange.expire(timeout)

    def _advance(self) -> None:
        with self._lock:
            progress = True
            while progress:
                progress = False
                self._waiting = {line: exchanges for line, exchanges in self._waiting.items() if exchanges}
                for exchanges in list(self._waiting.values()):
                    while exchanges and exchanges[0].advance():
                        progress = True
                        if exchanges[0].over:
                            exchanges.popleft()
