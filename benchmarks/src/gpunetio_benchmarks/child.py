"""Another process of a benchmark, spoken to by lines."""

import contextlib
import subprocess
import sys

import gpunetio


class Child:
    def __init__(self, stack: contextlib.ExitStack, code: str) -> None:
        command, pipe = [sys.executable, "-c", code], subprocess.PIPE
        process = stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe))
        stack.callback(process.kill)
        assert process.stdin
        assert process.stdout
        self._input, self._output = process.stdin, process.stdout

    def tell(self, line: bytes) -> None:
        self._input.write(line + b"\n")
        self._input.flush()

    def read(self, nbytes: int | None = None) -> bytes:
        """So many bytes, or else a line."""
        if not (answer := self._output.readline() if nbytes is None else self._output.read(nbytes)):
            raise gpunetio.Error("A process of the benchmark has ended. Its own error is above.")
        return answer
