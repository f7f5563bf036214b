"""The folder in which the processes that trace to one path meet."""

import contextlib
import fcntl
import os
import socket
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

from gpunetio._core.device_state import PROCESS
from gpunetio._diagnostics.files import replacing
from gpunetio._diagnostics.traces import parts, timeline
from gpunetio._diagnostics.traces.parts import Part
from gpunetio._errors import FileError, UsageError


def folder_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.parts")


class Place:
    """Each process holds a shared lock while it traces, so the one that can lock alone is the last."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            if path.is_dir():
                raise IsADirectoryError(21, "It is a folder")
            self._lock = self._open_lock()
            fcntl.lockf(self._lock, fcntl.LOCK_SH)
        except OSError as error:
            raise FileError(
                error.errno, f"No trace can be written to {path}: {error.strerror}. Name another file."
            ) from None

    def leave(self, part: Part) -> None:
        folder = folder_of(self._path)
        own = folder / f"{socket.gethostname().replace('/', '_')}-{os.getpid()}-{PROCESS}{parts.SUFFIX}"
        with self._lock:
            folder.mkdir(exist_ok=True)
            part.write(own)
        with self._open_lock() as lock:
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):  # another process is still tracing, and will merge
                return
            found = read_parts(folder)
            if own not in found:  # another has merged it already
                return
            job = _related(own, found)
            write_trace(self._path, [found[path] for path in sorted(job)])
            may_grow = len(job) > 1 or part.peers
            for path in found.keys() - job if may_grow else (*found, folder / "lock"):
                path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # it is kept while it has files
            folder.rmdir()

    def _open_lock(self) -> BinaryIO:
        folder_of(self._path).mkdir(exist_ok=True)
        return (folder_of(self._path) / "lock").open("a+b")


def read_parts(folder: Path) -> dict[Path, Part]:
    found = {}
    for path in sorted(folder.glob(f"*{parts.SUFFIX}")):
        try:
            found[path] = parts.read(path)
        except UsageError as error:
            warnings.warn(f"{error} The trace goes without it.", RuntimeWarning, stacklevel=1)
    return found


def write_trace(path: Path, found: list[Part]) -> None:
    with replacing(path) as file:
        dropped = timeline.write(file, found)
    if dropped:
        words = f"{path} lacks {dropped} events, for which there was no room. Trace less, or raise memory=."
        warnings.warn(words, RuntimeWarning, stacklevel=1)


def _related(own: Path, found: Mapping[Path, Part]) -> set[Path]:
    """Those that were traced at the same time, or are connected. The rest are of an earlier run."""
    devices = {path: part.own_devices | part.peers for path, part in found.items()}
    job, reached = {own}, [own]
    while reached:
        one = reached.pop()
        began, ended = found[one].description.began_ns, found[one].description.ended_ns
        for path in found.keys() - job:
            other = found[path].description
            if (other.began_ns <= ended and began <= other.ended_ns) or not devices[path].isdisjoint(devices[one]):
                job.add(path)
                reached.append(path)
    return job
