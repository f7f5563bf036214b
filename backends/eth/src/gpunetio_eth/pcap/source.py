"""A capture that is open for reading, and what can be wrong with one, in words."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gpunetio import Unavailable
from gpunetio_eth._native import ffi, lib
from gpunetio_eth.pcap import library

# A file's first bytes, and the command that unpacks it.
COMPRESSED = {
    b"\x1f\x8b": "gzip -d",
    b"\x28\xb5\x2f\xfd": "zstd -d",
    b"\xfd7zXZ": "xz -d",
    b"BZh": "bzip2 -d",
    b"\x04\x22\x4d\x18": "lz4 -d",
    b"PK\x03\x04": "unzip",
}
MAGIC_BYTES = 4  # with fewer, libpcap calls any file a truncated capture
FORMATS = "Give a pcap or pcapng file; `editcap -F pcap IN OUT` converts other formats."
FINISH = "Copy the file again, or let its writer finish"
# libpcap takes a pcapng file only if its interfaces are alike. Wireshark's tools write pcap only for one link type,
# and must be told which if the file describes a second, even one with no packets.
MAKE_ALIKE = "Convert it with `editcap -F nsecpcap IN OUT`, which keeps every packet"
SPLIT = (
    "Take out one interface with `tshark -r IN -Y frame.interface_id==0 -w ONE` and then "
    "`editcap -F nsecpcap -T ether ONE OUT`. If it is no Ethernet, give -T the name that `capinfos IN` shows"
)


class Source:
    """It stays open, so each receiver reads the file that was checked, whatever becomes of its name."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._fd = _open(path)
        with contextlib.ExitStack() as undo:
            undo.callback(self.close)
            self.identity = os.fstat(self._fd)
            with self.reader() as (native, progress):
                self.link_type = _link_name(progress.link_type)
                lib.gpunetio_eth_pcap_try_first(native)  # so that no sink is emptied for a file that gives nothing
                if progress.failure:
                    raise Unavailable(f"{self.why_ended(progress)}.")
            undo.pop_all()

    @contextlib.contextmanager
    def reader(self) -> Iterator[tuple[Any, Any]]:
        """A native reader at the first packet, and its gpunetio_eth_pcap_progress."""
        progress = ffi.new("gpunetio_eth_pcap_progress*")
        native = lib.gpunetio_eth_pcap_open(library.load(), self._fd, progress)
        if not native:
            raise Unavailable(self._why_not_opened(progress))
        try:
            yield native, progress
        finally:
            lib.gpunetio_eth_pcap_close(native)

    def why_ended(self, progress: Any) -> str:
        after = f"after packet {progress.packets}" if progress.packets else "before its first packet"
        delivered = "Every whole packet before that was delivered. " if progress.packets else ""
        words = library.text(progress.error)
        if progress.failure == lib.GPUNETIO_ETH_PCAP_CUT:
            end = f"it ends at byte {progress.offset}, in the middle of a record"
            return f"{self.path} is cut off {after}: {end}. {delivered}{FINISH}"
        where = f"{self.path} cannot be read {after}, at byte {progress.offset}: {words}"
        if progress.failure == lib.GPUNETIO_ETH_PCAP_UNREADABLE:
            return f"{where}. Check the disk that it is on"
        if "different from" in words:
            return f"{where}. {SPLIT if 'has a type' in words else MAKE_ALIKE}"
        return f"{where}. {delivered}Copy the file again, or mend it with pcapfix"

    def close(self) -> None:
        os.close(self._fd)

    def _why_not_opened(self, progress: Any) -> str:
        words = library.text(progress.error)
        if progress.failure == lib.GPUNETIO_ETH_PCAP_UNREADABLE:
            return f"{self.path} cannot be read: {words}. Check the disk that it is on."
        if progress.failure == lib.GPUNETIO_ETH_PCAP_LINK_TYPE:
            return (
                f"{self.path} has link type {_link_name(progress.link_type)}, which cannot be made into Ethernet. "
                "Capture on an Ethernet, loopback or raw IP interface, or with `tcpdump -i any`."
            )
        start = os.pread(self._fd, 8, 0)
        if not start:
            return f"{self.path} is empty, without even a capture's header. Check that whatever wrote it has finished."
        for magic, command in COMPRESSED.items():
            if start.startswith(magic):
                return f"{self.path} is compressed. Unpack it first, with `{command}`."
        if progress.failure == lib.GPUNETIO_ETH_PCAP_CUT and "truncated" in words and len(start) >= MAGIC_BYTES:
            return f"{self.path} is cut off in its header: it ends at byte {progress.offset}. {FINISH}."
        return f"{self.path} is not a capture that libpcap can read: {words}. {FORMATS}"


def _open(path: Path) -> int:
    try:
        # Before it is opened: that alone would let a pipe's writer start, or rewind a tape.
        mode = path.stat().st_mode
        if stat.S_ISDIR(mode):
            raise Unavailable(f"{path} is a directory. Name a capture file in it.")
        if not stat.S_ISREG(mode):
            raise Unavailable(
                f"{path} is a pipe, socket or device, and each receiver reads a capture from its start. "
                "Save it to a file first."
            )
        return os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except FileNotFoundError:
        raise Unavailable(f"There is no file {path}. Check the name, and the directory that it starts from.") from None
    except OSError as error:
        raise Unavailable(f"{path} cannot be read: {error.strerror}. Check the name and its permissions.") from None


def _link_name(number: int) -> str:
    name = library.load().pcap_datalink_val_to_name(number)
    return library.text(name) if name else str(number)
