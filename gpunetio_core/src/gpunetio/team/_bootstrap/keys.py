"""What the bootstrap asks of a torch.distributed store, and a store for ranks in one process."""

import contextlib
import secrets
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from gpunetio._errors import TeamError

ROOT = "gpunetio"
_NEVER_STORED = b"?"


def draw_nonce() -> int:
    return secrets.randbits(62) + 1  # not from `random`, which programs seed


def join(*parts: object) -> str:
    return "/".join(map(str, parts))


def peek(store: Any, key: str) -> bytes | None:
    """A read that never blocks, as `get` does on a missing key."""
    value = bytes(store.compare_set(key, _NEVER_STORED, _NEVER_STORED))
    return None if value == _NEVER_STORED else value


@contextlib.contextmanager
def reaching() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # torch's errors derive from it
        cause = str(error).partition("\n")[0].rstrip(".")
        raise TeamError(f"The store failed: {cause}. Keep its server in a process that outlives the ranks.") from None


class LocalStore:
    """As much of a store as ranks in one process need."""

    def __init__(self) -> None:
        self.team = draw_nonce()  # for ranks that need not look for each other
        self._values: dict[str, bytes] = {}
        self._lock = threading.Lock()

    def has_extended_api(self) -> bool:
        return True

    def set(self, key: str, value: bytes) -> None:
        with self._lock:
            self._values[key] = value

    def multi_set(self, keys: Sequence[str], values: Sequence[bytes]) -> None:
        with self._lock:
            self._values.update(zip(keys, values, strict=True))

    def append(self, key: str, value: bytes) -> None:
        with self._lock:
            self._values[key] = self._values.get(key, b"") + value

    def compare_set(self, key: str, expected: bytes, desired: bytes) -> bytes:
        with self._lock:
            if self._values.get(key, b"") == expected:
                self._values[key] = desired
            return self._values.get(key, expected)

    def check(self, keys: Sequence[str]) -> bool:
        return all(key in self._values for key in keys)

    def multi_get(self, keys: Sequence[str]) -> list[bytes]:
        return [self._values[key] for key in keys]

    def delete_key(self, key: str) -> None:
        self._values.pop(key, None)
