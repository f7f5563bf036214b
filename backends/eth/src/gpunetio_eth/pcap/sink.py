"""The capture that a device's senders write."""

import contextlib
import errno
import os
import stat
from pathlib import Path
from typing import Any

from gpunetio import ConfigError, Unavailable
from gpunetio_eth._native import ffi, lib
from gpunetio_eth.pcap import library
from gpunetio_eth.pcap.source import Source

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Sink:
    """Making one only checks that the file could be written. It is not touched until `writer` is called."""

    def __init__(self, path: Path, source: Source | None) -> None:
        self.path = path
        self._source = source
        self._writer: Any = None
        self._at_close = contextlib.ExitStack()
        library.load()
        try:
            self._check(path.stat())
            changed = path
        except FileNotFoundError:
            changed = Path(os.path.realpath(path)).parent
            if not changed.is_dir():
                raise Unavailable(f"{path} cannot be written: there is no directory {changed}. Make it.") from None
        except OSError as error:
            raise self._refusal(error) from None
        if not os.access(changed, os.W_OK, effective_ids=True):
            raise Unavailable(f"{path} cannot be written: {changed} is read-only to you. Write somewhere else.")

    def writer(self) -> Any:
        """The native writer. The first call empties the file, and gives it a header."""
        if self._writer is None:
            try:
                self._start()
            except OSError as error:
                raise self._refusal(error) from None
        return self._writer

    def describe(self, code: int) -> str:
        whole = "It ends with its last whole packet"
        return f"{self.path} could not be written: {os.strerror(code)}. {whole}. {_remedy(code)}"

    def close(self) -> None:
        self._at_close.close()

    def _start(self) -> None:
        with contextlib.ExitStack() as undo:
            fd = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK | os.O_NOCTTY, 0o666)
            undo.callback(os.close, fd)
            found = os.fstat(fd)
            self._check(found)  # again, since the name may have come to mean another file
            if stat.S_ISREG(found.st_mode):
                os.ftruncate(fd, 0)
            writer = lib.gpunetio_eth_pcap_create(library.load(), fd)
            if not writer:
                raise OSError(ffi.errno, os.strerror(ffi.errno))
            undo.callback(lib.gpunetio_eth_pcap_finish, writer)
            self._writer, self._at_close = writer, undo.pop_all()

    def _check(self, found: os.stat_result) -> None:
        if self._source and os.path.samestat(found, self._source.identity):
            raise ConfigError(f"{self.path} is the source itself, and writing would destroy it. Name another file.")
        if stat.S_ISDIR(found.st_mode):
            raise Unavailable(f"{self.path} is a directory. Name a file in it.")
        if not stat.S_ISREG(found.st_mode) and not stat.S_ISCHR(found.st_mode):  # such as /dev/null
            raise Unavailable(f"{self.path} is a pipe, socket or disk. Name a file to write.")

    def _refusal(self, error: OSError) -> Unavailable:
        return Unavailable(f"{self.path} cannot be written: {error.strerror}. {_remedy(error.errno)}.")


def _remedy(code: int | None) -> str:
    return "Make room, or write somewhere else" if code in NO_ROOM else "Write somewhere else"
