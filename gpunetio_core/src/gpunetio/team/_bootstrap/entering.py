"""How living ranks find each other on a store that earlier jobs may have left in any state.

A value counts only if it repeats a nonce that its reader has just drawn, which no dead process can have seen:

1. Each rank sets its hello, with a nonce. Rank 0's names the team.
2. Rank 0 answers each hello with that nonce and the team's.
3. Each rank repeats the team's in its hello.
4. Once all have, rank 0 admits them.

A restarted rank starts in the same way, and a survivor answers it with an invitation. Every version keeps these forms.
Hellos and answers are never deleted, so `multi_get` cannot block on them."""

import contextlib
from collections.abc import Sequence
from typing import Any, TypeVar

from pydantic import Field, ValidationError

from gpunetio._core.wording import name_ranks
from gpunetio._errors import TeamError
from gpunetio.backend import Wire
from gpunetio.team._bootstrap.base import MOST_RANKS, Entry, check_agreement, polls
from gpunetio.team._bootstrap.keys import ROOT, draw_nonce, join, peek

# Versions that say no hello count their entries instead, and then read this from each rank.
_EARLIER_FIRST_ROUND = "1.0/0/1"
_REFUSAL = b'{"error": "It runs a later version of gpunetio. Run the same one on every rank."}'


class Hello(Wire):
    nonce: int = 0
    size: int = Field(default=0, ge=0, le=MOST_RANKS)
    team: int = 0
    waiting: bool = False


class Answer(Wire):
    nonce: int = 0
    team: int = 0
    admitted: bool = False


class Invitation(Wire):
    nonce: int = 0
    entry: Entry | None = None
    taken: bool = False


Note = TypeVar("Note", Hello, Answer, Invitation)


