"""Mail through a torch.distributed store. It outlives a rank, so a restarted one can come back through it.

A round takes a key for each sender, and one for each receiver of personal parts. Each rank deletes only its own."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gpunetio._errors import TeamError
from gpunetio.team._bootstrap import entering
from gpunetio.team._bootstrap.base import SEPARATOR, Bootstrap, Entry
from gpunetio.team._bootstrap.keys import ROOT, LocalStore, join, peek, reaching


@dataclass
class _Post:
    keys: list[str]
    readers: set[int]  # that may still need it


class StoreBootstrap(Bootstrap):
    def __init__(self, store: Any, rank: int, size: int, takes_back: bool, prefix: str = ROOT) -> None:
        self._store, self._prefix = store, prefix
        self.rank, self.size = rank, size
        self.takes_back = takes_back  # a restarted process can reach the same keys
        # Other stores append by writing the whole value again, so there a sender's key holds all of its parts.
        self._appends = hasattr(store, "has_extended_api") and store.has_extended_api()
        self._posts: dict[str, _Post] = {}  # by topic, oldest first
        self._left_out: set[int] = set()
        self._inviting: tuple[int, Entry] | None = None

    def enter(self, timeout: float) -> Entry:
        if isinstance(self._store, LocalStore) and not self.takes_back:  # Team.local's own, entered by one thread
            entry = Entry(team=self._store.team, ranks=tuple(range(self.size)))
        else:
            with reaching():
                entry = entering.Entrant(self._store, self.rank, self.size, self.takes_back).enter(timeout)
        self._prefix = join(ROOT, f"{entry.team:x}")
        return entry

    @contextlib.contextmanager
    def inviting(self, rank: int, entry: Entry) -> Iterator[None]:
        """While this rank waits for a round, a process that enters as `rank` gets `entry`."""
        self._inviting = rank, entry
        try:
            yield
        finally:
            self._inviting = None
            with reaching():
                entering.withdraw_invitation(self._store, rank)

    def subset(self, ranks: Sequence[int], name: str) -> Bootstrap:
        return StoreBootstrap(self._store, ranks.index(self.rank), len(ranks), False, f"{self._prefix}/{name}:")

    def post(self, topic: str, to: Sequence[int], common: bytes, personal: Mapping[int, bytes]) -> None:
        post = self._posts[topic] = _Post([self._key(topic, self.rank)], set(to))
        with reaching():
            for rank in set(range(self.size)) - post.readers - self._left_out:  # before the post: see _fetch
                self._store.set(self._key("left-out", rank), b"1")
                self._left_out.add(rank)
            if personal and self._appends:  # first, so that the common part vouches for them
                post.keys.append(self._key(topic, "to", self.rank))
                for rank, part in personal.items():
                    self._store.append(self._key(topic, "to", rank), _labelled(self.rank, part))
            else:
                common += b"".join(_labelled(rank, part) for rank, part in personal.items())
            self._store.set(post.keys[0], common)

    def have_posted(self, topic: str, senders: Sequence[int]) -> bool:
        with reaching():
            if self._inviting:
                entering.invite(self._store, *self._inviting)
            return bool(self._store.check([self._key(topic, rank) for rank in senders]))

    def read(self, topic: str, senders: Sequence[int]) -> list[bytes]:
        return [value.partition(SEPARATOR)[0] for value in self._fetch(topic, senders)]

    def read_personal(self, topic: str, senders: Sequence[int]) -> list[bytes]:
        if self._appends:
            with reaching():
                inbox = _by_label(peek(self._store, self._key(topic, "to", self.rank)) or b"")
            parts = [inbox.get(b"%d" % rank) for rank in senders]
        else:
            parts = [_by_label(value).get(b"%d" % self.rank) for value in self._fetch(topic, senders)]
        return _all_there(senders, parts)

    def finish(self, topic: str, senders: Sequence[int]) -> None:
        """A post stays for as long as one of its readers has not been heard from: that rank may only be stopped."""
        for earlier in list(itertools.takewhile(topic.__ne__, self._posts)):
            post = self._posts[earlier]
            post.readers.difference_update(senders)
            if not post.readers:
                del self._posts[earlier]
                with contextlib.suppress(RuntimeError):  # the store's own rank may have done its work and gone
                    for key in post.keys:
                        self._store.delete_key(key)

    def _fetch(self, topic: str, senders: Sequence[int]) -> list[bytes]:
        """`multi_get` blocks on a deleted key. A post outlasts this read unless it left this rank out, and its sender
        said so before the post that `have_posted` saw."""
        keys = [self._key(topic, rank) for rank in senders]
        with reaching():
            if keys and not self._store.check([self._key("left-out", self.rank)]):
                return list(self._store.multi_get(keys))
            return _all_there(senders, [peek(self._store, key) for key in keys])

    def _key(self, *parts: object) -> str:
        return join(self._prefix, *parts)


def _labelled(rank: int, part: bytes) -> bytes:
    return SEPARATOR.join((b"", b"%d" % rank, part))


def _by_label(value: bytes) -> dict[bytes, bytes]:
    fields = value.split(SEPARATOR)
    return dict(zip(fields[1::2], fields[2::2], strict=False))


def _all_there(senders: Sequence[int], values: Sequence[bytes | None]) -> list[bytes]:
    if None in values:
        rank = senders[values.index(None)]
        raise TeamError(f"Rank {rank} took this rank for dead, and went on without it. Restart this one.", ranks=[rank])
    return [value for value in values if value is not None]
