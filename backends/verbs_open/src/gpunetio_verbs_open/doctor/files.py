"""Where the checks look. A container or a missing privilege may hide any of it."""

import os
from pathlib import Path

PROC = Path("/proc")
DEV = Path("/dev")


def sysfs() -> Path:
    return Path(os.environ.get("SYSFS_PATH", "/sys"))


def read(file: Path) -> str | None:
    """None where the file is absent or may not be read."""
    try:
        return file.read_text(errors="replace").strip()
    except OSError:
        return None


def size(nbytes: int) -> str:
    for shift, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if nbytes >> shift:
            return f"{round(nbytes / (1 << shift), 1):g} {unit}"
    return f"{nbytes} bytes"