class Entrant:
    """One rank's one attempt."""

    def __init__(self, store: Any, rank: int, size: int, takes_back: bool) -> None:
        self._store, self._rank, self._size, self._takes_back = store, rank, size, takes_back
        nonce = draw_nonce()
        self._hello = Hello(nonce=nonce, size=size, team=0 if rank else nonce, waiting=True)
        self._widest = size  # of the sizes that living ranks gave
        self._created = 0  # so many ranks have both keys

    def enter(self, timeout: float) -> Entry:
        store, refusal = self._store, join(ROOT, _EARLIER_FIRST_ROUND, self._rank)
        was_here = _read(store, Hello, self._rank).nonce != 0
        store.multi_set([_key(Hello, self._rank), refusal], [_encode(self._hello), _REFUSAL])
        try:
            for _ in polls(timeout):
                if self._follow() if self._rank else self._lead():
                    return Entry(team=self._hello.team, ranks=tuple(range(self._size)))
                if self._takes_back and (entry := self._take_invitation()):
                    return entry
            raise self._timed_out(timeout, was_here)
        finally:
            with contextlib.suppress(RuntimeError):  # the store's failure is being raised, or the next call will
                self._revise(waiting=False)
                store.delete_key(refusal)

    def _lead(self) -> bool:
        team = self._hello.team
        hellos, answers = self._read_all(Hello), self._read_all(Answer)
        self._check_not_replaced(hellos[0])
        living = [hello for hello in hellos if hello.waiting and hello.team == team]
        # If sizes differ, all who may come are admitted, so that the first round tells them all.
        self._widest = max(hello.size for hello in living)
        admitted = len(living) == self._widest
        due = {}
        for rank, (hello, old) in enumerate(zip(hellos, answers, strict=True)):
            new = Answer(nonce=hello.nonce, team=team, admitted=admitted)
            # An admission to the last team stays, since its rank may not have seen it yet.
            if rank and hello.waiting and new != old and not (old.admitted and old.nonce == hello.nonce):
                due[_key(Answer, rank)] = _encode(new)
        if due:
            self._store.multi_set(list(due), list(due.values()))
        return admitted

    def _follow(self) -> bool:
        answer = _read(self._store, Answer, self._rank)
        if answer.nonce != self._hello.nonce:
            return False
        if answer.team != self._hello.team:
            self._check_not_replaced(self._revise(team=answer.team))
        return answer.admitted

    def _take_invitation(self) -> Entry | None:
        seen = peek(self._store, key := _key(Invitation, self._rank))
        if (invitation := _decode(Invitation, seen)).nonce != self._hello.nonce:
            return None
        taken = _encode(invitation.model_copy(update={"taken": True}))
        return invitation.entry if self._store.compare_set(key, seen, taken) == taken else None

    def _revise(self, **changes: object) -> Hello:
        """Gives what the store then has, which is another process's if that came later as this rank."""
        old, self._hello = self._hello, self._hello.model_copy(update=changes)
        return _decode(Hello, self._store.compare_set(_key(Hello, self._rank), _encode(old), _encode(self._hello)))

    def _check_not_replaced(self, stored: Hello) -> None:
        if stored.nonce != self._hello.nonce:
            raise TeamError(
                f"Team(): another process or thread has entered this store as rank {self._rank}. Give each its own "
                "rank, and teams that start side by side a PrefixStore each.",
                ranks=[self._rank],
            )

    def _read_all(self, kind: type[Note]) -> list[Note]:
        if self._created < self._widest:
            keys = [_key(one, rank) for one in (Hello, Answer) for rank in range(self._created, self._widest)]
            for key in () if self._store.check(keys) else keys:
                self._store.compare_set(key, b"", b"{}")
            self._created = self._widest
        values = self._store.multi_get([_key(kind, rank) for rank in range(self._widest)])
        return [_decode(kind, value) for value in values]

    def _timed_out(self, timeout: float, was_here: bool) -> TeamError:
        hellos, team = self._read_all(Hello), self._hello.team
        self._check_not_replaced(hellos[self._rank])
        came = {rank: hello for rank, hello in enumerate(hellos) if team and hello.team == team}
        check_agreement("Team()", "the team's size", {rank: str(hello.size) for rank, hello in came.items()})
        if team:
            absent = [rank for rank in range(self._size) if rank not in came]
            absent = absent or [rank for rank, hello in came.items() if not hello.waiting] or [0]
        else:  # without rank 0, a living rank's hello looks like a dead one's
            absent = [rank for rank, hello in enumerate(hellos) if not (rank and hello.nonce)]
        words = [f"Team() waited {timeout:g} s for {name_ranks(absent)} in vain."]
        words += self._other_causes(absent, hellos[0])
        words.append("Every rank must make the same calls, in order; or raise timeout=.")
        if was_here and self._takes_back:
            words.append(f"If only this rank was restarted, the others must call rejoin({self._rank}).")
        return TeamError(" ".join(words), "timeout", absent)

    def _other_causes(self, absent: Sequence[int], first: Hello) -> list[str]:
        causes = []
        if first.size not in (0, self._size):
            causes.append(
                f"The ranks may disagree on the team's size: it is {self._size} here, and was {first.size} when rank 0 "
                "last came."
            )
        if earlier := [rank for rank in absent if self._store.check([join(ROOT, "entries", rank)])]:
            causes.append(
                f"An earlier version of gpunetio has entered this store as {name_ranks(earlier)}: run the same one on "
                "every rank."
            )
        return causes


def invite(store: Any, rank: int, entry: Entry) -> None:
    """Addresses the invitation to whichever process last said hello as that rank, until one has taken it."""
    hello, seen = _read(store, Hello, rank), peek(store, key := _key(Invitation, rank))
    old, new = _decode(Invitation, seen), Invitation(nonce=hello.nonce, entry=entry)
    if hello.waiting and new != old and not (old.taken and old.entry == entry):
        store.compare_set(key, seen or b"", _encode(new))


def withdraw_invitation(store: Any, rank: int) -> None:
    store.delete_key(_key(Invitation, rank))


def _key(kind: type[Wire], rank: int) -> str:
    return join(ROOT, kind.__name__.lower(), rank)


def _read(store: Any, kind: type[Note], rank: int) -> Note:
    return _decode(kind, peek(store, _key(kind, rank)))


def _encode(note: Wire) -> bytes:
    return note.model_dump_json().encode()


def _decode(kind: type[Note], value: bytes | None) -> Note:
    """What cannot be read is as good as nothing: a living rank will overwrite it."""
    try:
        return kind.model_validate_json(value or b"{}")
    except ValidationError:
        return kind()
