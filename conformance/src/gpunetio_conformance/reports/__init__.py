"""Writes a verdict to a file, in the format that its extension names."""

import errno
import os
import secrets
import shutil
from pathlib import Path

import gpunetio
from gpunetio_conformance.reports import data, junit, page, terminal
from gpunetio_conformance.text import show
from gpunetio_conformance.verdict import Verdict

_FORMATS = {".json": data.render, ".xml": junit.render, ".html": page.render}


def check_path(path: Path) -> None:
    """Raises UsageError now for what `write` would find after the run. Leaves the file as it was."""
    if path.suffix.lower() not in _FORMATS:
        raise gpunetio.UsageError(
            f"The report {path} has no known format. End its name in .json, .html, or .xml for JUnit."
        )
    check_writable(path)


def check_writable(path: Path) -> None:
    try:
        target = _target(path)
        draft = _draft(target)
        try:
            draft.write_bytes(b"\n")  # a full disk still takes an empty file
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise _unwritable(path, error) from None


def write(verdict: Verdict, path: Path) -> None:
    write_whole(_FORMATS[path.suffix.lower()](verdict) + "\n", path)


def write_whole(text: str, path: Path) -> None:
    """The file holds either the whole report or what it held before."""
    try:
        target = _target(path)
        draft = _draft(target)
        try:
            with draft.open("x", encoding="utf-8") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise _unwritable(path, error) from None


def conclude(verdict: Verdict, path: Path | None) -> list[str]:
    """Writes the report, if one is wanted, and returns the objections to the run."""
    try:
        if path:
            write(verdict, path)
    except gpunetio.Error as error:
        return [*verdict.objections(), str(error)]
    return verdict.objections()


def print_verdict(verdict: Verdict, path: Path | None) -> int:
    """Concludes, and returns the exit status."""
    objections = conclude(verdict, path)
    show("\n".join(["", " gpunetio conformance ".center(80, "="), *terminal.summary(verdict, objections), ""]))
    return 1 if objections else 0


def _target(path: Path) -> Path:
    """Follows links. A rename would replace even a read-only file or a device, so those are refused."""
    target = Path(os.path.realpath(path))
    try:
        target.stat()
    except FileNotFoundError:
        return target
    if not target.is_file():
        raise OSError(errno.EINVAL, "it is not a regular file")
    target.open("a").close()
    return target


def _draft(target: Path) -> Path:
    return target.with_name(f".gpunetio-{secrets.token_hex(8)}")


def _unwritable(path: Path, error: OSError) -> gpunetio.UsageError:
    return gpunetio.UsageError(f"The report {path} cannot be written: {error.strerror}. Name another file.")
