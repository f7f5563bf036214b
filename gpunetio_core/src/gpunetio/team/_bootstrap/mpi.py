"""Mail by MPI's point-to-point calls. Its collectives could neither time out nor say who is missing."""

import collections
import itertools
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from mpi4py import MPI

from gpunetio._errors import UsageError
from gpunetio.team._bootstrap.base import SEPARATOR, Bootstrap, Entry

TAG = 32761  # near the greatest that every MPI allows

_ATTRIBUTE = MPI.Comm.Create_keyval()


def bootstrap_of(communicator: Any) -> Bootstrap:
    """One for all of a communicator's teams, since it holds mail that came early."""
    if communicator == MPI.COMM_NULL or communicator.Is_inter():
        raise UsageError("A team needs an intracommunicator that this rank belongs to, such as MPI.COMM_WORLD.")
    if (bootstrap := communicator.Get_attr(_ATTRIBUTE)) is None:
        communicator.Set_attr(_ATTRIBUTE, bootstrap := MpiBootstrap(_Mail(communicator), range(communicator.size)))
    return bootstrap  # type: ignore[no-any-return]


class MpiBootstrap(Bootstrap):
    def __init__(self, mail: "_Mail", members: Sequence[int], prefix: str = "") -> None:
        """`members` are ranks of the communicator."""
        self._mail, self._members, self._prefix = mail, members, prefix
        self.rank, self.size = members.index(mail.rank), len(members)
        self._teams = itertools.count(1)

    def enter(self, timeout: float) -> Entry:
        """A communicator dies with its job, so a count is enough."""
        return Entry(team=next(self._teams), ranks=tuple(range(self.size)))

    def subset(self, ranks: Sequence[int], name: str) -> Bootstrap:
        return MpiBootstrap(self._mail, [self._members[rank] for rank in ranks], f"{self._prefix}{name}:")

    def post(self, topic: str, to: Sequence[int], common: bytes, personal: Mapping[int, bytes]) -> None:
        for rank in to:
            parts = (common, personal[rank]) if personal else (common,)
            self._mail.send(self._prefix + topic, self._members[rank], parts)

    def have_posted(self, topic: str, senders: Sequence[int]) -> bool:
        self._mail.make_progress()
        # A send that is under way moves only while this rank is inside MPI, so it must not leave yet.
        settled = self._mail.arrived[self._prefix + topic].keys() - self._mail.owed(self._prefix + topic)
        return all(self._members[rank] in settled for rank in senders)

    def read(self, topic: str, senders: Sequence[int]) -> list[bytes]:
        arrived = self._mail.arrived[self._prefix + topic]
        return [arrived[self._members[rank]][0] for rank in senders]

    def read_personal(self, topic: str, senders: Sequence[int]) -> list[bytes]:
        arrived = self._mail.arrived[self._prefix + topic]
        return [arrived[self._members[rank]][-1] for rank in senders]

    def finish(self, topic: str, senders: Sequence[int]) -> None:
        del self._mail.arrived[self._prefix + topic]


class _Mail:
    """What is under way on one communicator, for all of its teams and subteams."""

    def __init__(self, communicator: Any) -> None:
        self._communicator, self.rank = communicator, communicator.rank
        self._sending: list[tuple[Any, str, int, bytes]] = []
        self._receiving: list[tuple[Any, int, bytearray]] = []
        self.arrived: collections.defaultdict[str, dict[int, list[bytes]]] = collections.defaultdict(dict)
        self._lock = threading.Lock()  # each team may have a thread of its own

    def send(self, topic: str, rank: int, parts: Sequence[bytes]) -> None:
        message = SEPARATOR.join((topic.encode(), *parts))
        with self._lock:
            self._sending.append((self._communicator.Isend([message, MPI.BYTE], rank, TAG), topic, rank, message))

    def owed(self, topic: str) -> set[int]:
        return {rank for _, about, rank, _ in self._sending if about == topic}

    def make_progress(self) -> None:
        with self._lock:
            self._sending = [send for send in self._sending if not send[0].Test()]
            self._receive()

    def _receive(self) -> None:
        status = MPI.Status()
        while (matched := self._communicator.Improbe(MPI.ANY_SOURCE, TAG, status)) is not None:
            room = bytearray(status.Get_count(MPI.BYTE))
            self._receiving.append((matched.Irecv([room, MPI.BYTE]), status.Get_source(), room))
        receiving, self._receiving = self._receiving, []
        for request, sender, room in receiving:
            if not request.Test():
                self._receiving.append((request, sender, room))
                continue
            topic, _, parts = bytes(room).partition(SEPARATOR)
            self.arrived[topic.decode(errors="replace")][sender] = parts.split(SEPARATOR)
