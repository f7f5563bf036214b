"""One launch of kernels/script.cu, and its answers."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy
import pytest
from numpy.typing import NDArray

import gpunetio
from gpunetio_conformance.steps import Call, Step

PATIENCE = 20.0  # seconds for what should take milliseconds, on a machine that may be busy

STATUSES = ("not reached", "ok", "timeout", "aborted", "error", "closed")
_GIVE_STATUS = (Call.poll, Call.wait, Call.flush, Call.poll_signal, Call.wait_signal, Call.status)
_GIVE_VALUE = (Call.test, Call.read_signal, Call.load)


def kernels(name: str, *devices: gpunetio.Device) -> gpunetio.Module:
    """Call it before launching a kernel that waits: CUDA cannot load a module beside one."""
    return gpunetio.compile(Path(__file__).parent / "kernels" / f"{name}.cu", *devices)


def eventually(holds: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + PATIENCE
    while not holds():
        if time.monotonic() > deadline:
            pytest.fail(f"Expected {what}, but it had not happened after {PATIENCE:g} s.")
        time.sleep(0.001)


class Run:
    def __init__(
        self,
        dev: gpunetio.Device,
        kernel: gpunetio.Kernel,
        handles: Sequence[object],
        steps: Sequence[Step],
        blocks: int,
        threads: int,
        stream: object,
    ) -> None:
        parts = [step.rows(blocks * threads) for step in steps]
        table = numpy.concatenate(parts)
        self._calls = table[..., 0]
        self._steps = numpy.repeat([id(step) for step in steps], [len(part) for part in parts])
        # In host memory, so that watching a waiting kernel takes no CUDA call.
        script, self._answers, self._marked, self._released = (
            dev.alloc(shape, "uint64", memory="host") for shape in (table.shape, (*self._calls.shape, 4), 1, 1)
        )
        self._script = steps  # keeps their ids distinct
        script.write(table)
        arguments = (*handles, script, self._answers, len(table), self._marked, self._released)
        # Views, because answers must stay readable after the device has closed.
        self._words = numpy.from_dlpack(self._answers)
        self.launch = kernel(blocks, threads, arguments, stream=stream)

    def await_mark(self) -> Self:
        eventually(lambda: self._marked.read()[0], "the kernel to reach its mark")
        return self

    def release(self) -> Self:
        self._released.write(1)
        return self

    def wait(self) -> Self:
        self.launch.wait(3 * PATIENCE)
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
        for call, (code, value) in zip(self._calls[:, thread], self._words[:, thread, :2].tolist(), strict=True):
            if call == Call.wait_receipt:
                found.append((STATUSES[code], value))
            elif call in _GIVE_STATUS or call in _GIVE_VALUE:
                found.append(value if code and call in _GIVE_VALUE else STATUSES[code])
        return found

    def _of(self, step: Step | None) -> NDArray[Any]:
        return self._words if step is None else self._words[self._steps == id(step)]
