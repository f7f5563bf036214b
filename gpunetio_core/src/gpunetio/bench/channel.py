"""Messages between two `gpunetio bench` processes.

Each end sends "gpunetio-bench VERSION\\n", then frames: a 4-byte big-endian length, and that much JSON. An empty frame
is a heartbeat, so that an end which is busy can be told from one which is stuck.
"""

import collections
import contextlib
import threading
import time
from typing import Self, TypeVar

from pydantic import ValidationError

from gpunetio.backend import Wire
from gpunetio.bench.sockets import Connection, PeerError
from gpunetio.errors import Error, QueueError, WireError

GREETING = b"gpunetio-bench "
VERSION = 1
MAX_FRAME = 2 << 20
MAX_UNREAD = 4  # the ends take turns, so more is a flood
HEARTBEAT = 0.2  # seconds
FIRST_WORD = 10.0  # seconds for a caller's greeting, which it sends as soon as it connects
LAST_WORD = 2.0

Message = TypeVar("Message", bound=Wire)


class Failure(Wire):
    failure: str


class Channel:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._unread: collections.deque[bytes] = collections.deque()
        self._lock = threading.Lock()
        self._over = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="gpunetio-heartbeat", daemon=True)

    def __enter__(self) -> Self:
        self._connection.write(b"%s%d\n" % (GREETING, VERSION))
        self._read_greeting()
        self._heard = time.monotonic()
        self._heart.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if isinstance(error, QueueError):
                self._blame_peer(error)
        finally:
            self._over.set()
            self._heart.join()
            if isinstance(error, Error | KeyboardInterrupt):
                self.send(Failure(failure=str(error) or "It was interrupted."))

    def send(self, message: Wire) -> None:
        self._write(message.model_dump_json().encode())

    def receive(self, model: type[Message]) -> Message:
        while not self._unread:
            self._read_frame()
        try:
            return model.model_validate_json(self._unread.popleft())
        except ValidationError as invalid:
            first = invalid.errors()[0]
        place = "".join(f"{part}: " for part in first["loc"])
        raise self.nonsense(f"a damaged {model.__name__.lower()} message ({place}{first['msg']})")

    def watch(self) -> None:
        """Raises if the peer has failed, gone or fallen silent."""
        until = time.monotonic() + HEARTBEAT
        while self._connection.readable() and time.monotonic() < until:
            self._read_frame()
        if time.monotonic() - self._heard > self._connection.timeout:
            raise self._connection.silence(self._connection.timeout)

    def nonsense(self, what: str) -> PeerError:
        peer = self._connection.peer
        return PeerError(f"The peer at {peer} sent {printable(what)}. Run the same release of gpunetio at both ends.")

    def _blame_peer(self, error: QueueError) -> None:
        """A queue fails when its peer does, and news of the cause comes a little later."""
        until = time.monotonic() + LAST_WORD
        try:
            while time.monotonic() < until:
                self._connection.readable(HEARTBEAT)
                self.watch()
        except PeerError as cause:
            raise PeerError(f"{cause} Here: {error}") from None

    def _read_greeting(self) -> None:
        connection = self._connection
        patience = min(connection.timeout, FIRST_WORD) if connection.listening else connection.timeout
        line = b""
        while True:
            line += connection.read(1, patience)  # singly, so that garbage is refused however short it is
            start, version = line[: len(GREETING)], line[len(GREETING) :]
            if version.endswith(b"\n") and version[:-1].isdigit():
                break
            if not GREETING.startswith(start) or len(version) > 9 or (version and not version.isdigit()):
                with contextlib.suppress(PeerError):
                    line += connection.peek(24)
                raise PeerError(
                    f"The peer at {connection.peer} is not `gpunetio bench`: it began with {line!r}. Check the "
                    "address and port. If it is another benchmark tool, `gpunetio bench --help` has the option for it."
                )
        if int(version) != VERSION:
            raise WireError(
                f"The peer at {connection.peer} speaks version {int(version)} of the benchmark's protocol, and this "
                f"gpunetio speaks version {VERSION}. Install the same release at both ends."
            )

    def _read_frame(self) -> None:
        length = int.from_bytes(self._connection.read(4))
        if length > MAX_FRAME:
            raise self.nonsense(f"a message of {length} bytes, where the limit is {MAX_FRAME}")
        frame = self._connection.read(length)
        self._heard = time.monotonic()
        if not frame:
            return
        with contextlib.suppress(ValidationError):
            failure = Failure.model_validate_json(frame).failure
            raise PeerError(f"The peer at {self._connection.peer} failed: {printable(failure)}")
        if len(self._unread) == MAX_UNREAD:
            raise self.nonsense("messages out of turn")
        self._unread.append(frame)

    def _write(self, frame: bytes) -> None:
        with self._lock:
            self._connection.write(len(frame).to_bytes(4) + frame)

    def _beat(self) -> None:
        while not self._over.wait(HEARTBEAT):
            self._write(b"")


def printable(text: str) -> str:
    """A peer's words, made safe for a terminal."""
    return "".join(letter if letter.isprintable() else " " for letter in text[:1000])
