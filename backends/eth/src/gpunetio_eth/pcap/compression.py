"""Compressed captures. One that is read is known by its first bytes, and one that is written by its name."""

import functools
import gzip
import sys
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAGIC_BYTES = 6
ERRORS = (OSError, EOFError, zlib.error, zstd.ZstdError)


@dataclass(frozen=True)
class Compression:
    suffixes: tuple[str, ...]
    magics: tuple[bytes, ...]
    open: Callable[..., Any] | None  # takes a file object and a mode
    command: str  # that unpacks it


KINDS = (
    Compression((".gz",), (b"\x1f\x8b",), functools.partial(gzip.open, compresslevel=1), "gzip -d"),
    Compression((".zst", ".zstd"), (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"), zstd.open, "zstd -d"),  # and pzstd's
    # Python's readers of the next two take a damaged later stream for the end, and say nothing.
    Compression((".xz",), (b"\xfd7zXZ",), None, "xz -dc"),
    Compression((".bz2",), (b"BZh",), None, "bzip2 -dc"),
    Compression((".lz4",), (b"\x04\x22\x4d\x18",), None, "lz4 -dc"),
    Compression((".zip",), (b"PK\x03\x04",), None, "unzip -p"),
)


def of_bytes(start: bytes) -> Compression | None:
    return next((kind for kind in KINDS if start.startswith(kind.magics)), None)


def of_suffix(suffix: str) -> Compression | None:
    return next((kind for kind in KINDS if suffix.lower() in kind.suffixes), None)
