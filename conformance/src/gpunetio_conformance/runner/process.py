"""One worker, seen from the supervisor: its process group, its events and its output."""

import codecs
import contextlib
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

from pydantic import ValidationError

from gpunetio_conformance.events import EVENT, Event
from gpunetio_conformance.text import printable

PACKAGE = Path(__file__).parents[1]
PLUGINS = ("plugin", "fixtures", "runner.worker")
EVENTS, DONE = "events", "done.json"  # in the folder that a worker is given
STACK_SIGNAL = signal.SIGUSR2
KEPT = 16_000  # characters of stderr


def show(text: str, stream: TextIO | None = None) -> None:
    """A terminal that has gone, or cannot show a character, must not cost the report."""
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    with contextlib.suppress(OSError):
        stream.write(printable(text).encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()


class Process:
    def __init__(self, folder: Path, arguments: Sequence[str], pass_fds: Sequence[int]) -> None:
        # By name, because xdist's processes inherit no descriptor.
        os.mkfifo(folder / EVENTS, 0o600)
        self._events = os.open(folder / EVENTS, os.O_RDWR | os.O_NONBLOCK)
        self._partial = b""
        self.errors = ""  # the end of its stderr since the last clearing

        command = [sys.executable, *([] if {"", os.getcwd()} & set(sys.path) else ["-P"]), "-m", "pytest"]
        command += [word for name in PLUGINS for word in ("-p", f"gpunetio_conformance.{name}")]
        command += ["-p", "no:cacheprovider", "-p", "no:benchmark"]  # each leaves a folder in the working directory
        command += ["--noconftest", "-c", str(PACKAGE / "pytest.ini"), f"--rootdir={PACKAGE}", "--color=no"]
        command += [f"--gpunetio-supervisor={folder}", "--pyargs", "gpunetio_conformance", *arguments]
        self._child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=os.environ | {"COLUMNS": str(shutil.get_terminal_size().columns)},
            pass_fds=pass_fds,
            start_new_session=True,
        )
        assert self._child.stdout
        assert self._child.stderr
        self._pipes = self._child.stdout, self._child.stderr
        decoder = codecs.getincrementaldecoder("utf-8")
        self._outputs = {
            pipe.fileno(): (decoder("backslashreplace"), stream)
            for pipe, stream in zip(self._pipes, (sys.stdout, sys.stderr), strict=True)
        }

    def status(self) -> int | None:
        """As `Popen.returncode`. It is not reaped, so that its group's number stays ours until `close`."""
        ended = os.waitid(os.P_PID, self._child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return ended and (ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status)

    def read(self, seconds: float) -> list[Event]:
        """Passes on what it printed, and returns its new events."""
        poll = select.poll()
        for descriptor in (self._events, *self._outputs):
            poll.register(descriptor, select.POLLIN)
        events = []
        # A read of this size empties a pipe. Output comes first, as it may explain an event.
        for descriptor, _ in sorted(poll.poll(seconds * 1000), key=lambda ready: ready[0] == self._events):
            data = os.read(descriptor, 1 << 20)
            if descriptor == self._events:
                *lines, self._partial = (self._partial + data).split(b"\n")
                for line in filter(None, lines):
                    with contextlib.suppress(ValidationError):  # its writer died in mid-line
                        events.append(EVENT.validate_json(line))
            elif not data:
                del self._outputs[descriptor]
            else:
                decoder, stream = self._outputs[descriptor]
                show(text := decoder.decode(data), stream)
                if stream is sys.stderr:
                    self.errors = (self.errors + printable(text))[-KEPT:]
        return events

    def ask_for_stacks(self, pid: int) -> None:
        self.errors = ""
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, STACK_SIGNAL)
        self._linger(0.3)

    def interrupt(self) -> None:
        """Gives it a moment to close its devices."""
        os.killpg(self._child.pid, signal.SIGINT)
        self._linger(1)

    def close(self) -> None:
        os.killpg(self._child.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # a process that is stuck in a driver cannot die
            self._child.wait(5)
        os.close(self._events)
        for pipe in self._pipes:
            pipe.close()

    def _linger(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.status() is None and time.monotonic() < deadline:
            self.read(0.02)
        self.read(0)
