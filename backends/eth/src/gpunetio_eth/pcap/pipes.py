"""Pipes between the driver's native code, which never blocks, and a thread that does."""

import contextlib
import fcntl
import os

PIPE_BYTES = 1 << 20


def make() -> tuple[int, int]:
    """The end to read, and the end to write."""
    reading, writing = os.pipe()
    with contextlib.suppress(PermissionError):  # a user's pipes have a limit, and a small one is only slower
        fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
    return reading, writing
