"""A store for `Team`, with the calls of a torch.distributed one, so that the suite needs no PyTorch."""

import fcntl
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from gpunetio.backend import Wire
from gpunetio_conformance.ranks.orders import Refused
from gpunetio_conformance.script import eventually

MAX_KEYS = 256  # in one access
MAX_VALUE = 1 << 20
MAX_WRITTEN = 256 << 20  # bytes, over a folder's life
BLOCK = 4096  # what a file takes at least

Value = Annotated[str, Field(max_length=MAX_VALUE)]  # bytes, as Latin-1
Verb = Literal["get", "set", "add", "append", "compare_set", "delete"]


class Access(Wire):
    verb: Verb
    keys: Annotated[list[Annotated[str, Field(max_length=1000)]], Field(max_length=MAX_KEYS)]
    values: Annotated[list[Value], Field(max_length=MAX_KEYS)]


class Found(Wire):
    values: Annotated[list[Value | None], Field(max_length=MAX_KEYS)]


class Folder:
    """Keeps the values, a file for each. The threads and processes of one host may share it."""

    def __init__(self, path: Path) -> None:
        self.path, self._written = path, 0

    def access(self, access: Access) -> Found:
        # A key may be the other host's, and so is never a path.
        files = [self.path / hashlib.sha256(key.encode()).hexdigest() for key in access.keys]
        with (self.path / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            values = [file.read_bytes().decode("latin-1") if file.exists() else None for file in files]
            match access.verb, values, access.values:
                case "get", _, _:
                    return Found(values=values)
                case "delete", [_], _:
                    files[0].unlink(missing_ok=True)
                    return Found(values=values)
                case "set", _, new:
                    pass
                case "add", [old], [amount]:
                    new = [str(int(old or 0) + int(amount))]
                case "append", [old], [more]:
                    new = [(old or "") + more]
                case "compare_set", [old], [expected, desired]:
                    if (old or "") != expected:
                        return Found(values=[expected if old is None else old])
                    new = [desired]
                case _:
                    raise Refused(f"a store's {access.verb} of {len(files)} keys and {len(access.values)} values")
            self._written += sum(BLOCK + len(value) for value in new)
            if self._written > MAX_WRITTEN:
                raise Refused(f"more than {MAX_WRITTEN >> 20} MiB for a store")
            for file, value in zip(files, new, strict=True):
                file.write_bytes(value.encode("latin-1"))
        return Found(values=list(new))


class Store:
    def __init__(self, access: Callable[[Access], Found]) -> None:
        self._access = access

    def has_extended_api(self) -> bool:
        return True

    def set(self, key: str, value: str | bytes) -> None:
        self.multi_set([key], [value])

    def multi_set(self, keys: Sequence[str], values: Sequence[str | bytes]) -> None:
        self._do("set", keys, values)

    def get(self, key: str) -> bytes:
        return self.multi_get([key])[0]

    def multi_get(self, keys: Sequence[str]) -> list[bytes]:
        if None in (values := self._do("get", keys)):
            eventually(lambda: self.check(keys), f"the keys {keys}")
            values = self._do("get", keys)
        return [value or b"" for value in values]

    def check(self, keys: Sequence[str]) -> bool:
        return None not in self._do("get", keys)

    def add(self, key: str, amount: int) -> int:
        return int(self._do("add", [key], [str(amount)])[0] or 0)

    def append(self, key: str, value: str | bytes) -> None:
        self._do("append", [key], [value])

    def compare_set(self, key: str, expected: str | bytes, desired: str | bytes) -> bytes:
        return self._do("compare_set", [key], [expected, desired])[0] or b""

    def delete_key(self, key: str) -> bool:
        return self._do("delete", [key])[0] is not None

    def _do(self, verb: Verb, keys: Sequence[str], values: Sequence[str | bytes] = ()) -> list[bytes | None]:
        texts = [(value.encode() if isinstance(value, str) else bytes(value)).decode("latin-1") for value in values]
        found = self._access(Access(verb=verb, keys=list(keys), values=texts))
        return [None if text is None else text.encode("latin-1") for text in found.values]
