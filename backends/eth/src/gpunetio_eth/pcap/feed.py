"""Brings a capture that is compressed, or that comes by a pipe, to the native reader."""

import contextlib
import io
import os
import select
import threading
from collections.abc import Callable, Iterator
from typing import Any

from gpunetio_eth.pcap import compression, pipes

PIECE_BYTES = 256 << 10


class Unsupported(OSError):
    """Its argument is the command that unpacks the file."""


class Feed:
    """A thread fills the pipe `descriptor`. If that fails, it keeps the `error` and calls `on_failure` first."""

    def __init__(self, source: int, is_pipe: bool, on_failure: Callable[[], object]) -> None:
        self.error: Exception | None = None
        self.descriptor, writing = pipes.make()
        os.set_blocking(self.descriptor, False)
        self._stop = os.eventfd(0, os.EFD_CLOEXEC)
        self._process = os.getpid()
        arguments = source, is_pipe, writing, on_failure
        self._thread = threading.Thread(target=self._run, args=arguments, name="gpunetio-capture", daemon=True)
        self._thread.start()

    def close(self) -> None:
        if self._process == os.getpid():
            os.eventfd_write(self._stop, 1)
            self._thread.join()
        os.close(self.descriptor)
        os.close(self._stop)

    def _run(self, source: int, is_pipe: bool, writing: int, on_failure: Callable[[], object]) -> None:
        os.set_blocking(writing, False)
        try:
            for piece in pieces(source, is_pipe, self._stop):
                rest = memoryview(piece)
                while rest:
                    _await(writing, select.POLLOUT, self._stop)
                    rest = rest[os.write(writing, rest) :]
        except Exception as error:  # whatever it is, the closed pipe must not pass for the capture's end
            self.error = error
            on_failure()
        finally:
            os.close(writing)


def pieces(source: int, is_pipe: bool, stop: int | None = None) -> Iterator[bytes]:
    """The capture's bytes, unpacked. Raises one of `compression.ERRORS` after the last that can be had."""
    given = 0
    try:
        with _unpacked(source, is_pipe, stop) as file:
            while piece := file.read1(PIECE_BYTES):
                given += len(piece)
                yield piece
    except compression.ERRORS as error:
        if not is_pipe and not isinstance(error, EOFError | Unsupported):
            yield _last_bytes(source, given, stop)
        raise


def _last_bytes(source: int, start: int, stop: int | None) -> bytes:
    """A decompressor that meets damage drops what the same call had unpacked, so that part is read again bytewise."""
    found = bytearray()
    with contextlib.suppress(*compression.ERRORS), _unpacked(source, False, stop) as file:
        while start and (skipped := file.read1(min(start, PIECE_BYTES))):
            start -= len(skipped)
        while len(found) < PIECE_BYTES and (byte := file.read1(1)):
            found += byte
    return bytes(found)


def _unpacked(source: int, is_pipe: bool, stop: int | None) -> Any:
    raw = _Bytes(source, is_pipe, stop)
    if not (kind := compression.of_bytes(raw.start)):
        return io.BufferedReader(raw)
    if not kind.open:
        raise Unsupported(kind.command)
    return kind.open(raw, "rb")


class _Bytes(io.RawIOBase):
    """Leaves a file's place alone, since receivers share its descriptor."""

    def __init__(self, descriptor: int, is_pipe: bool, stop: int | None) -> None:
        self._descriptor, self._is_pipe, self._stop = descriptor, is_pipe, stop
        self._offset = 0
        self.start = b""
        while len(self.start) < compression.MAGIC_BYTES and (more := self._fetch(compression.MAGIC_BYTES)):
            self.start += more

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data, self.start = self.start[: len(buffer)] or self._fetch(len(buffer)), self.start[len(buffer) :]
        buffer[: len(data)] = data
        return len(data)

    def _fetch(self, most: int) -> bytes:
        _await(self._descriptor, select.POLLIN, self._stop)  # which also waits for a named pipe's writer
        data = os.read(self._descriptor, most) if self._is_pipe else os.pread(self._descriptor, most, self._offset)
        self._offset += len(data)
        return data


def _await(descriptor: int, event: int, stop: int | None) -> None:
    watched = select.poll()
    watched.register(descriptor, event)
    if stop is not None:
        watched.register(stop, select.POLLIN)
    if any(ready == stop for ready, _ in watched.poll()):
        raise EOFError("the receiver was closed")
