"""A capture that is open for reading, and what can be wrong with one, in words."""

import contextlib
import os
import select
import stat
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpunetio import Unavailable, UsageError
from gpunetio_eth._native import ffi, lib
from gpunetio_eth.pcap import compression, feed
from gpunetio_eth.sources import STANDARD_STREAM

FORMATS = "Give a pcap or pcapng file; `editcap -F pcap IN OUT` converts other formats"
FINISH = "Copy the file again, or let its writer finish"
# libpcap's names.
LINK_TYPES = {
    0: "NULL",
    1: "EN10MB",
    12: "RAW",
    14: "RAW",
    101: "RAW",
    105: "IEEE802_11",
    108: "LOOP",
    113: "LINUX_SLL",
}
LINK_TYPES |= {127: "IEEE802_11_RADIO", 228: "IPV4", 229: "IPV6", 276: "LINUX_SLL2"}


@dataclass(frozen=True)
class Reader:
    native: Any
    progress: Any  # a gpunetio_eth_pcap_progress
    feed: feed.Feed | None


class Source:
    """It stays open, so each receiver reads the file that was checked, whatever becomes of its name. A pipe is not
    read, and so not checked, before its receiver is made."""

    def __init__(self, path: Path, repeats: bool) -> None:
        """One that `repeats` is first unpacked into a temporary file, unless it is a plain file."""
        self.name = "Standard input" if path == STANDARD_STREAM else str(path)
        self.link_type = "not known until the pipe is read"
        self._fd = _open(path)
        self._was_read = False
        with contextlib.ExitStack() as undo:
            undo.callback(self.close)
            self.identity = os.fstat(self._fd)
            self.is_pipe = path == STANDARD_STREAM or not stat.S_ISREG(self.identity.st_mode)
            try:
                self.is_fed = self.is_pipe or bool(compression.of_bytes(os.pread(self._fd, compression.MAGIC_BYTES, 0)))
                if repeats and self.is_fed:
                    self._unpack()
            except compression.ERRORS as error:
                raise Unavailable(f"{self._why_not_fed(error, 'and so cannot be repeated', '')}.") from None
            if not self.is_pipe:
                self._check_first_packet()
            undo.pop_all()

    @contextlib.contextmanager
    def reader(self) -> Iterator[Reader]:
        """One at the first packet."""
        if self.is_pipe and self._was_read:
            raise UsageError(
                f"{self.name} is a pipe, which only one receiver can read, and only once. Give that one a list of "
                "values as its filter, or save the capture to a file."
            )
        self._was_read = True
        progress = ffi.new("gpunetio_eth_pcap_progress*")
        with contextlib.ExitStack() as undo:
            fed = None
            if self.is_fed:
                fed = feed.Feed(self._fd, self.is_pipe, lambda: setattr(progress, "feed_has_failed", 1))
                undo.callback(fed.close)
            native = lib.gpunetio_eth_pcap_open(fed.descriptor if fed else self._fd, self.is_fed, progress)
            if not native:
                raise Unavailable("There is no memory for another receiver. Close one.")
            undo.callback(lib.gpunetio_eth_pcap_close, native)
            yield Reader(native, progress, fed)

    def why_ended(self, reader: Reader) -> str:
        progress, name = reader.progress, self.name
        after = f"after packet {progress.packets}" if progress.packets else "before its first packet"
        delivered = "Every whole packet before that was delivered. " if progress.packets else ""
        byte = f"byte {progress.offset}{' of the unpacked capture' * (self.is_fed and not self.is_pipe)}"
        match progress.failure:
            case lib.GPUNETIO_ETH_PCAP_FEED if reader.feed:
                return self._why_not_fed(reader.feed.error, f"{after}, at {byte}", delivered)
            case lib.GPUNETIO_ETH_PCAP_NOT_A_CAPTURE if not self.identity.st_size and not self.is_pipe:
                return f"{name} is empty, without even a capture's header. Check that whatever wrote it has finished"
            case lib.GPUNETIO_ETH_PCAP_NOT_A_CAPTURE:
                return f"{name} is not a capture: it does not start as one does. {FORMATS}"
            case lib.GPUNETIO_ETH_PCAP_CUT_IN_HEADER:
                return f"{name} is cut off in its header: it ends at {byte}. {FINISH}"
            case lib.GPUNETIO_ETH_PCAP_CUT:
                return f"{name} is cut off {after}: it ends at {byte}, in the middle of a record. {delivered}{FINISH}"
            case lib.GPUNETIO_ETH_PCAP_LINK_TYPE:
                return (
                    f"{name} has link type {_link_name(progress.link_type)}, which cannot be made into Ethernet. "
                    "Capture on an Ethernet, loopback or raw IP interface, or with `tcpdump -i any`"
                )
            case lib.GPUNETIO_ETH_PCAP_DAMAGED:
                cause = ffi.string(progress.damage).decode()
                return f"{name} cannot be read {after}, at {byte}: {cause}. {delivered}Copy it again, or try pcapfix"
        return f"{name} cannot be read {after}, at {byte}: {os.strerror(progress.error)}. Check the disk that it is on"

    def close(self) -> None:
        os.close(self._fd)

    def _check_first_packet(self) -> None:
        """So that no sink is emptied for a file that gives nothing."""
        with self.reader() as reader:
            while not lib.gpunetio_eth_pcap_try_first(reader.native) and reader.feed:
                watched = select.poll()
                watched.register(reader.feed.descriptor, select.POLLIN)
                watched.poll()
            if reader.progress.failure:
                raise Unavailable(f"{self.why_ended(reader)}.")
            self.link_type = _link_name(reader.progress.link_type)

    def _unpack(self) -> None:
        with tempfile.TemporaryFile() as plain:
            plain.writelines(feed.pieces(self._fd, self.is_pipe))
            plain.flush()
            os.dup2(plain.fileno(), self._fd, inheritable=False)
        self.is_fed = self.is_pipe = False

    def _why_not_fed(self, error: Exception | None, where: str, delivered: str) -> str:
        if isinstance(error, feed.Unsupported):
            return f"{self.name} is compressed in a way that cannot be read here. Pipe it through `{error}`"
        if isinstance(error, EOFError):
            return f"{self.name} is cut off {where}: its compressed data stops short. {delivered}{FINISH}"
        return f"{self.name} cannot be read {where}: {str(error).rstrip('.')}. {delivered}Copy it again"


def _open(path: Path) -> int:
    try:
        if path == STANDARD_STREAM:
            if os.isatty(0):
                raise Unavailable("Standard input is a terminal. Pipe a capture in, or name a file.")
            return os.dup(0)
        mode = path.stat().st_mode  # before it is opened: that alone would rewind a tape
        if stat.S_ISDIR(mode):
            raise Unavailable(f"{path} is a directory. Name a capture file in it.")
        if not stat.S_ISREG(mode) and not stat.S_ISFIFO(mode):
            raise Unavailable(f"{path} is a socket or a device. Name a file or a pipe, or - for standard input.")
        return os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except FileNotFoundError:
        raise Unavailable(f"There is no file {path}. Check the name, and the directory that it starts from.") from None
    except OSError as error:
        raise Unavailable(f"{path} cannot be read: {error.strerror}. Check the name and its permissions.") from None


def is_pipe(path: Path) -> bool:
    return path == STANDARD_STREAM or (os.path.exists(path) and path.is_fifo())


def _link_name(number: int) -> str:
    return LINK_TYPES.get(number, str(number) if number >= 0 else "none")
