"""Failures, from the outcome that a kernel fills (gpunetio/core/outcome.cuh) until somebody has been told."""

import dataclasses
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self

from gpunetio._core.waits import Wait
from gpunetio._errors import Error, QueueError
from gpunetio._native import ffi, lib
from gpunetio._runtime.lifetimes import CONTROL

MOST_UNCOLLECTED = 1024  # on one device; further ones are raised only by their own launches


class Failure:
    """One thing that went wrong. Every launch that it spoilt raises the same error."""

    stream: int | None = None  # that of a hold, after which the stream went on as if all were well
    call: Wait | None = None  # the one that failed, if the recorder has it
    fault = "own"  # as a dump has it
    on_collected: Callable[[], object] | None = None

    def __init__(self, source: object, explain: Callable[[], Error]) -> None:
        """`explain` is called once, when the error is first wanted, and may take its time."""
        self.source = source
        self.is_collected = False
        self.listed_in: dict[Failure, None] = {}
        self._explain = explain
        self._error: Error | None = None
        self._message = ""  # as `explain` gave it
        self._advice: dict[str, None] = {}

    @property
    def error(self) -> Error:
        if self._error is None:
            self._error = self._explain()
        if isinstance(self._error, QueueError):
            self._message = self._message or str(self._error)
            is_timeout = self._error.status == "timeout"
            advice = [words for words in self._advice if is_timeout and words not in self._message]
            if (call := self.call) and (call.line or (is_timeout and (call.kernel or call._record.is_whole))):
                whom = "" if call.queue is None else call._whom  # a team's own message names the ranks
                advice.insert(0, f"{call._subject} was in {call._what}{whom}{call._where}.")
            if advice:
                self._error.args = (" ".join([self._message, *advice]),)
        return self._error

    def name_kernel(self, name: str, outcome: int) -> None:
        """Of a launch that it has spoilt, which need not be the one whose call failed first."""
        if self.call and not self.call.kernel and self.call._record.outcome in (0, outcome):
            self.call = dataclasses.replace(self.call, kernel=name)

    def advise(self, words: str) -> None:
        """Adds to the message of a timeout."""
        if words:
            self._advice[words] = None

    def drop(self) -> None:
        """Only its own launches will raise it."""
        self.is_collected = True
        self.listed_in.pop(self, None)  # its traceback will hold the caller's frames, and their buffers

    def collect(self) -> Error:
        self.drop()
        error = self.error
        if on_collected := vars(self).pop("on_collected", None):
            on_collected()
        return error.with_traceback(None)


class Uncollected:
    """A device's failures that nobody has been told of, oldest first."""

    def __init__(self, on_new: Callable[[Failure], object]) -> None:
        self.failures: dict[Failure, None] = {}
        self._on_new = on_new

    def add(self, failure: Failure) -> None:
        if not failure.is_collected and failure.listed_in is not self.failures:
            self._on_new(failure)
        if not failure.is_collected and len(self.failures) < MOST_UNCOLLECTED:
            self.failures[failure], failure.listed_in = None, self.failures

    def take(self, matches: Callable[[Failure], bool] = lambda _: True, *, every: bool = False) -> Error | None:
        """The first that matches. With `every`, the others become its notes."""
        errors: list[Error] = []
        for failure in list(self.failures):
            if matches(failure) and (every or not errors) and self.failures.pop(failure, False) is None:
                error = failure.collect()
                if getattr(error, "status", None) != "aborted":  # the program asked for that
                    errors.append(error)
        for other in errors[1:4]:
            errors[0].add_note(f"Also: {other}")
        if len(errors) > 4:
            errors[0].add_note(f"And {len(errors) - 4} more.")
        return errors[0] if errors else None


class Source(Protocol):
    """A queue, channel or team, which a kernel names in an outcome by its serial number."""

    def _failure_for(self, code: int, details: Sequence[int]) -> Failure:
        """Called under CONTROL. The failure is among its device's uncollected ones when this returns."""


_serials = itertools.count(1)
_sources: "weakref.WeakValueDictionary[int, Source]" = weakref.WeakValueDictionary()


def enrol(source: Source) -> int:
    """Gives its serial number."""
    serial = next(_serials) % (2**32 - 1) + 1
    _sources[serial] = source
    return serial


def read_outcome(outcome: Any) -> Failure | None:
    """Of a gpunetio_outcome*, if a kernel has filled it."""
    source_and_code = lib.gpunetio_load_acquire(ffi.cast("uint64_t*", outcome))
    source = _sources.get(source_and_code & 0xFFFFFFFF)
    return None if source is None else source._failure_for(source_and_code >> 32, list(outcome.details))


def drain_outcome(outcome: Any) -> None:
    """For one that kernels go on using: those that we did not launch."""
    if outcome.source:
        with CONTROL:
            read_outcome(outcome)
            outcome.source = 0


class Closing:
    """`with`, for what may raise an uncollected failure as it closes."""

    close: Callable[[], None]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, raised: BaseException | None, traceback: object) -> None:
        try:
            self.close()
        except Error as error:
            if raised is None:
                raise
            raised.add_note(f"Also: {error}")
