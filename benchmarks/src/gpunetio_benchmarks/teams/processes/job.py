"""One side's ranks: a torchrun job on loopback, which takes commands with a time limit."""

import contextlib
import importlib.util
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import gpunetio

WORKER = f"{__package__}.worker"
LOOPBACK = "--nnodes=1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
START_SECONDS = 180  # for torchrun and every rank to import PyTorch from a cold disk
STOP_SECONDS = 10
POLL_SECONDS = 0.1
LOG_CHARACTERS = 400


class Lost(gpunetio.Error):
    """A rank raised, crashed or gave no answer. The job is of no more use."""


def require_torchrun() -> None:
    if not importlib.util.find_spec("torch"):
        raise gpunetio.Unavailable("torchrun starts the ranks: pip install torch.")


class Job:
    """Making one waits for nothing, so several start side by side. Its ranks touch no GPU until they are told to."""

    def __init__(self, side: str, size: int, environment: Mapping[str, str]) -> None:
        self._size, self._lines = size, dict[int, Connection]()
        with contextlib.ExitStack() as stack:
            self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gpunetio-job-")))
            self._listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            self._listener.bind(str(self._folder / "socket"))
            self._listener.listen(size)
            command = [sys.executable, "-m", "torch.distributed.run", *LOOPBACK, f"--nproc-per-node={size}"]
            command += [f"--log-dir={self._folder}", "-m", WORKER, str(self._folder), side]
            # The ranks find what this process finds, however its path came about.
            own = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "GLOO_SOCKET_IFNAME": "lo"}
            with (self._folder / "torchrun.log").open("w") as log:
                self._torchrun = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env={**environment, **own}
                )
            self._resources = stack.pop_all()

    def await_start(self) -> None:
        """Until every rank has imported its side."""
        if len(self._lines) == self._size:
            return
        deadline = time.monotonic() + START_SECONDS
        while len(self._lines) < self._size:
            if wait([self._listener], POLL_SECONDS):
                line = Connection(self._listener.accept()[0].detach())
                with contextlib.suppress(EOFError, OSError):  # it died, so torchrun is about to end
                    self._lines[json.loads(line.recv_bytes())["rank"]] = line
            elif self._torchrun.poll() is not None:
                raise Lost(f"torchrun ended before its ranks began. {self._last_words('torchrun')}")
            elif time.monotonic() > deadline:
                raise Lost(f"torchrun had not started its ranks after {START_SECONDS} s.")
        self.ask(START_SECONDS, "ready")

    def ask(self, seconds: float, command: str, **arguments: Any) -> list[Any]:
        """Has every rank call that method of its side, and gives their results."""
        deadline = time.monotonic() + seconds
        message: object = command, arguments
        while True:
            self._send(message)
            answers = self._receive(deadline, f"'{command}' within {seconds:g} s")
            if all("result" in answer for answer in answers):
                return [answer["result"] for answer in answers]
            message = [answer.get("gather") for answer in answers]

    def hang_up(self) -> None:
        """Tells the ranks to end, and waits for nothing."""
        self._listener.close()
        for line in self._lines.values():
            line.close()
        self._torchrun.terminate()  # it passes the signal on, which also ends a rank that holds the GIL

    def close(self) -> None:
        with self._resources:
            if self._listener.fileno() >= 0:
                self.hang_up()
            try:
                self._torchrun.wait(STOP_SECONDS)
            except subprocess.TimeoutExpired:
                self._torchrun.kill()
                self._torchrun.wait()

    def _send(self, message: object) -> None:
        data = json.dumps(message).encode()
        for line in self._lines.values():
            with contextlib.suppress(OSError):  # reading from it says more
                line.send_bytes(data)

    def _receive(self, deadline: float, what: str) -> list[dict[str, Any]]:
        answers: dict[int, dict[str, Any]] = {}
        while silent := {rank: line for rank, line in sorted(self._lines.items()) if rank not in answers}:
            if not (ready := wait(list(silent.values()), max(deadline - time.monotonic(), 0))):
                raise Lost(f"No answer to {what} from rank {', '.join(map(str, silent))}.")
            for rank in (rank for rank, line in silent.items() if line in ready):
                try:
                    answers[rank] = json.loads(silent[rank].recv_bytes())
                except (EOFError, OSError):
                    raise Lost(f"Rank {rank} crashed. {self._last_words(rank)}") from None
                if "error" in answers[rank]:
                    raise Lost(f"Rank {rank}: {answers[rank]['error'].strip()}")
        return [answers[rank] for rank in range(self._size)]

    def _last_words(self, who: object) -> str:
        text = (self._folder / f"{who}.log").read_text(errors="replace")
        before, crash, after = text.partition("Fatal Python error")  # a long traceback follows its first line
        words = " ".join((before + crash + after.partition("\n")[0]).split())
        return f"It last wrote: {words[-LOG_CHARACTERS:]}" if words else "It wrote nothing."
