"""Runs the commands of a certification. This process loads no driver, so nothing that they do can cost the report."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from gpunetio_conformance.processes import die_with_parent
from gpunetio_conformance.text import printable

GRACE_SECONDS = 20  # for a command that was told to end to write its own report
MOST_OUTPUT = 64_000  # bytes, from its end


@dataclass(frozen=True)
class Ended:
    status: int | None  # None if it would not die
    output: str
    overran: bool


class Children:
    interrupted = False

    @contextlib.contextmanager
    def noting_interrupts(self) -> Iterator[None]:
        """Ctrl-C, SIGTERM and SIGHUP raise nothing, so that a second one cannot cut the report off."""

        def note(*_: object) -> None:
            self.interrupted = True

        with contextlib.ExitStack() as undo:
            for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
                if signal.getsignal(number) != signal.SIG_IGN:
                    undo.callback(signal.signal, number, signal.signal(number, note))
            yield

    def run(self, command: Sequence[str], seconds: float, variables: Mapping[str, str] | None = None) -> Ended:
        # Options for the user's own pytest runs could leave tests out.
        inherited = {name: value for name, value in os.environ.items() if name != "PYTEST_ADDOPTS"}
        with tempfile.TemporaryFile() as log:
            child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**inherited, **(variables or {})},
                start_new_session=True,
                preexec_fn=die_with_parent,
            )
            deadline = time.monotonic() + seconds
            while not self.interrupted and time.monotonic() < deadline and not _ends_within(child, 0.05):
                pass
            overran = child.returncode is None and not self.interrupted
            for number, grace in (signal.SIGTERM, GRACE_SECONDS), (signal.SIGKILL, 5):
                if child.returncode is None:  # so it is not reaped, and the group's number is still its own
                    os.killpg(child.pid, number)
                    _ends_within(child, grace)
            log.seek(max(log.seek(0, os.SEEK_END) - MOST_OUTPUT, 0))
            return Ended(child.returncode, printable(log.read().decode(errors="backslashreplace")), overran)


def _ends_within(child: subprocess.Popen[bytes], seconds: float) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(seconds)
    return child.returncode is not None
