"""The capture that a device's senders write: one file or pipe, or a series of files."""

import collections
import contextlib
import errno
import glob
import os
import select
import stat
import threading
from pathlib import Path
from typing import Any

from gpunetio import ConfigError, Unavailable
from gpunetio.backend import HostThread, Poller
from gpunetio_eth._native import ffi, lib
from gpunetio_eth.host.native import address_of, function
from gpunetio_eth.pcap import compression, outputs
from gpunetio_eth.pcap.config import PcapConfig
from gpunetio_eth.pcap.source import Source
from gpunetio_eth.sources import STANDARD_STREAM

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
PCAPNG_SUFFIXES = (".pcapng", ".ntar")
STANDARD_OUTPUT = 1


class Sink:
    """Making one only checks that the file could be written. It is not touched until `writer` is called."""

    def __init__(self, path: Path, source: Source | None, config: PcapConfig) -> None:
        self._path, self._source, self._config = path, source, config
        self._name = "Standard output" if path == STANDARD_STREAM else str(path)
        self._compression = compression.of_suffix(path.suffix)
        self._plain = path.with_suffix("") if self._compression else path
        self._rotates = bool(config.rotate_bytes or config.rotate_seconds)
        self._kept: collections.deque[Path] = collections.deque()
        self._files = 0
        self._writer: Any = None
        self._output: outputs.Output | None = None
        self._lost: OSError | None = None  # as the files changed
        self._was_told = self._is_closing = False
        self._process = os.getpid()
        self._at_close = contextlib.ExitStack()
        self._check()

    def writer(self, thread: HostThread) -> Any:
        """The native writer, for that thread. The first call empties the file, and gives it a header."""
        if self._writer is None:
            try:
                self._start(thread)
            except OSError as error:
                raise self._refusal(error) from None
        return self._writer

    def describe(self, code: int) -> str:
        self._was_told = True
        error = (self._output and self._output.error) or OSError(code, os.strerror(code))
        whole = "It ends with its last whole packet. " * isinstance(self._output, outputs.Direct)
        return f"{self._name} could not be written: {error.strerror}. {whole}{_remedy(error.errno)}"

    def close(self) -> None:
        if self._process == os.getpid():  # a forked child has none of the threads
            self._at_close.close()

    def _check(self) -> None:
        if self._compression and not self._compression.open:
            raise ConfigError(f"{self._name} cannot be compressed that way. End its name in .gz or .zst.")
        if self._config.keep_files and not self._rotates:
            raise ConfigError("Only a capture that rotates has files to keep. Give a size or a time for each file.")
        try:
            found = os.fstat(STANDARD_OUTPUT) if self._path == STANDARD_STREAM else self._path.stat()
        except FileNotFoundError:
            found = None
        except OSError as error:
            raise self._refusal(error) from None
        self.is_pipe = self._path == STANDARD_STREAM or bool(found and stat.S_ISFIFO(found.st_mode))
        if found:
            self._check_kind(found)
        if self._rotates:
            self._check_series(found)
        if self._path == STANDARD_STREAM:
            if os.isatty(STANDARD_OUTPUT):
                raise Unavailable("Standard output is a terminal. Pipe the capture on, or name a file.")
            return
        changed = self._path if found and not self._rotates else Path(os.path.realpath(self._path)).parent
        if not changed.exists():
            raise Unavailable(f"{self._name} cannot be written: there is no directory {changed}. Make it.")
        if not os.access(changed, os.W_OK, effective_ids=True):
            raise Unavailable(f"{self._name} cannot be written: {changed} is read-only to you. Write somewhere else.")

    def _check_kind(self, found: os.stat_result) -> None:
        if self._source and os.path.samestat(found, self._source.identity) and not stat.S_ISSOCK(found.st_mode):
            raise ConfigError(f"{self._name} is the source itself, and writing would destroy it. Name another file.")
        if stat.S_ISDIR(found.st_mode):
            raise Unavailable(f"{self._name} is a directory. Name a file in it.")
        if self._path != STANDARD_STREAM and (stat.S_ISSOCK(found.st_mode) or stat.S_ISBLK(found.st_mode)):
            raise Unavailable(f"{self._name} is a socket or a disk. Name a file to write.")

    def _check_series(self, found: os.stat_result | None) -> None:
        if self.is_pipe or (found and not stat.S_ISREG(found.st_mode)):
            raise ConfigError(f"{self._name} is no file, so it cannot rotate. Name a file.")
        pattern = glob.escape(self._numbered("\0").name).replace("\0", "[0-9]" * 5)
        if earlier := next(self._path.parent.glob(pattern), None):
            raise Unavailable(f"{earlier} exists, and two recordings would mix. Move those files, or use another name.")

    def _numbered(self, number: str) -> Path:
        stem = self._plain.stem
        return self._path.with_name(f"{stem}_{number}{self._path.name[len(stem) :]}")

    def _start(self, thread: HostThread) -> None:
        with contextlib.ExitStack() as undo:
            event = os.eventfd(0, os.EFD_CLOEXEC)
            undo.callback(os.close, event)
            limits = {"rotate_bytes": self._config.rotate_bytes, "rotate_ns": round(self._config.rotate_seconds * 1e9)}
            fields = {"is_pcapng": self._plain.suffix.lower() in PCAPNG_SUFFIXES, "rotation_event": event}
            writer = lib.gpunetio_eth_pcap_writer(ffi.new("gpunetio_eth_pcap_writing*", fields | limits))
            if not writer:
                raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))
            undo.callback(lib.gpunetio_eth_pcap_finish, writer)
            self._output = output = self._open_next()
            undo.callback(self._finish, writer)
            if code := lib.gpunetio_eth_pcap_start_file(writer, output.descriptor, output.is_pipe):
                raise OSError(code, os.strerror(code))
            if self._rotates:
                rotating = threading.Thread(
                    target=self._rotate, args=(writer, event), name="gpunetio-sink", daemon=True
                )
                rotating.start()
                undo.callback(self._stop_rotating, rotating, event)
            flush = address_of(function("gpunetio_eth_pcap_flush"))
            undo.callback(Poller(thread, context=address_of(writer), poll=flush).close)
            self._writer, self._at_close = writer, undo.pop_all()

    def _open_next(self) -> outputs.Output:
        if self._path == STANDARD_STREAM:
            return outputs.Relayed(lambda: os.dup(STANDARD_OUTPUT), None)
        if self.is_pipe:
            return outputs.Relayed(lambda: os.open(self._path, os.O_WRONLY), self._compression)
        path, flags = self._path, os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK | os.O_NOCTTY
        if self._rotates:
            path, flags = self._numbered(f"{self._files + 1:05}"), flags | os.O_EXCL
        self._name = str(path)
        with contextlib.ExitStack() as undo:
            undo.callback(os.close, descriptor := os.open(path, flags, 0o666))
            self._check_kind(found := os.fstat(descriptor))  # again, since the name may have come to mean another file
            if stat.S_ISREG(found.st_mode):
                os.ftruncate(descriptor, 0)
            if self._config.keep_files:
                self._kept.append(path)
                if len(self._kept) > self._config.keep_files:
                    self._kept.popleft().unlink(missing_ok=True)
            undo.pop_all()
        self._files += 1
        return (
            outputs.Relayed(lambda: descriptor, self._compression) if self._compression else outputs.Direct(descriptor)
        )

    def _rotate(self, writer: Any, event: int) -> None:
        while os.eventfd_read(event) and not self._is_closing:
            try:
                self._close_output()
                self._output = output = self._open_next()
            except OSError as error:
                lib.gpunetio_eth_pcap_start_file(writer, -(error.errno or errno.EIO), False)
                self._lost = error
            else:
                lib.gpunetio_eth_pcap_start_file(writer, output.descriptor, output.is_pipe)

    def _stop_rotating(self, rotating: threading.Thread, event: int) -> None:
        self._is_closing = True
        os.eventfd_write(event, 1)
        rotating.join()

    def _close_output(self) -> None:
        output, self._output = self._output, None
        if output:
            output.close()
            if output.error:
                raise output.error

    def _finish(self, writer: Any) -> None:
        try:
            while self._output and lib.gpunetio_eth_pcap_has_backlog(writer):
                watched = select.poll()
                watched.register(self._output.descriptor, select.POLLOUT)
                if not watched.poll(1000 * outputs.PATIENCE):
                    self._output.error = outputs.stalled()
                    break
                lib.gpunetio_eth_pcap_flush(writer)
            self._close_output()
            if self._lost:
                raise self._lost
        except OSError as error:
            if not self._was_told:
                raise self._refusal(error) from None

    def _refusal(self, error: OSError) -> Unavailable:
        return Unavailable(f"{self._name} cannot be written: {error.strerror}. {_remedy(error.errno)}.")


def _remedy(code: int | None) -> str:
    if code in (errno.EPIPE, errno.ETIMEDOUT):
        return "Keep its reader going to the end"
    return "Make room, or write somewhere else" if code in NO_ROOM else "Write somewhere else"
