"""One launch of kernels/script.cu, and its answers."""

import time
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy
import pytest
from numpy.typing import NDArray

import gpunetio
from gpunetio_conformance.launcher import Started
from gpunetio_conformance.launcher import kernels as kernels
from gpunetio_conformance.steps import Call, Step

PATIENCE = 20.0  # seconds for what should take milliseconds, on a machine that may be busy

STATUSES = ("not reached", "ok", "timeout", "aborted", "error", "closed")
_GIVE_STATUS = (Call.poll, Call.wait, Call.flush, Call.poll_signal, Call.wait_signal, Call.status)
_GIVE_VALUE = (Call.test, Call.read_signal, Call.load)


def eventually(holds: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + PATIENCE
    while not holds():
        if time.monotonic() > deadline:
            pytest.fail(f"Expected {what}, but it had not happened after {PATIENCE:g} s.")
        time.sleep(0.001)


class Run:
    def __init__(self, steps: Sequence[Step], threads: int, start: Callable[[NDArray[numpy.uint64]], Started]) -> None:
        parts = [step.rows(threads) for step in steps]
        table = numpy.concatenate(parts)
        self._calls = table[..., 0]
        self._steps = numpy.repeat([id(step) for step in steps], [len(part) for part in parts])
        self._script = steps  # keeps their ids distinct
        self.launch = start(table)

    def await_mark(self) -> Self:
        eventually(self.launch.marked, "the kernel to reach its mark")
        return self

    def release(self) -> Self:
        self.launch.release()
        return self

    def wait(self, seconds: float = 3 * PATIENCE) -> Self:
        self.launch.wait(seconds)
        return self

    def succeeds(self) -> Self:
        """Waits, and checks that every call of every thread was ok."""
        assert self.wait().statuses() == {"ok"}
        return self

    def fails(self, status: str, match: str | None = None) -> gpunetio.QueueError:
        """Waits, and checks that the launch raises a queue's failure."""
        with pytest.raises(gpunetio.QueueError, match=match) as raised:
            self.wait()
        assert raised.value.queue is not None, f"Expected a queue's failure, but got: {raised.value}"
        assert raised.value.status == status, str(raised.value)
        return raised.value

    def statuses(self, step: Step | None = None) -> set[str]:
        """All that any thread got, from one step or from every one."""
        return {STATUSES[code] for code in numpy.unique(self._of(step)[..., 0])}

    def values(self, step: Step) -> NDArray[numpy.uint64]:
        """What a step gave, by repetition and thread."""
        return self._of(step)[..., 1]

    def answers(self, thread: int = 0) -> list[object]:
        """For each call that returns one: a status, a value, or a receive's status and length."""
        found: list[object] = []
        words = self.launch.answers()[:, thread, :2].tolist()
        for call, (code, value) in zip(self._calls[:, thread], words, strict=True):
            if call == Call.wait_receipt:
                found.append((STATUSES[code], value))
            elif call in _GIVE_STATUS or call in _GIVE_VALUE:
                found.append(value if code and call in _GIVE_VALUE else STATUSES[code])
        return found

    def _of(self, step: Step | None) -> NDArray[Any]:
        words = self.launch.answers()
        return words if step is None else words[self._steps == id(step)]
