"""Every exception and warning that gpunetio raises on purpose."""

import difflib
from collections.abc import Iterable
from typing import Any, Literal

QueueStatus = Literal["timeout", "aborted", "error"]


class Error(Exception):
    """The base of them all. The message names the cause and the remedy."""


class ConfigError(Error):
    """A setting, from a keyword, a variable or a file, is wrong."""


class Unavailable(Error):
    """This machine cannot provide what was asked for."""


class UsageError(Error, ValueError):
    """A call was given a value that it cannot take, or was made on something closed."""


class WireError(UsageError):
    """An address or descriptor is damaged, foreign, too new, or for another wire protocol."""


class FileError(Error, OSError):
    """The operating system refused something about a file. `errno` is its number."""


class CompileError(Error):
    """The source does not compile or load. `log` has the compiler's output, and `line` the line that it blames."""

    def __init__(self, message: str, log: str = "", line: int | None = None) -> None:
        super().__init__(message)
        self.log = log
        self.line = line


class KernelError(Error):
    """A kernel could not start, or ended by a fault of its own rather than of a queue."""


class RaceError(KernelError):
    """Under `check=True`, a kernel broke a rule of ordering, or did what a GPU would do differently."""


class QueueError(Error):
    """A queue failed. `status` is "timeout", "aborted" or "error". `queue` is None if no one queue is to blame."""

    def __init__(self, message: str, status: QueueStatus = "error", queue: Any = None) -> None:
        super().__init__(message)
        self.status = status
        self.queue = queue

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.status)  # the queue cannot leave its process


class WaitTimeout(QueueError, TimeoutError):
    """A wait on the host ran out of time."""

    def __init__(self, message: str, status: QueueStatus = "timeout") -> None:
        super().__init__(message, status)


class TeamError(QueueError):
    """A team's call failed. `ranks` are those that were lost, late or in disagreement, if any were. `is_loss`
    says that a launch failed because they had died or closed their team."""

    def __init__(
        self, message: str, status: QueueStatus = "error", ranks: Iterable[int] = (), is_loss: bool = False
    ) -> None:
        super().__init__(message, status)
        self.ranks, self.is_loss = tuple(sorted(ranks)), is_loss

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.status, self.ranks, self.is_loss)


class CompileWarning(UserWarning):
    """The compiler warned of something in your own kernel source or headers."""


class FallbackWarning(UserWarning):
    """An automatic choice passed over hardware that is present but unusable, or an add-on did not load."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name, and lists them all."""
    names = sorted(choices)
    nearest = difflib.get_close_matches(word.lower()[:100], names, n=1, cutoff=0.4)
    listed = f"Valid: {', '.join(names) or 'none'}."
    return f"Did you mean '{nearest[0]}'? {listed}" if nearest else listed
